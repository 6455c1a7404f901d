"""Any `Network` as a CTranslate2 model, whose matrices are written one at a time.

CTranslate2's own converters hold the model several times over.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from scrimp.backends._exporting import NEVER, ctranslate2_specs, in_int8, int8_scales
from scrimp.backends.huggingface._pretrained import MARK
from scrimp.errors import InputError
from scrimp.memory.storage._store import Store
from scrimp.models._network import (
    AbsolutePositions,
    Attention,
    FeedForward,
    Linear,
    Network,
    Norm,
    RelativePositions,
    Stack,
)
from scrimp.text._sources import Direction

Array = NDArray[Any]
_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_new": "GELUTanh",
    "gelu_fast": "GELUTanh",
    "gelu_pytorch_tanh": "GELUTanh",
    "swish": "SWISH",
    "silu": "SWISH",
}


class Tokens(NamedTuple):
    """The text of every token on each side, and the special ones by their ids on the target's."""

    source: list[str]
    target: list[str]
    start: int
    end: int
    unknown: int
    pad: int
    banned: ArrayLike
    adds_source_end: bool  # whether CTranslate2 must, because the tokenizer does not


def require_exportable(network: Network) -> None:
    if network.activation not in _ACTIVATIONS:
        raise InputError(f"CTranslate2 has no {network.activation!r}. Use --format huggingface.")


