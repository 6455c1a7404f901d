"""What the names on a command line stand for: a file of lines, or a column of a table."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.text._encoding import BLOCK, uncompressed_name
from scrimp.text._reading import LANGUAGE, read_blocks, read_lines, windows
from scrimp.text.tabular._file import TabularFile, has_tabular_suffix

FileName = str | os.PathLike[str]
Direction = tuple[str, str]  # the source and target languages

UNNAMED: Direction = ("src", "tgt")
_LINES = "text:"  # a prefix for a file that is no table, whatever its suffix
_NOT_LANGUAGES = {"bpe", "csv", "dat", "in", "out", "raw", "ref", "tab", "tmx", "tok", "tsv", "txt"}

_log = logging.getLogger("scrimp")


@dataclass(frozen=True)
class Reading:
    """The flags that say how files are read."""

    encoding: str = "utf-8"
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class TextFile:
    path: Path
    language: str | None  # None if nothing tells
    tabular: TabularFile | None = None
    side: int = 0  # among the columns that are read from the table

    @staticmethod
    def named(name: FileName) -> "TextFile":
        """Read a language from a prefix (`en:a.txt`) or a suffix (`train.en`, `train.en.gz`)."""
        name = os.fspath(name)
        if name.startswith(_LINES):
            return TextFile(Path(name.removeprefix(_LINES)).expanduser(), None)
        if match := re.fullmatch(f"({LANGUAGE}):(.+)", name):
            return TextFile(Path(match[2]).expanduser(), match[1])
        path = Path(name)
        suffix = uncompressed_name(path).suffix[1:]
        known = re.fullmatch(LANGUAGE, suffix) and suffix.lower() not in _NOT_LANGUAGES
        return TextFile(path, suffix if known else None)

    def absolute_name(self) -> str:
        """A name for the same file and language that holds in any working directory."""
        name = str(self.path.absolute())
        if self.named(name).language != self.language:
            return f"{self.language}:{name}" if self.language else _LINES + name
        return as_lines(name)

    def as_one_column(self, reading: Reading, *, warn: bool = True) -> "TextFile":
        """For text with no pairs. Lines of prose can pass for CSV, so that needs --columns."""
        if not has_tabular_suffix(self.path) or not self.path.is_file():
            return self
        # Two columns were named for the run's pairs. This file's language says which is its own.
        asked = reading.columns if len(reading.columns) == 1 else ()
        languages = (self.language,) if self.language else ()
        tabular = TabularFile(self.path, reading.encoding, asked, languages, count=1)
        if not asked and tabular.is_plain_text(if_it_can_be=True):
            return self
        if not tabular.is_structured and not reading.columns:
            if warn:
                _log.warning(f"{self.path} is read as whole lines. For a column, use --columns.")
            return self
        return replace(self, tabular=tabular)


def as_lines(name: str) -> str:
    """A name for the same file that is not taken for a table's."""
    file = TextFile.named(name)
    return _LINES + str(file.path) if has_tabular_suffix(file.path) and not file.language else name


def paired_files(
    names: Sequence[FileName], flag: str, reading: Reading, languages: Sequence[str] = ()
) -> list[TextFile]:
    """Sources and targets in turn. A table gives both, in the first `languages` if it has them."""
    files: list[TextFile] = []
    for index, name in enumerate(names):
        if not languages and len(files) > 1 and files[0].language and files[1].language:
            languages = files[0].language, files[1].language
        alone = index == len(names) - 1 and not len(files) % 2
        sides = _tabular_sides(os.fspath(name), reading, tuple(languages), alone=alone)
        if len(files) % 2 and sides and sides[0].path.exists():
            raise InputError(
                f"{files[-1].path} in {flag} has no partner, as {name} is a table with both sides. "
                "Give files in pairs, a source and then its target, or tables."
            )
        files += sides if sides and not len(files) % 2 else [TextFile.named(name)]
    if len(files) % 2:
        raise InputError(
            f"{flag} takes files in pairs, a source and then its target, but {files[-1].path} has "
            "no partner. A file alone must be a table (TSV, CSV, JSON Lines or TMX) with rows of "
            "two columns or more."
        )
    return files


