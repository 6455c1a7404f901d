"""Dropout whose masks are a function of a key, and so are never stored."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.memory._devices import upload
from scrimp.ops._geometry import DROPOUT_POOL
from scrimp.ops.compiled._fused import Masks
from scrimp.utils._keys import Stream, keyed_bits

_OFFSET_BITS = DROPOUT_POOL.bit_length() - 1
_MOST_OFFSETS = 2**22  # beyond this, a site's masks take longer to apply than to launch


class KeyedDropout:
    """The dropout masks of one update.

    The update draws one pool of independent keep-or-drop values. A site is a place in the model
    that applies dropout. A token's mask at a site is the window of the pool at an offset hashed
    from (sentence, position, site), so it does not depend on which other tokens share its
    micro-batch. Making a mask is then a plain copy, whereas drawing masks takes a fifth of an
    update on a CPU. One pair of masks in 65,536 is equal by chance.
    """

    def __init__(self, rate: float, width: int, key: tuple[int, ...], device: torch.device) -> None:
        """Draw the pool for masks that are at most `width` wide."""
        self._key = key
        draws = keyed_bits(*key, Stream.DROPOUT_POOL, np.arange(DROPOUT_POOL + width))
        kept = (draws >> np.uint64(1)) >= np.uint64(int(rate * 2**63))
        gain = np.float32(0)
        if rate < 1:
            gain = np.float32(1 / (1 - rate))
        (self._pool,) = upload([kept * gain], device)

    def token_keys(self, sentences: NDArray[np.int64], positions: NDArray[np.int64]) -> Tensor:
        """Return a hash of each token's sentence number and position, which selects its masks."""
        return upload([self.host_keys(sentences, positions, 0)], self._pool.device)[0]

    def host_keys(
        self, sentences: NDArray[np.int64], positions: NDArray[np.int64], sites: int
    ) -> NDArray[np.integer]:
        """Return `token_keys` for the caller to upload.

        For a GPU, they may come as the offsets of the first `sites` sites, (sites, tokens). That
        saves three launches for every mask.
        """
        bits = keyed_bits(*self._key, Stream.DROPOUT_TOKEN, sentences, positions)
        if self._pool.is_cpu or not 0 < sites * len(bits) <= _MOST_OFFSETS:
            return bits.view(np.int64)
        multipliers = np.array([_multiplier(site) for site in range(sites)]).view(np.uint64)
        return ((multipliers[:, None] * bits) >> np.uint64(64 - _OFFSET_BITS)).astype(np.int32)

    def mask(self, token_keys: Tensor, site: int, out: Tensor) -> Tensor:
        """Fill `out` with each token's mask: 0 where dropped and 1 / (1 − rate) where kept."""
        offsets = self.offsets(token_keys, site)
        return torch.index_select(self._pool.unfold(0, out.shape[1], 1), 0, offsets, out=out)

    def offsets(self, token_keys: Tensor, site: int) -> Tensor:
        """Return where each token's mask starts in the pool."""
        if token_keys.dim() == 2:
            return token_keys[site]
        # Multiply-shift hashing: the top bits of the key times the site's own odd number.
        offsets = (token_keys * _multiplier(site)) >> (64 - _OFFSET_BITS)
        offsets &= DROPOUT_POOL - 1
        return offsets

    def windows(self, offsets: Tensor, width: int) -> Tensor:
        """Return the masks that start at `offsets`, in a new tensor."""
        return self._pool.unfold(0, width, 1).index_select(0, offsets)

    def masks(self, token_keys: Tensor, site: int) -> Masks:
        """Describe the masks for a compiled kernel, which applies them without making them."""
        return Masks(self._pool, token_keys, _multiplier(site))

    def drop_(self, x: Tensor, token_keys: Tensor, site: int, arena: Arena) -> Tensor:
        """Apply the masks in place. The same call on a gradient is the backward pass."""
        with arena.frame():
            return x.mul_(arena.cast(self.mask(token_keys, site, arena.take(*x.shape)), x.dtype))


def drawn_number() -> int:
    """Draw from torch's CPU generator. A probe would take `item` for a data-dependent size."""
    return int(torch.randint(2**62, (1,), device="cpu").tolist()[0])


class SequenceRows:
    """The row of each of a recurrent layer's sequences, which are divided evenly among `rows`.

    `sizes` is the batch size at each time step. `order` lists the sequences, if packing has sorted
    them.
    """

    def __init__(self, sizes: Sequence[int], order: Tensor | None, rows: NDArray[np.int64]) -> None:
        sequences = np.arange(sizes[0]) if order is None else np.array(order.tolist())
        self._sizes = sizes
        self._each = sizes[0] // len(rows)
        self._rows = rows[sequences // self._each]
        self._places = sequences % self._each

    def places(self, span: slice) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the row of each item in a span of time steps, and its place in that row."""
        sizes = self._sizes[span]
        times = np.repeat(np.arange(*span.indices(len(self._sizes))), sizes)
        items = np.concatenate([np.arange(size) for size in sizes])
        return self._rows[items], times * self._each + self._places[items]


@lru_cache(maxsize=4096)
def _multiplier(site: int) -> int:
    return int(keyed_bits(Stream.DROPOUT_SITE, site).view(np.int64)[0]) | 1
