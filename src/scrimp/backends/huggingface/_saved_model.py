"""The tokenizer and the directions of a pretrained model that is saved."""

import logging
from contextlib import suppress
from pathlib import Path

from scrimp.backends._exporting import ExportRequest
from scrimp.backends._inputs import TextStatistics
from scrimp.backends.huggingface._directions import Directions
from scrimp.backends.huggingface._generation import Generation
from scrimp.backends.huggingface._model import loading, whole_load_bytes
from scrimp.backends.huggingface._pretrained import MARK, Pretrained
from scrimp.backends.huggingface._weight_check import WeightFiles
from scrimp.backends.huggingface.tokenizing._correcting import corrected
from scrimp.backends.huggingface.tokenizing._languages import (
    bare,
    is_language,
)
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.errors import InputError
from scrimp.memory._host import peak_resident_bytes
from scrimp.runs._folder import RunFolder
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._saved import read_run
from scrimp.text._sources import UNNAMED, Direction

_log = logging.getLogger("scrimp")
_UNKNOWN_RATIO = 1.5  # target tokens for each source token, where no training text tells


class SavedModel:
    """The tokenizer and the directions of a run, a Hugging Face folder or a model on the hub."""

    def __init__(self, run: ResolvedRun, folder: RunFolder) -> None:
        self.source = Pretrained.find(folder.path)
        self.is_run = folder.config.is_file()
        prefix = self.source.prefix if run.config.prefix is None else run.config.prefix
        self._has_chosen_prefix = bool(prefix) or run.config.prefix is not None or self.is_run
        before = peak_resident_bytes()
        name = str(self.source)
        trained = trained_directions(self.source)
        files = self.source.files()
        if not trained:  # or else the tokenizer has to stay the one of its training
            files = corrected(files, name)
        with loading(name):
            files = Generation(files).files()
        self.tokenizer = PretrainedTokenizer(files, name, prefix, trained)
        self.tokenizer.keep_codes_for_export()
        # A peak from before is the caller's own, which is not the tokenizer's doing.
        peak = peak_resident_bytes()
        self.tokenizer_peak = peak if peak > before else 0
        self.directions = trained or [self._stated_direction()]

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        return Directions(self.directions, self.tokenizer).pick(source, target, names)

    def statistics(self) -> TextStatistics:
        if self.is_run:
            return TextStatistics.of(RunFolder(self.source.folder))
        return TextStatistics(_UNKNOWN_RATIO, has_paragraphs=False)

    def weights_to_convert(
        self, request: ExportRequest, needed: int, scratch: Path | None
    ) -> WeightFiles:
        """Fetch and check the weights, if the budget holds them and `needed` bytes of work."""
        if self.source.hub_name:  # so that a hopeless budget is refused before the download
            request.require_room(needed, self.tokenizer_peak)
        weights = WeightFiles(self.source)
        request.require_room(needed + whole_load_bytes(self.source, scratch), self.tokenizer_peak)
        weights.require_checksums()
        return weights

    def warn_of_no_prefix(self) -> None:
        if self.source.family.needs_task_prefix and not self._has_chosen_prefix:
            _log.warning(
                f'{self.source} may need its task, as in --prefix "translate English to German: ".'
            )

    def _stated_direction(self) -> Direction:
        """Return the direction in the model's files. A multilingual one's may be a mere default."""
        theirs = self.tokenizer.theirs
        if self.tokenizer.tags_sources and getattr(theirs, "tgt_lang", None):
            with suppress(InputError):
                source = self.tokenizer.code(theirs.src_lang)
                target = self.tokenizer.code(theirs.tgt_lang)
                return bare(source), bare(target)
        return only_direction(self.tokenizer)


def trained_directions(model: Pretrained) -> list[Direction]:
    """Return the directions of a run or an export. Any other model has none."""
    folder = RunFolder(model.folder)
    if folder.config.is_file():
        return read_run(folder).objectives.directions
    match model.config.get(MARK):
        case [str(source), str(target)]:
            return [(source, target)]
    return []


def only_direction(tokenizer: PretrainedTokenizer) -> Direction:
    """Return the languages that a model was made for, on the sides that have just one."""
    source, target = tokenizer.family.stated_languages(tokenizer.theirs)
    if not is_language(source):
        source = UNNAMED[0]
    if not is_language(target) or tokenizer.codes:
        target = UNNAMED[1]
    return source, target
