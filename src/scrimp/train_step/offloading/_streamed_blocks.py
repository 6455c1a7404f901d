"""Checkpointed blocks that offload their input, and take a batch a chunk of rows at a time.

All the chunks go through one block before the next block starts, so its weights are read once.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from scrimp.distributed._launch import even_split
from scrimp.memory._sizes import KIB
from scrimp.train_step._blocks import checkpointed
from scrimp.train_step._replaying import PassContext
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.restoring._model_state import ModelState
from scrimp.utils._pytree import map_tensors, tensors_in

_SMALLEST_INPUT = 64 * KIB  # that is worth a write


class CannotChunk(BaseException):
    """A signal that the blocks must see a whole micro-batch. No model catches a `BaseException`."""


class StreamedBlocks:
    """The caller of the checkpointed blocks in one pass over `rows` rows.

    `rowless` collects, over all passes, the blocks' arguments whose first dimension is not rows.
    """

    def __init__(
        self,
        stream: Stream,
        rows: int,
        chunks: int,
        rowless: set[object],
        context: PassContext,
    ) -> None:
        self._generators = context.generators
        self._shelf = context.shelf
        self._stream = stream
        self._rows = rows
        self._keyed = context.keyed
        self._rowless = rowless
        self._sizes = even_split(rows, min(rows, chunks))
        self._last_saved: Callable[[], Tensor | None] = lambda: None

    def __call__(
        self, modules: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        first = next((key for key, value in given.items() if isinstance(value, Tensor)), None)
        if not torch.is_grad_enabled() or first is None:
            return checkpointed(self._generators, modules, forward, *args, **kwargs)
        with_rows = self._with_rows(type(modules[0]), given)
        call = partial(self._chunk, modules, forward, first, *self._saved(given[first]))
        if len(self._sizes) == 1 or id(given[first]) not in with_rows:
            return call(given, None)

        chunks = {key: tensor.split_with_sizes(self._sizes) for key, tensor in with_rows.items()}
        model_state = ModelState(modules)
        random_state = self._generators.state()
        outputs = []
        for index, bounds in enumerate(pairwise(accumulate(self._sizes, initial=0))):
            if index:  # each chunk starts as the whole would have
                model_state.restore()
                self._generators.restore(random_state)
            own = {key: parts[index] for key, parts in chunks.items()}
            outputs.append(call(map_tensors(given, partial(_swapped, own)), slice(*bounds)))
        return self._joined(outputs, {id(chunks[key][0]): with_rows[key] for key in chunks})

    def _with_rows(self, kind: type, given: dict[Any, Any]) -> dict[int, Tensor]:
        """Return the arguments' tensors that have a first dimension of rows, by their ids."""
        found = {}
        for name, value in given.items():
            for index, tensor in enumerate(tensors_in(value)):
                key = kind, name, index, tensor.dim()
                height = _height(tensor)
                if height not in (1, self._rows):  # so in another pass it is a coincidence
                    self._rowless.add(key)
                elif height == self._rows and key not in self._rowless:
                    found[id(tensor)] = tensor
        return found

    def _saved(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Offload a block's input if it has to go. Return it, and the one that is needed next."""
        is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
        if not is_plain or x.nbytes < _SMALLEST_INPUT or not x.is_contiguous():
            return None, None
        if self._shelf.keeps_input(x.nbytes):
            return None, None
        if self._stream.measures:
            return torch.empty((), dtype=x.dtype, device="cpu").expand(x.shape), None
        earlier = self._last_saved()
        saved = self._stream.offloader.empty(x.shape, x.dtype)
        self._stream.store.write(saved, x.detach())
        self._last_saved = weakref.ref(saved)  # so that each piece of a call frees its own
        return saved, earlier

    def _chunk(
        self,
        modules: list[nn.Module],
        forward: Callable[..., Any],
        first: int | str,
        saved: Tensor | None,
        earlier: Tensor | None,
        given: dict[Any, Any],
        span: slice | None,
    ) -> Any:
        """Run the block on `given`. If its input is `saved`, the graph does not keep it alive."""
        keyed = self._keyed
        stream = self._stream
        wants_grad = given[first].requires_grad
        is_first_chunk = span is None or span.start == 0
        fresh = []  # holds the input only until the forward pass takes it
        if saved is not None:
            fresh.append(given[first])
            given = given | {first: given[first].new_empty(0)}
        names = list(given)
        tape = stream.products.new_tape()

        def run(*values: Any) -> Any:
            named = dict(zip(names, values, strict=True))
            if fresh:
                named[first] = fresh.pop()
            elif saved is not None:
                if earlier is not None and is_first_chunk:
                    stream.store.read_ahead(earlier)
                pending = stream.start_reading(saved[span] if span else saved)
                named[first] = pending().requires_grad_(wants_grad)
            args = [named.pop(name) for name in names if isinstance(name, int)]
            with keyed.narrowed(span) if span else nullcontext(), stream.products.running(tape):
                return forward(*args, **named)

        return checkpointed(self._generators, modules, run, *given.values())

    def _joined(self, outputs: list[Any], inputs: dict[int, Tensor]) -> Any:
        """Join the chunks' outputs. `inputs` are the whole arguments, by their first chunks."""

        def join(parts: tuple[Tensor, ...]) -> Tensor:
            if id(parts[0]) in inputs:  # handed on unchanged, as T5's position bias is
                return inputs[id(parts[0])]
            heights = list(map(_height, parts))
            if all(part is parts[0] for part in parts):
                return parts[0]
            if heights == list(self._sizes):
                return torch.cat(parts)
            if set(heights) == {1} and parts[0].dim() > 2:  # one for all rows
                return parts[0]
            raise CannotChunk

        results = map(join, zip(*map(tensors_in, outputs), strict=True))
        return map_tensors(outputs[0], lambda _: next(results))


def _height(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.dim() else 0


def _swapped(others: dict[int, Tensor], tensor: Tensor) -> Tensor:
    return others.get(id(tensor), tensor)
