"""`ResolvedRun`: everything that follows from a run's settings, worked out once."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from scrimp.data._batches import BatchSize
from scrimp.errors import InputError
from scrimp.models._spec import Spec
from scrimp.models.recurrent._spec import RecurrentSpec
from scrimp.models.transformer._spec import TransformerSpec
from scrimp.planner._planner import Limits
from scrimp.translation.config._config import (
    NO_SPARSE_EMBEDDING,
    TrainConfig,
    check_sizes,
    implied_settings,
    sizes,
    ties,
)
from scrimp.translation.config._objectives import Objectives
from scrimp.translation.config._text_files import TextFiles


@dataclass(frozen=True)
class ResolvedRun:
    """A run's settings with every default filled in, its text files and its objectives."""

    config: TrainConfig
    files: TextFiles
    objectives: Objectives
    kernels: str = "torch"  # or the build of the compiled kernels that the run trains with

    @property
    def batch_size(self) -> BatchSize:
        if self.config.batch_tokens is not None:
            return BatchSize(self.config.batch_tokens, "tokens")
        return BatchSize(self.config.batch_sentences or 1, "sentences")

    @property
    def limits(self) -> Limits:
        generates = any(objective.generated for objective in self.objectives.all)
        return Limits.for_max_len(self.config.max_len, back_translates=generates)

    def total_updates(self, per_epoch: int) -> int | None:
        """Return the number of updates that `--steps` and `--epochs` allow, if either is set."""
        total = min(self.config.steps or math.inf, (self.config.epochs or math.inf) * per_epoch)
        return None if total == math.inf else int(total)

    def changed(self, **settings: Any) -> "ResolvedRun":
        """Return the run with other sizes, for planning. It keeps its files and objectives."""
        check_sizes(config := replace(self.config, **settings))
        return _checked(replace(self, config=replace(config, **implied_settings(config))))

    def spec(self, vocab_size: int) -> Spec:
        """Return the model's sizes, and which weights its languages share."""
        config, used = self.config, self.objectives.used
        size, tie = sizes(config), ties(config)
        encoder, decoder = size["n_enc_layers"], size["n_dec_layers"]
        sources, targets = (tuple(dict.fromkeys(side)) for side in zip(*used, strict=True))
        common: dict[str, Any] = {
            "vocab_size": vocab_size,
            "dim": size["dim"],
            "encoder_layers": encoder,
            "decoder_layers": decoder,
            # The two sides of a lone direction count as two languages, whatever their names.
            "tie_source": tie["share_encdec_emb"] and (tie["share_lang_emb"] or len(used) > 1),
            "tie_output": tie["share_decpro_emb"],
            "sources": sources,
            "targets": targets,
            "share_inputs": tie["share_lang_emb"],
            "share_outputs": tie["share_output_emb"],
            "own_encoder_layers": 0 if config.share_enc is None else encoder - config.share_enc,
            "own_decoder_layers": 0 if config.share_dec is None else decoder - config.share_dec,
        }
        if config.arch != "transformer":
            return RecurrentSpec(cell=config.arch, **common)
        positions = self.limits.positions
        return TransformerSpec(ffn=size["ffn"], heads=size["heads"], positions=positions, **common)

    def sparse_embeddings(self, spec: Spec) -> dict[str, int]:
        """Return the maximum lookups per update of each embedding that `--sparse-emb` shards."""
        if not self.config.sparse_emb:
            return {}
        limits, objectives, size = self.limits, self.objectives, self.batch_size
        lookups = Counter[str]()
        for name in dict.fromkeys(spec.toward(each).source_embedding for each in objectives.used):
            # Any objective may read any source language, as denoising swaps words.
            lookups[name] = len(objectives.all) * size.most_sentences * limits.trained_source
        for each in objectives.all:
            lookups[spec.toward(each.trained).target_embedding] += size.most_targets(limits.trained)
        for name in spec.stored_as("tables.output"):
            del lookups[name]
        return dict(lookups)


def resolve(config: TrainConfig, files: TextFiles | None = None) -> ResolvedRun:
    """Fill in the defaults, and refuse settings that do not suit the files."""
    check_sizes(config)
    files = files or TextFiles(config)
    config = replace(config, **implied_settings(config), **Objectives(config, files).defaults())
    return _checked(ResolvedRun(config, files, Objectives(config, files)))


def _checked(run: ResolvedRun) -> ResolvedRun:
    if run.config.sparse_emb and not run.sparse_embeddings(run.spec(run.config.vocab_size)):
        raise InputError(NO_SPARSE_EMBEDDING)
    return run
