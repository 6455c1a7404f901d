"""sacreBLEU's corpus scores, computed from running sums so that the text need not be kept."""

from functools import partial
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

from scrimp.text._significance import Tallies, p_value
from scrimp.text.tabular._languages import short_code

_BYTES_PER_CHAR = {"bleu": 400, "chrf": 1000}  # per reference character, for both sides' n-grams
_UNSPACED = {"zh": "zh", "ja": "char", "th": "char", "km": "char", "lo": "char", "my": "char"}
_ALLOWED_CHARS = 2000  # the planner's fixed allowance covers a line of this length
_CACHED_CHARS = 2**15  # that the tokenizers' caches may hold before they are cleared
_CACHE_ENTRY_CHARS = 64  # what an entry counts for beyond its text, so that short lines count too


def metric_bytes(longest_line: int, *, chrf: bool) -> int:
    """Return the peak bytes for scoring one line, beyond the planner's fixed allowance for text."""
    metric = "chrf" if chrf else "bleu"
    return max(0, longest_line - _ALLOWED_CHARS) * _BYTES_PER_CHAR[metric]


class _RunningMetric:
    """A sacreBLEU metric that is accumulated one sentence at a time.

    This is the only user of sacreBLEU's private per-sentence statistics. If they are missing, it
    falls back to keeping every line for the public `corpus_score`, and has no tallies.
    """

    def __init__(self, metric: Any, groups: int) -> None:
        self.metric = metric
        needed = "_extract_corpus_statistics", "_compute_score_from_stats"
        self.streams = all(hasattr(metric, name) for name in needed)
        self._groups = groups
        self._lines = 0
        self._sums = np.zeros((0, 0))  # for each group
        self._hypotheses: list[str] = []
        self._references: list[str] = []

    def add(self, hypothesis: str, reference: str) -> None:
        if self.streams:
            (counts,) = self.metric._extract_corpus_statistics([hypothesis], [[reference]])
            if not self._lines:
                self._sums = np.zeros((self._groups, len(counts)))
            self._sums[self._lines % self._groups] += counts
            self._lines += 1
        else:
            self._hypotheses.append(hypothesis)
            self._references.append(reference)

    def tallies(self) -> Tallies:
        return self._sums[: self._lines]

    def score_of(self, sums: list[float]) -> float:
        return float(self.metric._compute_score_from_stats(list(map(int, sums))).score)

    def score(self) -> float:
        if self.streams:
            return self.score_of(self._sums.sum(0).tolist())
        return float(self.metric.corpus_score(self._hypotheses, [self._references]).score)


class Metrics:
    """Cased BLEU, and optionally chrF, on detokenised text. Lines are tallied in `groups`."""

    def __init__(self, language: str, *, chrf: bool, groups: int = 1) -> None:
        tokenize = _UNSPACED.get(short_code(language), "13a")
        self._running = {"bleu": _RunningMetric(BLEU(tokenize=tokenize, force=True), groups)}
        if chrf:
            self._running["chrf"] = _RunningMetric(CHRF(), groups)
        self._cached_chars = 0

    def add(self, hypothesis: str, reference: str) -> None:
        for running in self._running.values():
            running.add(hypothesis, reference)
        self._cached_chars += len(hypothesis) + len(reference) + _CACHE_ENTRY_CHARS
        if self._cached_chars > _CACHED_CHARS:
            self._clear_tokenizer_caches()

    def scores(self) -> dict[str, float]:
        """Return each metric's corpus score, by name."""
        self._clear_tokenizer_caches()
        return {name: running.score() for name, running in self._running.items()}

    def tallies(self, name: str) -> Tallies:
        """Return a metric's statistics, with a row for each group that has any lines."""
        return self._running[name].tallies()

    def score_of(self, name: str, sums: list[float]) -> float:
        """Return a metric's score for the sum of some rows of tallies."""
        return self._running[name].score_of(sums)

    def p_value(self, name: str, other: "Metrics") -> float | None:
        """Compare a metric with that of another system's translations of the same lines."""
        return p_value(self.tallies(name), other.tallies(name), partial(self.score_of, name))

    def signature(self) -> str:
        """Return sacreBLEU's signature for the BLEU settings."""
        return str(self._running["bleu"].metric.get_signature())

    def _clear_tokenizer_caches(self) -> None:
        """Clear the tokenizers' caches, whose 65,536 lines each would look like a memory leak."""
        self._cached_chars = 0
        for tokenizer in (type(self._running["bleu"].metric.tokenizer), TokenizerRegexp):
            for method in vars(tokenizer).values():
                if hasattr(method, "cache_clear"):
                    method.cache_clear()
