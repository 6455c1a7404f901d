"""The failures that scrimp expects. Each message gives the cause and the way out."""

__all__ = ["BudgetTooSmall", "InputError", "ScrimpError"]


class ScrimpError(Exception):
    """Base of every expected failure."""


class InputError(ScrimpError, ValueError):
    """A setting, an argument or a file that cannot be used."""


class BudgetTooSmall(ScrimpError):
    """The work cannot fit its memory budget. It does fit in `minimum_bytes`."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])
