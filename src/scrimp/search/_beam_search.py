"""Beam search over any decoder. With a beam of one it is greedy search.

Shapes: B sentences still running, K hypotheses for each, C candidates from each hypothesis.
"""

import math
from bisect import insort
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.ops._top_k import largest
from scrimp.search._settings import SearchSettings

Scored = tuple[float, list[int]]  # a score, and the tokens before the end token


class Decoder(Protocol):
    def log_probabilities(self, tokens: NDArray[np.int64]) -> Tensor: ...

    def advance(self, parents: NDArray[np.int64], survivors: NDArray[np.intp]) -> None: ...


def beam_search(
    decoder: Decoder,
    arena: Arena,
    limits: Sequence[int],
    settings: SearchSettings,
    prompt: Sequence[int],
    end: int,
    banned: ArrayLike,
) -> list[list[Scored]]:
    """Return each sentence's best translations, the best first.

    `prompt` is the start token and then any forced prefix. It is neither scored nor returned.

    A sentence leaves the batch when enough ended hypotheses are no worse than its best running
    one, or at its own limit of steps. Neither depends on the other sentences in the batch.
    """
    beam, ended = settings.beam, _Ended(len(limits), settings.n_best)
    never = torch.from_numpy(np.asarray(banned, np.int64)).to(arena.device)
    last_step = np.array(limits)
    running = np.arange(len(limits))
    scores = np.full((len(limits), beam), -np.inf, np.float32)
    scores[:, 0] = 0
    history = np.full((len(limits), beam, 1), prompt[-1], np.int32)
    for token in prompt[:-1]:
        with arena.frame():
            decoder.log_probabilities(np.full(scores.shape, token, np.int64))

    for step in range(1, max(limits) + 1):
        with arena.frame():
            log_probabilities = decoder.log_probabilities(history[:, :, -1].astype(np.int64))
            log_probabilities.index_fill_(1, never, -math.inf)
            if step == 1:
                log_probabilities[:, end] = -math.inf
            # One more than the beam, so that K go on even if one of them is the end.
            width = min(beam + 1, log_probabilities.shape[1])
            values, classes = largest(log_probabilities, width)
        tokens = classes.cpu().numpy().reshape(len(running), -1)  # (B, K × C)
        totals = scores.repeat(width, axis=1) + values.cpu().numpy().reshape(tokens.shape)
        rows, length = np.arange(len(running))[:, None], step**settings.length_penalty

        leaders = np.argsort(-totals, axis=1, kind="stable")[:, :beam]
        for row, rank in np.argwhere(tokens[rows, leaders] == end):
            candidate = leaders[row, rank]
            ids = history[row, candidate // width, 1:].tolist()
            ended.add(running[row], (float(totals[row, candidate] / length), ids))

        totals[tokens == end] = -np.inf
        chosen = np.argsort(-totals, axis=1, kind="stable")[:, :beam]
        parents, scores = chosen // width, totals[rows, chosen]
        latest = tokens[rows, chosen, None].astype(np.int32)
        history = np.concatenate([history[rows, parents], latest], axis=2)

        done = ended.close(running, scores[:, 0] / length) | (step >= last_step[running])
        for row in np.flatnonzero(done):
            unended = zip((scores[row] / length).tolist(), history[row, :, 1:], strict=True)
            ended.fill(running[row], ((score, ids.tolist()) for score, ids in unended))
        if done.all():
            break
        survivors = _closing_gaps(done)
        decoder.advance(parents, survivors)
        running, scores, history = running[survivors], scores[survivors], history[survivors]
    return ended.lists


class _Ended:
    """Each sentence's best hypotheses so far.

    A longer list needs a longer search, which can turn up a better score than the one at which a
    search for one translation stops. Such hypotheses are left out, so that every n-best list starts
    with the 1-best translation.
    """

    def __init__(self, sentences: int, count: int) -> None:
        self.lists: list[list[Scored]] = [[] for _ in range(sentences)]
        self._count = count
        self._scores = np.full((sentences, count), -np.inf)
        self._ceilings = np.full(sentences, np.inf)

    def add(self, sentence: int, hypothesis: Scored) -> None:
        if self._scores[sentence, -1] < hypothesis[0] <= self._ceilings[sentence]:
            found = self.lists[sentence]
            insort(found, hypothesis, key=lambda each: -each[0])
            del found[self._count :]
            self._scores[sentence, : len(found)] = [score for score, _ in found]

    def close(self, sentences: NDArray[np.intp], best_running: NDArray[Any]) -> NDArray[np.bool_]:
        """Return whether each sentence has enough ended hypotheses that beat its running ones."""
        settled = sentences[self._scores[sentences, 0] >= best_running]
        self._ceilings[settled] = self._scores[settled, 0]
        complete: NDArray[np.bool_] = self._scores[sentences, -1] >= best_running
        return complete

    def fill(self, sentence: int, unended: Iterator[Scored]) -> None:
        """Complete a sentence's list with hypotheses that reached the limit of steps."""
        found = self.lists[sentence]
        if not found:
            found.append(next(unended))
        ceiling = found[0][0]
        usable = (each for each in unended if -math.inf < each[0] <= ceiling)
        found += islice(usable, self._count - len(found))
        found.sort(key=lambda each: -each[0])


def _closing_gaps(done: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the unfinished rows, with the last ones filling the gaps so that few must move."""
    count = int((~done).sum())
    order = np.arange(count)
    order[done[:count]] = count + np.flatnonzero(~done[count:])
    return order
