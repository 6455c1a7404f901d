"""A run's training text as token ids on disk, and statistics of it. Only rank 0 uses this."""

import json
import logging
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scrimp.data._corpus import Corpus
from scrimp.errors import InputError
from scrimp.text._tokenizer import Tokenizer, sides_of
from scrimp.text.documents._sentences import count_sentences
from scrimp.translation.config._objectives import Route
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.preprocess._auditing import audited
from scrimp.translation.preprocess._inputs import Inputs
from scrimp.translation.preprocess._lexicon import match_subwords, subword_counts

# Maps two languages, as "en fr", to [subwords of the first, their guessed translations].
Lexicons = dict[str, list[list[int]]]

_log = logging.getLogger("scrimp")
_COUNTED_TOKENS = 5_000_000
_FOREIGN = 0.01  # of a subword's frequency in the language that uses it most
_ROUND_TRIP_TOKENS = 3000
_MOST_SAMPLED_TEXTS, _SAMPLED_LINES, _PARAGRAPH_SHARE = 8, 2000, 1 / 3


class Texts:
    """The corpus of each training text, loaded from `folder` or else built there."""

    def __init__(
        self, run: ResolvedRun, inputs: Inputs, tokenizer: Tokenizer, folder: Path
    ) -> None:
        self._objectives, self._tokenizer = run.objectives, tokenizer
        marks, routes = inputs.fingerprints, self._objectives.texts
        config, files = run.config, run.files.by_setting
        languages = [file.language for file in (*files["train"], *files["mono"])]
        origin = [marks["train"], marks["mono"], languages, marks["vocab"], config.tokens]
        if config.holdout:
            origin.append(str(config.holdout))
        if not inputs.vocabulary:  # the backend has brought a tokenizer of its own
            origin += [config.prefix, *(str(zlib.crc32(f)) for f in tokenizer.files().values())]
        self.corpora: dict[Route, Corpus] = {}
        validation = self._objectives.validation() if config.valid else {}
        for route in routes:
            stem = folder / ("train" if len(routes) == 1 else "+".join(route))
            text, mark = self._objectives.text(route), json.dumps([*origin, config.max_len, route])
            if len(route) == 2 and route[::-1] not in self.corpora:
                direction = route[0], route[1]
                text = audited(text, direction, validation.get(direction, ()))
            corpus = Corpus.load(stem, mark) or Corpus.build(
                stem, mark, text, sides_of(tokenizer, route), config.max_len
            )
            if not corpus.counts.pairs:
                raise InputError(
                    f"No {'-'.join(route)} training text is left: {corpus.counts.blank} "
                    f"lines have a blank side, and {corpus.counts.too_long} have more tokens than "
                    f"--max-len {config.max_len}. Check the files, or raise --max-len."
                )
            self.corpora[route] = corpus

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
