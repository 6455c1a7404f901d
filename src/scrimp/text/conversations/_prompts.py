"""The prompt that asks a language model for a translation."""

import re

from scrimp.errors import InputError
from scrimp.text._language_names import name_of
from scrimp.text._sources import UNNAMED, Direction

TEXT = "{text}"
_USUAL = "Translate from {source_language} to {target_language}:\n{text}"
_LANGUAGE = re.compile(r"\{(source|target)_language\}")


def usual_prompt(direction: Direction, *, has_template: bool) -> str:
    """Without a template, a line end is what tells the model that its answer begins."""
    prompt = TEXT if set(direction) & set(UNNAMED) else _USUAL
    return prompt if has_template else f"{prompt}\n"


def check_prompt(prompt: str) -> None:
    if TEXT not in prompt:
        raise InputError(f"--prompt has no {TEXT}, which stands for the sentence. Add it.")


def prompt_for(prompt: str, direction: Direction) -> str:
    """Fill in the languages. A shell makes a line end hard to type, so `\\n` stands for one."""

    def language(found: re.Match[str]) -> str:
        code = direction[0] if found[1] == "source" else direction[1]
        if code in UNNAMED:
            raise InputError(
                f"The prompt has {found[0]}, and that language is not known. Name it: as in "
                "en:FILE or en,fr:TABLE for training, and with --from and --to for translating."
            )
        return name_of(code)

    return _LANGUAGE.sub(language, prompt.replace("\\n", "\n"))
