from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp.data._batches import Batches, BatchSize
from scrimp.data._corpus import Corpus
from scrimp.text._learning import learn_vocabulary
from scrimp.text._vocabulary import Vocabulary
from scrimp.utils._keys import keyed_bits


def build(folder, pairs, max_len=30):
    vocabulary = Vocabulary(learn_vocabulary([("a", 1), ("b", 1)], "word", 10), "word")
    return Corpus.build(folder / "train", "origin", pairs, [vocabulary] * 2, max_len)


def test_blank_and_long_pairs_are_left_out_and_counted(tmp_path):
    pairs = [("a a a", "b"), ("", "b"), ("a", ""), ("a a a a", "b"), ("a", "b b b")]
    corpus = build(tmp_path, pairs, max_len=3)
    assert (corpus.counts.pairs, corpus.counts.blank, corpus.counts.too_long) == (2, 2, 1)
    assert corpus.batch(np.array([1, 0])).lengths() == ([2, 4], [4, 2])


def test_a_stale_or_damaged_corpus_is_not_loaded(tmp_path):
    counts = build(tmp_path, [("a", "b")]).counts
    assert Corpus.load(tmp_path / "train", "origin").counts == counts
    assert Corpus.load(tmp_path / "train", "another") is None
    (tmp_path / "train.ids").write_bytes(bytes(16))
    assert Corpus.load(tmp_path / "train", "origin") is None


@pytest.mark.parametrize("size", [BatchSize(60, "tokens"), BatchSize(7, "sentences")])
def test_every_epoch_has_each_pair_once_and_any_update_can_come_first(tmp_path, monkeypatch, size):
    monkeypatch.setattr(BatchSize, "pool_pairs", 100)
    corpus = build(tmp_path, [("a " * (1 + n % 5), "b " * (1 + n % 13)) for n in range(333)])
    batches = Batches(corpus, size, seed=1)
    count = batches.per_epoch
    run = [batches.for_update(step).numbers.tolist() for step in range(1, 2 * count + 1)]
    for epoch in (run[:count], run[count:]):
        assert sorted(number for batch in epoch for number in batch) == list(range(333))
    assert run[:count] != run[count:]
    for step in (count + 1, count, 5):
        assert Batches(corpus, size, seed=1).for_update(step).numbers.tolist() == run[step - 1]
    assert Batches(corpus, size, seed=2).for_update(1).numbers.tolist() != run[0]


@given(st.lists(st.integers(1, 40), min_size=1), st.integers(1, 100))
def test_token_batches_are_as_full_as_they_may_be(lengths, tokens):
    splits = BatchSize(tokens, "tokens").splits(np.array(lengths))
    assert (splits[0], splits[-1]) == (0, len(lengths))
    for start, end in pairwise(splits):
        assert end == start + 1 or sum(lengths[start:end]) <= tokens
        assert end == len(lengths) or sum(lengths[start : end + 1]) > tokens


def test_keyed_bits_are_splitmix64s():
    assert keyed_bits(0).item() == 0xE220A8397B1DCDAF  # its first output from the seed 0
