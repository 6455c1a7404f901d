"""Putting off a module's call until the loss needs values from several rows at once.

The call returns placeholders, which have a shape and a place in the graph, and no values. A step of
the loss that treats each row by itself gives another. So what is computed for all the rows in the
end is small, such as pooled vectors or log-probabilities. An output that it ignores is never kept.
"""

import gc
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from scrimp.memory._sizes import MIB
from scrimp.memory._tracking import storages
from scrimp.recompute._writes import written_by
from scrimp.train_step._pieces import Pieces, WholeCalls
from scrimp.train_step._replaying import PassContext
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.caching._call import CachedCall, Node, Outcome
from scrimp.train_step.caching._row_wise import as_row_wise, from_its_terms
from scrimp.utils._patching import replaced
from scrimp.utils._pytree import map_tensors, tensors_in

_MOST_FORWARDS = 3  # of one call for values; the last of them computes all that is left
_SMALL = MIB  # such a result is computed along with any other, in case it is wanted next
# Calls that read only a tensor's shape, type or place in the graph.
_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "__hash__"}
_METADATA |= {"dtype", "element_size", "is_floating_point", "is_complex", "layout", "is_nested"}
_METADATA |= {"device", "is_cuda", "is_cpu", "requires_grad", "grad_fn", "is_leaf"}
_METADATA |= {"new_zeros", "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like"}
_LIKE_THE_SECOND = {"expand_as", "type_as", "view_as", "reshape_as", "to"}


class _Pending(NamedTuple):
    """What a placeholder stands for. Backward reaches the call through its `token`."""

    placeholder: "weakref.ref[Tensor]"
    call: CachedCall
    token: Tensor | None
    node: Node
    first: Tensor  # the values of its first part