class Converter:
    """Fills CTranslate2's specs. `tensor_at` finds a tensor by its name, and `store` reads it.

    With `states_scales`, the model records the scales of its embeddings, queries and outputs.
    Otherwise CTranslate2 applies the usual ones.
    """

    def __init__(
        self,
        network: Network,
        tensor_at: Callable[[str], Tensor],
        store: Store,
        *,
        int8: bool,
        states_scales: bool,
    ) -> None:
        self._network = network
        self._tensor_at = tensor_at
        self._store = store
        self._int8 = int8
        self._states_scales = states_scales
        self._specs = ctranslate2_specs()
        self._variable = _lazy_variable(self._specs.model_spec.Variable)

    def model(self, tokens: Tokens, direction: Direction) -> Any:
        """Return the model, ready to `save`. Only that reads its matrices."""
        encoder = self._stack(self._specs.TransformerEncoderSpec, self._network.encoder)
        decoder = self._stack(self._specs.TransformerDecoderSpec, self._network.decoder)
        self._head(decoder, tokens.banned)
        model = self._specs.TransformerSpec(encoder, decoder)
        model.register_source_vocabulary(tokens.source)
        model.register_target_vocabulary(tokens.target)

        config = model.config
        config.decoder_start_token = tokens.target[tokens.start]
        config.eos_token = tokens.target[tokens.end]
        config.unk_token = tokens.target[tokens.unknown]
        config.bos_token = tokens.target[tokens.pad]
        config.add_source_eos = tokens.adds_source_end
        config.layer_norm_epsilon = self._network.norm_epsilon
        config.add_attribute(MARK, list(direction))
        model.validate()
        model.optimize()  # stores tied weights once
        return model

    def _stack(self, kind: Any, stack: Stack) -> Any:
        network = self._network
        spec = kind(
            len(stack.layers),
            stack.heads,
            pre_norm=network.is_pre_norm,
            activation=self._specs.Activation[_ACTIVATIONS[network.activation]],
            layernorm_embedding=stack.embedding_norm is not None,
            relative_attention_bias=isinstance(stack.positions, RelativePositions),
            ffn_glu=stack.layers[0].feed_forward.gated is not None,
            rms_norm=network.norm_kind == "rms",
        )
        self._embedding(spec, stack)
        self._positions(spec, stack.positions)
        if stack.embedding_norm:
            self._norm(spec.layernorm_embedding, stack.embedding_norm)
        for theirs, layer in zip(spec.layer, stack.layers, strict=True):
            self._attention(theirs.self_attention, layer.self_attention, stack)
            if layer.cross_attention:
                self._attention(theirs.attention, layer.cross_attention, stack)
            self._feed_forward(theirs.ffn, layer.feed_forward)
        if stack.final_norm:
            self._norm(spec.layer_norm, stack.final_norm)
        return spec

    def _embedding(self, spec: Any, stack: Stack) -> None:
        table = self._tensor_at(stack.embedding)
        if stack.tag:
            table = table + self._tensor_at(stack.tag)
        has_several = isinstance(spec.embeddings, list)  # an encoder may, for features of words
        self._matrix(spec.embeddings[0] if has_several else spec.embeddings, [table])
        if self._states_scales:
            spec.scale_embeddings = stack.embedding_scale

    def _positions(self, spec: Any, positions: AbsolutePositions | RelativePositions) -> None:
        table = self._array(positions.table)
        if isinstance(positions, AbsolutePositions):
            spec.position_encodings.encodings = table[positions.first :]
            return
        for layer in spec.layer:
            layer.self_attention.relative_attention_bias = table
            layer.self_attention.relative_attention_max_distance = np.int32(positions.max_distance)

    def _attention(self, spec: Any, block: Attention, stack: Stack) -> None:
        if self._states_scales:
            spec.queries_scale = stack.query_scale
        self._norm(spec.layer_norm, block.norm)
        # CTranslate2 has one matrix for all the projections that read the same input.
        groups = [group for group in (block.inputs, block.memory, [block.output]) if group]
        for linear, group in zip(spec.linear, groups, strict=True):
            self._linear(linear, *group)

    def _feed_forward(self, spec: Any, block: FeedForward) -> None:
        self._norm(spec.layer_norm, block.norm)
        self._linear(spec.linear_0, block.input)
        self._linear(spec.linear_1, block.output)
        if block.gated:
            self._linear(spec.linear_0_noact, block.gated)

    def _head(self, decoder: Any, banned: ArrayLike) -> None:
        head = self._network.head
        self._matrix(decoder.projection, [self._tensor_at(head.weight)])
        if head.bias:
            bias = self._array(head.bias).reshape(-1)
        else:
            bias = np.zeros(head.outputs, np.float32)
        bias[np.asarray(banned, np.int64)] = NEVER
        decoder.projection.bias = bias
        if self._states_scales:
            decoder.scale_outputs = self._network.output_scale

    def _linear(self, spec: Any, *layers: Linear) -> None:
        self._matrix(spec, [self._tensor_at(layer.weight) for layer in layers])
        biases = [self._array(layer.bias) for layer in layers if layer.bias]
        if biases:
            spec.bias = np.concatenate(biases)

    def _norm(self, spec: Any, norm: Norm) -> None:
        spec.gamma = self._array(norm.scale)
        if norm.shift:
            spec.beta = self._array(norm.shift)

    def _matrix(self, spec: Any, weights: Sequence[Tensor]) -> None:
        """Give `spec` these weights, one below another."""
        shape = sum(map(len, weights)), weights[0].shape[1]
        dtype = np.dtype(np.int8 if self._int8 else np.float32)

        def values() -> Array:
            whole = np.empty(shape, dtype)
            start = 0
            for rows in self._slices(weights):
                whole[start : start + len(rows)] = in_int8(rows) if self._int8 else rows
                start += len(rows)
            return whole

        spec.weight = self._variable(tuple(map(id, weights)), shape, dtype, values)
        if self._int8:
            spec.weight_scale = np.concatenate(list(map(int8_scales, self._slices(weights))))

    def _slices(self, weights: Sequence[Tensor]) -> Iterator[Array]:
        for weight in weights:
            flat = weight.detach().view(-1)
            for part in self._store.slices(weight):
                yield self._store.on_host(flat[part]).numpy().reshape(-1, weight.shape[1])

    def _array(self, name: str) -> Array:
        """Return a copy of a small tensor."""
        return self._store.on_host(self._tensor_at(name).detach()).numpy()


def _lazy_variable(base: Any) -> Any:
    """Subclass CTranslate2's `Variable`, which can be imported only if that is installed."""

    class Lazy(base):  # type: ignore[misc]
        """A matrix that `values` makes when it is saved. Those with one `key` are stored once."""

        # These replace abstract properties.
        shape = (0, 0)
        dtype = ""

        def __init__(
            self,
            key: object,
            shape: tuple[int, int],
            dtype: np.dtype[Any],
            values: Callable[[], Array],
        ) -> None:
            self.key = key
            self.shape = shape
            self.dtype = dtype.name
            self._values = values

        def numpy(self) -> Array:
            return self._values()

        def num_bytes(self) -> int:
            return self.shape[0] * self.shape[1] * np.dtype(self.dtype).itemsize

        def to_bytes(self) -> memoryview:
            return self._values().data

        def _to(self, dtype: str) -> Any:
            raise NotImplementedError("The export chooses its own types.")

        def _equal(self, other: "Lazy") -> bool:
            return self.key == other.key

    return Lazy
