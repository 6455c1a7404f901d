"""What a trace does when Python asks for a tensor's values, or calls torch in a special way."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from scrimp.recompute._writes import assigns_data
from scrimp.train_step.interception._callers import is_a_library, is_from_a_library, users_place
from scrimp.train_step.interception._calls import READS
from scrimp.train_step.interception._recurrent import RNNS
from scrimp.train_step.tracing import _rewrites
from scrimp.train_step.tracing._dependence import Along, Crossed, Dependence, Summed
from scrimp.train_step.tracing._facts import Facts, Findings
from scrimp.train_step.tracing._ghosts import Ghost, ghost_like
from scrimp.train_step.tracing._operation import Operation
from scrimp.utils._pytree import tensors_in

_STAND_INS: dict[Any, Callable[..., Any]] = {
    **{function: _rewrites.recurrent for function in RNNS},  # noqa: C420
    torch.bilinear: _rewrites.bilinear,
    F.ctc_loss: _rewrites.ctc_loss,
    F.embedding_bag: _rewrites.embedding_bag,
}
# A guard against these is taken not to fire. If it does, the update is skipped in any case.
_FINITE = {"isnan": False, "isinf": False, "isfinite": True}
_MOST_READ = 2**20  # elements; made-up values are real memory, and a trace must stay small
_DEVICE = torch._C.TensorBase.device  # a mode sees `x.device` as a call of a method of this


class Reads(TorchFunctionMode):
    """A torch function mode that makes values up where a ghost has none.

    What several rows give is `guess`. Two traces with different guesses agree only if nothing that
    reaches the loss depends on it.

    Attributes:
        has_python_data: Whether Python holds any of the rows' values.
        guesses: How often the user's code was given `guess`.
        places: Where that code called torch, which shows its branches.
        last_guess: The line and the value of a made-up truth, if the pass has got no further.
        has_read_arrays: Whether that code has taken more than single numbers.
    """

    def __init__(
        self,
        facts: Facts,
        findings: Findings,
        device: torch.device,
        guess: float,
        *,
        has_python_data: bool,
    ) -> None:
        super().__init__()
        self._facts = facts
        self._findings = findings
        self._device = device
        self._guess = guess
        self._gradients: dict[Any, Tensor] = {}  # for each of the user's autograd Functions
        self.has_python_data = has_python_data
        self.guesses = 0
        self.last_guess: tuple[Hashable, bool] | None = None
        self.has_read_arrays = False
        self.places: set[Hashable] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        x = args[0] if args else None
        self._note_place(name)
        if func in _STAND_INS:
            result = _STAND_INS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        for each in args:
            if isinstance(each, Ghost) and isinstance(each.grad_fn, BackwardCFunction):
                self._note_function(each)
        if not isinstance(x, Tensor) or x.layout != torch.strided:
            return func(*args, **kwargs)
        if assigns_data(func) and not all(self._facts.of(each).has_values for each in args):
            return self._assign(*args)
        if name in READS:
            return self._values(func, args, kwargs)
        if name in _FINITE and not self._facts.of(x).has_values:
            return torch.full((), _FINITE[name], device=x.device).expand(x.shape)
        if name == "register_hook":
            self._try_hook(x, *args[1:], **kwargs)
        if isinstance(x, nn.Parameter) and getattr(func, "__self__", None) is _DEVICE:
            return self._device  # an offloaded weight is on the host
        return func(*args, **kwargs)

    @contextmanager
    def places_into(self, places: set[Hashable]) -> Iterator[None]:
        """Note places there instead, inside the context."""
        before = self.places
        self.places = places
        try:
            yield
        finally:
            self.places = before

    def scalar(self, op: Operation) -> Any:
        """Answer `item`, `bool` and their like."""
        x = op["self"]
        found = next(filter(None, map(op.dependence, op.operands)), None)
        self._note_read(x, found)
        if all(map(op.has_values, op.operands)):
            return op.func(*op.operands)
        value = self._made_up(x, found)
        if op.name == "equal":
            return bool(value)
        return value

    def follow_backward(self) -> None:
        """Run the backward passes that the user wrote. They could mix the rows' gradients."""
        for node, gradient in list(self._gradients.items()):
            with torch.no_grad():
                results = tensors_in(node.apply(gradient))
            for found in map(self._facts.dependence, results):
                if isinstance(found, Crossed):
                    self._findings.note_doubt(f"its rows meet in {node.name()}")

    def _note_place(self, name: str) -> None:
        place = users_place()
        # Which calls a library makes for a line may depend on the rows, as with a skipped mask.
        call = None if is_from_a_library() else name
        self.places.add((place, call))
        has_moved_on = self.last_guess is not None and self.last_guess[0] != place
        is_cleaning_up = sys.exc_info()[0] is not None
        if has_moved_on and not is_cleaning_up:
            self.last_guess = None

    def _values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Answer `tolist`, `numpy` and their like."""
        x = args[0]
        found = self._facts.dependence(x)
        self._note_read(x, found)
        if found is not None and x.numel() > 1 and not is_from_a_library():
            self.has_read_arrays = True
        if self._facts.of(x).has_values:
            return func(*args, **kwargs)
        if x.numel() > _MOST_READ:
            raise MemoryError(f"{x.numel():,} values are read into Python")
        dtype = np.float32 if x.dtype == torch.float32 else None
        values = np.full(x.shape, self._made_up(x, found), dtype)
        if func.__name__ == "tolist":
            return values.tolist()
        return values

    def _note_read(self, x: Tensor, found: Dependence) -> None:
        may_be_a_size = not x.is_floating_point() and x.dtype != torch.bool
        if may_be_a_size and isinstance(found, Along | Crossed):
            self._findings.note_size_from_values()
        if found is not None and not is_from_a_library():
            self._findings.note_use_of_values()
            self.has_python_data = True

    def _made_up(self, x: Tensor, found: Dependence) -> float:
        is_a_guess = _is_of_many(found) and not is_from_a_library()
        if is_a_guess:
            self.guesses += 1
        if x.dtype == torch.bool:
            return self._made_up_truth(x, is_a_guess=is_a_guess)
        if not _is_of_many(found):
            return 1.0 if x.is_floating_point() else 1
        # Each is a little different, or the quotient of two would be the same in every trace.
        if x.is_floating_point():
            return self._guess + self.guesses % 7 / 1000
        return len(self._facts.rows) + self.guesses

    def _made_up_truth(self, x: Tensor, *, is_a_guess: bool) -> bool:
        """The two guesses lie on either side of 1, so that their traces take different branches."""
        usual = self._guess > 1 if is_a_guess else self._facts.of(x).is_likely_true
        place = users_place()
        truth = self._facts.checks.get(place, usual)
        self.last_guess = (place, truth)
        return truth

    def _assign(self, target: Tensor, value: Tensor) -> None:
        """Stand in for `target.data = value`. A real tensor must never get a ghost's memory."""
        found = self._facts.dependence(value)
        if target.shape != value.shape and found is not None:
            found = Crossed("in a new shape")
        self._facts.write(target, found)
        fact = self._facts.of(target)
        fact.lose_values()
        if self._facts.of(value).is_from_weights:
            fact.note_weights()

    def _note_function(self, result: Ghost) -> None:
        """Keep a gradient for `follow_backward`, if this comes from a Function of the user's."""
        node: Any = result.grad_fn
        if node in self._gradients or is_a_library(node._forward_cls.__module__):
            return
        takes_one_gradient = len(node._input_metadata) == 1
        if takes_one_gradient and isinstance(self._facts.dependence(result), Along):
            self._gradients[node] = self._gradient_of(result)

    def _try_hook(self, x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
        """A split gives a hook the gradient of a sum, where the whole batch gives the mean's."""
        if self._facts.dependence(x) is not None and not is_from_a_library():
            gradient = self._gradient_of(x)
            with self:
                changed = hook(gradient)
            if changed is not None and changed is not gradient:
                self._findings.note_doubt("a hook changes the gradient of its activations")

    def _gradient_of(self, x: Tensor) -> Tensor:
        gradient = ghost_like(x, x.device)
        self._facts.write(gradient, self._facts.dependence(x))
        self._facts.of(gradient).note_weights()
        return gradient


def _is_of_many(found: Dependence) -> bool:
    """Return whether several rows give this."""
    if isinstance(found, Along | Summed):
        return len(found.rows) > 1
    return isinstance(found, Crossed)
