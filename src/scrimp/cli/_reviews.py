"""The lines that need a person's eye: a list on standard error, and the file of `--review`."""

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from scrimp.cli._console import say
from scrimp.cli._output import Output
from scrimp.errors import ScrimpError
from scrimp.text._reading import shortened
from scrimp.text.documents.formats._catalogue import Finding
from scrimp.utils._files import writing_to

# The lines and ids that are held for each reason, so that memory does not grow with the input.
_MOST_LISTED = 10_000
_MOST_IDS = 1000
_REVIEW_FILE = re.compile(rb'\[\n(?:\]|\{"line": \d+, "reason": )')


@dataclass
class _Listed:
    lines: "array[int]" = field(default_factory=lambda: array("q"))
    ids: dict[int, str] = field(default_factory=dict)  # by the index of their line
    unlisted: int = 0

    def shown(self) -> str:
        noun = "lines" if len(self.lines) > 1 else "line"
        text = f"{noun} {', '.join(map(self._place, range(len(self.lines))))}"
        if self.unlisted:
            text += f" and {self.unlisted:,} more"
        return text

    def _place(self, index: int) -> str:
        if index in self.ids:
            return f"{self.lines[index]} ({self.ids[index]})"
        return str(self.lines[index])


class Reviews:
    """The lines to check. Each goes to `file` at once, and the first are held for `show`."""

    def __init__(self, file: BinaryIO | None = None, name: Path = Path()) -> None:
        self._file = file
        self._name = name
        self._listed: dict[str, _Listed] = defaultdict(_Listed)
        self._last: dict[str, Finding] = {}  # by reason

    def add(self, reviews: Iterable[tuple[int, str]]) -> None:
        self.add_findings(Finding(line, reason) for line, reason in reviews)

    def add_findings(self, findings: Iterable[Finding], *, shows_ids: bool = True) -> None:
        for finding in findings:
            if finding != self._last.get(finding.reason):
                self._write(finding)
                self._list(finding, shows_id=shows_ids)
                self._last[finding.reason] = finding

    def show(self) -> None:
        for reason, listed in self._listed.items():
            say(f"Check {listed.shown()}: {reason}.", style="yellow")

    def _write(self, finding: Finding) -> None:
        if self._file is None:
            return
        item = {name: value for name, value in finding._asdict().items() if value is not None}
        separator = ",\n" if self._last else ""
        with writing_to(self._name):
            self._file.write(f"{separator}{json.dumps(item)}".encode())

    def _list(self, finding: Finding, *, shows_id: bool) -> None:
        listed = self._listed[finding.reason]
        if len(listed.lines) == _MOST_LISTED:
            listed.unlisted += 1
            return
        if shows_id and finding.id and len(listed.ids) < _MOST_IDS:
            listed.ids[len(listed.lines)] = shortened(finding.id)
        listed.lines.append(finding.line)


@contextmanager
def reviewing(destination: Output | None) -> Iterator[Reviews]:
    """Collect the lines to check. If the block succeeds, finish the file and show the list."""
    if destination is None:
        reviews = Reviews()
        yield reviews
    else:
        with _passing_broken_pipes(), destination.opened() as file:
            reviews = Reviews(file, destination.file or Path("the review"))
            file.write(b"[\n")
            yield reviews
            file.write(b"]\n")
    reviews.show()


def is_a_review_file(path: Path) -> bool:
    """Return whether `path` is an earlier command's list, which may be replaced."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_REVIEW_FILE.match(file.read(100)))


@contextmanager
def _passing_broken_pipes() -> Iterator[None]:
    """A reader that leaves the translations is no failure to write the review."""
    try:
        yield
    except ScrimpError as error:
        if isinstance(error.__cause__, BrokenPipeError):
            raise error.__cause__ from None
        raise
