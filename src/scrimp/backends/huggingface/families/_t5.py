"""T5 and mT5, with their descendants such as Flan-T5 and MADLAD-400."""

import json
from typing import Any

from scrimp.backends.huggingface._files import TOKENIZER_CONFIG, Files, as_json, json_in
from scrimp.backends.huggingface.families._family import (
    BYTE_SUBWORDS,
    Family,
    Settings,
    SizeKeys,
    TokenizerLoader,
)
from scrimp.backends.huggingface.families._special_tokens import (
    OLDER_SPECIAL_TOKENS,
    SPECIAL_TOKENS,
)
from scrimp.memory._allocator import trim_heap
from scrimp.models._network import (
    Attention,
    FeedForward,
    Layer,
    Linear,
    Network,
    Norm,
    RelativePositions,
    Stack,
)

_ASSUMED_UNKNOWN = 2  # the id that transformers' class for T5 gives the unknown token
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # which takes tokenizer.json as it is


class T5(Family):
    name = "t5"
    size_keys = SizeKeys(
        encoder_layers="num_layers",
        decoder_layers="num_decoder_layers",
        ffn="d_ff",
        heads="num_heads",
    )
    dropout_key = "dropout_rate"
    subword_kind = "unigram"
    # Its weights are about ten times the size of the other families', so its steps are larger too.
    learning_rate = 7e-4
    lora_learning_rate = 2e-3
    needs_task_prefix = True
    starts_from_padding = True

    def network(self, config: Any) -> Network:
        return Network(
            encoder=_stack(config, "encoder", config.num_layers),
            decoder=_stack(config, "decoder", config.num_decoder_layers),
            head=_linear("lm_head", config.d_model, config.vocab_size),
            output_scale=self._output_scale(config),
            activation=config.dense_act_fn,
            norm_kind="rms",
            norm_epsilon=config.layer_norm_epsilon,
            is_pre_norm=True,
        )

    def positions(self, settings: Settings) -> None:
        return None

    def is_head_tied(self, settings: Settings) -> bool:
        # transformers 5 calls every T5 tied when it saves one. Only the first T5 was, and only that
        # one scales its outputs.
        is_first_t5 = bool(settings.get("scale_decoder_outputs", True))
        return is_first_t5 and super().is_head_tied(settings)

    def corrected(self, files: Files, load: TokenizerLoader) -> Files:
        if not _differs_from_first_t5(files):
            return files
        files = _with_own_unknown_and_bytes(files, load)
        trim_heap()  # of a whole tokenizer, before the next is loaded
        return files

    def _output_scale(self, config: Any) -> float:
        # Older versions of transformers scale whenever the head is tied.
        is_scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        return float(config.d_model**-0.5) if is_scaled else 1.0


class MT5(T5):
    """Whatever its config says, it has a head of its own and does not scale its outputs."""

    name = "mt5"

    def is_head_tied(self, settings: Settings) -> bool:
        return False

    def _output_scale(self, config: Any) -> float:
        return 1.0


def _stack(config: Any, name: str, layers: int) -> Stack:
    # The first layer has the table of relative positions for all of them.
    first_attention = f"{name}.block.0.layer.0.SelfAttention"
    positions = RelativePositions(
        name=first_attention,
        table=f"{first_attention}.relative_attention_bias.weight",
        max_distance=config.relative_attention_max_distance,
    )
    return Stack(
        name=name,
        embedding=f"{name}.embed_tokens.weight",
        embedding_scale=1.0,
        positions=positions,
        layers=tuple(
            _layer(config, f"{name}.block.{index}.layer", is_decoder=name == "decoder")
            for index in range(layers)
        ),
        heads=config.num_heads,
        query_scale=1.0,
        final_norm=_norm(f"{name}.final_layer_norm"),
    )


def _layer(config: Any, blocks: str, *, is_decoder: bool) -> Layer:
    self_attention = _attention(config, f"{blocks}.0", is_cross=False)
    if not is_decoder:
        return Layer(self_attention, None, _feed_forward(config, f"{blocks}.1"))
    cross_attention = _attention(config, f"{blocks}.1", is_cross=True)
    return Layer(self_attention, cross_attention, _feed_forward(config, f"{blocks}.2"))


