"""Learning a vocabulary in bounded memory, from a sample that is the same at any budget."""

import io
import zlib
from collections import Counter
from collections.abc import Sequence

import sentencepiece

from scrimp.errors import InputError
from scrimp.text._reading import clean

Words = list[tuple[str, int]]  # each with its count

SAMPLE_CHARS = 5_000_000
_SPECIAL_TOKENS = 3  # unknown, begin and end
_LONGEST_WORD = 128  # text without spaces is cut into runs of this many characters
_COUNTING_BYTES = 24  # for each character of the sample, if no word in it repeats
# SentencePiece's peak for each character of the distinct words: the worst measured on English,
# French, random letters and unspaced Chinese characters.
_TRAINER_BYTES = {"bpe": 240, "unigram": 320, "word": 60, "char": 30}


def _distinct_chars(size: int) -> int:
    """Characters of distinct words that the trainer is shown, for a vocabulary of `size`."""
    return min(max(50 * size, 100_000), 1_000_000 + 10 * size)


def counting_bytes(sample: Sequence[str]) -> int:
    """The most that the sample and `count_words` add to the process."""
    return _COUNTING_BYTES * sum(map(len, sample))


def learning_bytes(sample: Sequence[str], words: Words | None, kind: str, size: int) -> int:
    """The most that all of the learning adds. It is known better once the `words` are counted."""
    chars = sum(map(len, sample))
    distinct = min(chars + len(sample), _distinct_chars(size))
    if words is not None:
        distinct = min(distinct, sum(len(word) + 1 for word, _ in words))
    return max(counting_bytes(sample), 4 * chars + _TRAINER_BYTES[kind] * distinct)


def learn_vocabulary(words: Words, kind: str, size: int) -> bytes:
    """A SentencePiece model of `size` pieces, or of as many as the words allow."""
    if not words:
        raise InputError("The training files hold only blank lines. Give files with text in them.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{count}" for word, count in words),
            input_format="tsv",
            model_writer=model,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",  # `clean` did it, and NFKC would alter the output
            num_threads=1,  # unigram scores depend on the number of threads
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"Could not learn {size} {kind} pieces from the training text ({error}). "
            "Try a larger --vocab-size or other --tokens."
        ) from error
    return model.getvalue()


def count_words(sample: Sequence[str], kind: str, size: int) -> Words:
    """The commonest words, which are all that the trainer needs, as no piece crosses a space.

    Training on each word once, with its count, takes a fraction of the memory of whole lines.
    """
    words, characters = Counter[str](), Counter[str]()
    for line in map(clean, sample):
        runs = line.split()
        if len(line) > _LONGEST_WORD:
            starts = ((run, start) for run in runs for start in range(0, len(run), _LONGEST_WORD))
            runs = [run[start : start + _LONGEST_WORD] for run, start in starts]
        words.update(runs)
    for word, count in words.items():
        for character in word:
            characters[character] += count
    if kind != "word":
        # Every character needs a piece, as does the space. If too many, the rarest are unknown.
        characters = Counter(dict(characters.most_common(size - _SPECIAL_TOKENS - 1)))

    kept, room = {}, _distinct_chars(size)
    # Ties go by hash, since the order of arrival would favour the first language.
    for word in sorted(words, key=lambda word: zlib.crc32(word.encode()) - (words[word] << 32)):
        if room > len(word) and all(character in characters for character in word):
            kept[word] = words[word]
            room -= len(word) + 1
    if kind != "word":
        kept |= dict.fromkeys(sorted(set(characters).difference(*kept)), 1)
    return list(kept.items())
