"""Running a causal Transformer a chunk of positions at a time, forward and backward.

Forward stores each chunk's keys and values, and saves nothing else. Backward goes from the last
chunk to the first, and runs each again. It finds its keys' gradients from the later chunks stored.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scrimp.memory._profiles import PROFILES
from scrimp.train_step._head_loss import IGNORE_INDEX
from scrimp.train_step._pieces import Pieces, WholeRows
from scrimp.train_step._replaying import PassContext, Start, backward, blaming
from scrimp.train_step.interception._windows import Window
from scrimp.train_step.long_rows._history import History
from scrimp.train_step.long_rows._inputs import Inputs, Run, runs_of
from scrimp.train_step.long_rows._masks import Chunk
from scrimp.train_step.long_rows._transformers import Transformer
from scrimp.train_step.restoring._hooks import has_users_forward_hooks
from scrimp.utils._context import setting
from scrimp.utils._patching import replaced
from scrimp.utils._pytree import map_tensors, tensors_in

HiddenStates = Callable[[dict[str, Any]], Tensor]  # of a model, given its arguments
HeadLoss = Callable[[Tensor, Tensor], Tensor]  # summed, given hidden states and their targets

LONG_ROWS: ContextVar["LongRows | None"] = ContextVar("long_rows", default=None)
_BLIND = (
    "its eager attention lets padding that sees no token attend to the whole row, and the loss may "
    'use that; load the model with attn_implementation="sdpa"'
)


def key_block(size: int, device: torch.device) -> int:
    """Return how many keys to take at once. Their scores must not outgrow a chunk's own needs."""
    return min(2 * size, PROFILES[device.type].key_block)


class LongRows:
    """Makes a Transformer take its rows in chunks, for the length of one pass.

    Attributes:
        has_chunked: Whether any call of the backbone has gone in chunks.
        has_loss: Whether the loss has been computed, so that backward is the pass's own.
    """

    def __init__(self, transformer: Transformer, pieces: Pieces, context: PassContext) -> None:
        self._transformer = transformer
        self._pieces = pieces
        self._context = context
        self._forward = transformer.backbone.forward
        self.has_chunked = False
        self.has_loss = False

    @contextmanager
    def applied(self) -> Iterator["LongRows"]:
        """Inside the context, any call of the backbone goes in chunks, and joins their outputs."""
        backbone = self._transformer.backbone
        with replaced(backbone, "forward", self._joined), setting(LONG_ROWS, self):
            yield self

    def summed_loss(
        self, given: Mapping[str, Any], targets: Tensor, hidden_of: HiddenStates, loss_of: HeadLoss
    ) -> Tensor:
        """Return a loss with a term for each position, and never hold all their hidden states.

        If it requires a gradient, it has its value only after backward.
        """
        inputs = Inputs(given)
        is_for_the_backbone = inputs.embeddings is not None and inputs.embeddings.requires_grad
        if inputs.length <= self._pieces.positions or is_for_the_backbone:
            return loss_of(hidden_of(dict(given)), targets)
        call = _Call(self._transformer, inputs, self._pieces, self._context)
        summing = _Summing(call, targets, hidden_of, loss_of)
        if not torch.is_grad_enabled():
            return summing.total(None)
        return _DeferredSum.apply(summing, _anchor(targets.device))  # type: ignore[no-any-return, no-untyped-call]

    def _joined(self, *args: Any, **kwargs: Any) -> Any:
        if self._transformer.is_on_a_chunk:
            return self._forward(*args, **kwargs)
        inputs = Inputs(self._transformer.named(args, kwargs))
        if inputs.length <= self._pieces.positions:
            return self._forward(*args, **kwargs)
        backbone = self._transformer.backbone
        inner = (module for module in backbone.modules() if module is not backbone)
        if any(map(has_users_forward_hooks, inner)):
            raise WholeRows("a hook on one of its layers would see only a chunk at a time")
        self.has_chunked = True
        call = _Call(self._transformer, inputs, self._pieces, self._context)
        joining = _Joining(call, self._forward, lambda: self.has_loss)
        if not torch.is_grad_enabled():
            return joining.arranged(joining.forward(trains=False))
        anchor = _anchor(self._context.device)
        wholes = _Joined.apply(joining, anchor, inputs.embeddings, *inputs.tensors())  # type: ignore[no-untyped-call]
        return joining.arranged(wholes)


class _Piece(NamedTuple):
    row: int
    positions: range
    history: History | None


