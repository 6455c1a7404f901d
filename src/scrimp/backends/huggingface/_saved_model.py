"""The tokenizer and the directions of a pretrained model that is saved."""

from contextlib import suppress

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
        self.source, self.is_run = Pretrained.find(folder.path), folder.config.is_file()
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
        self.tokenizer_peak = peak if (peak := peak_resident_bytes()) > before else 0
        self.directions = trained or [self._stated_direction()]

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        tokenizer, known = self.tokenizer, self.directions
        asked = [self._as_known(name, side) for side, name in enumerate([source, target])]
        is_open = tokenizer.tags_sources, tokenizer.tags_targets
        for side in 0, 1:  # any language will do if the model has codes, or has not said
            languages = {each[side] for each in known}
            is_unnamed = languages == {UNNAMED[side]}
            if (name := asked[side]) and name not in languages and (is_open[side] or is_unnamed):
                known = list({(name, b) if side == 0 else (a, name): 0 for a, b in known})
        if all(is_open) and asked[0] and asked[1]:
            known = [(asked[0], asked[1])]
        found = pick_direction(known, asked[0], asked[1], names)
        for language, is_needed in zip(found, is_open, strict=True):
            if is_needed and language in UNNAMED:
                wanted = " and ".join(n for n, on in zip(names, is_open, strict=True) if on)
                raise InputError(f"{self.source} knows several languages. Choose with {wanted}.")
            if is_needed:
                tokenizer.code(language)
        return found

    def _as_known(self, name: str | None, side: int) -> str | None:
        """Return the model's own name for a language, so that `fra` finds `fr`."""
        known = {each[side] for each in self.directions} - {*UNNAMED}
        if name is None or name in known:
            return name
        if (self.tokenizer.tags_sources, self.tokenizer.tags_targets)[side]:
            same = [
                each for each in known if self.tokenizer.code(each) == self.tokenizer.code(name)
            ]
        else:
            same = [each for each in known if is_same_language(name, each)]
        return same[0] if len(same) == 1 else name

    def _stated_direction(self) -> Direction:
        """Return the direction in the model's files. A multilingual one's may be a mere default."""
        theirs = self.tokenizer.theirs
        if self.tokenizer.tags_sources and getattr(theirs, "tgt_lang", None):
            with suppress(InputError):
                return bare(self.tokenizer.code(theirs.src_lang)), bare(
                    self.tokenizer.code(theirs.tgt_lang)
                )
        return marian_direction(self.tokenizer)


def trained_directions(model: Pretrained) -> list[Direction]:
    """Return the directions of a run or an export. Any other model has none."""
    folder = RunFolder(model.folder)
    if folder.config.is_file():
        return read_run(folder).objectives.directions
    match model.config.get(MARK):
        case [str(source), str(target)]:
            return [(source, target)]
    return []


def marian_direction(tokenizer: PretrainedTokenizer) -> Direction:
    """Return the languages that an OPUS-MT model was made for, on the sides that have just one."""
    source, target = (
        str(getattr(tokenizer.theirs, f"{side}_lang", "")) for side in ("source", "target")
    )
    return (
        source if is_language(source) else UNNAMED[0],
        target if is_language(target) and not tokenizer.codes else UNNAMED[1],
    )
