"""`scrimp.Translator`: a trained run, ready to translate inside a budget."""

import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from scrimp.checkpoint._saving import load
from scrimp.errors import InputError
from scrimp.memory._devices import get_device, working_on
from scrimp.memory._sizes import MIB, Size
from scrimp.search._settings import SearchSettings
from scrimp.text._reading import LONGEST_LINE, windows
from scrimp.text._sources import Direction, FileName
from scrimp.translation.backends._registry import BACKENDS, backend_of
from scrimp.translation.config._config import (
    check_setting,
)
from scrimp.translation.inference._directions import pick_direction
from scrimp.translation.inference._lines import Hypothesis, LineTranslator
from scrimp.translation.run._folder import FOREIGN_FILE, RunFolder

_HYPOTHESIS_BYTES = 16  # for each character of the input


class Translator:
    """Translates with the best weights of a run, in fp32. Get one from `Translator.load`."""

    directions: list[tuple[str, str]]  # in which it learned to translate
    source_language: str  # of the first of them
    target_language: str
    budget_bytes: int

    def __init__(
        self,
        folder: RunFolder,
        memory: Size | None,
        device: str,
        threads: int | None,
        beam: int,
        held: int = 0,
    ) -> None:
        """`held` is what the caller needs for its text."""
        check_setting("threads", threads)
        self._held = held
        run = folder.read_run()
        ratio = folder.model_metadata().get("length_ratio")
        self.directions = run.objectives.directions
        self.source_language, self.target_language = self.directions[0]
        self._device, self._threads = get_device(device), threads
        self._busy = threading.Lock()  # two searches at once would need two workspaces
        with working_on(self._device, threads):
            build = BACKENDS[backend_of(folder)].load().inference
            self._backend = build(run, folder, self._device, memory, SearchSettings(beam), held)
            load(folder.model, self._backend.weights(), self._backend.ranks, FOREIGN_FILE)
        self.budget_bytes = self._backend.memory().budget_bytes
        ratio = ratio if isinstance(ratio, float) and 0 < ratio < 2**17 else 1.0
        self._lines = LineTranslator(self._backend, run.limits, ratio)

    @classmethod
    def load(
        cls,
        run: FileName,
        memory: Size | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        beam: int = 5,
    ) -> "Translator":
        """Open a run folder. `memory` covers the whole process, and must have room for `beam`."""
        return cls(RunFolder(Path(run)), memory, device, threads, beam)

    def translate(
        self,
        lines: Iterable[str],
        beam: int = 5,
        *,
        source: str | None = None,
        target: str | None = None,
        length_penalty: float = 1.0,
    ) -> list[str]:
        """One translation for each line. A blank line gives a blank line.

        If the model has several `directions`, give enough of the two languages to pick one.
        """
        found = self._search(lines, SearchSettings(beam, length_penalty), source, target)
        return [hypotheses[0].text for hypotheses in found]

    def n_best(
        self,
        lines: Iterable[str],
        n: int,
        beam: int = 5,
        *,
        source: str | None = None,
        target: str | None = None,
        length_penalty: float = 1.0,
    ) -> list[list[Hypothesis]]:
        """Up to `n` pairs (text, score) for each line. The first is what `translate` gives."""
        return list(self._search(lines, SearchSettings(beam, length_penalty, n), source, target))

    def _search(
        self, lines: Iterable[str], search: SearchSettings, source: str | None, target: str | None
    ) -> Iterator[list[Hypothesis]]:
        if isinstance(lines, str):
            raise InputError("translate takes a list of lines. Put this string in a list.")
        direction = pick_direction(self.directions, source, target, ("source=", "target="))
        return chain.from_iterable(translate_blocks(self, [_checked(lines)], direction, search))

    def _translate(
        self, lines: list[str], direction: Direction, search: SearchSettings, first: int
    ) -> list[list[Hypothesis]]:
        """`first` is the number of the first line."""
        with self._busy, working_on(self._device, self._threads):
            lists = _HYPOTHESIS_BYTES * (search.n_best - 1) * max(map(len, lines))
            self._backend.make_room(search, self._held + max(0, lists - MIB))
            return self._lines.search(lines, direction, search, first)


def translate_blocks(
    translator: Translator,
    blocks: Iterable[Iterable[str]],
    direction: Direction,
    search: SearchSettings,
) -> Iterator[list[list[Hypothesis]]]:
    """Translate each block before reading the next, so that output keeps pace with input."""
    first_line = 1
    for block in blocks:
        for lines in windows(block, lambda line: search.n_best * (len(line) + 16)):
            yield translator._translate(lines, direction, search, first_line)
            first_line += len(lines)


def _checked(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if not isinstance(line, str) or len(line) > LONGEST_LINE:
            raise InputError(f"Line {number} is not a string of up to {LONGEST_LINE:,} characters.")
        yield line.encode(errors="replace").decode()  # SentencePiece rejects lone surrogates
