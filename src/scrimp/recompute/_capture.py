"""Finding the tensors that a step function closes over."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp.errors import InputError


class Captures(TorchFunctionMode):
    """A mode that replaces each captured tensor that needs a gradient with a detached stand-in.

    A captured tensor is one that the step function closes over. A step's graph ends at the
    stand-ins, so its backward pass neither runs the caller's graph nor fires the caller's hooks.
    The summed gradient reaches the original tensors once, at the end.
    """

    def __init__(self) -> None:
        super().__init__()
        self.originals: list[Tensor] = []
        self.stand_ins: list[Tensor] = []
        self.operations = 0  # how many tensors the latest step's operations returned
        self._places: dict[int, int] = {}
        # Ids of the step's own tensors. A captured tensor predates them, so its id cannot clash.
        self._own: set[int] = set()

    def begin_step(self, inputs: Iterable[Tensor]) -> None:
        """Start a new step, whose `inputs` do not count as captured."""
        self._own = set(map(id, inputs))
        self.operations = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        named = {name: self.inside(value) for name, value in (kwargs or {}).items()}
        result = func(*map(self.inside, args), **named)
        for value in result if isinstance(result, tuple | list) else (result,):
            if isinstance(value, Tensor):
                self._own.add(id(value))
                self.operations += 1
        return result

    def inside(self, value: Any) -> Any:
        """Return `value` with each captured tensor replaced by its stand-in."""
        if type(value) in (tuple, list):
            return type(value)(map(self.inside, value))
        if not isinstance(value, Tensor) or id(value) in self._own or not value.requires_grad:
            return value
        if id(value) not in self._places:
            self._places[id(value)] = len(self.originals)
            self.originals.append(value)
            self.stand_ins.append(value.detach().requires_grad_())
        return self.stand_ins[self._places[id(value)]]

    def refuse_double_counting(self, bypassed: Tensor) -> None:
        """Raise `InputError` if `bypassed` was computed from another captured tensor.

        A custom `autograd.Function` receives the original tensor, `bypassed`, not its stand-in.
        That is harmless unless the original was computed from another captured tensor, whose
        gradient would then count that path twice.
        """
        others = [tensor for tensor in self.originals if tensor is not bypassed]
        nodes = {tensor.grad_fn for tensor in others} - {None}
        leaves = set(map(id, others))
        pending, seen = [bypassed.grad_fn], set()
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            earlier = node is not bypassed.grad_fn and node in nodes
            if earlier or id(getattr(node, "variable", None)) in leaves:
                raise InputError(
                    "The step function gives a custom autograd.Function a tensor that was computed "
                    "from another one it closes over. Compute that tensor inside the step."
                )
            pending += [parent for parent, _ in node.next_functions]
