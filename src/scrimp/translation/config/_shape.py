"""From settings to the shape of the model: its sizes, and what its languages share."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from scrimp.data._batches import BatchSize
from scrimp.errors import InputError
from scrimp.models._spec import Spec
from scrimp.models.recurrent._spec import RecurrentSpec
from scrimp.models.transformer._spec import TransformerSpec
from scrimp.planner._planner import Limits
from scrimp.translation.config._objectives import Objectives

if TYPE_CHECKING:
    from scrimp.translation.config._config import TrainConfig

PRESET_FIELDS = ("n_enc_layers", "n_dec_layers", "dim", "ffn", "heads")
_PRESETS = {
    "tiny": (4, 4, 128, 256, 4),
    "small": (3, 3, 256, 1024, 4),
    "base": (6, 6, 512, 2048, 8),
}


def model_spec(config: TrainConfig, vocab_size: int) -> Spec:
    size, tie, used = sizes(config), ties(config), Objectives(config).used
    sources, targets = (tuple(dict.fromkeys(side)) for side in zip(*used, strict=True))
    common: dict[str, Any] = {
        "vocab_size": vocab_size,
        "dim": size["dim"],
        "encoder_layers": size["n_enc_layers"],
        "decoder_layers": size["n_dec_layers"],
        # The two sides of a lone direction count as two languages, whatever their names.
        "tie_source": tie["share_encdec_emb"] and (tie["share_lang_emb"] or len(used) > 1),
        "tie_output": tie["share_decpro_emb"],
        "sources": sources,
        "targets": targets,
        "share_inputs": tie["share_lang_emb"],
        "share_outputs": tie["share_output_emb"],
        "own_encoder_layers": _own_layers(config.share_enc, size["n_enc_layers"], "enc"),
        "own_decoder_layers": _own_layers(config.share_dec, size["n_dec_layers"], "dec"),
    }
    if config.arch != "transformer":
        return RecurrentSpec(cell=config.arch, **common)
    if size["dim"] % size["heads"]:
        raise InputError(
            f"--dim {size['dim']} is not a multiple of --heads {size['heads']}. Change one."
        )
    positions = Limits.for_max_len(config.max_len).positions
    return TransformerSpec(ffn=size["ffn"], heads=size["heads"], positions=positions, **common)


def length_limits(config: TrainConfig) -> Limits:
    generates = any(objective.generated for objective in Objectives(config).all)
    return Limits.for_max_len(config.max_len, back_translates=generates)


def sparse_embeddings(config: TrainConfig, spec: Spec, size: BatchSize) -> dict[str, int]:
    """The tables on the sparse path, each with the most tokens that an update looks up in it."""
    if not config.sparse_emb:
        return {}
    limits, objectives = length_limits(config), Objectives(config)
    lookups = Counter[str]()
    for embedding in dict.fromkeys(spec.toward(each).source_embedding for each in objectives.used):
        # Any objective may read any source language, as denoising swaps words.
        lookups[embedding] = len(objectives.all) * size.most_sentences * limits.trained_source
    for objective in objectives.all:
        lookups[spec.toward(objective.trained).target_embedding] += size.most_targets(
            limits.trained
        )
    for embedding in spec.stored_as("tables.output"):
        del lookups[embedding]
    return dict(lookups)


def sizes(config: TrainConfig) -> dict[str, int]:
    preset = zip(PRESET_FIELDS, _PRESETS[config.preset], strict=True)
    return {name: getattr(config, name) or size for name, size in preset}


def ties(config: TrainConfig) -> dict[str, bool]:
    """Everything is shared unless a flag, or what follows from one, says otherwise."""
    languages = config.share_lang_emb is not False
    output = languages if config.share_output_emb is None else config.share_output_emb
    projection = config.share_decpro_emb
    if projection is None:
        projection = output or not languages
    # A projection that is the decoder's input table is shared exactly when that table is.
    if projection and output != languages:
        conflict = (
            "--share-output-emb contradicts --no-share-lang-emb"
            if output
            else "--no-share-output-emb contradicts --share-lang-emb"
        )
        raise InputError(
            f"{conflict} while the projection is the decoder's input table (--share-decpro-emb). "
            "Pass --no-share-decpro-emb, or drop one of them."
        )
    return {
        "share_lang_emb": languages,
        "share_encdec_emb": config.share_encdec_emb is not False,
        "share_decpro_emb": projection,
        "share_output_emb": output,
    }


def _own_layers(shared: int | None, layers: int, side: str) -> int:
    if shared is not None and shared > layers:
        raise InputError(
            f"--share-{side} {shared} is more than the {layers} layers of --n-{side}-layers. "
            f"Share {layers} at most."
        )
    return 0 if shared is None else layers - shared
