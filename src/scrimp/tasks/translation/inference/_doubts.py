"""Asking the model how sure it is of a short text's translation.

Labels and fragments are where models invent most, and where a length shows least.
"""

from collections.abc import Sequence

from scrimp.backends._protocols import Inference
from scrimp.text._reading import clean
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import sentence

_MOST_WORDS = 8
_MOST_WORDS_BEFORE_A_STOP = 4  # a longer sentence has many good translations to choose from
_MOST_CHARS = 64
_STOPS = tuple(".!?\u3002\uff01\uff1f")
# In nats below the surest token, which takes out the cost of training with smoothed labels.
_SURE = -0.15  # the least that counts as the surest, or one token alone could never be in doubt
_MEAN_DOUBT = 0.55
_WORST_DOUBT = 1.7


def doubts(
    backend: Inference, pairs: Sequence[tuple[str, str]], direction: Direction
) -> list[bool]:
    """Return, for each source and its translation, whether it is short and the model is unsure."""
    source_side = backend.tokenizer.side(direction[0], target=False)
    target_side = backend.tokenizer.side(direction[1], target=True)
    limits = backend.limits
    scored = []
    for index, (source, translation) in enumerate(pairs):
        if _is_short(source):
            (given,) = source_side.encode_all([clean(source)], limits.searched - 1)
            (found,) = target_side.encode_all([translation], limits.generated - 1)
            if found:
                scored.append((index, sentence(source_side, given), found))
    results = [False] * len(pairs)
    if not scored:
        return results
    scored.sort(key=lambda each: len(each[2]))
    sources = [source for _, source, _ in scored]
    targets = [target for _, _, target in scored]
    all_scores = backend.token_scores(sources, targets, direction)
    for (index, _, _), scores in zip(scored, all_scores, strict=True):
        doubt = max(scores.max(), _SURE) - scores
        results[index] = bool(doubt.mean() > _MEAN_DOUBT or doubt.max() > _WORST_DOUBT)
    return results


def _is_short(text: str) -> bool:
    most = _MOST_WORDS_BEFORE_A_STOP if text.endswith(_STOPS) else _MOST_WORDS
    return len(text) <= _MOST_CHARS and len(text.split()) <= most