class _Call:
    """One call of the Transformer, and the way into each of its chunks."""

    def __init__(
        self, transformer: Transformer, inputs: Inputs, pieces: Pieces, context: PassContext
    ) -> None:
        inputs.check()
        self.transformer = transformer
        self.inputs = inputs
        self.context = context
        self.start = Start(transformer.model, context)
        self._pieces = pieces
        self._last_position = inputs.last_position()

    def runs(self, *, trains: bool, are_kept: bool) -> Iterator[list[_Piece]]:
        """Yield the pieces that share each history. If they `are_kept`, all are held at once."""
        if self.context.measures:
            yield [self._costliest(trains=trains, are_kept=are_kept)]
            return
        for row in range(self.inputs.height):
            for run in runs_of(self.inputs.example_lengths(row), self._pieces.positions):
                history = self._history(run, trains=trains)
                yield [_Piece(row, positions, history) for positions in run]
                del history

    @contextmanager
    def inside(self, piece: _Piece) -> Iterator[tuple[dict[str, Any], Chunk]]:
        """Yield the arguments for the model's call on a piece, which is made inside the block."""
        inputs = self.inputs
        context = self.context
        rows = range(piece.row, piece.row + 1)
        chunk = Chunk(
            piece.positions,
            piece.history,
            key_block(self._pieces.positions, context.device),
            self._last_position,
            inputs.packing(piece.row),
            context.keyed,
            context.measures,
        )
        with (
            self.start.piece(),
            context.keyed.within(Window(rows, inputs.height, piece.positions, inputs.length)),
            self.transformer.on(chunk) as added,
            blaming(WholeRows, "a pass over some of its positions"),
        ):
            yield inputs.of(rows, piece.positions) | added, chunk

    def check_sight(self, chunk: Chunk, is_used: Tensor | bool) -> None:
        """Refuse a position that matters and sees no key, unless the model gives it zeros too."""
        if not self.transformer.is_eager or chunk.measures or not chunk.blind:
            return
        if (torch.stack(chunk.blind) & is_used).any():
            raise WholeRows(_BLIND)

    def _history(self, run: Run, *, trains: bool) -> History | None:
        if len(run) == 1:
            return None
        span = range(run[0].start, run[-1].stop)
        if 0 < self._pieces.longest < len(span):
            raise WholeRows("the model is given longer examples than the batch shows")
        return History(self.context.shelf, span, trains=trains)

    def _costliest(self, *, trains: bool, are_kept: bool) -> _Piece:
        """Return the last chunk of the longest example that a row of this shape may have."""
        size = self._pieces.positions
        length = self.inputs.length
        longest = min(length, self._pieces.longest or length)
        if longest <= size:
            return _Piece(0, range(size), None)
        end = length if are_kept else longest
        history = History(self.context.shelf, range(end), trains=trains)
        return _Piece(0, range(end - size, end), history)


class _Summing(NamedTuple):
    """A call whose loss is taken chunk by chunk."""

    call: _Call
    targets: Tensor
    hidden_of: HiddenStates
    loss_of: HeadLoss

    def total(self, scale: Tensor | None) -> Tensor:
        """Return the loss. With a `scale`, also add that multiple of its gradient."""
        total = torch.zeros((), dtype=torch.float64, device=self.targets.device)
        for run in self.call.runs(trains=scale is not None, are_kept=False):
            if scale is not None:
                self._store_keys(run[:-1])
                run.reverse()
            while run:  # so that a history is freed before the next is made
                total += self._loss(run.pop(0), scale)
        return total

    @torch.no_grad()
    def _store_keys(self, pieces: list[_Piece]) -> None:
        for piece in pieces:
            with self.call.inside(piece) as (inputs, _):
                self.hidden_of(inputs)

    def _loss(self, piece: _Piece, scale: Tensor | None) -> Tensor:
        targets = _part(self.targets, 1, piece, self.call.inputs.length)
        with torch.set_grad_enabled(scale is not None), self.call.inside(piece) as (inputs, chunk):
            loss = self.loss_of(self.hidden_of(inputs), targets)
            self.call.check_sight(chunk, targets != IGNORE_INDEX)
            if scale is not None:
                backward([loss], [scale])
        return loss.detach()


class _DeferredSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, summing: _Summing, anchor: Tensor) -> Tensor:
        value = anchor.new_zeros((), dtype=torch.float64)
        ctx.summing = summing
        ctx.value = value.data
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[None, None]:
        ctx.value.copy_(ctx.summing.total(scale))
        return None, None


