"""A pretrained model in the compiled search, for which all its weights are in memory."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from scrimp.backends._exporting import NEVER
from scrimp.backends.huggingface._modules import Parts, network_of
from scrimp.backends.huggingface.tokenizing._coded import special_tokens
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.memory._sizes import MIB
from scrimp.memory.storage._store import Store
from scrimp.models._network import AbsolutePositions, Network, RelativePositions
from scrimp.models.transformer._compiled_model import Sizes
from scrimp.models.transformer._compiled_search import CompiledSearch, Means, scratch_range
from scrimp.ops._precision import Precision, matrix_bytes, row_blocks
from scrimp.ops.compiled._matrix import CompiledMatrix
from scrimp.ops.compiled._packed import Floats, PackedMatrix
from scrimp.planner._planner import Limits
from scrimp.search._settings import Scored, SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids

_HEAD_BIAS = "head bias"  # scrimp's own, as it also takes banned tokens out of the softmax
_PACKING_BYTES = 16 * MIB  # for a block of rows on its way into a matrix, and for the results


class PackedModel:
    """A model's weights for the `kernels`. It holds none of its own until `pack`.

    `network` is from `with_ties`.
    """

    def __init__(
        self,
        network: Network,
        parts: Parts,
        tokenizer: PretrainedTokenizer,
        precision: Precision,
        kernels: str,
    ) -> None:
        self._network = network
        self._parts = parts
        self._tokenizer = tokenizer
        self._precision = precision
        self._kernels = kernels
        self._search: CompiledSearch | None = None
        self._room = 0

    @property
    def is_packed(self) -> bool:
        return self._search is not None

    @property
    def nbytes(self) -> int:
        """What `pack` adds to the process. Layers in bf16 or int8 have been packed already."""
        network = self._network
        weights = (self._parts[name] for name in network.matrices)
        unpacked = (each for each in weights if isinstance(each, Tensor))
        matrices = sum(matrix_bytes(each.shape, self._precision) for each in unpacked)
        positions = sum(self._parts[stack.positions.table].nbytes for stack in network.stacks)
        return int(matrices + positions + 2 * 4 * network.head.outputs + _PACKING_BYTES)

    def room_in(self, spare: int, limits: Limits, beam: int) -> int:
        """Return the search's share of `spare` bytes, after the weights, or 0 if too small."""
        source = limits.searched + special_tokens(self._tokenizer.prefix)
        steps = limits.generated + 1  # with a forced token
        sizes = Sizes.of(self._network)
        useful = scratch_range(sizes, source, steps, beam, torch.get_num_threads())
        room = spare - self.nbytes
        return min(room, useful[-1]) if room >= useful[0] else 0

    def pack(self, store: Store, room: int) -> None:
        """Read the weights, unless that has been done, and search in `room` bytes from now on."""
        self._room = room
        if self._search:
            return
        network, arrays = small_tensors(self._network, self._parts, self._tokenizer, store)
        matrices = {name: self._packed(self._parts[name], store) for name in network.matrices}
        self._search = CompiledSearch(network, arrays | matrices, self._kernels)

    def drop(self) -> None:
        self._search = None

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        assert self._search is not None
        tokenizer = self._tokenizer
        framing = tokenizer.framing(direction, settings.beam)
        tagged = tokenizer.tagged(sources, direction)
        return self._search.search(tagged, limits, settings, framing, banned, self._means())

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        assert self._search is not None
        tokenizer = self._tokenizer
        framing = tokenizer.framing(direction, beam=1)
        tagged = tokenizer.tagged(sources, direction)
        return self._search.token_scores(tagged, targets, framing, self._means())

    def _means(self) -> Means:
        return Means(self._room, torch.get_num_threads())

    def _packed(self, weight: Tensor | CompiledMatrix, store: Store) -> PackedMatrix:
        if isinstance(weight, CompiledMatrix):
            return weight.packed
        matrix = PackedMatrix(weight.shape, self._precision, self._kernels)
        for block in row_blocks(weight.shape):
            matrix.write(block, store.read(weight.detach()[block]).contiguous().numpy())
        return matrix


def with_ties(model: Any) -> Network:
    """Describe a model that is not converted yet, with one name for tables that are one weight."""
    network = network_of(model)
    parts = Parts(model)
    names = network.head.weight, network.encoder.embedding, network.decoder.embedding

    def first_name(name: str) -> str:
        return next(each for each in names if parts[each] is parts[name])

    encoder, decoder = (
        replace(stack, embedding=first_name(stack.embedding)) for stack in network.stacks
    )
    return replace(network, encoder=encoder, decoder=decoder)


def small_tensors(
    network: Network, parts: Parts, tokenizer: PretrainedTokenizer, store: Store
) -> tuple[Network, dict[str, Floats]]:
    """Return the network as the compiled search runs it, and all its tensors but the matrices."""
    arrays = {name: parts[name].detach().reshape(-1).numpy() for name in network.vectors}
    for stack in network.stacks:
        arrays[stack.positions.table] = _positions(stack.positions, parts, store).numpy()
    bias = np.zeros(network.head.outputs, np.float32)
    if network.head.bias:
        bias[:] = arrays.pop(network.head.bias)
    if tokenizer.generation.renormalizes:  # the banned tokens leave their probability to others
        bias[tokenizer.banned_ids()] = NEVER
    with_bias = replace(network, head=replace(network.head, bias=_HEAD_BIAS))
    return with_bias, arrays | {_HEAD_BIAS: bias}


@torch.no_grad()
def _positions(
    positions: AbsolutePositions | RelativePositions, parts: Parts, store: Store
) -> Tensor:
    """The model's own code gives the bias of each distance, so its buckets are not copied."""
    if isinstance(positions, AbsolutePositions):
        return store.read(parts[positions.table].detach()).contiguous()
    bias_of = parts[positions.name].compute_bias
    count = positions.max_distance + 1
    later_keys = bias_of(1, count)[0, :, 0, 1:]
    earlier_keys = bias_of(count, 1)[0, :, :, 0]
    return torch.cat([later_keys.flip(1), earlier_keys], 1).contiguous()
