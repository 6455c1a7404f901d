"""A pretrained model in the compiled search, for which all its weights are in memory."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from scrimp.backends._exporting import NEVER
from scrimp.backends.huggingface._fine_tuning import special_tokens
from scrimp.backends.huggingface._modules import Parts
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.memory._sizes import MIB
from scrimp.memory.storage._store import Store
from scrimp.models._network import AbsolutePositions, Linear, Network, RelativePositions
from scrimp.models.transformer._compiled_model import Sizes, linears_of
from scrimp.models.transformer._compiled_search import (
    WORKER_ROWS,
    CompiledSearch,
    Framing,
    scratch_bytes,
)
from scrimp.ops._matrix import Matrix
from scrimp.ops._quantising import Precision
from scrimp.ops.compiled._packed import PackedMatrix
from scrimp.planner._footprint import Shape
from scrimp.planner._planner import Limits
from scrimp.search._beam_search import Scored
from scrimp.search._settings import SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids

_HEAD_BIAS = "head bias"  # scrimp's own, as it also takes banned tokens out of the softmax
_PACKING_BYTES = 16 * MIB  # for a block of rows on its way into a matrix, and for the results
_USUAL_TOKENS = 32  # in a source, for judging how much room a search can use
_USUAL_LIMIT = 2 * _USUAL_TOKENS


class PackedModel:
    """A model's weights for the `kernels`. It holds none of its own until `pack`.

    `tied` names the embeddings that were the head's weight, before that was converted.
    """

    def __init__(
        self,
        network: Network,
        parts: Parts,
        tied: set[str],
        tokenizer: PretrainedTokenizer,
        precision: Precision,
        kernels: str,
    ) -> None:
        self._network = network
        self._parts = parts
        self._tokenizer = tokenizer
        self._precision = precision
        self._kernels = kernels
        names = [each.weight for each in _linears(network)]
        names += [network.encoder.embedding, network.decoder.embedding]
        self._matrices = {
            name: parts[network.head.weight if name in tied else name] for name in names
        }
        self._search: CompiledSearch | None = None
        self._head_bias = torch.empty(0, device="cpu")
        self._room = 0

    @property
    def is_packed(self) -> bool:
        return self._search is not None

    @property
    def nbytes(self) -> int:
        """What `pack` adds to the process. Layers in bf16 or int8 have been packed already."""
        network = self._network
        unpacked = {each for each in self._matrices.values() if isinstance(each, Tensor)}
        matrices = sum(Matrix.nbytes(each.shape, self._precision) for each in unpacked)
        stacks = network.encoder, network.decoder
        positions = sum(self._parts[stack.positions.table].nbytes for stack in stacks)
        return int(matrices + positions + 2 * 4 * network.head.outputs + _PACKING_BYTES)

    def room_in(self, spare: int, limits: Limits, beam: int) -> int:
        """Return the search's share of `spare` bytes, after the weights, or 0 if too small."""
        sizes = Sizes.of(self._network)
        source = limits.searched + special_tokens(self._tokenizer.prefix)
        steps = limits.generated + 1  # with a forced token
        least = scratch_bytes(sizes, Shape(1, source, steps, source, steps), beam)
        count = max(1, WORKER_ROWS // beam)
        usual = Shape(
            count, count * _USUAL_TOKENS, count * _USUAL_LIMIT, _USUAL_TOKENS, _USUAL_LIMIT
        )
        enough = torch.get_num_threads() * max(least, scratch_bytes(sizes, usual, beam))
        room = spare - self.nbytes
        return min(room, enough) if room >= least else 0

    def pack(self, store: Store, room: int) -> None:
        """Read the weights, unless that has been done, and search in `room` bytes from now on."""
        self._room = room
        if self._search:
            return
        network = self._network
        packed = {
            each: self._packed(each, store) for each in dict.fromkeys(self._matrices.values())
        }
        weights: dict[str, Tensor | PackedMatrix] = {}
        weights |= {name: packed[matrix] for name, matrix in self._matrices.items()}
        weights |= {name: self._parts[name].detach() for name in _vectors(network)}
        for stack in network.encoder, network.decoder:
            weights[stack.positions.table] = self._positions(stack.positions, store)
        self._head_bias = weights[_HEAD_BIAS] = torch.zeros(network.head.outputs, device="cpu")
        with_bias = replace(network, head=replace(network.head, bias=_HEAD_BIAS))
        self._search = CompiledSearch(with_bias, weights, self._kernels)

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
        """The sources come shortest first, and the compiled search is fastest the other way."""
        tokenizer = self._tokenizer
        framing = Framing(tokenizer.prompt(direction), tokenizer.end, settings.beam == 1)
        tagged = tokenizer.tagged(sources[::-1], direction)
        model = self._without(banned)
        return model.search(tagged, limits[::-1], settings, framing, banned, self._scratch())[::-1]

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        tokenizer = self._tokenizer
        framing = Framing(tokenizer.prompt(direction), tokenizer.end)
        tagged = tokenizer.tagged(sources, direction)
        model = self._without(tokenizer.banned_ids())
        return model.token_scores(tagged, targets, framing, self._scratch())

    def _without(self, banned: ArrayLike) -> CompiledSearch:
        """Return the search. In some models, these tokens leave their probability to others."""
        assert self._search is not None
        own = self._network.head.bias
        self._head_bias[:] = self._parts[own].detach().view(-1) if own else 0
        if self._tokenizer.generation.renormalizes:
            self._head_bias.numpy()[np.asarray(banned, np.int64)] = NEVER
        return self._search

    def _scratch(self) -> Tensor:
        return torch.empty(self._room, dtype=torch.uint8, device="cpu")

    def _packed(self, weight: Tensor | PackedMatrix, store: Store) -> PackedMatrix:
        if isinstance(weight, PackedMatrix):
            return weight
        matrix = PackedMatrix(weight.shape, self._precision, self._kernels)
        for block in matrix.blocks():
            matrix.write(block, store.read(weight.detach()[block]))
        return matrix

    @torch.no_grad()
    def _positions(self, positions: AbsolutePositions | RelativePositions, store: Store) -> Tensor:
        """The model's own code gives the bias of each distance, so its buckets are not copied."""
        if isinstance(positions, AbsolutePositions):
            return store.read(self._parts[positions.table].detach()).contiguous()
        bias_of = self._parts[positions.name].compute_bias
        count = positions.max_distance + 1
        later_keys = bias_of(1, count)[0, :, 0, 1:]
        earlier_keys = bias_of(count, 1)[0, :, :, 0]
        return torch.cat([later_keys.flip(1), earlier_keys], 1).contiguous()


def _linears(network: Network) -> Iterator[Linear]:
    yield network.head
    for layer in *network.encoder.layers, *network.decoder.layers:
        for block in layer.blocks:
            inputs, memory = linears_of(block)
            yield from (*inputs, *memory, block.output)


def _vectors(network: Network) -> Iterator[str]:
    """Yield the names of the biases and the norms, which are always in memory."""
    names = [linear.bias for linear in _linears(network)]
    for stack in network.encoder, network.decoder:
        norms = [block.norm for layer in stack.layers for block in layer.blocks]
        for norm in filter(None, [*norms, stack.embedding_norm, stack.final_norm]):
            names += norm.scale, norm.shift
    return filter(None, names)