class _Joining:
    """A call of the backbone whose outputs are put together, for any loss."""

    def __init__(
        self, call: _Call, forward: Callable[..., Any], has_loss: Callable[[], bool]
    ) -> None:
        self.has_loss = has_loss
        self._call = call
        self._forward = forward
        self._form: Any = None  # of a chunk's output
        self._dims: list[int] = []  # of the positions, in each of its tensors
        self._pieces: list[_Piece] = []
        self._other_rows: list[list[Tensor]] = []

    def forward(self, *, trains: bool) -> list[Tensor]:
        call = self._call
        wholes: list[Tensor] = []
        for run in call.runs(trains=trains, are_kept=trains):
            for piece in run:
                with call.inside(piece) as (inputs, chunk):
                    parts = self._outputs(inputs)
                    call.check_sight(chunk, is_used=True)
                    wholes = wholes or self._empty_wholes(parts, len(piece.positions))
                    for place, part in zip(self._parts(wholes, piece), parts, strict=True):
                        place.copy_(part)
            if trains:
                self._pieces += run
        history = self._pieces[0].history if self._pieces else None
        if call.context.measures and history:
            self._other_rows = [history.room_for_another() for _ in range(call.inputs.height - 1)]
        return wholes

    def backward(self, grads: tuple[Tensor | None, ...]) -> Tensor | None:
        """Add the weights' gradients, and return that of the embeddings that were given."""
        call = self._call
        embeddings = call.inputs.embeddings
        wants_grad = embeddings is not None and embeddings.requires_grad
        embeddings_grad = torch.zeros_like(embeddings) if wants_grad else None  # type: ignore[arg-type]
        used = [index for index, grad in enumerate(grads) if grad is not None]
        with call.start.later(), torch.enable_grad():
            while self._pieces:
                piece = self._pieces.pop()
                with call.inside(piece) as (inputs, _):
                    if embeddings is not None:
                        leaf = inputs["inputs_embeds"].detach().requires_grad_(wants_grad)
                        inputs["inputs_embeds"] = leaf
                    outputs = self._outputs(inputs)
                    parts = self._parts(grads, piece)
                    backward([outputs[i] for i in used], [parts[i] for i in used])
                if embeddings_grad is not None and leaf.grad is not None:
                    _part(embeddings_grad, 1, piece, call.inputs.length).copy_(leaf.grad)
        self._other_rows.clear()
        return embeddings_grad

    def arranged(self, wholes: Any) -> Any:
        """Return the joined tensors as the model would have."""
        remaining = iter(wholes)
        return map_tensors(self._form, lambda _: next(remaining))

    def _outputs(self, inputs: dict[str, Any]) -> list[Tensor]:
        output = _without(self._forward(**inputs), inputs[self._call.transformer.cache_name])
        self._form = map_tensors(output, lambda _: _NO_TENSOR)
        return tensors_in(output)

    def _empty_wholes(self, parts: list[Tensor], size: int) -> list[Tensor]:
        """A mixture of experts gives its routers' logits with the rows and positions flattened."""
        inputs = self._call.inputs
        wholes = []
        for part in parts:
            if part.dim() > 2 and part.shape[:2] == (1, size):
                self._dims.append(1)
                wholes.append(part.new_zeros(inputs.height, inputs.length, *part.shape[2:]))
            elif part.dim() == 2 and len(part) == size:
                self._dims.append(0)
                wholes.append(part.new_zeros(inputs.height * inputs.length, part.shape[1]))
            else:
                raise WholeRows("one of its outputs belongs to no position")
        return wholes

    def _parts(self, wholes: Any, piece: _Piece) -> list[Any]:
        length = self._call.inputs.length
        pairs = zip(wholes, self._dims, strict=True)
        return [None if each is None else _part(each, dim, piece, length) for each, dim in pairs]


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joining: _Joining, *sources: Tensor | None) -> tuple[Tensor, ...]:
        ctx.joining = joining
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*sources)  # so that autograd notices if they change
        return tuple(joining.forward(trains=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        joining = vars(ctx).pop("joining", None)
        if joining is None:
            raise WholeRows("its loss runs backward more than once")
        if not joining.has_loss():  # the chunks would add to the weights' gradients
            raise WholeRows("its loss asks autograd for a gradient")
        with blaming(WholeRows, "reading its inputs again"):
            _, _, *others = ctx.saved_tensors
        return None, None, joining.backward(grads), *[None] * len(others)


_NO_TENSOR = torch.empty(0, device="cpu")


def _part(whole: Tensor, dim: int, piece: _Piece, length: int) -> Tensor:
    """Return a view of a piece of a tensor whose positions are along `dim`."""
    if dim == 0:
        return whole.narrow(0, piece.row * length + piece.positions.start, len(piece.positions))
    return whole[piece.row : piece.row + 1, piece.positions.start : piece.positions.stop]


def _without(output: Any, cache: object) -> Any:
    """Take the cache out of a model's output, which is a tuple or has a field for each item."""
    if isinstance(output, tuple):
        return tuple(item for item in output if item is not cache)
    return type(output)(**{name: item for name, item in output.items() if item is not cache})


def _anchor(device: torch.device) -> Tensor:
    """Return an input that makes autograd call a Function's backward, for the weights' sake."""
    return torch.empty(0, device=device, requires_grad=True)