def absolute_names(files: Sequence[TextFile]) -> list[str]:
    """They state a table's languages, so that a run folder opens without its text."""
    names = []
    for source, target in zip(files[::2], files[1::2], strict=True):
        if source.tabular:
            languages = source.language or UNNAMED[0], target.language or UNNAMED[1]
            names.append(f"{','.join(languages)}:{source.path.absolute()}")
        else:
            names += [source.absolute_name(), target.absolute_name()]
    return names


def _tabular_sides(
    name: str, reading: Reading, hint: tuple[str, ...], *, alone: bool
) -> list[TextFile]:
    """Nothing, if the name is not a table's."""
    languages: Sequence[str | None] = None, None
    if stated := re.fullmatch(f"({LANGUAGE}),({LANGUAGE}):(.+)", name):
        languages = [None if each in UNNAMED else each for each in stated.group(1, 2)]
        path, hint = Path(stated[3]).expanduser(), tuple(filter(None, languages)) or hint
    else:
        file = TextFile.named(name)
        if file.language or name.startswith(_LINES) or not (alone or has_tabular_suffix(file.path)):
            return []
        path = file.path
    tabular = TabularFile(path, reading.encoding, reading.columns, hint)
    if not stated and path.exists():
        if tabular.is_plain_text(if_it_can_be=not alone):
            return []
        languages = tabular.layout().languages
    return [TextFile(path, language, tabular, side) for side, language in enumerate(languages)]


def input_blocks(path: Path, language: str, reading: Reading) -> Iterator[list[str]]:
    """Lines to translate. Those of a pipe come as they arrive."""
    if reading.columns and not has_tabular_suffix(path):
        raise InputError(
            f"--columns is for a .tsv, .csv, .jsonl or .tmx file, which {path} is not."
        )
    if (file := TextFile(path, language).as_one_column(reading)).tabular:
        return (block.sides[0] for block in read_together([file], reading.encoding))
    return read_blocks(path, reading.encoding)


class Block(NamedTuple):
    """Some lines of each side, as they are in the file."""

    numbers: list[int]  # of their lines
    sides: list[list[str]]
    longest: int  # characters in a line or a row
    chars: int  # in all of them


def read_together(files: Sequence[TextFile], encoding: str) -> Iterator[Block]:
    """Of one file, or of a source and its target."""
    for block in windows(_examples(files, encoding), lambda example: example[1], BLOCK):
        numbers, sizes, lines = zip(*block, strict=True)
        yield Block(
            list(numbers), list(map(list, zip(*lines, strict=True))), max(sizes), sum(sizes)
        )


def _examples(files: Sequence[TextFile], encoding: str) -> Iterator[tuple[int, int, Sequence[str]]]:
    if tabular := files[0].tabular:
        keys = [tabular.layout().keys[file.side] for file in files]
        for line, chars, cells in tabular.rows():
            if cells or len(keys) == 1:  # a blank row is no pair, but it is a line to translate
                yield line, chars, [cells.get(key, "") for key in keys]
        return
    lines = zip_longest(*(read_lines(file.path, encoding) for file in files))
    for number, example in enumerate(lines, start=1):
        if None in example:
            _require_only_blanks(files, number - 1, chain([example], lines))
            return
        yield number, max(map(len, example)), example


def _require_only_blanks(
    files: Sequence[TextFile], paired: int, rest: Iterator[tuple[str | None, ...]]
) -> None:
    """Blank lines at the end of the longer side shift nothing."""
    counts, has_text = [paired, paired], False
    for example in rest:
        longer = int(example[0] is None)
        counts[longer] += 1
        has_text = has_text or bool((example[longer] or "").strip())
    if has_text:
        raise InputError(
            f"{files[0].path} has {counts[0]} lines but {files[1].path} has {counts[1]}. Each line "
            "must translate the same line of the other file: find the missing or extra one."
        )
