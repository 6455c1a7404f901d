"""Parallel text: source and target files, grouped by translation direction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scrimp.errors import InputError
from scrimp.text._reading import clean
from scrimp.text._sources import (
    UNNAMED,
    Direction,
    FileName,
    Reading,
    TextFile,
    is_same_code,
    paired_files,
    read_together,
)
from scrimp.text._survey import Survey, survey


@dataclass(frozen=True)
class ParallelText:
    """A parallel corpus, whose `files` alternate between source and target."""

    files: tuple[TextFile, ...]
    encoding: str

    @staticmethod
    def named(
        names: Sequence[FileName], flag: str, reading: Reading, languages: Sequence[str] = ()
    ) -> "ParallelText":
        """Build a corpus from the file names that were given to `flag`."""
        return ParallelText(tuple(paired_files(names, flag, reading, languages)), reading.encoding)

    def direction(self) -> Direction:
        """Return the first language named on each side, or else `src` and `tgt`."""
        source, target = (
            next((file.language for file in self.files[side::2] if file.language), unnamed)
            for side, unnamed in enumerate(UNNAMED)
        )
        return source, target

    def by_direction(self) -> dict[Direction, "ParallelText"]:
        """Group the files by the directions that their names give."""
        directions = [self.direction()]
        pairs = self._pairs()
        if any(_misfit(pair, directions[0]) for pair in pairs):
            directions = [(a.language, b.language) for a, b in pairs if a.language and b.language]
            for file in self.files:
                if not file.language:
                    raise unnamed_language(file)
        return self.sorted_into(list(dict.fromkeys(directions)))

    def sorted_into(self, directions: Sequence[Direction]) -> dict[Direction, "ParallelText"]:
        """Group the files by a model's `directions`, and refuse a pair that fits none of them."""
        groups: dict[Direction, tuple[TextFile, ...]] = {}
        for pair in self._pairs():
            direction = _direction_of(pair, directions)
            groups[direction] = groups.get(direction, ()) + pair
        return {key: ParallelText(files, self.encoding) for key, files in groups.items()}

    def swapped(self) -> "ParallelText":
        """Return the same corpus with sources and targets exchanged."""
        files = (file for pair in self._pairs() for file in pair[::-1])
        return ParallelText(tuple(files), self.encoding)

    def survey(self, sample_chars: int = 0) -> list[Survey]:
        """Read and sample each side, and refuse sides that differ in length."""
        surveys = (survey(pair, self.encoding, sample_chars) for pair in self._pairs())
        return [side for sides in surveys for side in sides]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Yield cleaned (source, target) pairs of lines."""
        for pair in self._pairs():
            for block in read_together(pair, self.encoding):
                yield from zip(map(clean, block.sides[0]), map(clean, block.sides[1]), strict=True)

    def _pairs(self) -> list[tuple[TextFile, TextFile]]:
        return list(zip(self.files[::2], self.files[1::2], strict=True))


def listed(directions: Sequence[Direction]) -> str:
    """Format directions for a message, as in "en to fr, fr to en"."""
    return ", ".join(f"{source} to {target}" for source, target in directions)


def _direction_of(pair: tuple[TextFile, TextFile], directions: Sequence[Direction]) -> Direction:
    """Return the one of `directions` that a source and its target belong to."""
    misfits = {direction: _misfit(pair, direction) for direction in directions}
    fitting = [direction for direction, misfit in misfits.items() if not misfit]
    if not fitting:
        file, expected = next(filter(None, misfits.values()))
        prefix = ",".join(directions[0]) if file.tabular else expected
        raise InputError(
            f"{file.path} looks like {file.language}, but stands where {expected} belongs: "
            f"the model translates {listed(directions)}. Give each source before its "
            f"target, or state the language, as in {prefix}:{file.path}."
        )
    source, target = pair
    for direction in fitting:
        if all(map(is_same_code, direction, (source.language, target.language))):
            return direction
    names_a_language = any(language not in UNNAMED for language in fitting[0])
    if len(fitting) > 1 and names_a_language:
        raise unnamed_language(target if source.language else source)
    return fitting[0]


def _misfit(pair: tuple[TextFile, TextFile], direction: Direction) -> tuple[TextFile, str] | None:
    """Return a file whose language contradicts `direction`, and the expected language, or None."""
    for file, expected, other in zip(pair, direction, direction[::-1], strict=True):
        if not file.language or is_same_code(file.language, expected):
            continue
        # A side with no name takes any language but the other side's.
        if expected not in UNNAMED or file.language == other:
            return file, expected
    return None


def unnamed_language(file: TextFile) -> InputError:
    """Return the error for a file whose language is needed but is not in its name."""
    example = "en,fr" if file.tabular else "en"
    return InputError(
        f"The name of {file.path} does not tell its language, and there are several. "
        f"State it, as in {example}:{file.path}."
    )
