"""Intercepting a model's torch calls on weights that may be offloaded."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from scrimp.errors import InputError
from scrimp.memory._tracking import storages
from scrimp.sparse._rows import add_rows_
from scrimp.train_step._precision import exact_dtype
from scrimp.train_step.offloading._stream import Stream

# Methods that need no values. Of the properties, only a few do.
_METADATA = {"__hash__", "__len__", "dim", "element_size", "is_complex", "is_contiguous"}
_METADATA |= {"is_floating_point", "ndimension", "nelement", "numel", "register_hook", "size"}
_METADATA |= {"requires_grad_", "storage_offset", "stride"}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real"}
# Calls that can change the weight, or give the model a way to.
_EXPOSING = {"data", "data_ptr", "detach", "untyped_storage", "__setitem__"}
_EXPOSING |= {"__iadd__", "__isub__", "__imul__", "__itruediv__"}
_EMBEDDING_OPTIONS = "max_norm", "scale_grad_by_freq", "sparse"


class StreamedCalls(TorchFunctionMode):
    """A torch function mode that gives each call the weights that it needs, from a stream."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream
        self._data = stream.data

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            raise InputError("a loss that calls torch.autograd.grad needs its weights in memory")
        weights = self._among((*args, *kwargs.values()))
        if not weights:
            return self._call(func, args, kwargs)
        name = getattr(func, "__name__", "")
        is_property = name in ("__get__", "__set__")
        if is_property:  # one that is written in Python is named by its getter
            name = getattr(func.__self__, "fget", func.__self__).__name__
        if name in ("device", "is_cuda", "is_cpu"):
            return getattr(torch.empty(0, device=self._stream.store.device.torch), name)
        if name == "dtype":
            return self._stream.offloader.dtype_of(weights[0])
        if name in _METADATA or (is_property and name not in _VIEW_PROPERTIES | _EXPOSING):
            return func(*args, **kwargs)
        # A loss's own autograd function takes many slices of a weight, and would copy it for each.
        is_usable = all(map(self._stream.is_usable_in_place, weights))
        needs_no_copy = is_usable and not torch.is_grad_enabled()
        if not needs_no_copy and not self._writes_to_a_weight(name, args, kwargs):
            result = self._product_or_lookup(func, args, kwargs)
            if result is not None:
                return result
            copies = {id(weight): _Fetch.apply(weight, self._stream) for weight in weights}  # type: ignore[no-untyped-call]
            given = {key: _swapped(value, copies) for key, value in kwargs.items()}
            result = func(*_swapped(args, copies), **given)
            if not self._may_be_changed(result, list(copies.values())):
                return result
            del result, copies, given
        for weight in weights:
            self._stream.expose(weight)
        return self._call(func, args, kwargs)

    def _writes_to_a_weight(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        written = [kwargs.get("out")]
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place or name in _EXPOSING:
            written += args[:1]
        has_origin = self._stream.offloader.has_origin  # such a weight never changes
        return not all(map(has_origin, self._among(written)))

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._stream.touching([args, kwargs]):
            return func(*args, **kwargs)

    def _among(self, values: Any) -> list[Tensor]:
        found = []
        for value in values:
            if id(value) in self._data:
                found.append(value)
            elif type(value) in (list, tuple):
                found += self._among(value)
        return found

    def _may_be_changed(self, result: Any, copies: list[Tensor]) -> bool:
        """Under `no_grad`, a model may write to a view of a weight. A copy would lose that."""
        if torch.is_grad_enabled() or not self._stream.is_for_training:
            return False
        return any(a is b for a in storages(result) for b in storages(copies))

    def _product_or_lookup(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is F.embedding and id(args[1]) in self._data:
            if not any(kwargs.get(name) for name in _EMBEDDING_OPTIONS):
                return _Lookup.apply(*args, kwargs.get("padding_idx"), self._stream)  # type: ignore[no-untyped-call]
        elif len(args) > 1 and not kwargs:
            if func is F.linear:
                return self._product(*args[:3], flipped=False)
            if func is torch.addmm:
                bias, x, weight = args
                return self._product(x, weight, bias, flipped=True)
        return None

    def _product(self, x: Any, weight: Any, bias: Any = None, *, flipped: bool) -> Any:
        """Return a linear layer's result by `_Linear`, or None if that cannot give it."""
        is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
        if not is_plain or id(weight) not in self._data or weight.dim() != 2:
            return None
        kind = x.device.type
        if torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(kind))
        elif x.dtype != self._stream.offloader.dtype_of(weight):
            return None
        if bias is not None:
            if bias.dim() != 1:
                return None
            bias = bias.to(x.dtype)
        return _Linear.apply(x, weight, bias, flipped, self._stream)  # type: ignore[no-untyped-call]


def _swapped(value: Any, copies: dict[int, Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_swapped(item, copies) for item in value)
    return copies.get(id(value), value)


class _Fetch(torch.autograd.Function):
    """A whole weight's values on the device, for any use."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, stream: Stream) -> Tensor:
        ctx.weight = weight
        ctx.stream = stream
        return stream.whole(weight).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.stream.add_whole(ctx.weight, grad.to_dense())
        return None, None


class _Linear(torch.autograd.Function):
    """`F.linear`, for a weight that is (outputs, inputs) or, if `flipped`, (inputs, outputs)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool, stream: Stream
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        ctx.flipped = flipped
        ctx.stream = stream
        rows = x.reshape(-1, x.shape[-1])
        compute = partial(_times, rows, weight, not flipped, stream, bias)
        out = stream.products.of(rows, weight, compute)
        # Detached, because the model could not modify a view in place.
        return out.view(*x.shape[:-1], out.shape[1]).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        x_grad = None
        wants_x, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        if wants_x:
            x_grad = _times(rows, ctx.weight, ctx.flipped, ctx.stream)
            x_grad = x_grad.view(*grad.shape[:-1], x_grad.shape[1])
        if wants_weight:
            x = x.reshape(-1, x.shape[-1])
            if ctx.flipped:
                ctx.stream.add_product(ctx.weight, x.T, rows)
            else:
                ctx.stream.add_product(ctx.weight, rows.T, x)
        bias_grad = rows.sum(0) if wants_bias else None
        return x_grad, None, bias_grad, None, None


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def _times(
    x: Tensor, weight: Tensor, transposed: bool, stream: Stream, bias: Tensor | None = None
) -> Tensor:
    """Return `x @ weight + bias`, or the same with `weight.T`, in the dtype of `x`."""
    if stream.comes_whole(weight, x.dtype):
        values = stream.whole(weight).to(x.dtype)
        return F.linear(x, values if transposed else values.T, bias)
    if transposed:
        out = x.new_empty(len(x), len(weight))
        for rows, values in stream.row_slices(weight):
            out[:, rows] = F.linear(x, values.to(x.dtype), None if bias is None else bias[rows])
        return out
    out = x.new_zeros(len(x), weight.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    for rows, values in stream.row_slices(weight):
        add_product(out, x[:, rows], values.to(x.dtype))
    if bias is not None:
        out.add_(bias)
    return out.to(x.dtype)


class _Lookup(torch.autograd.Function):
    """`F.embedding`, which reads only those slices of the table that hold a wanted row."""

    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, table: Tensor, padding: int | None, stream: Stream
    ) -> Tensor:
        groups = _grouped(ids, table, stream)
        ctx.table = table
        ctx.padding = padding
        ctx.stream = stream
        ctx.groups = groups
        out = ids.new_empty(ids.numel(), table.shape[1], dtype=stream.offloader.dtype_of(table))
        slices = stream.row_slices(table, [rows for rows, _, _ in groups])
        for (_, places, inside), (_, values) in zip(groups, slices, strict=True):
            out.index_copy_(0, places, values.index_select(0, inside))
        return out.view(*ids.shape, table.shape[1]).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        grad = grad.reshape(-1, grad.shape[-1]).to(exact_dtype(ctx.table))
        padding = -1 if ctx.padding is None else ctx.padding % len(ctx.table)
        for rows, places, inside in ctx.groups:
            values = grad.new_zeros(rows.stop - rows.start, grad.shape[1])
            add_rows_(values, inside, grad.index_select(0, places))
            if rows.start <= padding < rows.stop:
                values[padding - rows.start].zero_()
            ctx.stream.add_rows(ctx.table, rows, values)
        return None, None, None, None


def _grouped(ids: Tensor, table: Tensor, stream: Stream) -> list[tuple[slice, Tensor, Tensor]]:
    """Return each slice of rows that is wanted, with the places of its ids and its own numbers."""
    if stream.measures:  # ids that all fall in one slice take the most memory
        wanted = np.zeros(ids.numel(), np.int64)
    else:
        wanted = np.array(ids.flatten().tolist(), np.int64)
    if len(wanted) and not 0 <= wanted.min() <= wanted.max() < len(table):
        raise IndexError(f"An id is out of range for an embedding of {len(table)} rows.")
    order = wanted.argsort(kind="stable")
    wanted = wanted[order]
    groups = []
    places, numbers = torch.from_numpy(np.stack([order, wanted])).to(ids.device)
    for rows in stream.row_ranges(table):
        start, stop = wanted.searchsorted([rows.start, rows.stop]).tolist()
        if start < stop:
            groups.append((rows, places[start:stop], numbers[start:stop] - rows.start))
    return groups
