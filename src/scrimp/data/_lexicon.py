"""Bilingual lexicon induction: guessing from monolingual text which subwords are translations.

A subword is described by its co-occurrence with its neighbours. The first anchors are the subwords
that both languages use about equally often. Each round matches more subwords, and the mutual
matches are the next round's anchors (self-learning, after Artetxe, Labaka and Agirre, 2018).
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from scrimp.data._corpus import Corpus
from scrimp.memory._sizes import KIB, MIB
from scrimp.ops._geometry import spans
from scrimp.text._tokenizer import Tokenizer

Floats = NDArray[np.float32]
Places = NDArray[np.intp]

LEXICON_RESIDUE = 6 * MIB  # code and buffers that stay in the process
_SAMPLE_TOKENS = 1_000_000  # of each language
_SUBWORDS = 3000  # the commonest, which are matched
_NEIGHBOURS = 600  # the commonest, which serve as context
_WINDOW = 8  # subwords on each side
# The channels of a subword's context: the subword before it, the one after, and the whole window.
_PREVIOUS, _NEXT, _NEARBY = range(3)
_CHANNEL_WEIGHTS = (0.4, 0.4, 1.0)
_ROUNDS = (60,) * 6 + (120,) * 6 + (250,) * 6 + (_NEIGHBOURS,) * 6  # subwords matched per round
_SEED_GAP = 1.2  # in log frequency
# These weigh against the cosine of two subwords' contexts.
_FREQUENCY_WEIGHT = 0.05
_SPELLING_WEIGHT = 0.2
_SPELLING_WIDTH = 256  # the buckets that character bigrams are hashed into
_RIVALS = 3  # the nearest subwords whose mean score tells how crowded a subword's region is
_COMMON = 20  # with this many occurrences, a subword's best match need not be mutual
_CHUNK = 128  # rows at a time, so that no whole table of scores is held


def lexicon_bytes(vocab_size: int) -> int:
    """Return the peak memory that `match_subwords` adds to the process."""
    return 14 * MIB + 64 * vocab_size + 26 * KIB * min(vocab_size, _SUBWORDS)


@dataclass(frozen=True)
class _Profile:
    """Statistics of a language's commonest subwords, in order of falling frequency."""

    subwords: Places
    counts: NDArray[np.int64]
    log_frequency: Floats
    contexts: NDArray[np.float16]  # (channels, subwords, neighbours)
    spelling: Floats


def match_subwords(first: Corpus, second: Corpus, tokenizer: Tokenizer) -> list[list[list[int]]]:
    """Return [subwords, their best matches in the other language] for each of the two corpora."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that neither the memory nor the result depends on the threads
    try:
        a = _profile(first, tokenizer)
        b = _profile(second, tokenizer)
        anchors = _seeds(a, b)
        if not len(anchors[0]):
            return [[[], []], [[], []]]
        for count in _ROUNDS:
            forth, back = _best_matches(a, b, anchors, count)
            mutual = np.flatnonzero(_is_mutual(forth, back))
            if len(mutual):
                anchors = mutual, forth[mutual]
        forth, back = _best_matches(a, b, anchors, _SUBWORDS)
    finally:
        torch.set_num_threads(threads)
    return [_trusted(a, b, forth, back, tokenizer), _trusted(b, a, back, forth, tokenizer)]


def subword_counts(corpus: Corpus, vocab_size: int, tokens: int) -> NDArray[np.int64]:
    """Count each subword's occurrences in a sample of about `tokens` target tokens."""
    counts = np.zeros(vocab_size, np.int64)
    for block in corpus.sample(tokens):
        counts += np.bincount(np.concatenate(block), minlength=vocab_size)
    return counts


def _profile(corpus: Corpus, tokenizer: Tokenizer) -> _Profile:
    counts = subword_counts(corpus, len(tokenizer), _SAMPLE_TOKENS)
    repeated = int((counts >= 2).sum())
    subwords = np.argsort(-counts, kind="stable")[: min(_SUBWORDS, repeated)]
    place = np.full(len(tokenizer), _SUBWORDS)
    place[subwords] = np.arange(len(subwords))
    near = np.zeros((3, len(subwords), min(_NEIGHBOURS, len(subwords))), np.float32)

    def count(channel: int, centres: Places, neighbours: Places) -> None:
        known = (centres < len(subwords)) & (neighbours < near.shape[2])
        cells = centres[known] * near.shape[2] + neighbours[known]
        np.add.at(near[channel].reshape(-1), cells, np.float32(1))

    for block in corpus.sample(_SAMPLE_TOKENS):
        places = place[np.concatenate(block)]
        sentence = np.repeat(np.arange(len(block)), list(map(len, block)))
        # The end token stands for both edges of a sentence.
        count(_PREVIOUS, places, np.roll(places, 1))
        count(_NEXT, places[:-1], places[1:])
        for gap in range(1, _WINDOW + 1):
            together = sentence[:-gap] == sentence[gap:]
            count(_NEARBY, places[:-gap][together], places[gap:][together])
            count(_NEARBY, places[gap:][together], places[:-gap][together])
    for channel in near:
        shares = channel.sum(0) / max(1, channel.sum())
        for rows in spans(len(channel), _CHUNK):
            by_chance = channel[rows].sum(1, keepdims=True) * shares
            channel[rows] = np.log1p(channel[rows] / (by_chance + 1))
    frequency = np.log(counts[subwords] / counts.sum()).astype(np.float32)
    spelling = _bigrams([tokenizer.subword(int(subword)) for subword in subwords])
    return _Profile(subwords, counts[subwords], frequency, near.astype(np.float16), spelling)


