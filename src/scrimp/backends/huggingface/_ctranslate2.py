"""A pretrained model as a CTranslate2 model, written one tensor at a time.

CTranslate2's own converter holds the model several times over. For Marian it also drops the
padding row and starts from zeros, which is wrong once training has moved that row.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scrimp.backends._export_folder import ExportFolder
from scrimp.backends._exporting import (
    NEVER,
    ExportRequest,
    ctranslate2_specs,
    in_int8,
    int8_scales,
)
from scrimp.backends.huggingface._layers import Attention, Module, Network, Stack
from scrimp.backends.huggingface._model import (
    loaded,
    scratch_folder,
    skeleton,
    whole_load_bytes,
)
from scrimp.backends.huggingface._pretrained import MARK, Files, as_json
from scrimp.backends.huggingface._saved_model import SavedModel
from scrimp.backends.huggingface._weight_check import WeightFiles
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.errors import InputError
from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store
from scrimp.text._sources import Direction

Array = NDArray[Any]
_TOKEN_BYTES = 300  # of the lists of subwords, and of their JSON
_SLICES = 8  # that converting holds at once
_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "swish": "SWISH", "silu": "SWISH"}
_ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "GELUTanh")


def export_ctranslate2(
    saved: SavedModel,
    direction: Direction,
    files: Files,
    request: ExportRequest,
    out: ExportFolder,
) -> str:
    """Export the model, and return a hint on how to use it."""
    specs, tokenizer, scratch = ctranslate2_specs(), saved.tokenizer, scratch_folder(request.out)
    config, store = tokenizer.config, Store(get_device("cpu"), None)
    activation = getattr(config, "dense_act_fn", None) or config.activation_function
    if activation not in _ACTIVATIONS:
        raise InputError(f"CTranslate2 has no {activation!r}. Use --format huggingface.")
    sizes = [weight.nbytes for weight in skeleton(config, saved.source).parameters()]
    largest = max(max(sizes), 12 * config.d_model**2) // (4 if request.int8 else 1)
    needed = (
        largest + _TOKEN_BYTES * len(tokenizer) + 4 * _SLICES * store.device.profile.slice_elements
    )
    if saved.source.hub_name:  # so that a hopeless budget is refused before the download
        request.require_room(needed, saved.tokenizer_peak)
    weights = WeightFiles(saved.source)
    request.require_room(needed + whole_load_bytes(saved.source, scratch), saved.tokenizer_peak)
    weights.require_checksums()

    model = loaded(saved.source, scratch)
    network, filler = Network.of(model), _Filler(specs, store, int8=request.int8)
    with store.checkpoints.including(weight.detach() for weight in model.parameters()):
        kinds = specs.TransformerEncoderSpec, specs.TransformerDecoderSpec
        stacks = zip(kinds, (network.encoder, network.decoder), strict=True)
        activation = specs.Activation[_ACTIVATIONS[activation]]
        theirs = specs.TransformerSpec(*(filler.stack(*each, activation) for each in stacks))
        filler.matrix(theirs.decoder.projection, network.head_weight)
        bias = (
            np.zeros(len(network.head), np.float32)
            if network.head_bias is None
            else filler.array(network.head_bias)
        )
        bias[tokenizer.banned_ids()] = NEVER
        theirs.decoder.projection.bias, theirs.decoder.scale_outputs = bias, network.output_scale
        theirs.register_source_vocabulary(
            _tokens(tokenizer, len(network.encoder.embedding), target=False)
        )
        theirs.register_target_vocabulary(
            tokens := _tokens(tokenizer, len(network.head), target=True)
        )

        prompt = [tokens[token] for token in tokenizer.prompt(direction)]
        settings = theirs.config
        settings.decoder_start_token, settings.eos_token = prompt[0], tokens[tokenizer.end]
        settings.unk_token, settings.bos_token = tokens[tokenizer.unknown], tokens[tokenizer.pad]
        settings.layer_norm_epsilon = getattr(config, "layer_norm_epsilon", 1e-5)
        settings.add_attribute(MARK, list(direction))
        theirs.validate()
        theirs.optimize()  # stores tied weights once
        with out.replacing() as staging:
            theirs.save(str(staging))
            for name, contents in _tokenizer_files(files, tokenizer).items():
                (staging / name).write_bytes(contents)
            weights.require_unchanged()
    forced = f" Give each line the target_prefix {prompt[1:]}." if prompt[1:] else ""
    return f"AutoTokenizer loads its tokenizer.{forced}"


class _Filler:
    """Fills CTranslate2's specs. A matrix is read only when the spec is saved."""

    def __init__(self, specs: Any, store: Store, *, int8: bool) -> None:
        self._store, self._int8, self._variable = (
            store,
            int8,
            _lazy_variable(specs.model_spec.Variable),
        )

    def stack(self, kind: Any, stack: Stack, activation: Any) -> Any:
        theirs = kind(
            len(stack.layers),
            stack.heads,
            pre_norm=bool(stack.final_norm),
            activation=activation,
            layernorm_embedding=bool(stack.embedding_norm),
            relative_attention_bias=bool(stack.relative),
            ffn_glu=bool(stack.layers[0].feed_forward.gated),
            rms_norm=bool(stack.relative),
        )
        theirs.scale_embeddings, embeddings = stack.embedding_scale, theirs.embeddings
        self.matrix(embeddings[0] if isinstance(embeddings, list) else embeddings, stack.embedding)
        if stack.positions:
            table, first = stack.position_table
            theirs.position_encodings.encodings = self.array(table)[first:]
        for name, norm in (
            ("layer_norm", stack.final_norm),
            ("layernorm_embedding", stack.embedding_norm),
        ):
            if norm:
                self._norm(getattr(theirs, name), norm)
        for spec, (own, cross, dense) in zip(theirs.layer, stack.layers, strict=True):
            self._attention(spec.self_attention, own, [[own.query, own.key, own.value]], stack)
            if cross:
                self._attention(
                    spec.attention, cross, [[cross.query], [cross.key, cross.value]], stack
                )
            if relative := stack.relative:
                spec.self_attention.relative_attention_bias = self.array(
                    relative.relative_attention_bias.weight
                )
                spec.self_attention.relative_attention_max_distance = np.int32(
                    relative.relative_attention_max_distance
                )
            self._norm(spec.ffn.layer_norm, dense.norm)
            self._linear(spec.ffn.linear_0, dense.input)
            self._linear(spec.ffn.linear_1, dense.output)
            if dense.gated:
                self._linear(spec.ffn.linear_0_noact, dense.gated)
        return theirs

    def array(self, tensor: Tensor) -> Array:
        return self._store.on_host(tensor.detach()).numpy()

    def matrix(self, spec: Any, *weights: Tensor) -> None:
        """Give `spec` these weights, one below another."""
        shape = sum(map(len, weights)), weights[0].shape[1]
        dtype = np.dtype(np.int8 if self._int8 else np.float32)

        def values() -> Array:
            whole, start = np.empty(shape, dtype), 0
            for rows in self._slices(weights):
                whole[start : start + len(rows)] = in_int8(rows) if self._int8 else rows
                start += len(rows)
            return whole

        spec.weight = self._variable(tuple(map(id, weights)), shape, dtype, values)
        if self._int8:
            spec.weight_scale = np.concatenate(list(map(int8_scales, self._slices(weights))))

    def _slices(self, weights: tuple[Tensor, ...]) -> Iterator[Array]:
        for weight in weights:
            for part in self._store.slices(weight):
                yield self.array(weight.detach().view(-1)[part]).reshape(-1, weight.shape[1])

    def _attention(
        self, spec: Any, attention: Attention, fused: list[list[Module]], stack: Stack
    ) -> None:
        spec.queries_scale = stack.query_scale
        self._norm(spec.layer_norm, attention.norm)
        for linear, modules in zip(spec.linear, [*fused, [attention.output]], strict=True):
            self._linear(linear, *modules)

    def _linear(self, spec: Any, *modules: Module) -> None:
        self.matrix(spec, *(module.weight for module in modules))
        if modules[0].bias is not None:
            spec.bias = np.concatenate([self.array(module.bias) for module in modules])

    def _norm(self, spec: Any, norm: Module) -> None:
        spec.gamma = self.array(norm.weight)
        if getattr(norm, "bias", None) is not None:
            spec.beta = self.array(norm.bias)


def _lazy_variable(base: Any) -> Any:
    """Subclass CTranslate2's `Variable`, which can be imported only if that is installed."""

    class Lazy(base):  # type: ignore[misc]
        shape, dtype = (0, 0), ""

        def __init__(
            self,
            key: object,
            shape: tuple[int, int],
            dtype: np.dtype[Any],
            values: Callable[[], Array],
        ) -> None:
            self.key, self.shape, self.dtype, self._values = key, shape, dtype.name, values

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


def _tokens(tokenizer: PretrainedTokenizer, rows: int, *, target: bool) -> list[str]:
    by_id = {index: token for token, index in tokenizer.vocabulary(target=target).items()}
    return [by_id.get(index, f"<unused {index}>") for index in range(rows)]


def _tokenizer_files(files: Files, tokenizer: PretrainedTokenizer) -> Files:
    """config.json is CTranslate2's here, so the tokenizer's own config has to name its class."""
    config = json.loads(files.get("tokenizer_config.json", "{}"))
    config["tokenizer_class"] = type(tokenizer.theirs).__name__
    kept = {
        name: files[name] for name in files if name not in ("config.json", "generation_config.json")
    }
    return kept | {"tokenizer_config.json": as_json(config)}
