"""No sentence that validation translates is trained on, or else the score says so."""

import json
import shutil
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import scrimp
from scrimp.cli import main
from scrimp.data._corpus import Corpus, Counts
from scrimp.settings._resolve import resolve
from scrimp.tasks.translation.preprocess._overlap import Overlap
from scrimp.text._vocabulary import Vocabulary
from tests.pretrained.folders import LINES, build
from tests.support import ROOT, as_toml, events, losses, run_ranks, toy_config

PAIRS = [(f"cat s{n}", f"{word} t{n}") for word in ("chat", "matou") for n in range(20)]


def written(folder, name, pairs, languages=("en", "fr")):
    paths = [folder / f"{name}.{language}" for language in languages]
    for path, side in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("".join(f"{line}\n" for line in side))
    return paths


def config_for(folder, train, valid=(), **changes):
    files = {"train": written(folder, "t", train), "valid": valid and written(folder, "v", valid)}
    return toy_config(folder, **{"steps": 2} | files | changes)


def trained_on(run, name="train"):
    """Return the counts and the pairs of the corpus that training reads its batches from."""
    stem = run / "corpus" / name
    counts = Counts(**json.loads(stem.with_suffix(".json").read_text())["counts"])
    batch = Corpus(stem, counts).batch(np.arange(counts.pairs))
    vocabulary = Vocabulary(Vocabulary.read_model(run / "vocab.model"), "word")
    sides = (
        [vocabulary.decode(ids[:-1].tolist()) for ids in side]
        for side in (batch.sources, batch.targets)
    )
    return counts, list(zip(*sides, strict=True))


def by_command(config, capsys):
    path = config.out.with_suffix(".toml")
    path.write_text(as_toml(config))
    assert main(["train", "--config", str(path)]) == 0
    return " ".join(capsys.readouterr().err.split())


def labels(run):
    """Return whether the last validation in the log, and the report, are labelled."""
    in_log = events(run, "validation")[-1].get("on_seen_text", False)
    return in_log, "BLEU on seen text" in (run / "report.html").read_text()


def test_a_held_out_sources_other_translation_is_left_out(tmp_path, capsys):
    config = config_for(tmp_path, PAIRS, holdout=5)
    said = by_command(config, capsys)
    sources = {source for source, _ in resolve(config).objectives.validation()["en", "fr"]}
    assert len(sources) == 5
    assert trained_on(config.out)[1] == [pair for pair in PAIRS if pair[0] not in sources]
    assert "30 pairs" in said and "10 for validation" in said and "seen" not in said
    assert labels(config.out) == (False, False)


def test_validation_pairs_are_left_out_and_counted(tmp_path, capsys):
    valid = [(" cat   s0", "chat t0"), ("cat s1", "other"), ("cat s2", ""), ("new", "chat t3")]
    config = config_for(tmp_path, [*PAIRS, PAIRS[0]], valid)
    said = by_command(config, capsys)
    assert trained_on(config.out)[1] == [p for p in PAIRS if p[0] not in ("cat s0", "cat s1")]
    assert "5 for validation" in said and "seen" not in said
    assert labels(config.out) == (False, False)


def test_so_are_they_in_reverse_in_a_third_language_and_in_monolingual_text(tmp_path):
    config = config_for(tmp_path, [*PAIRS, ("kitten", "chat t0")], PAIRS[:1])
    german = [(f"Katze u{n}", f"cat s{n}") for n in range(4)]
    config = replace(
        config,
        train=[*config.train, *written(tmp_path, "g", german, ("de", "en"))],
        mono=config.train[1:],
        para_directions="en-fr,fr-en,de-en",
        pivo_directions="",
    )
    scrimp.train(config)
    kept = [pair for pair in PAIRS if pair[0] != "cat s0"]
    assert trained_on(config.out, "en+fr")[1] == kept
    assert trained_on(config.out, "fr+en")[1] == [pair[::-1] for pair in kept]
    assert trained_on(config.out, "de+en")[1] == german[1:]
    assert [line for line, _ in trained_on(config.out, "fr")[1]] == [fr for _, fr in PAIRS[1:]]


