"""Files with their languages, and pairs of files whose lines translate each other."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from scrimp.errors import InputError
from scrimp.text._reading import clean, read_blocks, read_lines, uncompressed_name

Direction = tuple[str, str]  # the source and target languages

UNNAMED: Direction = ("src", "tgt")
_LANGUAGE = r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8})?"
_NOT_LANGUAGES = {"bpe", "csv", "dat", "in", "out", "raw", "ref", "tmx", "tok", "tsv", "txt"}


@dataclass(frozen=True)
class TextFile:
    path: Path
    language: str | None  # None if the name does not tell

    @staticmethod
    def named(name: str | os.PathLike[str]) -> "TextFile":
        """Read a language from a prefix (`en:a.txt`) or a suffix (`train.en`, `train.en.gz`)."""
        name = os.fspath(name)
        if match := re.fullmatch(f"({_LANGUAGE}):(.+)", name):
            return TextFile(Path(match[2]).expanduser(), match[1])
        path = Path(name)
        suffix = uncompressed_name(path).suffix[1:]
        known = re.fullmatch(_LANGUAGE, suffix) and suffix.lower() not in _NOT_LANGUAGES
        return TextFile(path, suffix if known else None)

    def absolute_name(self) -> str:
        """A name for the same file and language that holds in any working directory."""
        name = str(self.path.absolute())
        return name if self.named(name).language == self.language else f"{self.language}:{name}"


@dataclass(frozen=True)
class Survey:
    """What one pass over a file found."""

    lines: int
    longest: int  # characters in its longest line
    fingerprint: str  # of its text, whatever its compression, encoding and line ends
    sample: list[str]  # evenly spaced lines


def survey(path: Path, encoding: str, sample_chars: int = 0) -> Survey:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. It is read more than once, so save it.")
    count = longest = crc = held = 0
    sample: list[str] = []
    stride = 1
    for lines in read_blocks(path, encoding):
        crc = zlib.crc32("\n".join([*lines, ""]).encode(), crc)
        longest = max(longest, max(map(len, lines)))
        if sample_chars:
            picked = lines[-count % stride :: stride]
            sample += picked
            held += _weight(picked)
            while held > sample_chars and len(sample) > 1:
                sample, stride = sample[::2], 2 * stride
                held = _weight(sample)
        count += len(lines)
    return Survey(count, longest, f"{count}:{crc:08x}", sample)


def _weight(lines: list[str]) -> int:
    return sum(map(len, lines)) + 8 * len(lines)  # so that blank lines are not free


@dataclass(frozen=True)
class ParallelText:
    """Source and target files, in turn, for one direction of translation."""

    files: tuple[TextFile, ...]
    encoding: str

    @staticmethod
    def named(names: Sequence[str | os.PathLike[str]], flag: str, encoding: str) -> "ParallelText":
        if len(names) % 2:
            raise InputError(
                f"{flag} takes files in pairs, a source and then its target, but got {len(names)}."
            )
        return ParallelText(tuple(map(TextFile.named, names)), encoding)

    def direction(self) -> Direction:
        """The first language that is named on each side."""
        source, target = (
            next((file.language for file in self.files[side::2] if file.language), unnamed)
            for side, unnamed in enumerate(UNNAMED)
        )
        return source, target

    def by_direction(self) -> dict[Direction, "ParallelText"]:
        """The directions that the files' names give, each with its files."""
        directions = [self.direction()]
        if any(_misfit(pair, directions[0]) for pair in self._pairs()):
            directions = [
                (a.language, b.language) for a, b in self._pairs() if a.language and b.language
            ]
            if unnamed := [file for file in self.files if not file.language]:
                raise unnamed_language(unnamed[0])
        return self.sorted_into(list(dict.fromkeys(directions)))

    def sorted_into(self, directions: Sequence[Direction]) -> dict[Direction, "ParallelText"]:
        """The files of each of a model's directions. Refuse those that belong to none."""
        groups: dict[Direction, tuple[TextFile, ...]] = {}
        for pair in self._pairs():
            misfits = {direction: _misfit(pair, direction) for direction in directions}
            fitting = [direction for direction, misfit in misfits.items() if not misfit]
            if not fitting:
                file, expected = next(filter(None, misfits.values()))
                raise InputError(
                    f"{file.path} looks like {file.language}, but stands where {expected} belongs: "
                    f"the model translates {listed(directions)}. Give each source before its "
                    f"target, or state the language, as in {expected}:{file.path}."
                )
            exact = [each for each in fitting if each == (pair[0].language, pair[1].language)]
            if not exact and len(fitting) > 1 and not set(UNNAMED) >= set(fitting[0]):
                raise unnamed_language(pair[bool(pair[0].language)])
            direction = (exact or fitting)[0]
            groups[direction] = groups.get(direction, ()) + pair
        return {key: ParallelText(files, self.encoding) for key, files in groups.items()}

    def swapped(self) -> "ParallelText":
        files = (file for pair in self._pairs() for file in pair[::-1])
        return ParallelText(tuple(files), self.encoding)

    def survey(self, sample_chars: int = 0) -> list[Survey]:
        """Read and sample each file, and refuse sides that differ in length."""
        found = [survey(file.path, self.encoding, sample_chars) for file in self.files]
        for index in range(0, len(found), 2):
            source, target = found[index : index + 2]
            first, second = (file.path for file in self.files[index : index + 2])
            if source.lines != target.lines:
                raise InputError(
                    f"{first} has {source.lines} lines but {second} has {target.lines}. Each line "
                    "must translate the same line of the other file: find the missing or extra one."
                )
            if not source.lines:
                raise InputError(f"{first} and {second} are empty. Give files with text in them.")
        return found

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Cleaned pairs of lines."""
        for first, second in self._pairs():
            sides = read_lines(first.path, self.encoding), read_lines(second.path, self.encoding)
            for source, target in zip_longest(*sides):
                if source is None or target is None:
                    raise InputError(
                        f"{first.path} or {second.path} changed while in use, and they no longer "
                        "have the same number of lines. Restore them and run the command again."
                    )
                yield clean(source), clean(target)

    def _pairs(self) -> list[tuple[TextFile, TextFile]]:
        return list(zip(self.files[::2], self.files[1::2], strict=True))


def listed(directions: Sequence[Direction]) -> str:
    return ", ".join(f"{source} to {target}" for source, target in directions)


def _misfit(pair: tuple[TextFile, TextFile], direction: Direction) -> tuple[TextFile, str] | None:
    """A file whose name says that it belongs elsewhere, and the language of its place."""
    for file, expected, other in zip(pair, direction, direction[::-1], strict=True):
        unnamed = expected in UNNAMED and file.language != other
        if file.language not in (None, expected) and not unnamed:
            return file, expected
    return None


def unnamed_language(file: TextFile) -> InputError:
    return InputError(
        f"The name of {file.path} does not tell its language, and there are several. "
        f"State it, as in en:{file.path}."
    )
