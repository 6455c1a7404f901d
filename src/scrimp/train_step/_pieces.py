"""Dividing the model's calls inside one pass, while the loss goes on seeing all that it did."""

from dataclasses import dataclass

from scrimp.train_step._blocks import Block


class WholeCalls(BaseException):
    """A signal that the model's calls must take all their rows at once, with the reason.

    It is not an `Exception`, so that no model catches it.
    """


class WholeRows(BaseException):
    """The same signal for the positions of a row."""


@dataclass(frozen=True)
class Pieces:
    """How much the model takes at once. 0 stands for all that it is given.

    Attributes:
        cached: The modules whose calls go in parts, and run again in backward.
        rows: The rows in such a part.
        positions: The positions in one chunk of a causal Transformer's row.
        longest: At least the length of any example in a packed row, or 0 if that is not known.
    """

    cached: tuple[Block, ...] = ()
    rows: int = 0
    positions: int = 0
    longest: int = 0

    def __bool__(self) -> bool:
        return bool(self.rows or self.positions)


WHOLE = Pieces()