@pytest.mark.parametrize(("sources", "stays"), [(10, False), (11, True), (20, True)])
def test_most_of_the_text_stays_and_the_score_is_labelled(tmp_path, capsys, sources, stays):
    config = config_for(tmp_path, PAIRS, PAIRS[:sources])
    for steps in 2, 3:  # the second resumes, with the corpus that the first built
        said = by_command(replace(config, steps=steps), capsys)
        assert len(trained_on(config.out)[1]) == (40 if stays else 20)
        assert ("Validation on seen text at update" in said) == stays
        assert labels(config.out) == (stays, stays)
    assert scrimp.train(replace(config, steps=3)).best.get("on_seen_text", False) == stays


def test_the_pairs_of_a_holdout_never_stay(tmp_path):
    config = config_for(tmp_path, PAIRS, holdout=18)
    scrimp.train(config)
    chosen = list(resolve(config).objectives.validation()["en", "fr"])
    assert trained_on(config.out)[1] == [pair for pair in PAIRS if pair not in chosen]
    assert labels(config.out) == (True, True)


def test_a_resume_builds_the_same_text_and_a_new_start_uses_its_own_validation(tmp_path):
    config = config_for(tmp_path, PAIRS, PAIRS[:3], steps=6)
    whole = scrimp.train(replace(config, out=tmp_path / "whole")).folder
    scrimp.train(replace(config, steps=3))
    shutil.rmtree(config.out / "corpus")
    assert losses(scrimp.train(config).folder) == losses(whole)

    shutil.rmtree(config.out / "checkpoints")  # as if it had been killed before its first save
    (config.out / "model.safetensors").unlink()
    scrimp.train(config_for(tmp_path, PAIRS, PAIRS[3:4]))
    assert trained_on(config.out)[1] == [pair for pair in PAIRS if pair[0] != "cat s3"]


def test_fine_tuning_holds_out_a_tenth_of_the_sources_and_labels_its_gain(tmp_path, capsys):
    parent = build(tmp_path / "parent", "marian")
    sources = list(dict.fromkeys(LINES))[:10]
    pairs = [(source, target.upper()) for source in sources for target in sources]
    files = list(map(str, written(tmp_path, "t", pairs)))
    command = ["train", "--init", str(parent), "--train", *files, "--steps", "1", "--device", "cpu"]
    assert main([*command, "--out", str(tmp_path / "a")]) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "90 pairs" in said and "10 for validation" in said
    assert "Validation before training" in said
    valid = map(str, written(tmp_path, "v", pairs[::10]))
    assert main([*command, "--out", str(tmp_path / "b"), "--valid", *valid]) == 0
    assert "Validation on seen text before training" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("name", "pairs"), [("holdout", 44), ("valid", 48)])
def test_a_released_run_keeps_its_text_and_is_labelled(tmp_path, monkeypatch, name, pairs):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/saved/v4-overlap", tmp_path / "saved"))
    for steps in "61", "62":  # the first rewrites config.toml
        assert main(["train", "--config", f"{name}/config.toml", "--steps", steps]) == 0
        assert trained_on(Path(name))[0].pairs == pairs
        assert labels(Path(name)) == (True, True)


def test_memory_does_not_grow_with_the_validation_text(tmp_path):
    peaks = []
    for count in 10_000, 30_000:  # both fill the reader's blocks
        valid = [(f"cat s{n:060d}", "chat" * 15) for n in range(count)]
        objectives = resolve(config_for(tmp_path, [*PAIRS, valid[-1]], valid)).objectives
        counts = Counts()
        with ExitStack() as stack:
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
            overlap = Overlap(objectives, tmp_path, stack)
            assert list(overlap.training_text(("en", "fr"), counts, leave_out=True)) == PAIRS
            peaks.append(tracemalloc.get_traced_memory()[1])
    assert peaks[1] - peaks[0] < 4 * 20_000  # bytes, where a hash of each line would take 8


@pytest.mark.slow
def test_every_rank_knows_of_the_label(tmp_path):
    config = config_for(tmp_path, PAIRS, PAIRS)
    (tmp_path / "c.toml").write_text(as_toml(config))
    run_ranks(2, "-m", "scrimp", "train", "--config", tmp_path / "c.toml")
    assert labels(config.out) == (True, True)