def _bigrams(subwords: list[str]) -> Floats:
    """Return a unit vector of hashed character bigrams for each subword."""
    found = np.zeros((len(subwords), _SPELLING_WIDTH), np.float32)
    for row, subword in zip(found, subwords, strict=True):
        for pair in pairwise(f"{subword.lower()} "):
            row[zlib.crc32("".join(pair).encode()) % _SPELLING_WIDTH] = 1
    return _unit_(found)


def _seeds(a: _Profile, b: _Profile) -> tuple[Places, Places]:
    """Return the first anchors: common subwords with a similar frequency in both languages."""
    _, ours, theirs = np.intersect1d(
        a.subwords[:_NEIGHBOURS], b.subwords[:_NEIGHBOURS], return_indices=True
    )
    alike = np.abs(a.log_frequency[ours] - b.log_frequency[theirs]) < _SEED_GAP
    return ours[alike], theirs[alike]


def _best_matches(
    a: _Profile, b: _Profile, anchors: tuple[Places, Places], count: int
) -> tuple[Places, Places]:
    """Return the best matches from `a` to `b` and back, among the `count` commonest subwords.

    A subword that is close to many others is penalised (CSLS).
    """
    ours = _described(a, anchors[0], count)
    theirs = _described(b, anchors[1], count)

    def scores() -> Iterator[tuple[slice, Floats]]:
        for rows in spans(len(ours), _CHUNK):
            yield rows, _product(ours[rows], theirs) + _prior(a, b, rows, slice(len(theirs)))

    crowd_a = np.zeros(len(ours))
    nearest = np.zeros((0, len(theirs)), np.float32)
    for rows, block in scores():
        crowd_a[rows] = _largest(block.T).mean(0)
        nearest = _largest(np.concatenate([nearest, block]))
    forth = np.zeros(len(ours), np.intp)
    back = np.zeros(len(theirs), np.intp)
    best = np.full(len(theirs), -np.inf)
    for rows, block in scores():
        forth[rows] = (2 * block - nearest.mean(0)).argmax(1)
        fair = 2 * block - crowd_a[rows, None]
        back = np.where(fair.max(0) > best, rows.start + fair.argmax(0), back)
        best = np.maximum(best, fair.max(0))
    return forth, back


def _described(profile: _Profile, anchors: Places, count: int) -> Floats:
    """Return centred unit vectors of each subword's co-occurrence with the anchors."""
    contexts = profile.contexts[:, :count]
    rows = np.empty((contexts.shape[1], len(contexts), len(anchors)), np.float32)
    for channel, weight in enumerate(_CHANNEL_WEIGHTS):
        rows[:, channel] = contexts[channel][:, anchors]
        _unit_(rows[:, channel], weight)
    flat = _unit_(rows.reshape(len(rows), -1))
    flat -= flat.mean(0)
    return _unit_(flat)


def _prior(a: _Profile, b: _Profile, rows: slice, columns: slice) -> Floats:
    """Score pairs by frequency and spelling, in which translations tend to be similar."""
    gap = np.abs(a.log_frequency[rows, None] - b.log_frequency[columns])
    chance = np.sqrt((1 / a.counts[rows, None] + 1 / b.counts[columns]).astype(np.float32))
    alike = np.maximum(2 * _product(a.spelling[rows], b.spelling[columns]) - 1, 0)
    prior: Floats = _SPELLING_WEIGHT * alike - _FREQUENCY_WEIGHT * np.maximum(gap - chance, 0)
    return prior


def _trusted(
    a: _Profile, b: _Profile, forth: Places, back: Places, tokenizer: Tokenizer
) -> list[list[int]]:
    """Return [subwords, matches] for the matches that are mutual or of a common subword."""
    pairs = np.stack([a.subwords, b.subwords[forth]])
    is_sure = _is_mutual(forth, back) | (a.counts >= _COMMON)
    is_useful = (pairs[0] != pairs[1]) & (pairs != tokenizer.end).all(0)
    return list(pairs[:, is_sure & is_useful].tolist())


def _is_mutual(forth: Places, back: Places) -> NDArray[np.bool_]:
    """Return whether each subword is the best match of its own best match."""
    is_mutual: NDArray[np.bool_] = back[forth] == np.arange(len(forth))
    return is_mutual


def _largest(block: Floats) -> Floats:
    """Return the `_RIVALS` largest values in each column."""
    count = min(_RIVALS, len(block))
    return np.partition(block, -count, axis=0)[-count:]


def _unit_(rows: Floats, length: float = 1) -> Floats:
    rows *= length / (np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] + 1e-9)
    return rows


def _product(left: Floats, right: Floats) -> Floats:
    """Return `left @ right.T` through torch, whose matrix library is already loaded."""
    return torch.mm(torch.from_numpy(left), torch.from_numpy(right).T).numpy()
