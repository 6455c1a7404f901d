"""Learning a vocabulary in bounded memory, from a sample that does not depend on the budget."""

import io
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import sentencepiece

from scrimp.errors import InputError
from scrimp.text._reading import clean
from scrimp.text._rules import RULES, TextRules

Words = list[tuple[str, int]]  # each word with its count

SAMPLE_CHARS = 5_000_000
_SPECIAL_TOKENS = 3  # unknown, begin and end
_BYTE_TOKENS = 256
_SPARES_BYTE_TOKENS = 1000  # in a smaller vocabulary, they would take over a quarter
_LONGEST_WORD = 128  # text without spaces is split into chunks of this many characters
_COUNTING_BYTES = 24  # per character of the sample, if no word in it repeats
# SentencePiece's peak bytes per character of the distinct words: the worst measured on English,
# French, random letters and unspaced Chinese characters.
_TRAINER_BYTES = {"bpe": 240, "unigram": 320, "word": 60, "char": 30}


def _distinct_chars(size: int) -> int:
    """Return how many characters of distinct words the trainer gets for a vocabulary of `size`."""
    return min(max(50 * size, 100_000), 1_000_000 + 10 * size)


def _byte_tokens(kind: str, size: int) -> int:
    """A token for each byte lets a vocabulary spell any character, if it can spare so many."""
    if kind in ("bpe", "unigram") and size >= _SPARES_BYTE_TOKENS:
        return _BYTE_TOKENS
    return 0


def counting_bytes(sample: Sequence[str]) -> int:
    """Return the peak bytes that the sample and `count_words` add to the process."""
    return _COUNTING_BYTES * sum(map(len, sample))


def learning_bytes(sample: Sequence[str], words: Words | None, kind: str, size: int) -> int:
    """Return the peak bytes that counting words and learning the vocabulary add to the process.

    The estimate is tighter if the counted `words` are given.
    """
    chars = sum(map(len, sample))
    distinct = min(chars + len(sample), _distinct_chars(size))
    if words is not None:
        distinct = min(distinct, sum(len(word) + 1 for word, _ in words))
    return max(counting_bytes(sample), 4 * chars + _TRAINER_BYTES[kind] * distinct)


def learn_vocabulary(words: Words, kind: str, size: int, rules: TextRules = RULES) -> bytes:
    """Train and serialise a SentencePiece model of `size` tokens, or as many as the words allow."""
    if not words:
        raise InputError("The training files hold only blank lines. Give files with text in them.")
    model = io.BytesIO()
    # Even a setting that is off is saved in the model, and would change an old run's checksum.
    spelling: Any = {}
    if rules.spells_with_bytes:
        spelling["byte_fallback"] = bool(_byte_tokens(kind, size))
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{count}" for word, count in words),
            input_format="tsv",
            model_writer=model,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            **spelling,
            normalization_rule_name="identity",  # `clean` normalises; NFKC would alter the output
            num_threads=1,  # unigram scores depend on the number of threads
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"Could not learn {size} {kind} tokens from the training text ({error}). "
            "Try a larger --vocab-size or other --tokens."
        ) from error
    return model.getvalue()


def count_words(sample: Sequence[str], kind: str, size: int, rules: TextRules = RULES) -> Words:
    """Return the commonest words of the sample, with their counts.

    The trainer needs nothing more, as no subword crosses a space. Training on each word once, with
    its count, takes a fraction of the memory of whole lines. Earlier `rules` are for making an old
    run's vocabulary again, which has no tokens for bytes or no-break spaces.
    """
    keeps_no_break_spaces = kind != "word" and rules.spells_with_bytes
    separator = " " if keeps_no_break_spaces else None
    words = Counter[str]()
    for line in sample:
        words.update(_words_in(clean(line), separator))

    characters = Counter[str]()
    for word, count in words.items():
        for character in word:
            characters[character] += count
    if kind != "word":
        # Each character and the space need a token. If there are too many, the rarest are unknown.
        reserved = _SPECIAL_TOKENS + 1
        if rules.spells_with_bytes:
            reserved += _byte_tokens(kind, size)
        characters = Counter(dict(characters.most_common(size - reserved)))

    kept = _commonest(words, characters, room=_distinct_chars(size))
    if kind != "word":
        in_no_word = set(characters).difference(*kept)
        kept |= dict.fromkeys(sorted(in_no_word), 1)
    return list(kept.items())


def _words_in(line: str, separator: str | None) -> list[str]:
    words = [word for word in line.split(separator) if word]
    if len(line) <= _LONGEST_WORD:
        return words
    return [
        word[start : start + _LONGEST_WORD]
        for word in words
        for start in range(0, len(word), _LONGEST_WORD)
    ]


def _commonest(words: Counter[str], characters: Counter[str], room: int) -> dict[str, int]:
    """Return the commonest words that `characters` can spell, up to `room` characters in all."""

    def rank(word: str) -> int:
        """Break ties by hash, since the order of arrival would favour the first language."""
        return zlib.crc32(word.encode()) - (words[word] << 32)  # smaller than a tuple for each

    kept = {}
    for word in sorted(words, key=rank):
        if room > len(word) and all(character in characters for character in word):
            kept[word] = words[word]
            room -= len(word) + 1
    return kept
