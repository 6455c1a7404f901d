"""sacreBLEU's corpus scores, computed from running sums so that the text need not be kept."""

from typing import Any

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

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
    falls back to keeping every line for the public `corpus_score`.
    """

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        needed = "_extract_corpus_statistics", "_compute_score_from_stats"
        self.streams = all(hasattr(metric, name) for name in needed)
        self._sums: list[int] = []
        self._hypotheses: list[str] = []
        self._references: list[str] = []

    def add(self, hypothesis: str, reference: str) -> None:
        if self.streams:
            (counts,) = self.metric._extract_corpus_statistics([hypothesis], [[reference]])
            sums = self._sums or [0] * len(counts)
            self._sums = [a + b for a, b in zip(sums, counts, strict=True)]
        else:
            self._hypotheses.append(hypothesis)
            self._references.append(reference)

    def score(self) -> float:
        if self.streams:
            return float(self.metric._compute_score_from_stats(self._sums).score)
        return float(self.metric.corpus_score(self._hypotheses, [self._references]).score)


class Metrics:
    """Cased BLEU, and optionally chrF, on detokenised text."""

    def __init__(self, language: str, *, chrf: bool) -> None:
        tokenize = _UNSPACED.get(short_code(language), "13a")
        self._running = {"bleu": _RunningMetric(BLEU(tokenize=tokenize, force=True))}
        if chrf:
            self._running["chrf"] = _RunningMetric(CHRF())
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