class GradientCache(TorchFunctionMode):
    """A torch function mode that runs the calls of some modules in parts, for one pass."""

    def __init__(self, pieces: Pieces, context: PassContext) -> None:
        super().__init__()
        self._pieces = pieces
        self._context = context
        self._pending: dict[int, _Pending] = {}  # by the placeholder's id
        self._calls: weakref.WeakSet[CachedCall] = weakref.WeakSet()
        self._is_inside = False  # a call, or this mode's own work
        self._defers = True

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self._pieces.cached:
                forward = partial(self._call, block.module, block.module.forward)
                stack.enter_context(replaced(block.module, "forward", forward))
            with self:
                yield
                self._fill_those_that_were_kept()

    def end_forward(self, result: object) -> None:
        """Give the loss's result its values. From now on, any use of a placeholder gets them."""
        self._defers = False
        self._fill(tensors_in(result))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_inside or not self._calls:
            return func(*args, **kwargs)
        if func is torch.autograd.grad or func is Tensor.backward:
            raise WholeCalls("its loss asks autograd for gradients")
        placeholders = self._among((*args, *kwargs.values()))
        if placeholders and not self._needs_no_values(func, args):
            deferred = self._deferred(func, args, kwargs, placeholders)
            if deferred is not None:
                return deferred
            self._fill(placeholders)
        self._check_writes(written_by(func, args, kwargs))
        return func(*args, **kwargs)

    def _call(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        given = tensors_in([args, kwargs])
        if self._is_inside or not any(tensor.dim() for tensor in given):
            return forward(*args, **kwargs)
        self._fill(given)
        # The caller may change its dicts and lists before the later parts run.
        inputs = RowBatch(map_tensors([args, kwargs], lambda tensor: tensor))
        if inputs.count < 2 or inputs.unsplittable:
            return forward(*args, **kwargs)
        call = CachedCall(module, forward, inputs, self._context)
        self._calls.add(call)
        with self._inside():
            outcome = self._outcome(call, module)
        pairs = zip(
            (*args, *kwargs.values()), (*outcome.args, *outcome.kwargs.values()), strict=True
        )
        for own, changed in pairs:
            if isinstance(own, MutableMapping):
                own.update(changed)
        return outcome.result

    def _outcome(self, call: CachedCall, module: nn.Module) -> Outcome:
        """Return the call's outcome, with placeholders for all that is not just an input."""
        first, wholes = call.first_part(self._pieces.rows)
        sources = call.sources()
        is_trained = any(weight.requires_grad for weight in module.parameters())
        token = None
        if torch.is_grad_enabled() and (is_trained or sources):
            anchor = torch.empty(0, device=self._context.device, requires_grad=True)
            token = _RunAgain.apply(self, call, anchor, *sources)  # type: ignore[no-untyped-call]
        made: dict[int, Tensor] = {}  # an output may appear twice
        for node, (part, whole) in enumerate(zip(tensors_in(first), wholes, strict=True)):
            if id(part) not in made:
                made[id(part)] = (
                    self._placeholder(call, token, node, part) if whole is None else whole
                )
        outcome: Outcome = map_tensors(first, lambda part: made[id(part)])
        return outcome

    def _deferred(
        self, func: Any, args: Any, kwargs: dict[str, Any], placeholders: list[Tensor]
    ) -> Tensor | None:
        """Add a torch call to the steps of its placeholders' call, if it can be one."""
        operands = [self._pending[id(each)] for each in placeholders]
        call = operands[0].call
        if not self._defers or any(each.call is not call for each in operands):
            return None
        with self:  # which defers the terms
            summed = from_its_terms(func, args, kwargs)
        if summed is not None:
            return summed
        step = as_row_wise(func, args, kwargs, call.rows, lambda each: id(each) in self._pending)
        if step is None:
            return None
        token = next((each.token for each in operands if each.token is not None), None)
        has_weights = any(each.requires_grad for each in tensors_in([args, kwargs]))
        if not torch.is_grad_enabled() or func.__name__ == "detach":
            token = None
        elif token is None and has_weights:  # backward would have no way to them
            return None
        nodes = {id(each.placeholder()): each.node for each in operands}
        node, first = call.add_step(step, nodes, {each.node: each.first for each in operands})
        return self._placeholder(call, token, node, first)

    def _placeholder(
        self, call: CachedCall, token: Tensor | None, node: Node, first: Tensor
    ) -> Tensor:
        # Code that no mode sees then gives NaN, which the check of the numbers notices.
        blank = math.nan if first.is_floating_point() else 0
        placeholder = first.new_full((), blank).expand(call.whole_shape(first)).detach()
        if not first.is_floating_point():
            token = None
        if token is not None:
            placeholder = _CatchGradient.apply(token, call.gradients, node, [placeholder])  # type: ignore[no-untyped-call]
        key = id(placeholder)
        reference = weakref.ref(placeholder, lambda _: self._pending.pop(key, None))
        self._pending[key] = _Pending(reference, call, token, node, first)
        return placeholder

    def _fill(self, tensors: Iterable[Tensor]) -> None:
        """Turn the placeholders among `tensors` into tensors with values."""
        for tensor in tensors:
            if id(tensor) in self._pending:
                with self._inside():
                    self._fill_along_with(tensor)

    def _fill_along_with(self, wanted: Tensor) -> None:
        """Each fill runs the whole call, so it takes in all that costs no more to hold."""
        call = self._pending[id(wanted)].call
        is_the_last = call.forwards == _MOST_FORWARDS - 1
        largest = math.inf if is_the_last else max(_SMALL, wanted.nbytes)
        chosen = {}
        for pending in list(self._pending.values()):
            placeholder = pending.placeholder()
            if pending.call is call and placeholder is not None and placeholder.nbytes <= largest:
                chosen[pending.node] = placeholder
        firsts = {node: self._pending.pop(id(each)).first for node, each in chosen.items()}
        for node, values in call.values(firsts).items():
            chosen[node].data = values

    def _fill_those_that_were_kept(self) -> None:
        """The loss may have stored one, to log it. Others live on only in a cycle."""
        if self._pending:
            gc.collect()
        living = [pending.placeholder() for pending in self._pending.values()]
        self._fill(each for each in living if each is not None)

    def _check_writes(self, targets: list[Tensor]) -> None:
        if not targets:
            return
        needed = [tensor for call in self._calls for tensor in call.needs_again()]
        if set(storages(targets)) & set(storages(needed)):
            raise WholeCalls("its loss changes a tensor that the model has to be given again")

    def _needs_no_values(self, func: Any, args: Any) -> bool:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _LIKE_THE_SECOND:
            return id(args[0]) not in self._pending
        return name in _METADATA

    def _among(self, values: Iterable[Any]) -> list[Tensor]:
        found = []
        for value in values:
            if id(value) in self._pending:
                found.append(value)
            elif isinstance(value, list | tuple):
                found += self._among(value)
        return found

    def _inside(self) -> Any:
        return replaced(self, "_is_inside", True)


@contextmanager
def caching(pieces: Pieces, context: PassContext) -> Iterator[Callable[[object], None]]:
    """Run the calls of the cached modules in parts. Yield what to call with the loss's result."""
    if not pieces.rows:
        yield lambda _: None
        return
    cache = GradientCache(pieces, context)
    with cache.applied():
        yield cache.end_forward


def computed(tensor: Tensor) -> Tensor:
    """Give a placeholder its values now, by a call that cannot be put off."""
    tensor.storage_offset()
    return tensor


class _RunAgain(torch.autograd.Function):
    """Gives a token for a call. Its backward comes after that of all the call's placeholders."""

    @staticmethod
    def forward(
        ctx: Any, cache: GradientCache, call: CachedCall, anchor: Tensor, *sources: Tensor
    ) -> Tensor:
        ctx.cache = cache
        ctx.call = call
        return anchor.new_zeros(())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # The graph outlives backward, and the call's operands need not.
        call = vars(ctx).pop("call")
        with ctx.cache._inside():
            return None, None, None, *call.backward()


class _CatchGradient(torch.autograd.Function):
    """Puts a placeholder into the graph. It comes in a list, so as not to count as an input."""

    @staticmethod
    def forward(
        ctx: Any, token: Tensor, gradients: dict[Node, Tensor], node: Node, made: list[Tensor]
    ) -> Tensor:
        ctx.gradients = gradients
        ctx.node = node
        return made[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.gradients[ctx.node] = grad
        return None, None, None, None
