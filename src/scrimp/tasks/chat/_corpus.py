"""A run's examples as token ids on disk, with counts of what was left out. Only rank 0 has it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from scrimp.backends.causal._encoding import TooLong
from scrimp.backends.causal._format import ChatFormat
from scrimp.data._labelled import Labelled, LabelledFile
from scrimp.errors import InputError
from scrimp.settings._resolve import ResolvedRun
from scrimp.tasks.chat._examples import Examples
from scrimp.tasks.chat._survey import Survey, key_of
from scrimp.text._sources import Direction
from scrimp.text.conversations._example import Example

_SAMPLES = 3
_SAMPLE_PROMPT_TOKENS = 512  # a longer one would be slow to answer, and to read in the report
_SHOWN_TOKENS = 400  # the example that is shown should fit on a screen


@dataclass
class Counts:
    """Of the examples in the files of one flag."""

    examples: int = 0
    tokens: int = 0
    answer_tokens: int = 0
    longest: int = 0
    no_answer: int = 0
    too_long: int = 0
    longest_left_out: int = 0
    held_out: int = 0  # left out because validation has their question
    on_seen_text: int = 0  # kept although it has


class Question(NamedTuple):
    """The first answer of an example, and what leads to it."""

    prompt: list[int]
    answer: list[int]
    shown: str  # the last message before the answer
    direction: Direction | None


class Corpus:
    """The tokens of training and of validation, in files with no name in `folder`.

    Attributes:
        directions: For pairs, those that validation has, and each one's examples in `valid`.
        samples: A few short questions, from validation if it has any.
        shown: Where one short example is from, and its sequence, to show what is trained.
    """

    def __init__(self, run: ResolvedRun, found: Survey, form: ChatFormat, folder: Path) -> None:
        self._form = form
        self._max_len = run.text.max_len
        self.train = LabelledFile(folder)
        self.valid = LabelledFile(folder)
        self.counts = {"train": Counts(), "valid": Counts()}
        self.directions: dict[Direction, list[range]] = {}
        self.shown: tuple[str, Labelled] | None = None
        self._samples: dict[str, list[Question]] = {"train": [], "valid": []}

        for example in Examples.for_validation(run):
            self._add("valid", example)
        self._add_training(Examples.for_training(run), found)
        self.train.finish()
        self.valid.finish()
        self.samples = self._samples["valid"] or self._samples["train"]
        self._require_some("train")
        if run.config.valid:
            self._require_some("valid")

    def _add_training(self, examples: Examples, found: Survey) -> None:
        counts = self.counts["train"]
        waiting = set(found.held_out)
        for example in examples:
            key = key_of(example) if example.answers() else None
            if key not in found.validated:
                self._add("train", example)
            elif found.is_mostly_validated:
                counts.on_seen_text += 1
                self._add("train", example)
            else:
                counts.held_out += 1
                if key in waiting:
                    waiting.remove(key)
                    self._add("valid", example)

    def _add(self, part: str, example: Example) -> None:
        counts = self.counts[part]
        try:
            sequences = self._form.encode(example, self._max_len)
        except TooLong as length:
            counts.too_long += 1
            counts.longest_left_out = max(counts.longest_left_out, length.tokens)
            return
        if not sequences:
            counts.no_answer += 1
            return
        if part == "valid" and example.direction:
            self._note_direction(example.direction)
        (self.train if part == "train" else self.valid).append(sequences)
        counts.examples += 1
        for sequence in sequences:
            counts.tokens += len(sequence.ids)
            counts.answer_tokens += sequence.answer_tokens
            counts.longest = max(counts.longest, len(sequence.ids))
        self._note_sample(part, example, sequences[0])
        if part == "train" and self._is_better_to_show(sequences[-1]):
            self.shown = example.origin, sequences[-1]

    def _note_direction(self, direction: Direction) -> None:
        """The examples of one file follow each other, so a few ranges list them all."""
        ranges = self.directions.setdefault(direction, [])
        index = len(self.valid)
        start = ranges.pop().start if ranges and ranges[-1].stop == index else index
        ranges.append(range(start, index + 1))

    def _note_sample(self, part: str, example: Example, sequence: Labelled) -> None:
        samples = self._samples[part]
        if len(samples) == _SAMPLES:
            return
        prompt, answer = sequence.first_answer()
        shown = example.messages[example.answers()[0] - 1]["content"]
        if example.kind == "text":  # its start is all that there is to ask with
            half = len(answer) // 2
            prompt = prompt + answer[: min(half, _SAMPLE_PROMPT_TOKENS // 16)]
            answer = sequence.ids[len(prompt) :].tolist()
            shown = self._form.decode(prompt)
        if len(prompt) <= _SAMPLE_PROMPT_TOKENS:
            samples.append(Question(prompt, answer, shown, example.direction))

    def _is_better_to_show(self, sequence: Labelled) -> bool:
        if self.shown is None:
            return True
        length = len(self.shown[1].ids)
        return length > _SHOWN_TOKENS and len(sequence.ids) < length

    def _require_some(self, part: str) -> None:
        counts = self.counts[part]
        if counts.examples:
            return
        way_out = "Check the files."
        if counts.too_long:
            way_out = f"--max-len {counts.longest_left_out} would keep them, if the model takes it."
        raise InputError(
            f"No example of --{part} is left: {counts.no_answer:,} have no answer, "
            f"{counts.held_out:,} are left out for validation, and {counts.too_long:,} have more "
            f"tokens than --max-len {self._max_len}. {way_out}"
        )
