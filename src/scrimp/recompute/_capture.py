"""Finding the tensors that a step function closes over."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp.errors import InputError


class Captures(TorchFunctionMode):
    """While active, hands every operation a stand-in for each outside tensor that needs a gradient.

    A step's graph then ends at the stand-ins. So its backward pass neither runs the caller's graph
    nor fires the caller's hooks; the summed gradient reaches the real tensors once, at the end.
    """

    def __init__(self) -> None:
        super().__init__()
        self.originals: list[Tensor] = []
        self.stand_ins: list[Tensor] = []
        self.operations = 0  # in the latest step
        self._places: dict[int, int] = {}
        # Ids are enough: an outside tensor is older than the step, so it cannot share one.
        self._own: set[int] = set()

    def begin_step(self, inputs: Iterable[Tensor]) -> None:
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
        """What the step should use in place of `value`."""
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
        """A custom `autograd.Function` is given the original itself, not its stand-in.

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
