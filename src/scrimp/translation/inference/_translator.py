"""`scrimp.Translator`: translation with a trained run, within a memory budget."""

import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from scrimp.errors import InputError
from scrimp.memory._devices import get_device, working_on
from scrimp.memory._sizes import MIB, Size
from scrimp.search._settings import SearchSettings
from scrimp.text._reading import LONGEST_LINE, windows
from scrimp.text._sources import Direction, FileName
from scrimp.translation.backends._registry import open_model
from scrimp.translation.config._config import check_setting
from scrimp.translation.inference._lines import Hypothesis, LineTranslator
from scrimp.translation.run._folder import RunFolder

_HYPOTHESIS_BYTES = 16  # for each character of the input


class Translator:
    """A trained model that translates within a memory budget. Create it with `Translator.load`.

    It uses the run's best weights, in fp32. Threads may share it; their searches take turns.

    Args:
        folder: The run folder, as scrimp's internal object. `Translator.load` takes a path.
        memory: The budget for the whole process, in bytes or as a string such as "400MiB" or
            "50%". None means 80% of the available memory.
        device: "auto", "cpu", "cuda" or "cuda:N".
        threads: The number of CPU threads. None keeps PyTorch's setting.
        beam: The beam size that the budget must have room for.
        held: The bytes of the budget to reserve for the caller's own text.
        prefix: Text to put before each line, for a Hugging Face model. None keeps a run's own.

    Attributes:
        directions: The (source, target) language pairs that the model learned to translate. A model
            that has language codes also takes any two of those.
        source_language: The source language of the first direction.
        target_language: The target language of the first direction.
        budget_bytes: The memory budget, in bytes.

    Raises:
        InputError: An argument is invalid, or the folder is not a run folder, or its model is
            missing or damaged.
        BudgetTooSmall: The model and a search with `beam` do not fit in `memory`.
    """

    directions: list[tuple[str, str]]
    source_language: str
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
        prefix: str | None = None,
    ) -> None:
        check_setting("threads", threads)
        self._held = held
        run, implementation = open_model(folder, prefix)
        self._device, self._threads = get_device(device), threads
        self._busy = threading.Lock()  # two searches at once would need two workspaces
        with working_on(self._device, threads):
            build = implementation.inference
            self._backend = build(run, folder, self._device, memory, SearchSettings(beam), held)
        self.directions = self._backend.directions
        self.source_language, self.target_language = self.directions[0]
        self.budget_bytes = self._backend.memory().budget_bytes
        self._lines = LineTranslator(self._backend, self._backend.length_ratio)

    @classmethod
    def load(
        cls,
        run: FileName,
        memory: Size | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        beam: int = 5,
        prefix: str | None = None,
    ) -> "Translator":
        """Load the model of a run, or a Hugging Face model.

        Args:
            run: The folder that was `out` in training, a Hugging Face folder, or a name on the hub.
            memory: The budget for the whole process, in bytes or as a string such as "400MiB" or
                "50%". None means 80% of the available memory.
            device: "auto", "cpu", "cuda" or "cuda:N".
            threads: The number of CPU threads. None keeps PyTorch's setting.
            beam: The beam size that the budget must have room for.
            prefix: Text to put before each line, for a Hugging Face model. None keeps a run's own.

        Returns:
            A translator with the run's best weights.

        Raises:
            InputError: An argument is invalid, or the folder is not a run folder, or its model is
                missing or damaged.
            BudgetTooSmall: The model and a search with `beam` do not fit in `memory`.
        """
        return cls(RunFolder(Path(run)), memory, device, threads, beam, prefix=prefix)

    def translate(
        self,
        lines: Iterable[str],
        beam: int = 5,
        *,
        source: str | None = None,
        target: str | None = None,
        length_penalty: float = 1.0,
    ) -> list[str]:
        """Translate lines of text with beam search.

        A line that is too long for the model is translated in parts, with a warning.

        Args:
            lines: The lines to translate.
            beam: The beam size, from 1 (greedy) to 1000.
            source: The language of `lines`. If the model has several `directions`, give `source`,
                `target` or both, so that exactly one direction matches.
            target: The language to translate into.
            length_penalty: A score is the log-probability divided by the length to this power,
                from 0 to 10. Lower values favour shorter translations.

        Returns:
            One translation for each line, in order. A blank line gives an empty string.

        Raises:
            InputError: `lines` is a single string, a line is not a string of up to 1,048,576
                characters, `beam` or `length_penalty` is out of range, or the languages do not
                match exactly one direction.
            BudgetTooSmall: This search does not fit in the budget.
            ScrimpError: The device has less free memory than the search needs.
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
        """Return the `n` best translations of each line, with their scores.

        Args:
            lines: The lines to translate.
            n: The maximum number of translations for each line, from 1 to `beam`.
            beam: The beam size, from 1 (greedy) to 1000.
            source: The language of `lines`. If the model has several `directions`, give `source`,
                `target` or both, so that exactly one direction matches.
            target: The language to translate into.
            length_penalty: A score is the log-probability divided by the length to this power,
                from 0 to 10. Lower values favour shorter translations.

        Returns:
            For each line, up to `n` `Hypothesis` tuples of (text, score), best first. The first
            text is the one that `translate` returns.

        Raises:
            InputError: `lines` is a single string, a line is not a string of up to 1,048,576
                characters, `n`, `beam` or `length_penalty` is out of range, or the languages do not
                match exactly one direction.
            BudgetTooSmall: This search does not fit in the budget.
            ScrimpError: The device has less free memory than the search needs.
        """
        return list(self._search(lines, SearchSettings(beam, length_penalty, n), source, target))

    def _search(
        self, lines: Iterable[str], search: SearchSettings, source: str | None, target: str | None
    ) -> Iterator[list[Hypothesis]]:
        if isinstance(lines, str):
            raise InputError("translate takes a list of lines. Put this string in a list.")
        direction = direction_of(self, source, target, ("source=", "target="))
        return chain.from_iterable(translate_blocks(self, [_checked(lines)], direction, search))

    def _translate(
        self, lines: list[str], direction: Direction, search: SearchSettings, first: int
    ) -> list[list[Hypothesis]]:
        """Translate one window of lines. `first` is the number of its first line, for warnings."""
        with self._busy, working_on(self._device, self._threads):
            lists = _HYPOTHESIS_BYTES * (search.n_best - 1) * max(map(len, lines))
            self._backend.make_room(search, self._held + max(0, lists - MIB))
            with self._device.limited_to(self.budget_bytes):
                return self._lines.search(lines, direction, search, first)


def direction_of(
    translator: Translator, source: str | None, target: str | None, names: tuple[str, str]
) -> Direction:
    """Return the direction that is asked for. `names` are the caller's for the two languages."""
    return translator._backend.direction(source, target, names)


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
