"""`scrimp.Translator`: a trained run, ready to translate inside a budget."""

import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import torch

from scrimp.errors import InputError
from scrimp.memory._devices import get_device, working_on
from scrimp.memory._sizes import MIB, Size, budget_bytes, budget_too_small
from scrimp.models._architectures import build_model, footprint_of
from scrimp.planner._plan import Plan
from scrimp.planner._planner import Limits, plan_search
from scrimp.search._settings import SearchSettings
from scrimp.text._reading import LONGEST_LINE, windows
from scrimp.text._sources import Direction, FileName
from scrimp.text._vocabulary import Vocabulary
from scrimp.translation.backends.native._calibration import calibrate
from scrimp.translation.backends.native._engine import Engine
from scrimp.translation.backends.native._trained import load_weights, pick_direction
from scrimp.translation.config._config import (
    check_setting,
)
from scrimp.translation.inference._lines import Hypothesis, LineTranslator
from scrimp.translation.run._folder import RunFolder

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
        config = (run := folder.read_run()).config
        folder.require_model()
        vocabulary_model = Vocabulary.read_model(folder.vocab)
        self.directions = run.objectives.directions
        self.source_language, self.target_language = self.directions[0]
        self._device, self._threads = get_device(device), threads
        self._limits = Limits.for_max_len(config.max_len)
        self._busy = threading.Lock()  # two searches at once would need two workspaces
        with working_on(self._device, threads):
            self._machine = calibrate(config, self._device, torch.float32, training=False)
            self.budget_bytes = budget_bytes(memory, self._device.available_bytes)
            vocabulary = Vocabulary(vocabulary_model, config.tokens)
            spec = run.spec(len(vocabulary))
            self._footprint = footprint_of(spec, torch.float32)
            plan = self._plan(SearchSettings(beam))
            model = build_model(spec, self._device.torch, torch.float32, trainable=False)
            ratio = load_weights(folder, model)
        engine = Engine(model, plan, self._device)
        self._lines = LineTranslator(engine, vocabulary, self._limits, ratio)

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

    def _plan(self, search: SearchSettings, longest_line: int = 0) -> Plan:
        lists = max(0, _HYPOTHESIS_BYTES * (search.n_best - 1) * longest_line - MIB)
        beam, text_bytes = search.beam, self._held + lists
        plan = plan_search(
            self._footprint, self._machine, self.budget_bytes, self._limits, beam, text_bytes
        )
        if not plan.fits:
            subject, least = f"Translating with a beam of {beam}", plan.minimum_bytes
            details = [f"A smaller {'--n-best' if lists else '--beam'} needs less."] * (beam > 1)
            raise budget_too_small(subject, least, self.budget_bytes, *details, flag=True)
        return plan

    def _translate(
        self, lines: list[str], direction: Direction, search: SearchSettings, first: int
    ) -> list[list[Hypothesis]]:
        """`first` is the number of the first line."""
        with self._busy, working_on(self._device, self._threads):
            self._lines.engine.replan(self._plan(search, max(map(len, lines))))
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
