"""Suggested changes that may lower a run's minimum budget. This module does not import torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from scrimp.memory._sizes import format_size
from scrimp.models._spec import Spec
from scrimp.runs._record import flag
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import ResolvedRun

Changes = dict[str, Any]  # new values of settings


@dataclass(frozen=True)
class Advice:
    """A change of flags or of the number of ranks, and the budgets that it would need."""

    flags: list[str]  # to append to the command
    ranks: int
    minimum_bytes: int
    in_memory_bytes: int  # the smallest budget that offloads no optimizer state
    changes_model: bool


def ideas(run: ResolvedRun, spec: Spec) -> Iterator[Changes]:
    """Yield changes to the settings. Some may save nothing, or conflict with a setting."""
    config = run.config
    ties = "share_lang_emb", "share_encdec_emb", "share_decpro_emb", "share_output_emb"
    if not config.share_encdec_emb:
        yield {"share_encdec_emb": True}
    if not config.share_decpro_emb:
        yield {"share_decpro_emb": True}
    if not config.share_lang_emb:
        yield {"share_lang_emb": True, "share_output_emb": True}
    yield {name: True for name in ties if not getattr(config, name)}
    yield {"share_enc": spec.encoder_layers, "share_dec": spec.decoder_layers}
    if not config.init:
        yield from _smaller_shapes(config, spec)
    yield {"max_len": max(1, run.text.max_len // 2)}
    if config.word_swap:
        yield {"word_swap": 0}
    yield from ({"optimizer": kind} for kind in ("adamw8bit", "adafactor"))
    yield {"average": 0}


def _smaller_shapes(config: TrainConfig, spec: Spec) -> Iterator[Changes]:
    encoder = max(1, spec.encoder_layers - 1)
    decoder = max(1, spec.decoder_layers - 1)
    fewer: Changes = {"n_enc_layers": encoder, "n_dec_layers": decoder}
    if config.share_enc is not None:
        fewer["share_enc"] = max(0, encoder - spec.own_encoder_layers)
    if config.share_dec is not None:
        fewer["share_dec"] = max(0, decoder - spec.own_decoder_layers)
    yield fewer
    yield {"ffn": max(1, (config.ffn or 0) // 2)}
    if not config.pretrained_emb:
        yield {"dim": spec.dim // 2}
    if not config.vocab and spec.vocab_size >= 1000:
        yield {"vocab_size": spec.vocab_size // 2}


def as_flags(changes: Changes) -> list[str]:
    words = []
    for name, value in changes.items():
        words += [flag(name)] if value is True else [flag(name), str(value)]
    return words


def advice_lines(summary: dict[str, Any]) -> list[str]:
    """Format the advice in `summary`, which is the object that `scrimp plan --json` prints."""

    def listed(heading: str, figure: str, found: list[dict[str, Any]]) -> list[str]:
        lines = []
        for advice in sorted(found, key=lambda advice: advice[figure]):
            size = format_size(advice[figure])
            saved = format_size(summary[figure] - advice[figure])
            how = " ".join(advice["flags"]) or f"{advice['ranks']} ranks, for each"
            effect = "changes the model" if advice["changes_model"] else "the same model"
            lines.append(f"  {size} ({saved} less) with {how}: {effect}")
        return [heading, *lines] if lines else []

    everything = summary["advice"] + summary["alternatives"]
    lower = [advice for advice in everything if advice["minimum_bytes"] < summary["minimum_bytes"]]
    lines = [] if summary["fits"] else [*summary["notes"]]
    lines += listed("Each of these lowers the minimum:", "minimum_bytes", lower)
    if summary["no_streaming"]:
        lines.append(f"Offloading optimizer state would too, but {summary['no_streaming']}.")
    heading = (
        f"Below {format_size(summary['in_memory_bytes'])} the optimizer state is offloaded, which "
        "takes some time. Each of these keeps it in memory from:"
    )
    faster = [a for a in everything if a["in_memory_bytes"] < summary["in_memory_bytes"]]
    faster = [a for a in faster if a not in lower or "--lora" in a["flags"]]
    return lines + listed(heading, "in_memory_bytes", faster)
