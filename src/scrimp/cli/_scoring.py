"""The work of `scrimp score`. One model is in memory at a time."""

import gc
import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from scrimp.cli._output import Output, compressing
from scrimp.cli._reviews import Reviews
from scrimp.search._settings import SearchSettings
from scrimp.text._metrics import Metrics
from scrimp.text._reading import printable
from scrimp.text._significance import mean_loss, p_value, verdict
from scrimp.text.conversations._example import Example

if TYPE_CHECKING:
    from scrimp.tasks.translation.inference._faithful import Options
    from scrimp.tasks.translation.inference._scoring import TestSet
    from scrimp.tasks.translation.inference._translator import Translator

_OF_PAIRS = "BLEU {bleu:.2f}  chrF {chrf:.2f}  {signature}"
_OF_ANSWERS = "Loss {loss:.4f}  perplexity {perplexity:.2f}  on {tokens:,} tokens of answers"


class Loaded(NamedTuple):
    """A model that is ready to translate the test set."""

    text: "TestSet"
    translator: "Translator"
    options: "Options"


class Findings(NamedTuple):
    """The figures for `--json`, and the lines that say the same."""

    figures: dict[str, Any]
    lines: list[str]

    def show(self, *, as_json: bool) -> None:
        print(json.dumps(self.figures) if as_json else "\n".join(map(printable, self.lines)))


def of_pairs(
    load: Callable[[Path], Loaded],
    run: Path,
    against: Path | None,
    search: SearchSettings,
    output: Output | None,
) -> Findings:
    """Score a model's translations, which go to `output`, and compare them with another's."""
    _try_loading(load, against)
    own = _translated(load(run), search, output)
    figures = _figures(own)
    if against is None:
        return Findings(figures, [_OF_PAIRS.format_map(figures)])
    gc.collect()
    other = _translated(load(against), search, None)
    bleu, chrf = (own.p_value(name, other) for name in ("bleu", "chrf"))
    figures |= {"against": _figures(other), "p_value": bleu, "chrf_p_value": chrf}
    lines = [
        f"{run}: {_OF_PAIRS.format_map(figures)}",
        f"{against}: {_OF_PAIRS.format_map(figures['against'])}",
        f"The difference in BLEU {verdict(bleu)}. That in chrF {verdict(chrf)}.",
    ]
    return Findings(figures, lines)


def of_answers(
    load: Callable[[Path], Any],
    run: Path,
    against: Path | None,
    read: Callable[[], Iterable[Example]],
    threads: int | None,
) -> Findings:
    """Score the answers of conversations under a language model, and under another."""
    from scrimp.tasks.chat._scoring import score_examples, tally_examples

    _try_loading(load, against)
    score = tally_examples if against else score_examples
    own = score(load(run), read(), threads)
    figures = own.figures()
    if against is None:
        return Findings(figures, [_OF_ANSWERS.format_map(figures)])
    gc.collect()
    other = score(load(against), read(), threads)
    own.require_comparable(other)
    p = p_value(own.tallies, other.tallies, mean_loss)
    figures |= {"against": other.figures(), "p_value": p}
    lines = [
        f"{run}: {_OF_ANSWERS.format_map(figures)}",
        f"{against}: {_OF_ANSWERS.format_map(figures['against'])}",
        f"The difference {verdict(p)}.",
    ]
    return Findings(figures, lines)


def _try_loading(load: Callable[[Path], object], against: Path | None) -> None:
    """A refusal of the second model must not wait until the first has finished."""
    if against:
        load(against)
        gc.collect()


def _translated(loaded: Loaded, search: SearchSettings, output: Output | None) -> Metrics:
    reviews = Reviews()
    with ExitStack() as stack:
        file = None
        if output:
            raw = stack.enter_context(output.opened())
            file = stack.enter_context(compressing(raw, output.file))
        metrics = loaded.text.score(loaded.translator, search, loaded.options, reviews.add, file)
    reviews.show()
    return metrics


def _figures(metrics: Metrics) -> dict[str, Any]:
    return {**metrics.scores(), "signature": metrics.signature()}
