"""Dropout whose masks depend on the update and the row, and not on how the batch is split."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scrimp.ops._dropout import KeyedDropout
from scrimp.train_step.interception._dropout import attention_with


class RowDropout:
    """The keyed dropout of one pass over `rows`, which are numbered within the whole batch.

    Each call draws its site from torch's generator, which every pass starts from the same state
    and activation checkpointing restores. Keeps: a key for each vector, and no mask.
    """

    def __init__(self, key: tuple[int, ...], rows: range) -> None:
        self._key, self._rows = key, np.array(rows)
        self._pools: dict[tuple[float, int], KeyedDropout] = {}
        self._vector_keys: dict[int, Tensor] = {}

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Run a dropout or attention call. Return None if it has no rows to key the masks by."""
        x = args[0] if args else kwargs.get("query")
        if not isinstance(x, Tensor) or x.is_nested or x.layout != torch.strided:
            return None
        if not x.dim() or not x.numel() or len(x) % len(self._rows):
            return None
        if func is F.scaled_dot_product_attention:
            return attention_with(lambda w, v, rate: self._drop(w, rate) @ v, *args, **kwargs)
        if func is not F.dropout:
            return None
        dropped = self._drop(x, kwargs["p"])
        return x.copy_(dropped) if kwargs["inplace"] else dropped

    @contextmanager
    def narrowed(self, span: slice) -> Iterator[None]:
        """Inside the context, calls cover only this span of the pass's rows."""
        before = self._rows, self._vector_keys
        self._rows, self._vector_keys = self._rows[span], {}
        try:
            yield
        finally:
            self._rows, self._vector_keys = before

    def _drop(self, x: Tensor, rate: float) -> Tensor:
        width = x.shape[-1] if x.dim() > 1 else 1
        if (pool := self._pools.get((rate, width))) is None:
            pool = self._pools[rate, width] = KeyedDropout(rate, width, self._key, x.device)
        each = x.numel() // (len(self._rows) * width)  # vectors in a row
        if each not in self._vector_keys:
            places = np.tile(np.arange(each), len(self._rows))
            self._vector_keys[each] = pool.token_keys(self._rows.repeat(each), places)
        return _Dropout.apply(x, pool, self._vector_keys[each], drawn_number())  # type: ignore[no-any-return, no-untyped-call]


def drawn_number() -> int:
    """Draw from torch's CPU generator. A probe would take `item` for a data-dependent size."""
    return int(torch.randint(2**62, (1,), device="cpu").tolist()[0])


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pool: KeyedDropout, keys: Tensor, site: int) -> Tensor:
        ctx.masking = pool, keys, site
        mask = x.new_empty(len(keys), x.numel() // len(keys), dtype=torch.float32)
        # Detached, because the model could not modify a view in place.
        return pool.mask(keys, site, mask).view(x.shape).to(x.dtype).mul_(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Dropout.apply(grad, *ctx.masking), None, None, None  # type: ignore[no-untyped-call]
