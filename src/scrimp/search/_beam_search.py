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
from scrimp.memory._devices import upload
from scrimp.memory._profiles import PROFILES
from scrimp.ops._top_k import largest
from scrimp.search._settings import Scored, SearchSettings


class Decoder(Protocol):
    """A model's state during a search. Its methods must not make the host wait for the device."""

    def log_probabilities(self, tokens: Tensor) -> Tensor:
        """Feed each hypothesis its last token, (B, K). Return (B × K, classes)."""

    def reorder(self, parents: Tensor) -> None:
        """Give each hypothesis the state of its parent. `parents`, (B, K), count from 0 to K."""

    def keep(self, survivors: NDArray[np.intp]) -> None:
        """Move sentence `survivors[i]` to index i, which is its own or a finished sentence's."""


def beam_search(
    decoder: Decoder,
    arena: Arena,
    limits: Sequence[int],
    settings: SearchSettings,
    prompt: Sequence[int],
    end: int,
    banned: ArrayLike,
    *,
    may_be_empty: bool = False,
) -> list[list[Scored]]:
    """Return each sentence's best translations, the best first.

    `prompt` is the start token and then any forced prefix. It is neither scored nor returned.

    A sentence is finished when enough ended hypotheses are no worse than its best running one, or
    at its own limit of steps. Neither depends on the other sentences in the batch.

    The device chooses each step's beams by itself. The host reads the choices of a few steps at
    once, replays them to collect the ended hypotheses, and then drops the finished sentences.
    """
    beam = settings.beam
    last = max(limits)
    interval = PROFILES[arena.device.type].search_interval
    history = _History(limits, settings, end)
    records = []
    (never,) = upload([np.asarray(banned, np.int64)], arena.device)
    scores = torch.full((len(limits), beam), -math.inf, dtype=torch.float32, device=arena.device)
    scores[:, 0] = 0
    latest = torch.full(scores.shape, prompt[-1], device=arena.device)
    for token in prompt[:-1]:
        with arena.frame():
            decoder.log_probabilities(torch.full_like(latest, token))

    for step in range(1, last + 1):
        with arena.frame():
            log_probabilities = decoder.log_probabilities(latest)
            log_probabilities.index_fill_(1, never, -math.inf)
            if step == 1 and not may_be_empty:
                log_probabilities[:, end] = -math.inf
            # One more than the beam, so that K go on even if one of them is the end.
            width = min(beam + 1, log_probabilities.shape[1])
            values, tokens = largest(log_probabilities, width)
        tokens = tokens.view(len(scores), -1)  # (B, K × C)
        totals = (scores[:, :, None] + values.view(-1, beam, width)).flatten(1)
        ranked = totals.masked_fill(tokens == end, -math.inf).sort(descending=True, stable=True)
        scores = ranked.values[:, :beam]
        chosen = ranked.indices[:, :beam]
        latest = tokens.gather(1, chosen)
        decoder.reorder(chosen // width)
        # Token ids are below 2²⁴, so they are exact in fp32.
        records.append(torch.cat([totals, tokens.float(), chosen.float()], 1))
        # A read just before the last one would save too few steps to be worth its wait.
        is_due = step % interval == 0 and last - step >= interval
        if step < last and not is_due:
            continue

        for record in torch.stack(records).cpu().numpy():
            history.replay(record, width)
        records.clear()
        if history.done.all():
            break
        if history.done.any():
            survivors = history.drop_finished()
            decoder.keep(survivors)
            (rows,) = upload([survivors], arena.device)
            scores = scores[rows]
            latest = latest[rows]
    return history.ended.lists


class _History:
    """The tokens of each running hypothesis, and the hypotheses that have ended, on the host."""

    def __init__(self, limits: Sequence[int], settings: SearchSettings, end: int) -> None:
        self.ended = _Ended(len(limits), settings.n_best)
        self.done = np.zeros(len(limits), bool)  # for each sentence that is still in the batch
        self._running = np.arange(len(limits))
        self._limits = np.array(limits)
        self._tokens = np.zeros((len(limits), settings.beam, 0), np.int32)
        self._settings = settings
        self._end = end

    def replay(self, record: NDArray[np.float32], width: int) -> None:
        """Follow one step, given its candidates' scores and tokens and the candidates chosen."""
        beam = self._settings.beam
        running = self._running
        step = self._tokens.shape[2] + 1
        length = step**self._settings.length_penalty
        rows = np.arange(len(running))[:, None]
        candidates = beam * width
        totals = record[:, :candidates]
        tokens = record[:, candidates:-beam].astype(np.int32)
        chosen = record[:, -beam:].astype(np.int32)

        leaders = np.argsort(-totals, axis=1, kind="stable")[:, :beam]
        has_just_ended = (tokens[rows, leaders] == self._end) & ~self.done[:, None]
        for row, rank in np.argwhere(has_just_ended):
            candidate = leaders[row, rank]
            ids = self._tokens[row, candidate // width].tolist()
            self.ended.add(running[row], (float(totals[row, candidate] / length), ids))

        latest = tokens[rows, chosen]
        scores = np.where(latest == self._end, np.float32(-np.inf), totals[rows, chosen]) / length
        self._tokens = np.concatenate([self._tokens[rows, chosen // width], latest[..., None]], 2)
        finished = self.ended.close(running, scores[:, 0]) | (step >= self._limits[running])
        for row in np.flatnonzero(finished & ~self.done):
            unended = zip(scores[row].tolist(), self._tokens[row], strict=True)
            self.ended.fill(running[row], ((score, ids.tolist()) for score, ids in unended))
        self.done |= finished

    def drop_finished(self) -> NDArray[np.intp]:
        """Return the unfinished rows, with the last ones filling the gaps so that few must move."""
        count = int((~self.done).sum())
        order = np.arange(count)
        order[self.done[:count]] = count + np.flatnonzero(~self.done[count:])
        self._running = self._running[order]
        self._tokens = self._tokens[order]
        self.done = self.done[order]
        return order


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
