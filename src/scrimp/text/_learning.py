"""Learning a vocabulary in bounded memory, from a sample that is the same at any budget."""

import io
import zlib
from collections import Counter
from collections.abc import Sequence

import sentencepiece

from scrimp.errors import InputError
from scrimp.text._reading import clean

SAMPLE_CHARS = 5_000_000
_SPECIAL_PIECES = 3  # unknown, begin and end
_LONGEST_WORD = 128  # text without spaces is cut into runs of this many characters
_COUNTING_BYTES = 24  # for each character of the sample, if no word in it repeats
# SentencePiece's peak for each character of the distinct words: the worst measured on English,
# French, random letters and unspaced Chinese characters.
_TRAINER_BYTES = {"bpe": 240, "unigram": 320, "word": 60, "char": 30}


def _distinct_chars(size: int) -> int:
    """Characters of distinct words that the trainer is shown, for a vocabulary of `size`."""
    return min(max(50 * size, 100_000), 1_000_000 + 10 * size)


def learning_bytes(sample: Sequence[str], kind: str, size: int) -> int:
    """The most that `learn_vocabulary` adds to the process."""
    chars = sum(map(len, sample))
    return max(_COUNTING_BYTES * chars, _TRAINER_BYTES[kind] * min(chars, _distinct_chars(size)))


def learn_vocabulary(sample: Sequence[str], kind: str, size: int) -> bytes:
    """A SentencePiece model of `size` pieces, or of as many as the sample allows.

    No piece crosses a space, so the trainer gets each distinct word once, with its count. That
    takes a fraction of the time and memory of whole lines.
    """
    words = _count_words(sample, kind, size)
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


def _count_words(sample: Sequence[str], kind: str, size: int) -> list[tuple[str, int]]:
    words, characters = Counter[str](), Counter[str]()
    for line in map(clean, sample):
        characters.update(line)
        for word in line.split():
            for start in range(0, len(word), _LONGEST_WORD):
                words[word[start : start + _LONGEST_WORD]] += 1
    del characters[" "]
    if kind != "word":
        # Every character needs a piece, as does the space. If too many, the rarest are unknown.
        characters = Counter(dict(characters.most_common(size - _SPECIAL_PIECES - 1)))

    kept, room = {}, _distinct_chars(size)
    # Ties go by hash, since the order of arrival would favour the first language.
    for word in sorted(words, key=lambda word: zlib.crc32(word.encode()) - (words[word] << 32)):
        if room > len(word) and all(character in characters for character in word):
            kept[word] = words[word]
            room -= len(word) + 1
    if kind != "word":
        kept |= dict.fromkeys(sorted(set(characters).difference(*kept)), 1)
    return list(kept.items())
