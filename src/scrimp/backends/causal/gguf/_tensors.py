"""The tensors of the file: their types, and their bytes, a few rows at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from scrimp.backends.causal.gguf._architecture import (
    EMBEDDING,
    HEAD,
    Architecture,
    Floats,
    head_size,
)
from scrimp.backends.causal.gguf._requiring import gguf_package, unsupported
from scrimp.errors import InputError
from scrimp.memory._sizes import MIB

_CHUNK_BYTES = 2 * MIB
# A chunk is held as it was read and as it is encoded, beside the one before it. Encoding BF16,
# the dearest, works through integers of twice its size.
_CHUNK_COPIES = 8
_FLOAT_BYTES = 4
_Q8_BLOCK = 32
_F16_MAX = float(np.finfo(np.float16).max)
# A block of Q8_0 is integers of up to 127, and a scale in F16.
_LARGEST = {"F16": _F16_MAX, "Q8_0": 127 * _F16_MAX, "BF16": math.inf, "F32": math.inf}


class Weights(Protocol):
    """A model's weights, by their names in transformers' model. A tied head is absent."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def rows(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        """A fresh array of these rows along the first axis."""
        ...


class OutOfRange(Exception):
    """A tensor holds a value that is too large for its type."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type_name: str

    @property
    def ggml_type(self) -> Any:
        return gguf_package().GGMLQuantizationType[self.type_name]

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = gguf_package().GGML_QUANT_SIZES[self.ggml_type]
        return int(math.prod(self.shape) // block_size * block_bytes)


def chunk_memory(config: Any) -> int:
    """The most memory that converting rows takes. A chunk is never less than one head."""
    widest = max(config.intermediate_size, config.num_attention_heads * head_size(config))
    least_values = max(head_size(config) * config.hidden_size, widest)
    return int(_CHUNK_COPIES * max(_CHUNK_BYTES, _FLOAT_BYTES * least_values))


class Tensors:
    """A model's weights as llama.cpp wants them."""

    def __init__(self, architecture: Architecture, weights: Weights, *, int8: bool) -> None:
        self._architecture = architecture
        self._weights = weights
        shapes = _shapes(architecture, weights)
        self.listed = [
            Tensor(name, shape, _type_for(shape, int8)) for name, shape in shapes.items()
        ]

    def widen(self) -> None:
        """Read everything, and give BF16 to each tensor that its type cannot hold."""
        for index, tensor in enumerate(self.listed):
            if not all(_fits(tensor, chunk) for chunk in self._chunks(tensor)):
                self.listed[index] = replace(tensor, type_name="BF16")

    def write(self, tensor: Tensor, file: BinaryIO) -> None:
        for chunk in self._chunks(tensor):
            if not _fits(tensor, chunk):
                raise OutOfRange(tensor.name)
            # Q8_0 inverts each block's scale, which overflows for a block that rounds to zero.
            with np.errstate(over="ignore", invalid="ignore"):
                encoded = gguf_package().quantize(chunk, tensor.ggml_type)
            file.write(np.ascontiguousarray(encoded).data)

    def _chunks(self, tensor: Tensor) -> Iterator[Floats]:
        architecture = self._architecture
        if tensor.name in architecture.constants:
            yield architecture.constants[tensor.name]
            return
        source = architecture.sources[tensor.name]
        count = tensor.shape[0]
        step = self._rows_per_chunk(tensor)
        for start in range(0, count, step):
            stop = min(start + step, count)
            yield architecture.convert(tensor.name, self._weights.rows(source, start, stop))

    def _rows_per_chunk(self, tensor: Tensor) -> int:
        rows = _CHUNK_BYTES // (_FLOAT_BYTES * math.prod(tensor.shape[1:]))
        together = 1
        if tensor.name.endswith((".attn_q.weight", ".attn_k.weight")):
            together = head_size(self._architecture.config)
        return max(rows // together, 1) * together


def _shapes(architecture: Architecture, weights: Weights) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor of the file, once the weights are seen to be the family's."""
    known = set(architecture.sources.values())
    for source in weights.shapes:
        if source not in known and not source.startswith(architecture.ignored):
            raise unsupported(f"the weight {source}, which is no part of {architecture.name}")
    shapes = {name: values.shape for name, values in architecture.constants.items()}
    for name, source in architecture.sources.items():
        if source in weights.shapes:
            shapes[name] = tuple(weights.shapes[source])
        elif name != HEAD:  # llama.cpp ties a missing head to the embedding
            raise unsupported(f"a {architecture.name} model without {source}")
    stated = architecture.config.vocab_size
    if shapes[EMBEDDING][0] != stated:
        raise unsupported(f"an embedding of {shapes[EMBEDDING][0]} rows with vocab_size={stated}")
    return shapes


def _type_for(shape: tuple[int, ...], int8: bool) -> str:
    if len(shape) == 1:
        return "F32"
    if int8 and shape[-1] % _Q8_BLOCK == 0:
        return "Q8_0"
    return "F16"


def _fits(tensor: Tensor, chunk: Floats) -> bool:
    largest = float(np.abs(chunk).max())
    if not math.isfinite(largest):
        raise InputError(
            f"The weight {tensor.name} holds values that are not finite, so the model is broken. "
            "Train it again with a lower --lr."
        )
    return largest <= _LARGEST[tensor.type_name]
