"""`ResolvedRun`: everything that follows from a run's settings, worked out once."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from scrimp.data._batches import BatchSize
from scrimp.errors import InputError
from scrimp.models._spec import Spec
from scrimp.models.recurrent._spec import RecurrentSpec
from scrimp.models.transformer._spec import TransformerSpec
from scrimp.optim._settings import UpdateSettings
from scrimp.planner._planner import Limits
from scrimp.runs._length import Length
from scrimp.settings._config import (
    NO_SPARSE_EMBEDDING,
    Arch,
    TrainConfig,
    check_sizes,
    implied_settings,
    sizes,
    ties,
)
from scrimp.settings._objectives import Objectives
from scrimp.settings._text_files import TextFiles
from scrimp.text._settings import TextSettings
from scrimp.text._vectors import VectorFile

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Group = TypeVar("_Group", bound="DataclassInstance")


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
        return Limits.for_max_len(self.text.max_len, back_translates=generates)

    @property
    def length(self) -> Length:
        return self._group(Length)

    @property
    def update(self) -> UpdateSettings:
        return self._group(UpdateSettings)

    @property
    def text(self) -> TextSettings:
        return self._group(TextSettings)

    @property
    def arch(self) -> Arch:
        assert self.config.arch is not None
        return self.config.arch

    @property
    def vectors(self) -> VectorFile | None:
        """The file that the input embeddings start from, if there is one."""
        config = self.config
        if not config.pretrained_emb:
            return None
        return VectorFile(Path(config.pretrained_emb), sizes(config)["dim"], config.encoding)

    def _group(self, kind: type[_Group]) -> _Group:
        """Return the settings that a dataclass has fields for."""
        return kind(**{each.name: getattr(self.config, each.name) for each in fields(kind)})

    def changed(self, **settings: Any) -> "ResolvedRun":
        """Return the run with other sizes, for planning. It keeps its files and objectives."""
        config = replace(self.config, **settings)
        check_sizes(config)
        return _checked(replace(self, config=replace(config, **implied_settings(config))))

    def spec(self, vocab_size: int) -> Spec:
        """Return the model's sizes, and which weights its languages share."""
        config = self.config
        used = self.objectives.used
        size = sizes(config)
        tie = ties(config)
        encoder = size["n_enc_layers"]
        decoder = size["n_dec_layers"]
        sources = tuple(dict.fromkeys(source for source, _ in used))
        targets = tuple(dict.fromkeys(target for _, target in used))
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
        arch = self.arch
        if arch != "transformer":
            return RecurrentSpec(cell=arch, **common)
        positions = self.limits.positions
        return TransformerSpec(ffn=size["ffn"], heads=size["heads"], positions=positions, **common)

    def sparse_embeddings(self, spec: Spec) -> dict[str, int]:
        """Return the maximum lookups per update of each embedding that `--sparse-emb` shards."""
        if not self.config.sparse_emb:
            return {}
        limits = self.limits
        objectives = self.objectives
        size = self.batch_size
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


def resolve_without_pairs(config: TrainConfig) -> ResolvedRun:
    """Fill in the defaults of a run whose files hold no pairs, and so have no languages."""
    run = resolve(replace(config, train=(), valid=()))
    return replace(run, config=replace(run.config, train=config.train, valid=config.valid))


def _checked(run: ResolvedRun) -> ResolvedRun:
    if run.config.sparse_emb and not run.sparse_embeddings(run.spec(run.text.vocab_size)):
        raise InputError(NO_SPARSE_EMBEDDING)
    return run
