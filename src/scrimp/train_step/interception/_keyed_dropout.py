"""Dropout whose masks depend on the update and the row, and not on how the batch is split."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from scrimp.memory._devices import upload
from scrimp.ops._dropout import KeyedDropout, SequenceRows, drawn_number
from scrimp.train_step.interception._attention import attention_with
from scrimp.train_step.interception._layouts import ROWS_FIRST, Layout, Layouts, site_of
from scrimp.train_step.interception._masks import Mask, dropped, dropped_product
from scrimp.train_step.interception._recurrent import RnnCall, by_layers
from scrimp.train_step.interception._windows import NO_POSITIONS, Window
from scrimp.utils._keys import keyed_uniform
from scrimp.utils._patching import replaced

_CHANNEL_DIMS = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}  # of an input that has a batch
_SHARED_ROW = -1  # the number under which a tensor that all rows share is keyed


class RowDropout:
    """The keyed dropout of one pass over `rows`, which are numbered within the whole batch.

    Each call draws its site from torch's generator, which every pass starts from the same state
    and activation checkpointing restores. Keeps: an offset for each vector, and no mask.
    """

    def __init__(
        self, key: tuple[int, ...], rows: Sequence[int], layouts: Layouts | None = None
    ) -> None:
        self._key = key
        self._layouts = layouts or {}
        self._pools: dict[tuple[float, int], KeyedDropout] = {}
        self._vector_keys: dict[Hashable, Tensor] = {}
        self._window: Window | None = None
        self.rows = np.array(rows)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any], rate: float) -> Any:
        """Run a dropout or attention call. Return None if it has no rows to key the masks by."""
        x = args[0] if args else kwargs.get("query")
        if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided or not x.numel():
            return None
        if func is F.scaled_dot_product_attention:
            return attention_with(self._dropped_product, *args, **kwargs)
        if func in (F.dropout, torch.dropout, torch.dropout_):
            result = self._dropped(x, rate)
        elif _CHANNEL_DIMS.get(func) == x.dim():
            result = self._without_channels(x, rate)
        else:
            return None
        if kwargs.get("inplace") or func is torch.dropout_:
            return x.copy_(result)
        return result

    def recurrent(self, func: Any, call: RnnCall, order: Tensor | None) -> tuple[Tensor, ...]:
        """Run a stacked RNN. `order` gives the rows of a packed sequence, if it has sorted them."""
        if call.batch_sizes is None:
            return by_layers(func, call, partial(self._dropped, rate=call.rate))
        sizes = call.batch_sizes.tolist()
        divides_among_the_rows = sizes[0] % len(self.own_rows) == 0
        if not divides_among_the_rows:
            return by_layers(func, call, partial(F.dropout, p=call.rate))
        places = SequenceRows(sizes, order, self.own_rows).places(slice(None))

        def drop(x: Tensor) -> Tensor:
            pool = self._pool(call.rate, x.shape[1], x.device)
            offsets = pool.offsets(pool.token_keys(*places), drawn_number())
            return dropped(x, Mask(pool, offsets))

        return by_layers(func, call, drop)

    def uniform(self, like: Tensor) -> Tensor | None:
        """Return keyed numbers in [0, 1) of this shape, or None if it does not start with rows."""
        if not like.dim() or (not self._window and len(like) % len(self.rows)):
            return None
        places = self._places(like.shape, ROWS_FIRST, NO_POSITIONS)
        numbers = keyed_uniform(*self._key, drawn_number(), *places)
        return upload([numbers.astype(np.float32)], like.device)[0].view(like.shape)

    def attention_mask(self, query: Tensor, rate: float) -> Mask:
        """Return the mask of a chunk's attention. Each query's vector covers the row's keys."""
        assert self._window is not None
        pool = self._pool(rate, self._window.length, query.device)
        return self._vectors_mask(pool, query.shape[:-1], ROWS_FIRST, position_dim=2)

    @property
    def own_rows(self) -> NDArray[np.int64]:
        """The rows that the running code has, as far as a window shows that."""
        window = self._window
        if window is None or window.height != len(self.rows):
            return self.rows
        return self.rows[window.rows.start : window.rows.stop]

    @contextmanager
    def within(self, window: Window) -> Iterator[None]:
        """Inside the context, calls get this piece's part of the masks of the whole call."""
        window = window.inside(self._window)
        with replaced(self, "_window", window), replaced(self, "_vector_keys", {}):
            yield

    @contextmanager
    def narrowed(self, span: slice) -> Iterator[None]:
        """Inside the context, calls cover only this span of the pass's rows."""
        rows = self.rows
        vector_keys = self._vector_keys
        self.rows = rows[span]
        self._vector_keys = {}
        try:
            yield
        finally:
            self.rows = rows
            self._vector_keys = vector_keys

    def layout_of(self, x: Tensor) -> Layout:
        # Finding the site takes time, and most models have their rows first everywhere.
        if not self._layouts:
            return ROWS_FIRST
        return self._layouts.get(site_of(x), ROWS_FIRST)

    def _dropped(self, x: Tensor, rate: float) -> Tensor:
        return dropped(x, self._mask(x, rate, self.layout_of(x)))

    def _dropped_product(self, weights: Tensor, values: Tensor, rate: float) -> Tensor:
        return dropped_product(weights, values, self._mask(weights, rate, self.layout_of(weights)))

    def _without_channels(self, x: Tensor, rate: float) -> Tensor:
        channels = x.new_empty(x.shape[:2])
        gains = self._mask(channels, rate, self.layout_of(x)).like(channels)
        positions = [1] * (x.dim() - 2)
        return x * gains.view(*gains.shape, *positions)

    def _mask(self, x: Tensor, rate: float, layout: Layout) -> Mask:
        """Return the next site's mask."""
        # A vector is masked as a whole, so it must lie within one row.
        has_vectors = x.dim() > 0 and layout.dim != x.dim() - 1
        if not has_vectors:
            return self._vectors_mask(self._pool(rate, 1, x.device), x.shape, layout)
        return self._vectors_mask(self._pool(rate, x.shape[-1], x.device), x.shape[:-1], layout)

    def _vectors_mask(
        self, pool: KeyedDropout, shape: torch.Size, layout: Layout, position_dim: int | None = None
    ) -> Mask:
        """`shape` leaves out the vectors' own dimension."""
        known_as = shape, layout, position_dim
        if known_as not in self._vector_keys:
            places = self._places(shape, layout, position_dim)
            self._vector_keys[known_as] = pool.token_keys(*places)
        return Mask(pool, pool.offsets(self._vector_keys[known_as], drawn_number()))

    def _places(
        self, shape: Sequence[int], layout: Layout, position_dim: int | None = None
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the row of each element of an array, and its place among that row's."""
        if self._window:
            shape, indices = self._window.locate(shape, layout.dim, position_dim)
        else:
            indices = np.arange(math.prod(shape))
        runs = layout.runs(shape, len(self.rows))
        if not runs:  # all rows share it, or it has no room for them
            return np.full(len(indices), _SHARED_ROW), indices
        in_a_run = math.prod(shape) // (runs * len(self.rows))  # elements of one row
        stretches, places = np.divmod(indices, in_a_run)
        run, row = np.divmod(stretches, len(self.rows))
        return self.rows[row], run * in_a_run + places

    def _pool(self, rate: float, width: int, device: torch.device) -> KeyedDropout:
        if (rate, width) not in self._pools:
            self._pools[rate, width] = KeyedDropout(rate, width, self._key, device)
        return self._pools[rate, width]
