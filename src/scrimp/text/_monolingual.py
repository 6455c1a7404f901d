"""Files of one language, with no translation."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from scrimp.text._parallel import UNNAMED, TextFile, unnamed_language
from scrimp.text._reading import clean, read_lines


@dataclass(frozen=True)
class MonolingualText:
    paths: tuple[Path, ...]
    encoding: str

    def __iter__(self) -> Iterator[tuple[str]]:
        """Cleaned lines, each as the only side of an example."""
        return ((clean(line),) for path in self.paths for line in read_lines(path, self.encoding))


def by_language(
    names: Sequence[str | os.PathLike[str]], encoding: str, *, others_named: bool
) -> dict[str, MonolingualText]:
    """Two files are `src` and `tgt` if no file of the run names a language."""
    files = list(map(TextFile.named, names))
    all_unnamed = len(files) == 2 and not others_named and not any(f.language for f in files)
    groups: dict[str, tuple[Path, ...]] = {}
    for index, file in enumerate(files):
        if not (language := UNNAMED[index] if all_unnamed else file.language):
            raise unnamed_language(file)
        groups[language] = (*groups.get(language, ()), file.path)
    return {language: MonolingualText(paths, encoding) for language, paths in groups.items()}
