"""The errors that scrimp raises on purpose. Each message gives the cause and the remedy."""

__all__ = ["BudgetTooSmall", "InputError", "ScrimpError"]


class ScrimpError(Exception):
    """The base class of every expected failure."""


class InputError(ScrimpError, ValueError):
    """A setting, an argument or a file cannot be used. This is also a `ValueError`."""


class BudgetTooSmall(ScrimpError):
    """The work does not fit in its memory budget.

    Args:
        message: The cause and the remedy. `str(error)` returns it.
        minimum_bytes: The smallest budget in which the work fits.

    Attributes:
        minimum_bytes: The smallest budget in which the work fits, in bytes.
    """

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])
