"""Beam search over any decoder. With a beam of one it is greedy search.

Shapes: B sentences still running, K hypotheses for each, C candidates from each hypothesis.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from scrimp.memory._stack import Stack


class Decoder(Protocol):
    def log_probabilities(self, tokens: NDArray[np.int64]) -> Tensor: ...

    def advance(self, parents: NDArray[np.int64], survivors: NDArray[np.intp]) -> None: ...


def beam_search(
    decoder: Decoder, stack: Stack, limits: Sequence[int], beam: int, end: int, banned: ArrayLike
) -> list[list[int]]:
    """For each sentence, the translation with the best mean log-probability, without its end.

    A sentence leaves the batch when its best ended hypothesis is no worse than its best running
    one, or at its own limit of steps. Neither depends on the other sentences in the batch.
    """
    never = torch.from_numpy(np.asarray(banned, np.int64)).to(stack.device)
    last_step = np.array(limits)
    running = np.arange(len(limits))
    scores = np.full((len(limits), beam), -np.inf, np.float32)
    scores[:, 0] = 0
    history = np.full((len(limits), beam, 1), end, np.int32)
    best_scores = np.full(len(limits), -np.inf)
    best: list[list[int]] = [[] for _ in limits]

    for step in range(1, max(limits) + 1):
        with stack.frame():
            log_probabilities = decoder.log_probabilities(history[:, :, -1].astype(np.int64))
            log_probabilities.index_fill_(1, never, -math.inf)
            if step == 1:
                log_probabilities[:, end] = -math.inf
            # One more than the beam, so that K go on even if one of them is the end.
            top = log_probabilities.topk(min(beam + 1, log_probabilities.shape[1]))
        width = top.values.shape[1]
        tokens = top.indices.cpu().numpy().reshape(len(running), -1)  # (B, K × C)
        totals = scores.repeat(width, axis=1) + top.values.cpu().numpy().reshape(tokens.shape)
        rows = np.arange(len(running))[:, None]

        leaders = np.argsort(-totals, axis=1, kind="stable")[:, :beam]
        for row, rank in np.argwhere(tokens[rows, leaders] == end):
            candidate, sentence = leaders[row, rank], running[row]
            if totals[row, candidate] / step > best_scores[sentence]:
                best_scores[sentence] = totals[row, candidate] / step
                best[sentence] = history[row, candidate // width, 1:].tolist()

        totals[tokens == end] = -np.inf
        chosen = np.argsort(-totals, axis=1, kind="stable")[:, :beam]
        parents, scores = chosen // width, totals[rows, chosen]
        latest = tokens[rows, chosen, None].astype(np.int32)
        history = np.concatenate([history[rows, parents], latest], axis=2)

        done = (step >= last_step[running]) | (best_scores[running] >= scores[:, 0] / step)
        for row in np.flatnonzero(done):
            if not best[running[row]]:  # nothing ended in time
                best[running[row]] = history[row, 0, 1:].tolist()
        if done.all():
            break
        survivors = _closing_gaps(done)
        decoder.advance(parents, survivors)
        running, scores, history = running[survivors], scores[survivors], history[survivors]
    return best


def _closing_gaps(done: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The rows that go on, ordered so that the fewest move: the last ones fill the gaps."""
    count = int((~done).sum())
    order = np.arange(count)
    order[done[:count]] = count + np.flatnonzero(~done[count:])
    return order
