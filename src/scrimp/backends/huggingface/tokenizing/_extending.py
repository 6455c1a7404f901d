"""`--add-language`: new codes and characters for a tokenizer, after every id that it has."""

import logging
from typing import NamedTuple

from scrimp.backends.huggingface._files import Files, as_json, json_in
from scrimp.backends.huggingface.tokenizing._editing import VocabularyEditor
from scrimp.backends.huggingface.tokenizing._languages import bare, is_same_language, matching
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.errors import InputError, ScrimpError
from scrimp.settings._objectives import Objectives
from scrimp.text._sources import UNNAMED

_log = logging.getLogger("scrimp")


class Extension(NamedTuple):
    """A model's small files, and the id of each token that is new on each side."""

    files: Files
    source: dict[str, int]
    target: dict[str, int]

    def check(self, tokenizer: PretrainedTokenizer) -> None:
        """Make sure that transformers has read the new files as they were meant."""
        for tokens, is_target in (self.source, False), (self.target, True):
            if tokens and not tokens.items() <= tokenizer.vocabulary(target=is_target).items():
                raise ScrimpError(
                    f"{type(tokenizer.theirs).__name__} did not keep the tokens that were added. "
                    "Train without --add-language."
                )


def extended(tokenizer: PretrainedTokenizer, names: str, objectives: Objectives) -> Extension:
    """Add the codes in `names`, and the characters of the training text that are missing."""
    languages = {language for route in objectives.texts for language in route}
    codes = []
    for name in filter(None, map(str.strip, names.split(","))):
        _require_text_in(name, languages)
        code = _new_code(tokenizer, name)
        if code and code not in codes:
            codes.append(code)

    editor = VocabularyEditor(tokenizer, codes, objectives)
    if tokenizer.theirs.is_fast:
        source, target = editor.extend_tokenizer_json()
    else:
        source, target = tokenizer.family.extend_slow_tokenizer(editor)

    config = json_in(editor.files, "config.json")
    for key, new in ("vocab_size", source), ("decoder_vocab_size", target):
        rows = getattr(tokenizer.config, key, None)
        if rows:
            config[key] = max(rows, 1 + max(new.values(), default=0))
    characters = len({*source, *target} - {*codes})
    _log.info(f"The vocabulary gains {', '.join([*codes, f'{characters:,} characters'])}.")
    return Extension(editor.files | {"config.json": as_json(config)}, source, target)


def _require_text_in(name: str, languages: set[str]) -> None:
    are_unnamed = languages == {*UNNAMED}
    if not are_unnamed and not any(is_same_language(each, name) for each in languages):
        raise InputError(
            f"--add-language has {name!r}, but the text is in {', '.join(sorted(languages))}. "
            f"Correct it, or name the file like {name}:FILE."
        )


def _new_code(tokenizer: PretrainedTokenizer, name: str) -> str | None:
    """Return the token to add for a language, unless the model has one or uses none."""
    form = tokenizer.form
    if form is None or not tokenizer.codes:
        return None
    token = form.template.format(bare(name))
    if token in tokenizer.codes:
        return None
    # A well-formed code with a script or a territory is new, even if the model has its language.
    is_variant = form.matches(token) and "_" in bare(name)
    if not is_variant and matching(name, tokenizer.codes):
        return None
    if not form.matches(token):
        raise InputError(
            f"{tokenizer.name} writes a code like {form.example}, which {name!r} is not. "
            "Correct --add-language."
        )
    return token
