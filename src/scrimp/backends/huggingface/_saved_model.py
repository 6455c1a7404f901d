"""The tokenizer and the directions of a pretrained model that is saved."""

from contextlib import suppress
from itertools import compress

from scrimp.backends.huggingface._generation import Generation
from scrimp.backends.huggingface._model import loading
from scrimp.backends.huggingface._pretrained import MARK, Pretrained
from scrimp.backends.huggingface.tokenizing._correcting import corrected
from scrimp.backends.huggingface.tokenizing._languages import (
    bare,
    is_language,
    is_same_language,
)
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.errors import InputError
from scrimp.memory._host import peak_resident_bytes
from scrimp.runs._folder import RunFolder
from scrimp.settings._directions import pick_direction
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._saved import read_run
from scrimp.text._sources import UNNAMED, Direction


class SavedModel:
    """The tokenizer and the directions of a run, a Hugging Face folder or a model on the hub."""

    def __init__(self, run: ResolvedRun, folder: RunFolder) -> None:
        self.source = Pretrained.find(folder.path)
        self.is_run = folder.config.is_file()
        prefix = self.source.prefix if run.config.prefix is None else run.config.prefix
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
        source = self._as_known(source, side=0)
        target = self._as_known(target, side=1)
        found = pick_direction(self._possible_directions(source, target), source, target, names)
        for language, has_code in zip(found, self._has_codes, strict=True):
            if not has_code:
                continue
            if language in UNNAMED:
                wanted = " and ".join(compress(names, self._has_codes))
                raise InputError(f"{self.source} knows several languages. Choose with {wanted}.")
            self.tokenizer.code(language)  # refuses one that the model lacks
        return found

    @property
    def _has_codes(self) -> tuple[bool, bool]:
        """Whether the model is told the language of the source, and of the target, by a code."""
        return self.tokenizer.tags_sources, self.tokenizer.tags_targets

    def _possible_directions(self, source: str | None, target: str | None) -> list[Direction]:
        if source and target and all(self._has_codes):
            return [(source, target)]
        known = self.directions
        if source and self._takes_new_language(source, side=0):
            known = list(dict.fromkeys((source, other) for _, other in known))
        if target and self._takes_new_language(target, side=1):
            known = list(dict.fromkeys((other, target) for other, _ in known))
        return known

    def _takes_new_language(self, name: str, side: int) -> bool:
        """Any language will do if the model has codes, or has not said which it knows."""
        languages = {each[side] for each in self.directions}
        if name in languages:
            return False
        return self._has_codes[side] or languages == {UNNAMED[side]}

    def _as_known(self, name: str | None, side: int) -> str | None:
        """Return the model's own name for a language, so that `fra` finds `fr`."""
        known = {each[side] for each in self.directions} - {*UNNAMED}
        if name is None or name in known:
            return name
        if self._has_codes[side]:
            code = self.tokenizer.code
            same = [each for each in known if code(each) == code(name)]
        else:
            same = [each for each in known if is_same_language(name, each)]
        return same[0] if len(same) == 1 else name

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
