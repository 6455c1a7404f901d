"""Loss and BLEU on held-out pairs."""

from collections.abc import Callable, Iterator

import numpy as np

from scrimp.text._corpus import Batch
from scrimp.text._parallel import ParallelText
from scrimp.text._vocabulary import Ids, Vocabulary
from scrimp.translation._lines import LineTranslator, windows
from scrimp.translation._metrics import Metrics


def validate(
    text: ParallelText, translator: LineTranslator, language: str, stop: Callable[[], bool]
) -> dict[str, float] | None:
    """Cross-entropy per token and greedy BLEU, or None if asked to `stop` on the way."""
    metrics = Metrics(language, chrf=False)
    loss, tokens = 0.0, 0
    ranks = translator.engine.ranks
    source = windows(text if ranks.leads else (), lambda pair: max(map(len, pair)))
    while pairs := ranks.share(next(source, None)):
        if ranks.max(stop())[0]:
            return None
        batch = _scorable(pairs, translator.vocabulary, translator.limits.scored - 1)
        loss += translator.engine.summed_loss(batch)
        tokens += batch.target_tokens
        hypotheses = translator.translate([source for source, _ in pairs], beam=1)
        for hypothesis, (_, reference) in zip(hypotheses, pairs, strict=True):
            metrics.add(hypothesis, reference)
    return {"loss": loss / max(1, tokens), **metrics.scores()}


def _scorable(pairs: list[tuple[str, str]], vocabulary: Vocabulary, limit: int) -> Batch:
    parts = [part for pair in pairs if all(pair) for part in _parts(pair, vocabulary, limit)]
    parts.sort(key=lambda part: (len(part[1]), len(part[0])))
    return Batch(np.arange(len(parts)), [part[0] for part in parts], [part[1] for part in parts])


def _parts(pair: tuple[str, str], vocabulary: Vocabulary, limit: int) -> Iterator[tuple[Ids, Ids]]:
    """The pair itself or, above the limit, both sides cut into the same number of even parts."""
    sides = [vocabulary.encode(line) for line in pair]
    count = max(1, -(-max(map(len, sides)) // limit))
    for index in range(count):
        source, target = (
            vocabulary.closed(ids[len(ids) * index // count : len(ids) * (index + 1) // count])
            for ids in sides
        )
        yield source, target
