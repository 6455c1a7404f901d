import pytest

from scrimp import InputError
from scrimp.text._learning import count_words, learn_vocabulary
from scrimp.text._vocabulary import Vocabulary

SAMPLE = [f"Le chien n°{n} court… vite, très vite." for n in range(50)]


def model(kind, size=8000, sample=SAMPLE):
    return learn_vocabulary(count_words(sample, kind, size), kind, size)


def learned(kind, *args):
    return Vocabulary(model(kind, *args), kind)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "word", "char"])
def test_a_small_text_gives_a_small_vocabulary_that_restores_it(kind):
    vocabulary = learned(kind)
    assert len(vocabulary) < 500
    assert [vocabulary.decode(vocabulary.encode(line)) for line in SAMPLE] == SAMPLE
    assert model(kind) == model(kind)


def test_each_unknown_word_is_one_token_that_is_never_written():
    vocabulary = learned("word")
    ids = vocabulary.encode("Le grand méchant chien")
    assert [token in vocabulary.banned_ids() for token in ids] == [False, True, True, False]


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_more_characters_than_subwords_and_no_spaces(kind):
    sample = ["".join(chr(0x4E00 + (n * k) % (k + 1)) for k in range(400)) for n in range(40)]
    assert len(learned(kind, 100, sample)) <= 100


def test_a_long_line_is_split_after_sentences_and_loses_nothing():
    vocabulary, line = learned("char"), " ".join(SAMPLE * 5)
    parts = list(vocabulary.encode_parts(line, 100))
    assert all(0 < len(part) <= 100 for part in parts)
    texts = [vocabulary.decode(part) for part in parts]
    assert " ".join(texts) == line
    assert all(text.endswith((".", "…")) for text in texts)


@pytest.mark.parametrize("contents", [b"", b"a\t1\nb\t2\n"])
def test_a_file_that_is_not_a_model_is_named(tmp_path, contents):
    (tmp_path / "v.vocab").write_bytes(contents)
    with pytest.raises(InputError, match=r"v\.vocab is not a SentencePiece model"):
        Vocabulary.read_model(tmp_path / "v.vocab")
