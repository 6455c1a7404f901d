"""The text in the forms that the toolkits take, and the arithmetic in a run's batches."""

import json
from pathlib import Path

import sentencepiece

from scrimp.data._batches import Batches
from scrimp.data._corpus import Corpus
from scrimp.runs._folder import RunFolder
from scrimp.settings._resolve import resolve
from scrimp.settings._saved import read_run
from scrimp.text._reading import clean, read_lines


def copy_raw(data: Path, folder: Path) -> None:
    for ours, theirs in (("train", "train"), ("test", "test2016")):
        for language in ("en", "fr"):
            if (path := next(data.glob(f"{theirs}*.{language}*"), None)) is None:
                raise SystemExit(f"{data} has no {theirs}.{language}. Give Multi30k's folder.")
            _write(folder / f"{ours}.{language}", list(map(clean, read_lines(path, "utf-8"))))


def cut_into_pieces(vocabulary: Path, folder: Path) -> None:
    (folder / "vocab.spm").write_bytes(vocabulary.read_bytes())
    model = sentencepiece.SentencePieceProcessor(str(vocabulary))
    _write(folder / "pieces.txt", [model.id_to_piece(index) for index in range(3, len(model))])
    for language in ("en", "fr"):
        raw = read_lines(folder / f"train.{language}", "utf-8")
        lines = [" ".join(model.encode(line, out_type=str)) for line in raw]
        _write(folder / f"pieces.{language}", lines)
        _write(folder / f"few.{language}", lines[:100])


def batches_of(run: Path) -> Batches:
    folder = RunFolder(run)
    config, stem = read_run(folder).config, folder.corpus / "train"
    corpus = Corpus.load(stem, json.loads(stem.with_suffix(".json").read_text())["origin"])
    assert corpus is not None
    return Batches(corpus, resolve(config).batch_size, config.seed)


def useful_flops(run: Path, steps: range) -> float:
    """For each target token, in the matrix products of real tokens. None is counted twice."""
    config, batches = read_run(RunFolder(run)).config, batches_of(run)
    dim, ffn, encoder, decoder = config.dim, config.ffn, config.n_enc_layers, config.n_dec_layers
    per_source = encoder * (4 * dim + 2 * ffn) + decoder * 2 * dim
    per_target = decoder * (6 * dim + 2 * ffn) + config.vocab_size
    products = tokens = 0
    for step in steps:
        for s, t in zip(*batches.for_update(step).lengths(), strict=True):
            attention = encoder * 2 * s * s + decoder * (t * t + 2 * t * s)
            products += dim * (s * per_source + t * per_target + attention)
            tokens += t
    return 6 * products / tokens  # a multiplication and an addition, forward and twice backward


def _write(path: Path, lines: list[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines))
