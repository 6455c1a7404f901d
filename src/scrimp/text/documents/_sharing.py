"""Dividing a sentence's translation as the sentence was divided between lines."""

from itertools import accumulate, pairwise

import regex

from scrimp.text.documents._patterns import UNSPACED
from scrimp.text.documents._protected import partners, protected

# A line may begin after a space, or at any character of a script with no spaces.
_START = regex.compile(rf"(?<=[^\s\p{{Pi}}\p{{Ps}}] +)[^\s!?:;%\p{{Pf}}\p{{Pe}}]|(?<=\S){UNSPACED}")
_PAUSE = regex.compile(r"[\p{Terminal_Punctuation}…]")
_PAUSE_WORTH = 12  # characters by which a cut may move to fall where the source's did


def shared_out(translation: str, parts: list[str]) -> list[str]:
    """Return a share for each part, about in proportion. With too few words, the last are empty."""
    places = _places(translation) if len(parts) > 1 else []
    ends = list(accumulate(map(len, parts)))
    cuts = [0]
    for index, part in enumerate(parts[: min(len(parts) - 1, len(places))]):
        later_cuts = min(len(parts) - 2 - index, len(places) - 1)
        target = len(translation) * ends[index] / ends[-1]
        costs = []
        for place in places[: len(places) - later_cuts]:
            cost = abs(place - target)
            has_pause = _ends_in_a_pause(translation[max(0, place - 4) : place])
            if has_pause and _ends_in_a_pause(part):
                cost -= _PAUSE_WORTH
            costs.append(cost)
        best = costs.index(min(costs))
        cuts.append(places[best])
        places = places[best + 1 :]
    shares = [translation[start:end].strip() for start, end in pairwise([*cuts, len(translation)])]
    return shares + [""] * (len(parts) - len(shares))


def _places(text: str) -> list[int]:
    """Return where a line may begin: never inside protected text, or between a pair of tags."""
    spans = protected(text)
    closed: set[int] = set()
    pairs = partners(spans)
    for index, span in enumerate(spans):
        closed.update(range(span.start + 1, spans[max(index, pairs.get(index, 0))].end))
    return [found.start() for found in _START.finditer(text) if found.start() not in closed]


def _ends_in_a_pause(text: str) -> bool:
    return bool(_PAUSE.fullmatch(text.rstrip()[-1:]))
