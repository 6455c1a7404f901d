"""The least memory that training a model takes, found before its weights are loaded.

Passes run on fake tensors and read no weight, so a skeleton of the model will do.
"""

import math
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch.optim import Optimizer

from scrimp.errors import ScrimpError
from scrimp.train_step._budget import GAPS, UNLIMITED, Budget
from scrimp.train_step._hugging_face import without_cache
from scrimp.train_step._losses import Loss
from scrimp.train_step._measuring import Meter
from scrimp.train_step._passes import Passes
from scrimp.train_step._pieces import WholeRows
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._sliced_step import SlicedStep
from scrimp.train_step.proving._positions import PositionProof


class LeastPass(NamedTuple):
    """The working memory for a row, and whether the model can take it in chunks of positions."""

    nbytes: int
    has_chunks: bool


def least_pass(offloader: Offloader, loss: Loss, batch: Any, *, trains: bool) -> LeastPass:
    """Return the working memory for a batch's first row, in chunks and offloaded if it can be."""
    model = offloader.module
    budget = Budget(offloader.store.device, UNLIMITED, offloader)
    passes = Passes(model, loss, budget, trains=trains)
    meter = Meter(passes)
    rows = loss.costliest(RowBatch(batch))
    level = passes.level_with_most_blocks
    has_chunks = False
    passes.begin()
    with without_cache(model):
        measure = partial(
            meter.measure, rows, 1, level, 0, exact=True, streaming=passes.streaming(1)
        )
        nbytes = measure().nbytes
        with suppress(WholeRows):
            leeway = PositionProof(passes).leeway(rows)
            if leeway:
                nbytes = min(nbytes, measure(pieces=leeway.smallest).nbytes)
                has_chunks = True
    if nbytes == math.inf:
        raise ScrimpError(f"A trial pass through the model failed ({meter.last_fault}).")
    return LeastPass(int(GAPS * nbytes), has_chunks)


def least_step_bytes(offloader: Offloader, optimizer: Optimizer) -> int:
    """Return the working memory for the optimizer's step, taken a slice at a time."""
    return SlicedStep(offloader, optimizer).step_bytes()
