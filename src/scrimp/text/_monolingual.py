"""Monolingual text: files in one language, with no translation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scrimp.text._parallel import unnamed_language
from scrimp.text._reading import clean
from scrimp.text._sources import UNNAMED, FileName, Reading, TextFile, read_together


@dataclass(frozen=True)
class MonolingualText:
    """The monolingual files of one language."""

    files: tuple[TextFile, ...]
    reading: Reading

    def __iter__(self) -> Iterator[tuple[str]]:
        """Yield each cleaned line as an example with one side."""
        for file in self.files:
            column = file.as_one_column(self.reading, warn=False)  # the survey already warned
            for block in read_together([column], self.reading.encoding):
                yield from ((clean(line),) for line in block.sides[0])


def by_language(
    names: Sequence[FileName], reading: Reading, *, others_named: bool
) -> dict[str, MonolingualText]:
    """Group monolingual files by language.

    Exactly two files are taken as `src` and `tgt` if no file of the run names a language.
    """
    files = [TextFile.named(name, reading.rules) for name in names]
    any_named = others_named or any(file.language for file in files)
    are_two_sides = len(files) == 2 and not any_named
    groups: dict[str, tuple[TextFile, ...]] = {}
    for index, file in enumerate(files):
        language = UNNAMED[index] if are_two_sides else file.language
        if not language:
            raise unnamed_language(file)
        groups[language] = (*groups.get(language, ()), file)
    return {language: MonolingualText(found, reading) for language, found in groups.items()}
