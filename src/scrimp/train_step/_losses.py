"""What a pass asks of a loss, and what it gives back."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from scrimp.errors import InputError
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.offloading._stream import Stream

# Takes the model and a micro-batch. Returns the summed loss and its count, or a `Result`.
LossFunction = Callable[[Any, Any], tuple[Any, ...]]
# Calls its argument on two rows of a batch if they fit, and then undoes the effects.
OnTwoRows = Callable[[Callable[[Any], None]], None]


class Result(NamedTuple):
    """What a pass gives. A loss function returns the first two, and a plug-in's may give more."""

    loss: Tensor  # summed
    terms: Tensor | float  # in that sum; on a GPU the count may stay there
    output: Any = None
    sums: Mapping[str, Tensor | float] = {}  # others that must add up over the micro-batches
    path: int = 0  # see `Calls`
    batch_index: int = 0  # of the batch that the rows are from, among those of the update


class Loss(Protocol):
    """A loss that can be measured, and run on any rows of a batch."""

    @property
    def function(self) -> object:
        """The caller's own code in this loss. All that it can reach is restored after a trial."""

    @property
    def chunked(self) -> bool:
        """Whether the next pass will do without holding all the logits."""

    @property
    def whole_because(self) -> str | None:
        """Why it must see whole batches, if that is known beforehand."""

    def prepare(self, on_two_rows: OnTwoRows) -> None:
        """Decide how to compute the loss of the coming update."""

    def costliest(self, batch: RowBatch) -> RowBatch:
        """Return the batch to measure in place of this one. It must cost no less."""

    def __call__(self, model: Any, rows: Any, stream: Stream | None) -> tuple[Any, ...]:
        """Return what a `LossFunction` does. `stream` is that of the pass, if it has one."""


class FunctionLoss:
    """The `Loss` of a plain function, of which nothing else is known."""

    chunked = False

    def __init__(self, function: LossFunction, whole_because: str | None = None) -> None:
        self.function = function
        self.whole_because = whole_because

    def prepare(self, on_two_rows: OnTwoRows) -> None:
        """There is only one way to compute it."""

    def costliest(self, batch: RowBatch) -> RowBatch:
        return batch

    def __call__(self, model: Any, rows: Any, stream: Stream | None) -> tuple[Any, ...]:
        return self.function(model, rows)


def checked(returned: Any) -> Result:
    """Validate what a loss returned."""
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if isinstance(returned, Result) or is_pair:
        result = Result(*returned)
        if isinstance(result.loss, Tensor) and result.loss.numel() == 1:
            terms = _as_count(result.terms)
            if terms is not None:
                return result._replace(terms=terms)
    raise InputError(
        "loss= must return the loss summed over the micro-batch, and how many terms that sum has, "
        'as in: F.cross_entropy(model(x), y, reduction="sum"), len(y)'
    )


def divisor(count: Tensor | float) -> Tensor | float:
    """Return `count`, or 1 in place of 0. It does not branch, so a GPU's count stays there."""
    return count + (count == 0)


def _as_count(count: Any) -> Tensor | float | None:
    if isinstance(count, Tensor) and count.is_cuda and count.numel() == 1:
        return count.detach().reshape(()).double()
    if hasattr(count, "tolist"):  # not `item`, which a probe takes for a data-dependent size
        count = count.tolist()
    if isinstance(count, int | float) and count >= 0:
        return float(count)
    return None
