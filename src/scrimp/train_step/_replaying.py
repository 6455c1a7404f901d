"""Running a call a piece at a time, with each piece finding the state that the whole would have."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from scrimp.errors import ScrimpError
from scrimp.memory._devices import is_out_of_memory
from scrimp.train_step.interception._keyed_dropout import RowDropout
from scrimp.train_step.offloading._shelf import Shelf
from scrimp.train_step.restoring._generators import Generators
from scrimp.train_step.restoring._model_state import ModelState

_LONGEST_MESSAGE = 200  # characters of another's error, quoted inside one of ours


class PassContext(NamedTuple):
    """What the pieces of one pass share. One that `measures` runs only its costliest piece."""

    device: torch.device
    keyed: RowDropout
    generators: Generators
    shelf: Shelf
    measures: bool


class Autocast(NamedTuple):
    """The settings of autocast at some moment."""

    kind: str
    dtype: torch.dtype
    enabled: bool

    @staticmethod
    def now(device: torch.device) -> "Autocast":
        kind = device.type
        return Autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    def again(self) -> torch.autocast:
        # A cached weight would belong to the graph of an earlier piece, or to none.
        return torch.autocast(*self, cache_enabled=False)


class Start:
    """A module's state, the random generators and autocast, as a call finds them."""

    def __init__(self, module: nn.Module, context: PassContext) -> None:
        self._module = module
        self._context = context
        self._state = ModelState([module])
        self._random_state = context.generators.state()
        self._autocast = Autocast.now(context.device)

    @contextmanager
    def piece(self) -> Iterator[None]:
        """Go back to the start. The block leaves the state as the whole call would have."""
        self._restore()
        with self._autocast.again(), self._context.shelf.for_a_piece():
            yield

    @contextmanager
    def later(self) -> Iterator[None]:
        """Let pieces run after other code has, and then put the state back as they found it."""
        now = Start(self._module, self._context)
        try:
            yield
        finally:
            now._restore()
            now._state.attributes.shorten_lists()

    def _restore(self) -> None:
        self._state.restore()
        self._context.generators.restore(self._random_state)


def backward(outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """Run backward from those of the outputs that have a graph."""
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad]
    if not pairs:
        return
    # `Tensor.backward` would suspend the pass's modes, which any recomputation has to see again.
    edges = [get_gradient_edge(out) for out, _ in pairs]
    with torch.autocast(outputs[0].device.type, enabled=False):
        torch.autograd.backward(edges, [grad.to(out.dtype) for out, grad in pairs])


@contextmanager
def blaming(signal: type[BaseException], what: str) -> Iterator[None]:
    """Turn an error into `signal`, unless it is one that the whole would have met too."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ScrimpError) or is_out_of_memory(error):
            raise
        raise signal(f"{what} fails ({described(error)})") from error


def described(error: Exception) -> str:
    """Return an error's type and the start of its message, on one line."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_LONGEST_MESSAGE]}"
