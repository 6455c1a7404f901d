"""A fast top-k for long rows and a small k."""

import math

import torch
from torch import Tensor

from scrimp.ops._geometry import spans

_CHUNK_ELEMENTS = 2**15  # of maxima at once, which keeps the temporaries small
_FEWEST_FOLDS = 8  # with fewer, too little of a row is skipped to pay for the extra calls


def largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `x.topk(count)`, apart from the order of ties.

    On a CPU, `topk` looks at one entry at a time, whereas `amax` is vectorised. So each row is
    reshaped into a matrix, and only the `count` columns with the largest maxima are searched.

    Transient: two small chunks.
    """
    folds = math.isqrt(x.shape[1] // count)
    if not x.is_cpu or folds < _FEWEST_FOLDS:
        return x.topk(count)
    width = x.shape[1] // folds
    rest = torch.arange(folds * width, x.shape[1], device=x.device)
    strides = torch.arange(0, folds * width, width, device=x.device)
    values = x.new_empty(len(x), count)
    places = rest.new_empty(len(x), count)
    for span in spans(len(x), max(1, _CHUNK_ELEMENTS // width)):
        rows = x[span]
        columns = rows[:, : folds * width].view(-1, folds, width).amax(1).topk(count).indices
        candidates = (columns[:, :, None] + strides).flatten(1)
        candidates = torch.cat([candidates, rest.expand(len(rows), -1)], 1)
        values[span], chosen = rows.gather(1, candidates).topk(count)
        places[span] = candidates.gather(1, chosen)
    return values, places
