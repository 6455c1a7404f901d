"""Choosing the direction in which a pretrained model translates. This imports no transformers."""

from itertools import compress

from scrimp.backends.huggingface.tokenizing._coded import CodedTokenizer
from scrimp.backends.huggingface.tokenizing._languages import is_same_language
from scrimp.errors import InputError
from scrimp.settings._directions import pick_direction
from scrimp.text._sources import UNNAMED, Direction


class Directions:
    """Those that a model is `known` for, and any others that its language codes allow."""

    def __init__(self, known: list[Direction], tokenizer: CodedTokenizer) -> None:
        self._known = known
        self._tokenizer = tokenizer

    def pick(self, source: str | None, target: str | None, names: tuple[str, str]) -> Direction:
        source = self._as_known(source, side=0)
        target = self._as_known(target, side=1)
        found = pick_direction(self._possible_directions(source, target), source, target, names)
        for language, has_code in zip(found, self._has_codes, strict=True):
            if not has_code:
                continue
            if language in UNNAMED:
                wanted = " and ".join(compress(names, self._has_codes))
                raise InputError(
                    f"{self._tokenizer.name} knows several languages. Choose with {wanted}."
                )
            self._tokenizer.code(language)  # refuses one that the model lacks
        return found

    @property
    def _has_codes(self) -> tuple[bool, bool]:
        """Whether the model is told the language of the source, and of the target, by a code."""
        return self._tokenizer.tags_sources, self._tokenizer.tags_targets

    def _possible_directions(self, source: str | None, target: str | None) -> list[Direction]:
        if source and target and all(self._has_codes):
            return [(source, target)]
        known = self._known
        if source and self._takes_new_language(source, side=0):
            known = list(dict.fromkeys((source, other) for _, other in known))
        if target and self._takes_new_language(target, side=1):
            known = list(dict.fromkeys((other, target) for other, _ in known))
        return known

    def _takes_new_language(self, name: str, side: int) -> bool:
        """Any language will do if the model has codes, or has not said which it knows."""
        languages = {each[side] for each in self._known}
        if name in languages:
            return False
        return self._has_codes[side] or languages == {UNNAMED[side]}

    def _as_known(self, name: str | None, side: int) -> str | None:
        """Return the model's own name for a language, so that `fra` finds `fr`."""
        known = {each[side] for each in self._known} - {*UNNAMED}
        if name is None or name in known:
            return name
        if self._has_codes[side]:
            code = self._tokenizer.code
            same = [each for each in known if code(each) == code(name)]
        else:
            same = [each for each in known if is_same_language(name, each)]
        return same[0] if len(same) == 1 else name
