"""Keeping the sentences that validation translates out of the training text.

A model that has trained on a source, with any translation, scores too well on it. So an example
overlaps if one of its sides is a validation source in that side's language. That covers a second
translation, the reverse direction, a third language and monolingual text.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile

from scrimp.data._corpus import Counts
from scrimp.settings._objectives import Objectives, Route
from scrimp.text._line_set import LineSet
from scrimp.utils._files import writing_to

_log = logging.getLogger("scrimp")


class MostlyOverlapping(Exception):
    """Most of a text overlaps, so leaving that out would leave little to learn from."""


class Overlap:
    """A filter of training text. Its table lies in `folder`, with no name, until `stack` closes."""

    def __init__(self, objectives: Objectives, folder: Path, stack: ExitStack) -> None:
        self._objectives = objectives
        self._validation = objectives.validation()
        self._languages = {source for source, _ in self._validation}
        self._folder = folder
        self._stack = stack

    def training_text(
        self, route: Route, counts: Counts, *, leave_out: bool
    ) -> Iterator[tuple[str, ...]]:
        """Yield a text's examples but for the pairs of `--holdout`, and count those that overlap.

        With `leave_out`, these are not yielded either, and the end may raise `MostlyOverlapping`.
        """
        sides = [(side, name) for side, name in enumerate(route) if name in self._languages]
        has_holdouts = bool(self._objectives.holdouts)
        overlapping = 0
        apart = 0
        for example in self._objectives.whole_text(route):
            if has_holdouts and self._objectives.holds_out(example):
                counts.held_out += 1
            elif not all(example):
                yield example  # the corpus counts it as blank
            elif self._overlaps(example, sides):
                overlapping += 1
                if not leave_out:
                    yield example
            else:
                apart += 1
                yield example
        if not leave_out:
            counts.overlapping = overlapping
        elif overlapping > apart:
            raise MostlyOverlapping
        else:
            counts.held_out += overlapping

    def _overlaps(self, example: tuple[str, ...], sides: list[tuple[int, str]]) -> bool:
        return any(_tagged(language, example[side]) in self._sources for side, language in sides)

    @cached_property
    def _sources(self) -> LineSet:
        most = sum(1 for _ in self._tagged_sources())
        with writing_to(self._folder):
            file = TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            self._stack.enter_context(file)
            sources = LineSet(file, most)
            for line in self._tagged_sources():
                sources.add(line)
        return sources

    def _tagged_sources(self) -> Iterator[str]:
        for (language, _), pairs in self._validation.items():
            for source, _ in filter(all, pairs):
                yield _tagged(language, source)


def warn_of_overlap(route: Route, counts: Counts, *, has_valid: bool) -> None:
    """Say what became of a text's overlap. What `--holdout` leaves out needs no warning."""
    examples = f"{'-'.join(route)} training {'pairs' if len(route) == 2 else 'lines'}"
    if counts.overlapping:
        _log.warning(
            f"{counts.overlapping:,} {examples} have a sentence that validation translates, and "
            "stay in training. So the score is on seen text, and is too high. For a true one, "
            "start a new run whose validation shares less than half of the training text."
        )
    elif counts.held_out and has_valid:
        _log.warning(
            f"{counts.held_out:,} {examples} have a sentence that validation translates, so they "
            "are left out of training."
        )


def _tagged(language: str, line: str) -> str:
    return f"{language}\n{line}"
