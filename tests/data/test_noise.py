from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp.data._corpus import Batch
from scrimp.data._noise import Noise
from scrimp.text._learning import learn_vocabulary
from scrimp.text._vocabulary import Vocabulary

BLANK, END = 1, 2
STARTS = np.arange(10_000) % 10 == 0  # word n has the subwords 10n, 10n + 1, ...
sentences = st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=12), min_size=1, max_size=6)
shares = st.sampled_from([0, 0.3, 1])


def batch_of(sentences):
    words = ([10 * n + i for n, size in enumerate(s, 1) for i in range(size)] for s in sentences)
    ids = [np.array([*subwords, END], np.int32) for subwords in words]
    return Batch(np.arange(len(ids)), ids, ids)


def noised(batch, shuffle=0, dropout=0, blank=0, key=(1, 2)):
    found = Noise(shuffle, dropout, blank, BLANK, STARTS).applied(batch, key)
    assert found.targets is batch.targets
    assert all(source[-1] == END and source.dtype == np.int32 for source in found.sources)
    return [source[:-1].tolist() for source in found.sources]


@given(sentences, st.floats(0, 6), shares)
def test_words_stay_whole_move_little_and_one_is_left(sentences, shuffle, dropout):
    for sizes, ids in zip(sentences, noised(batch_of(sentences), shuffle, dropout), strict=True):
        words = {n: list(subwords) for n, subwords in groupby(ids, lambda subword: subword // 10)}
        assert [subword for subwords in words.values() for subword in subwords] == ids
        assert all(p == list(range(10 * n, 10 * n + sizes[n - 1])) for n, p in words.items())
        assert len(words) == {0: len(sizes), 1: 1}.get(dropout, len(words)) > 0
        if not dropout:
            assert all(abs(n - place) < max(1, shuffle) for place, n in enumerate(words, 1))


@given(sentences, shares, shares)
def test_a_sentences_noise_does_not_depend_on_its_batch(sentences, dropout, blank):
    batch = batch_of(sentences)
    alone = [noised(batch[n : n + 1], 3, dropout, blank)[0] for n in range(len(sentences))]
    assert noised(batch, 3, dropout, blank) == alone


def test_the_rates_hold_and_each_subword_of_a_blanked_word_is_a_blank():
    batch = batch_of([[2] * 50] * 100)
    words = np.concatenate(noised(batch, dropout=0.1, blank=0.2)).reshape(-1, 2)
    assert len(words) == pytest.approx(4500, rel=0.02)
    assert ((words == BLANK).all(1) == (words == BLANK).any(1)).all()
    assert (words == BLANK).mean() == pytest.approx(0.2, abs=0.02)
    assert noised(batch, 3) != noised(batch, 3, key=(1, 3))


def test_in_a_script_without_spaces_each_subword_is_a_word():
    vocabulary = Vocabulary(learn_vocabulary([("ab", 1), ("日本語", 1)], "char", 20), "char")
    starts = vocabulary.word_starts()[vocabulary.encode("ab 日本語")]
    assert starts.tolist() == [True, False, False, True, True, True, True]
