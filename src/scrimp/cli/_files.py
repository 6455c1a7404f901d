"""The files of one `scrimp translate`, which are checked before the model is loaded."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from scrimp.cli._output import Output
from scrimp.cli._reviews import is_a_review_file
from scrimp.errors import InputError
from scrimp.text._encoding import reader_bytes
from scrimp.text._reading import read_blocks, stream_blocks
from scrimp.text._sources import Reading, input_blocks, marked_as_lines
from scrimp.text._whole_files import parsed_bytes
from scrimp.text.documents.formats._choosing import chosen, is_structured
from scrimp.text.tabular._file import is_read_whole


class Files:
    """What the command reads and writes. `document` is None if the output is plain lines."""

    def __init__(
        self,
        input: Path | None,
        output: Path | None,
        review: Path | None,
        reading: Reading,
        model: Path,
        glossary: Path | None,
    ) -> None:
        as_lines = marked_as_lines(input) if input else None
        self.reading = reading
        self._input = as_lines or input
        self._is_plain = as_lines is not None or input is None
        if self._is_plain and (reading.columns or reading.header):
            flag = "--columns" if reading.columns else "--header"
            raise InputError(f"{flag} is for a tabular file, so it needs --input FILE.")
        sources = [self._input]
        if glossary:
            sources.append(glossary)
        self.output = Output(output, sources, model)
        self.document = None
        if input and not self._is_plain:
            self.document = chosen(input, self.output.file, reading)
        has_structured_name = output is not None and is_structured(output)
        self.output.keeps_old = self.document is not None or has_structured_name
        self.review = self._review(review, sources, model) if review else None

    def require_lines(self, flag: str) -> None:
        if self.document:
            raise InputError(
                f"{self._input} comes back as a file, which has no place for {flag}. Drop it."
            )

    def held_bytes(self) -> int:
        """Return the memory that reading takes."""
        if self.document:
            return self.document.held_bytes()
        if self._input is None:
            return 0
        if is_read_whole(self._input) and not self._is_plain:
            return parsed_bytes(self._input)
        return reader_bytes(self._input)

    def blocks(self, language: str) -> Iterator[list[str]]:
        """Return the lines to translate, for an input that is not a document."""
        reading = self.reading
        if self._input is None:
            return stream_blocks(sys.stdin.buffer, "standard input", reading.encoding)  # type: ignore[arg-type]
        if self._is_plain:
            return read_blocks(self._input, reading.encoding)
        return input_blocks(self._input, language, replace(reading, columns=reading.columns[:1]))

    def _review(self, path: Path, sources: list[Path | None], model: Path) -> Output:
        review = Output(path, sources, model, "--review")
        if review.is_the_same_file(self.output):
            raise InputError(f"{path} is also the output. Give another --review.")
        review.keeps_old = review.file is not None and not is_a_review_file(path)
        return review
