"""One pass over a run's examples, which checks them and chooses those to hold out."""

import hashlib
import heapq
import zlib
from dataclasses import dataclass

from scrimp.errors import InputError
from scrimp.tasks.chat._examples import Examples
from scrimp.text.conversations._example import Example

_MOST_HELD_OUT = 100  # by default; each costs a pass at every validation
_HELD_OUT_SHARE = 10  # by default, one example in this many
_COMMON_SHARE = 20  # holding out a question of one example in this many would cost too many
_KEY_BYTES = 12  # so that not even billions of questions have two with one key


@dataclass(frozen=True)
class Survey:
    """What the files hold.

    Attributes:
        count: The training examples that have an answer.
        held_out: The keys of the questions that validation takes from the training files.
        validated: The keys of all of validation's questions.
        is_mostly_validated: Whether most training examples ask one of those. They then stay.
    """

    count: int
    held_out: frozenset[int]
    validated: frozenset[int]
    is_mostly_validated: bool
    fingerprints: dict[str, list[str]]


def key_of(example: Example) -> int:
    digest = hashlib.blake2b(example.question().encode(), digest_size=_KEY_BYTES).digest()
    return int.from_bytes(digest)


def survey(train: Examples, valid: Examples, holdout: int | None) -> Survey:
    """Read all the examples. With `holdout` None and no `valid`, choose how many to hold out."""
    validated = set()
    valid_mark = 0
    for example in valid:
        valid_mark = _marked(example, valid_mark)
        if example.answers():
            validated.add(key_of(example))
    if valid.names and not validated:
        raise InputError("No example of --valid has an answer. Check the files.")

    wanted = holdout
    if holdout is None:
        wanted = 0 if valid.names else _MOST_HELD_OUT * _HELD_OUT_SHARE
    smallest = _Smallest((wanted or 0) + _COMMON_SHARE)  # with some to spare for common ones
    count = overlapping = train_mark = 0
    for example in train:
        train_mark = _marked(example, train_mark)
        if example.answers():
            key = key_of(example)
            smallest.add(key)
            count += 1
            overlapping += key in validated
    if not count:
        raise InputError(
            "No example of --train has an answer: an assistant's message, a completion or text. "
            "Check the files."
        )

    keys = smallest.in_order(most_uses=max(1, count // _COMMON_SHARE))
    if holdout is None:
        holdout = min(wanted or 0, len(keys)) // _HELD_OUT_SHARE
    if holdout >= len(keys):
        raise InputError(
            f"--holdout {holdout} would leave nothing of {len(keys):,} different examples to train "
            "on. Give a smaller number."
        )
    held_out = frozenset(keys[:holdout])
    fingerprints = {"train": [f"{train_mark:08x}"], "valid": [f"{valid_mark:08x}"]}
    return Survey(count, held_out, held_out | validated, 2 * overlapping > count, fingerprints)


def _marked(example: Example, mark: int) -> int:
    """Continue a checksum with what is learned from an example, wherever its file now is."""
    contents = example.kind, example.messages, example.tools, sorted(example.untrained)
    return zlib.crc32(ascii((contents, example.direction)).encode(), mark)


class _Smallest:
    """The smallest of the different keys so far, which is a sample that ignores their order."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._negated: list[int] = []  # a heap
        self._uses: dict[int, int] = {}

    def add(self, key: int) -> None:
        if key in self._uses:
            self._uses[key] += 1
            return
        self._uses[key] = 1
        heapq.heappush(self._negated, -key)
        if len(self._negated) > self._most:
            del self._uses[-heapq.heappop(self._negated)]

    def in_order(self, most_uses: int) -> list[int]:
        """Those that came more often than `most_uses` go last."""
        return sorted(self._uses, key=lambda key: (self._uses[key] > most_uses, key))
