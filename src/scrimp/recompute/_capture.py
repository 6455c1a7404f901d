"""Finding the tensors that a step function closes over."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scrimp.errors import InputError
from scrimp.memory._devices import get_device
from scrimp.recompute._effects import Effects
from scrimp.recompute._writes import written_by

_RNNS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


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
        self._places: dict[int, int] = {}  # in those two lists, by the original's id
        # Ids of the step's own tensors. A captured tensor predates them, so its id cannot clash.
        self._own: set[int] = set()
        self.effects = Effects()
        self._outside: dict[object, Tensor] = {}  # the step's other tensors, by their storages

    def begin_step(self, inputs: Iterable[Tensor]) -> None:
        """Start a new step, whose `inputs` do not count as captured."""
        self._own = set(map(id, inputs))
        self._outside = {}
        self.operations = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        named = {name: self.inside(value) for name, value in (kwargs or {}).items()}
        args = self.inside(args)
        for target in written_by(func, args, named):
            outside = self._outside.get(target.untyped_storage())
            if outside is not None:
                self.effects.before_writing(outside)
        if func in _RNNS and args[0].is_cuda:
            _reseed_cudnn(args)
        result = func(*args, **named)
        results = result if isinstance(result, tuple | list) else (result,)
        for value in results:
            if isinstance(value, Tensor):
                self._own.add(id(value))
                self.operations += 1
        return result

    def inside(self, value: Any) -> Any:
        """Return `value` with each captured tensor replaced by its stand-in."""
        if type(value) in (tuple, list):
            return type(value)(map(self.inside, value))
        if not isinstance(value, Tensor) or id(value) in self._own:
            return value
        if not value.requires_grad:
            if value.layout == torch.strided:
                self._outside.setdefault(value.untyped_storage(), value)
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
        for node in _graph_behind(bypassed):
            made_another = node is not bypassed.grad_fn and node in nodes
            is_anothers_leaf = id(getattr(node, "variable", None)) in leaves
            if made_another or is_anothers_leaf:
                raise InputError(
                    "The step function gives a custom autograd.Function a tensor that was computed "
                    "from another one it closes over. Compute that tensor inside the step."
                )


def _graph_behind(tensor: Tensor) -> Iterator[Any]:
    """Yield each autograd node that the tensor's gradient passes through, once."""
    pending = [tensor.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        pending += [parent for parent, _ in node.next_functions]


def _reseed_cudnn(args: tuple[Any, ...]) -> None:
    """Make an RNN's dropout follow from torch's generator, whose state a recomputation restores.

    cuDNN keeps a state of its own, which torch seeds anew only after its generator has been set.
    """
    rate = next(value for value in args if isinstance(value, float))
    if rate:
        device = get_device(args[0].device)
        device.set_random_state(device.random_state())
