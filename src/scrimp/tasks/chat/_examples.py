"""A run's examples, from files of conversations or of pairs. This module does not import torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scrimp.settings._resolve import ResolvedRun
from scrimp.text._parallel import ParallelText
from scrimp.text._sources import FileName, Reading
from scrimp.text.conversations._example import Example, completion
from scrimp.text.conversations._files import read_examples
from scrimp.text.conversations._prompts import prompt_for


@dataclass(frozen=True)
class Examples:
    """The examples in the files of one flag, to be read any number of times.

    With a `prompt`, the files hold `pairs`.
    """

    names: Sequence[FileName]
    reading: Reading
    prompt: str | None = None
    pairs: ParallelText | None = None

    @staticmethod
    def for_training(run: ResolvedRun) -> "Examples":
        return Examples(run.config.train, run.files.reading, run.config.prompt, run.files.train)

    @staticmethod
    def for_validation(run: ResolvedRun) -> "Examples":
        return Examples(run.config.valid, run.files.reading, run.config.prompt, run.files.valid)

    def __iter__(self) -> Iterator[Example]:
        if self.prompt is None or self.pairs is None:
            yield from read_examples(self.names, self.reading)
            return
        for direction, text in self.pairs.by_direction().items():
            prompt = prompt_for(self.prompt, direction)
            for number, (source, target) in enumerate(text, start=1):
                origin = f"{text.files[0].path}, pair {number}"
                answer = target if source else ""  # nothing is to be learned from no source
                yield completion(origin, source, answer, prompt=prompt, direction=direction)
