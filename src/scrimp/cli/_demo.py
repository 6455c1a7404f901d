"""The demo's task: English spelling to pronunciation, from the CMU dictionary."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.memory._torch_build import is_cuda_build
from scrimp.settings._config import TrainConfig
from scrimp.text._reading import read_lines
from scrimp.utils._files import replacing, writing_to

MEMORY = "768MiB" if is_cuda_build() else "512MiB"  # CUDA's libraries take memory even on a CPU
STEPS = 1500
_SIDES = ("letters", "sounds")
_SPLITS = ("train", "valid", "test")
_BUCKETS = 128  # by a word's hash: one is for the test, one for validation, the rest for training


class Guess(NamedTuple):
    word: str
    predicted: str
    expected: str


def prepare(out: Path, steps: int) -> TrainConfig:
    """Write the dictionary into `out` as parallel text, and return the settings to learn it."""
    data = out / "cmudict"
    entries = _dictionary()
    with writing_to(data):
        data.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        files = {
            split: [stack.enter_context(replacing(data / f"{split}.{side}")) for side in _SIDES]
            for split in _SPLITS
        }
        for word, sounds in entries:
            letters_file, sounds_file = files[_split_of(word)]
            letters_file.write(f"{' '.join(word)}\n".encode())
            sounds_file.write(f"{sounds}\n".encode())
    return TrainConfig(
        train=[data / f"train.{side}" for side in _SIDES],
        valid=[data / f"valid.{side}" for side in _SIDES],
        out=out,
        memory=MEMORY,
        device="cpu",
        preset="tiny",
        n_enc_layers=3,
        n_dec_layers=2,
        dropout=0.0,
        weight_decay=0.01,
        tokens="word",
        max_len=40,
        batch_tokens=1536,
        warmup=200,
        cooldown=0.5,
        steps=steps,
        valid_every=500,
        save_every=500,
    )


def examine_held_out(out: Path) -> list[Guess]:
    """Predict the pronunciation of each test word with the run in `out`."""
    from scrimp.tasks.translation.inference._translator import Translator

    letters = list(read_lines(out / "cmudict" / "test.letters", "utf-8"))
    sounds = list(read_lines(out / "cmudict" / "test.sounds", "utf-8"))
    predicted = Translator.load(out, MEMORY, device="cpu").translate(letters, raw=True)
    rows = zip(letters, predicted, sounds, strict=True)
    return [Guess(word.replace(" ", ""), guess, answer) for word, guess, answer in rows]


def error_rates(guesses: Sequence[Guess]) -> tuple[float, float]:
    """Return the word error rate and the phoneme error rate."""
    edits = [_edit_distance(guess.predicted.split(), guess.expected.split()) for guess in guesses]
    phonemes = sum(len(guess.expected.split()) for guess in guesses)
    wrong_words = sum(count > 0 for count in edits)
    return wrong_words / len(guesses), sum(edits) / phonemes


def _split_of(word: str) -> str:
    bucket = zlib.crc32(word.encode()) % _BUCKETS
    return {0: "test", 1: "valid"}.get(bucket, "train")


def _dictionary() -> Iterator[tuple[str, str]]:
    """Yield each purely alphabetic word with its first pronunciation."""
    package = find_spec("pocketsphinx")  # found, not imported: only its data is wanted
    if package is None or package.origin is None:
        raise InputError(
            "The demo reads the CMU dictionary from the pocketsphinx package. "
            "Install it, or scrimp's demo extra: pip install pocketsphinx"
        )
    path = Path(package.origin).parent / "model" / "en-us" / "cmudict-en-us.dict"
    entries = (line.partition(" ") for line in read_lines(path, "utf-8"))
    return ((word, sounds) for word, _, sounds in entries if word.isalpha())


def _edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, start=1):
        above = row
        row = [i]
        for j, b in enumerate(second, start=1):
            substitution = 0 if a == b else 1
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + substitution))
    return row[-1]
