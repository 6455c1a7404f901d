"""A run's training text as token ids on disk, and statistics of it. Only rank 0 uses this."""

import json
import logging
import zlib
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scrimp.backends._inputs import Inputs, Lexicons
from scrimp.data._corpus import Corpus, Counts
from scrimp.data._lexicon import match_subwords, subword_counts
from scrimp.errors import InputError
from scrimp.settings._objectives import Route
from scrimp.settings._resolve import ResolvedRun
from scrimp.tasks.translation.preprocess._auditing import audited
from scrimp.tasks.translation.preprocess._overlap import MostlyOverlapping, Overlap, warn_of_overlap
from scrimp.text._tokenizer import Tokenizer, sides_of
from scrimp.text.documents._sentences import count_sentences

_log = logging.getLogger("scrimp")
_COUNTED_TOKENS = 5_000_000
_FOREIGN = 0.01  # of a subword's frequency in the language that uses it most
_ROUND_TRIP_TOKENS = 3000
_MOST_SAMPLED_TEXTS = 8
_SAMPLED_LINES = 2000
_PARAGRAPH_SHARE = 1 / 3


class Texts:
    """The corpus of each training text, loaded from `folder` or else built there."""

    def __init__(
        self, run: ResolvedRun, inputs: Inputs, tokenizer: Tokenizer, folder: Path
    ) -> None:
        self._run = run
        self._objectives = run.objectives
        self._tokenizer = tokenizer
        self.corpora: dict[Route, Corpus] = {}
        config = run.config
        routes = self._objectives.texts
        origin = self._origin(inputs)
        with ExitStack() as stack:
            overlap = Overlap(self._objectives, folder, stack)
            for route in routes:
                stem = folder / ("train" if len(routes) == 1 else "+".join(route))
                mark = json.dumps([*origin, run.text.max_len, route])
                corpus = Corpus.load(stem, mark) or self._built(route, stem, mark, overlap)
                counts = corpus.counts
                if not counts.pairs:
                    raise InputError(
                        f"No {'-'.join(route)} training text is left: {counts.blank} lines have a "
                        f"blank side, {counts.held_out} are left out for validation, and "
                        f"{counts.too_long} have more tokens than --max-len {run.text.max_len}. "
                        "Check the files, or raise --max-len."
                    )
                if not self._has_reverse_of(route):
                    warn_of_overlap(route, counts, has_valid=bool(config.valid))
                self.corpora[route] = corpus

    def _origin(self, inputs: Inputs) -> list[object]:
        """Return all that the corpora follow from, so that one from other inputs is not reused."""
        config = self._run.config
        files = self._run.files
        marks = inputs.fingerprints
        origin: list[object] = [marks[name] for name in ("train", "mono", "valid", "vocab")]
        origin += [[file.language for file in listed] for listed in files.by_setting.values()]
        origin += [config.tokens, config.holdout or 0, files.separates_by_source]
        origin.append(list(self._objectives.validation()))
        if not inputs.vocabulary:  # the backend has brought a tokenizer of its own
            origin += [config.prefix, *map(zlib.crc32, self._tokenizer.files().values())]
        return origin

    def _built(self, route: Route, stem: Path, mark: str, overlap: Overlap) -> Corpus:
        config = self._run.config
        sides = sides_of(self._tokenizer, route)

        def build(*, leave_out: bool) -> Corpus:
            counts = Counts()
            text = overlap.training_text(route, counts, leave_out=leave_out)
            if len(route) == 2 and not self._has_reverse_of(route):
                direction = route[0], route[1]
                validation = self._objectives.validation() if config.valid else {}
                text = audited(text, direction, validation.get(direction, ()))
            return Corpus.build(stem, mark, text, sides, self._run.text.max_len, counts)

        # Starting again is rare, while counting first would make every run read its text once more.
        try:
            return build(leave_out=self._run.files.separates_by_source)
        except MostlyOverlapping:
            return build(leave_out=False)

    def _has_reverse_of(self, route: Route) -> bool:
        """Return whether this text has been read the other way round, and so warned of."""
        return route[::-1] in self.corpora

    def report_unknown_tokens(self, way_out: str) -> None:
        """Say how much of the text a vocabulary that was made for other text cannot spell."""
        corpora = self.corpora.values()
        lacking = [token for token in range(len(self._tokenizer)) if self._tokenizer.lacks([token])]
        unknown = sum(corpus.occurrences(lacking) for corpus in corpora)
        total = sum(corpus.counts.source_tokens + corpus.counts.target_tokens for corpus in corpora)
        share = f"{unknown:,} of the {total:,} training tokens ({unknown / total:.2%}) are unknown"
        if unknown:
            _log.warning(f"{share}, as the vocabulary lacks some characters or words. {way_out}")
        else:
            _log.info(f"{share}.")

    def has_paragraphs(self) -> bool:
        """Return whether many of the first sources have several sentences."""
        routes = self._objectives.texts[:_MOST_SAMPLED_TEXTS]
        firsts = (
            (r[0], e[0]) for r in routes for e in islice(self._objectives.text(r), _SAMPLED_LINES)
        )
        several = [count_sentences(text, language) > 1 for language, text in firsts if text]
        return sum(several) > _PARAGRAPH_SHARE * len(several)

    def lexicons(self) -> Lexicons:
        """Induce lexicons for each two languages with monolingual text and both directions."""
        found: Lexicons = {}
        for a, b in self._objectives.round_trips:
            if (b,) in self.corpora and f"{a} {b}" not in found:
                matches = match_subwords(self.corpora[a,], self.corpora[b,], self._tokenizer)
                found[f"{a} {b}"], found[f"{b} {a}"] = matches
        return found

    def foreign_subwords(self, languages: list[str]) -> list[list[int]]:
        """Return the subwords that each language hardly uses, which back-translation may not write.

        Otherwise, copying its input would be the easiest way for the model to make a round trip.
        """
        size = len(self._tokenizer)
        counts: dict[str, NDArray[np.int64]] = {}
        for (*_, target), corpus in self.corpora.items() if languages else ():
            counts[target] = counts.get(target, 0) + subword_counts(corpus, size, _COUNTED_TOKENS)
        shares = {name: found / found.sum() for name, found in counts.items()}
        least = _FOREIGN * np.max([np.zeros(size), *shares.values()], axis=0)
        least[self._tokenizer.end] = 0
        return [np.flatnonzero(shares.get(name, least) < least).tolist() for name in languages]

    def round_trip_lines(self, language: str) -> list[str]:
        blocks = self.corpora[language,].sample(_ROUND_TRIP_TOKENS)
        return [self._tokenizer.decode(ids[:-1].tolist()) for block in blocks for ids in block]
