"""What a backend needs to know of a run's text. This module does not import torch."""

from dataclasses import dataclass
from typing import NamedTuple

from scrimp.memory._estimates import stable_estimate
from scrimp.memory._sizes import MIB
from scrimp.runs._folder import RunFolder

# Maps two languages, as "en fr", to [subwords of the first, their guessed translations].
Lexicons = dict[str, list[list[int]]]

_LARGEST_RATIO = 2**17  # no --max-len allows more


class TextStatistics(NamedTuple):
    """What a saved model records of its training text."""

    length_ratio: float  # target tokens for each source token
    has_paragraphs: bool  # whether lines had several sentences

    @staticmethod
    def of(folder: RunFolder) -> "TextStatistics":
        """Check the model file for damage, and read them."""
        metadata = folder.model_metadata()
        ratio = metadata.get("length_ratio")
        if not (isinstance(ratio, float) and 0 < ratio < _LARGEST_RATIO):
            ratio = 1.0
        return TextStatistics(ratio, bool(metadata.get("paragraphs")))

    def as_metadata(self) -> dict[str, object]:
        metadata: dict[str, object] = {"length_ratio": self.length_ratio}
        if self.has_paragraphs:
            metadata["paragraphs"] = True
        return metadata


@dataclass(frozen=True)
class Learning:
    """The memory that learning the vocabulary needs."""

    start_bytes: int
    added_bytes: int  # 0 if there is nothing to learn
    halved_bytes: int  # the same for half as many subwords
    after_torch: bool

    def peak_bytes(self, runtime_bytes: int, *, halved: bool) -> int:
        added = self.halved_bytes if halved else self.added_bytes
        if self.after_torch:  # a retry with the reported minimum starts with the runtime loaded
            return max(self.start_bytes, runtime_bytes) + added
        return stable_estimate("text", self.start_bytes, 8 * MIB) + added


@dataclass(frozen=True)
class Inputs:
    """What one pass over a run's text found, with the vocabulary."""

    vocab_size: int
    vocabulary: bytes | None  # None with no text, or with no room to learn it
    fingerprints: dict[str, list[str]]
    lines: int | None  # of training text, if there is any
    building_bytes: int  # held by reading the training text, which ends before training begins
    reading_bytes: int  # the same for the text that is read during training
    examples: list[tuple[str, int, list[str]]]  # a few to show, each with its file and line
    longest_reference: int  # characters, in a line that validation scores against
    learning: Learning
