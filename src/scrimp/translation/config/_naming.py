"""From settings to the flags and the files that they name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from scrimp.errors import InputError
from scrimp.text._parallel import ParallelText
from scrimp.text._sources import UNNAMED, Reading, TextFile

if TYPE_CHECKING:
    from scrimp.translation.config._config import TrainConfig


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def column_names(given: object, counts: Sequence[int] = (0, 2)) -> tuple[str, ...]:
    """From `en,fr`, or from a list of names or numbers."""
    words = [given] if isinstance(given, str) else given or ()
    if isinstance(words, list | tuple) and all(type(word) in (str, int) for word in words):
        names = str(words[0]).split(",") if len(words) == 1 else words
        found = tuple(str(name).strip() for name in names)
        if len(found) in counts and all(found):
            return found
    raise InputError(
        "--columns must be the source's column and the target's, by name or by number from 1, "
        f"as in en,fr or 2,4, but got {given!r}."
    )


def reading(config: TrainConfig) -> Reading:
    return Reading(config.encoding, column_names(config.columns))


def parallel_text(config: TrainConfig, name: Literal["train", "valid"]) -> ParallelText:
    """A table is read in the languages of the run's other files, if it has them."""
    held_out = [TextFile.named(file).language or "" for file in config.valid[:2]]
    languages = held_out if len(held_out) == 2 and all(held_out) else []
    text = ParallelText.named(config.train, "--train", reading(config), languages)
    if name == "train":
        return text
    languages = [language for language in text.direction() if language not in UNNAMED]
    return ParallelText.named(config.valid, "--valid", reading(config), languages)


def text_files(config: TrainConfig) -> dict[str, Sequence[TextFile]]:
    """By setting. A table of pairs is there twice."""
    pairs = parallel_text(config, "train").files, parallel_text(config, "valid").files
    return {"train": pairs[0], "valid": pairs[1], "mono": list(map(TextFile.named, config.mono))}
