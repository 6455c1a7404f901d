"""`scrimp.Translator`: translation with a trained run, within a memory budget."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import get_args

from scrimp.errors import InputError
from scrimp.memory._overrun import keeping_to
from scrimp.memory._sizes import Size
from scrimp.ops._precision import Precision
from scrimp.runs._folder import RunFolder
from scrimp.search._settings import SearchSettings
from scrimp.settings._config import check_setting
from scrimp.settings._saved import Wishes
from scrimp.tasks.translation.inference._engine import Loading, load_engine
from scrimp.tasks.translation.inference._faithful import FaithfulTranslator, Options, Review
from scrimp.tasks.translation.inference._hypotheses import Hypothesis
from scrimp.tasks.translation.inference._lines import LineTranslator
from scrimp.text._reading import LONGEST_LINE, windows
from scrimp.text._sources import Direction, FileName
from scrimp.text.documents._glossary import Glossary
from scrimp.text.documents._protected import patterns_of
from scrimp.utils._forking import Turns

Terms = FileName | Mapping[str, str]
OnReviews = Callable[[Iterable[Review]], None]

# Loading measures the whole process, and transformers patches torch while it loads.
_loading = Turns()


class Translator:
    """A trained model that translates within a memory budget. Create it with `Translator.load`.

    It uses the run's best weights. Threads may share it; their searches take turns. In a forked
    process it computes on one thread.

    Attributes:
        directions: The (source, target) language pairs that the model learned to translate. A model
            that has language codes also takes any two of those.
        source_language: The source language of the first direction.
        target_language: The target language of the first direction.
        budget_bytes: The memory budget, in bytes.
    """

    directions: list[tuple[str, str]]
    source_language: str
    target_language: str
    budget_bytes: int

    def __init__(self, _request: Loading) -> None:
        check_setting("threads", _request.threads)
        precision = _request.precision
        if precision not in get_args(Precision):
            raise InputError(f"--precision must be fp32, bf16 or int8, but got {precision!r}.")
        self._held = _request.held_bytes
        self._last_call = threading.local()
        self._busy = Turns()  # two searches at once would need two workspaces
        with _loading.taken():
            self._backend, self._memory, self._working = load_engine(_request)
        self.directions = self._backend.directions
        self.source_language, self.target_language = self.directions[0]
        self.budget_bytes = self._backend.memory().budget_bytes
        self._lines = LineTranslator(self._backend, self._backend.length_ratio)

    @property
    def needs_review(self) -> list[Review]:
        """The lines of this thread's last call that need a person's eye, as (line, reason)."""
        return list(getattr(self._last_call, "reviews", ()))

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
        precision: Precision = "fp32",
        prompt: str | None = None,
        template: bool | None = None,
    ) -> "Translator":
        """Load the model of a run, a packed export, or a Hugging Face model.

        Args:
            run: The folder that was `out` in training or in a packed export, a Hugging Face folder,
                or a name on the hub.
            memory: The budget for the whole process, in bytes or as a string such as "400MiB" or
                "50%". None means 80% of the available memory.
            device: "auto", "cpu", "cuda" or "cuda:N".
            threads: The number of CPU threads. None keeps PyTorch's setting.
            beam: The beam size that the budget must have room for.
            prefix: Text to put before each line, for a Hugging Face model. None keeps a run's own.
            precision: "fp32", or "bf16" or "int8", which are smaller and round more. An export in
                int8 always runs in int8.
            prompt: How to ask a language model, with `{text}`. None keeps a run's own.
            template: False gives a language model the prompt without its chat template.

        Returns:
            A translator with the run's best weights.

        Raises:
            InputError: An argument is invalid, or the folder is not a run folder, or its model is
                missing or damaged.
            BudgetTooSmall: The model and a search with `beam` do not fit in `memory`.
        """
        folder = RunFolder(Path(run))
        wishes = Wishes(prefix, prompt, template=template)
        return cls(Loading(folder, memory, device, threads, beam, 0, wishes, precision))

    def translate(
        self,
        lines: Iterable[str],
        beam: int = 5,
        *,
        source: str | None = None,
        target: str | None = None,
        length_penalty: float = 1.0,
        split: bool | None = None,
        raw: bool = False,
        glossary: Terms | None = None,
        protect: str | Sequence[str] = (),
    ) -> list[str]:
        """Translate lines of text with beam search.

        Every sentence, placeholder, tag and number reaches the translation, or else
        `needs_review` names the line.

        Args:
            lines: The lines to translate. A line's ending is dropped, and a break in it is a space.
            beam: The beam size, from 1 (greedy) to 1000.
            source: The language of `lines`. If the model has several `directions`, give `source`,
                `target` or both, so that exactly one direction matches.
            target: The language to translate into.
            length_penalty: A score is the log-probability divided by the length to this power,
                from 0 to 10. Lower values favour shorter translations.
            split: Whether to translate a line sentence by sentence. None means yes, unless the
                run was trained on several sentences a line.
            raw: Whether to give each line to the model as it is, and to protect nothing.
            glossary: Terms and the translations that they must have: a mapping, or a table's path.
            protect: One or more regular expressions for other text that must come out unchanged.

        Returns:
            One translation for each line, in order. A blank line gives an empty string.

        Raises:
            InputError: `lines` is a single string, a line is not a string of up to 1,048,576
                characters, `beam` or `length_penalty` is out of range, or the languages do not
                match exactly one direction.
            BudgetTooSmall: This search does not fit in the budget.
            ScrimpError: The device has less free memory than the search needs.
        """
        search = SearchSettings(beam, length_penalty, needs_scores=False)
        found = self._search(lines, search, (source, target), (split, raw, glossary, protect))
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
        split: bool | None = None,
        raw: bool = False,
        glossary: Terms | None = None,
        protect: str | Sequence[str] = (),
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
            split: Whether to translate a line sentence by sentence. None means yes, unless the
                run was trained on several sentences a line.
            raw: Whether to give each line to the model as it is, and to protect nothing.
            glossary: Terms and the translations that they must have: a mapping, or a table's path.
            protect: One or more regular expressions for other text that must come out unchanged.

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
        search = SearchSettings(beam, length_penalty, n)
        found = self._search(lines, search, (source, target), (split, raw, glossary, protect))
        return [list(hypotheses) for hypotheses in found]

    def _search(
        self,
        lines: Iterable[str],
        search: SearchSettings,
        languages: tuple[str | None, str | None],
        handling: tuple[bool | None, bool, Terms | None, str | Sequence[str]],
    ) -> Iterator[Sequence[Hypothesis]]:
        if isinstance(lines, str):
            raise InputError("translate takes a list of lines. Put this string in a list.")
        direction = direction_of(self, *languages, ("source=", "target="))
        split, raw, glossary, protect = handling
        options = options_of(self, direction, split, raw, glossary, protect=protect)
        reviews: list[Review] = []
        self._last_call.reviews = reviews
        blocks = translate_blocks(
            self, [_checked(lines)], direction, search, options, reviews.extend
        )
        return chain.from_iterable(blocks)

    def _translate(
        self,
        lines: list[str],
        direction: Direction,
        search: SearchSettings,
        options: Options,
        first: int,
    ) -> tuple[list[Sequence[Hypothesis]], list[Review]]:
        """Translate one window of lines. `first` is the number of its first line."""
        with self._busy.taken(), self._working():
            self._backend.make_room(search, self._held)
            with keeping_to(self._memory, self.budget_bytes):
                if options.raw:
                    return self._lines.search(lines, direction, search, first), []
                return FaithfulTranslator(self._lines, direction, search, options)(lines, first)


def options_of(
    translator: Translator,
    direction: Direction,
    split: bool | None,
    raw: bool,
    glossary: Terms | None,
    encoding: str = "utf-8",
    protect: str | Sequence[str] = (),
) -> Options:
    if raw and (split or glossary is not None or protect):
        raise InputError("--raw turns off --split, --glossary and --protect. Give it alone.")
    if split is None:
        split = not translator._backend.takes_paragraphs
    terms = None if glossary is None else Glossary.of(glossary, direction, encoding)
    return Options(split, raw, terms, patterns_of(protect))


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
    options: Options,
    on_reviews: OnReviews,
) -> Iterator[list[Sequence[Hypothesis]]]:
    """Translate each block before reading the next, so that output keeps pace with input."""
    first_line = 1
    for block in blocks:
        for lines in windows(block, lambda line: search.n_best * (len(line) + 16)):
            found, reviews = translator._translate(lines, direction, search, options, first_line)
            on_reviews(reviews)
            yield found
            first_line += len(lines)


def _checked(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if not isinstance(line, str) or len(line) > LONGEST_LINE:
            raise InputError(f"Line {number} is not a string of up to {LONGEST_LINE:,} characters.")
        line = line.rstrip("\r\n").replace("\n", " ")  # as when it comes from a file
        yield line.encode(errors="replace").decode()  # SentencePiece rejects lone surrogates