def _attention(config: Any, block: str, *, is_cross: bool) -> Attention:
    name = f"{block}.EncDecAttention" if is_cross else f"{block}.SelfAttention"
    width = config.num_heads * config.d_kv
    projections = tuple(_linear(f"{name}.{part}", config.d_model, width) for part in "qkv")
    own = 1 if is_cross else len(projections)
    return Attention(
        name=block,
        norm=_norm(f"{block}.layer_norm"),
        inputs=projections[:own],
        memory=projections[own:],
        output=_linear(f"{name}.o", width, config.d_model),
    )


def _feed_forward(config: Any, block: str) -> FeedForward:
    name = f"{block}.DenseReluDense"
    if config.is_gated_act:
        first = _linear(f"{name}.wi_0", config.d_model, config.d_ff)
        gated = _linear(f"{name}.wi_1", config.d_model, config.d_ff)
    else:
        first = _linear(f"{name}.wi", config.d_model, config.d_ff)
        gated = None
    return FeedForward(
        name=block,
        norm=_norm(f"{block}.layer_norm"),
        input=first,
        activation=f"{name}.act",
        gated=gated,
        output=_linear(f"{name}.wo", config.d_ff, config.d_model),
    )


def _linear(name: str, inputs: int, outputs: int) -> Linear:
    return Linear(name=name, inputs=inputs, outputs=outputs, weight=f"{name}.weight")


def _norm(name: str) -> Norm:
    return Norm(name=name, scale=f"{name}.weight")


def _differs_from_first_t5(files: Files) -> bool:
    """MADLAD-400 has its unknown token elsewhere. It and mT5 spell rare characters in bytes."""
    kind = json_in(files, TOKENIZER_CONFIG).get("tokenizer_class") or "T5Tokenizer"
    if kind.removesuffix("Fast") not in ("T5Tokenizer", "MT5Tokenizer"):
        return False
    if "tokenizer.json" in files:
        subwords = [entry[0] for entry in json_in(files, "tokenizer.json")["model"]["vocab"]]
    elif "spiece.model" in files:
        import sentencepiece

        processor = sentencepiece.SentencePieceProcessor(model_proto=files["spiece.model"])
        subwords = processor.id_to_piece(list(range(len(processor))))
    else:
        return False
    return subwords[_ASSUMED_UNKNOWN] != "<unk>" or BYTE_SUBWORDS.issubset(subwords)


def _with_own_unknown_and_bytes(files: Files, load: TokenizerLoader) -> Files:
    """Keep all that transformers' class for T5 makes, but for the two things that it assumes."""
    tokenizer = load(files)
    config = json_in(files, TOKENIZER_CONFIG)
    config.pop(OLDER_SPECIAL_TOKENS, None)
    config[SPECIAL_TOKENS] = list(map(str, tokenizer.extra_special_tokens))
    config |= {role: str(token) for role, token in tokenizer.special_tokens_map.items()}
    config["tokenizer_class"] = _PLAIN_CLASS
    config["model_input_names"] = tokenizer.model_input_names
    unknown = tokenizer.unk_token_id
    text = tokenizer.backend_tokenizer.to_str()
    del tokenizer  # which takes hundreds of MiB for these vocabularies
    trim_heap()

    saved = json.loads(text)
    model = saved["model"]
    if unknown < len(model["vocab"]):  # or else the config names a token that the model lacks
        model["unk_id"] = unknown
    if BYTE_SUBWORDS.issubset(subword for subword, _ in model["vocab"]):
        model["byte_fallback"] = True
        steps = [{"type": "ByteFallback"}, saved["decoder"]]
        saved["decoder"] = {"type": "Sequence", "decoders": steps}
    return files | {"tokenizer.json": as_json(saved, None), TOKENIZER_CONFIG: as_json(config)}
