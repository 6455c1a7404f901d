"""A run folder that has lost a file, or has one that is not its own."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import scrimp
from scrimp import InputError
from scrimp.checkpoint._tensor_file import read_metadata
from scrimp.cli import main
from scrimp.settings._text_files import TextFiles
from scrimp.tasks.translation.preprocess import _inputs
from scrimp.tasks.translation.training._validation import Validation
from scrimp.text._rules import RULES_BY_VERSION
from tests.support import ROOT, losses, toy_config, write_pairs


@pytest.fixture(autouse=True)
def _nothing_learned_earlier(monkeypatch):
    monkeypatch.setattr(_inputs, "_learned", {})


def run_with_best(tmp_path, monkeypatch, best, **changes):
    """A finished run of 9 updates, with checkpoints of 6 and 9."""
    scores = iter(-abs(step - best) for step in range(3, 99, 3))
    found = {"loss": 1.0, "directions": {}}
    monkeypatch.setattr(Validation, "run", lambda *_: found | {"bleu": next(scores)})
    scrimp.train(config := toy_config(tmp_path, steps=9, valid_every=3, **changes))
    return config, config.out / "model.safetensors"


def cut(path):
    path.write_bytes(path.read_bytes()[:-10])


@pytest.mark.parametrize(("damage", "average"), [(Path.unlink, 0), (cut, 4)])
def test_a_lost_best_model_is_restored_from_its_checkpoint(tmp_path, monkeypatch, damage, average):
    config, model = run_with_best(tmp_path, monkeypatch, 6, average=average)
    before = model.read_bytes()
    damage(model)
    assert scrimp.train(config).best["step"] == 6
    assert model.read_bytes() == before


@pytest.mark.parametrize("damage", [Path.unlink, cut])
def test_otherwise_the_error_says_what_is_left_and_its_way_out_works(
    tmp_path, monkeypatch, caplog, damage
):
    config, model = run_with_best(tmp_path, monkeypatch, 3)
    damage(model)
    with pytest.raises(InputError, match=r"from update 3.* left .*update 6 and 9.*raise --steps"):
        scrimp.train(config)

    def killed(_):
        raise SystemExit

    with pytest.raises(SystemExit):
        scrimp.train(replace(config, steps=12), on_event=killed)
    assert (
        scrimp.train(replace(config, steps=12)).best["step"] == read_metadata(model)["step"] == 12
    )
    assert "keeps the best from here on" in caplog.text


@pytest.mark.parametrize(("name", "value"), [("lr", 0.5), ("seed", 7), ("heads", 4)])
def test_an_edited_setting_is_refused_by_name(tmp_path, capsys, name, value):
    scrimp.train(config := toy_config(tmp_path, steps=3, lr=0.25))
    text = (path := config.out / "config.toml").read_text()
    path.write_text(text.replace(f"\n{name} = {getattr(config, name)}\n", f"\n{name} = {value}\n"))
    for command in (
        ["train", "--config", path, "--steps", 6],
        ["translate", config.out, "--input", config.valid[0]],
        ["export", config.out, "--out", tmp_path / "exported"],
        ["train", "--init", config.out, "--train", *config.train, "--out", tmp_path / "child"],
    ):
        assert main(list(map(str, command))) == 2
        assert f"--{name} was {getattr(config, name)} and is now {value}" in capsys.readouterr().err
    scrimp.train(config)  # the original command puts the file right
    assert path.read_text() == text


def test_another_runs_vocabulary_of_the_same_size_is_refused(tmp_path):
    scrimp.train(config := toy_config(tmp_path, steps=3))
    other = write_pairs(tmp_path, "other", [5] * 50, seed=3)
    scrimp.train(replace(config, train=other, out=tmp_path / "other"))
    shutil.copy(tmp_path / "other/vocab.model", config.out)
    with pytest.raises(InputError, match=r"vocab\.model is not the one"):
        scrimp.Translator.load(config.out)
    with pytest.raises(InputError, match=r"vocab\.model changed"):
        scrimp.train(config)


@pytest.mark.parametrize("kind", ["learned", "damaged", "inherited"])
def test_a_lost_vocabulary_is_made_again(tmp_path, kind):
    scrimp.train(config := toy_config(tmp_path, steps=3, tokens="bpe", vocab_size=60))
    if kind == "inherited":
        text = write_pairs(tmp_path, "other", [5] * 50, seed=3)
        scrimp.train(config := replace(config, init=config.out, train=text, out=tmp_path / "child"))
    before = (path := config.out / "vocab.model").read_bytes()
    path.write_bytes(b"") if kind == "damaged" else path.unlink()
    _inputs._learned.clear()
    scrimp.train(replace(config, steps=5))
    assert path.read_bytes() == before and len(losses(config.out)) == 5


@pytest.mark.parametrize(("version", "name"), [("v1", "transformer"), ("v2", "mono")])
def test_so_is_that_of_a_released_run(tmp_path, monkeypatch, version, name):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/saved" / version, tmp_path / version))
    before = (path := Path(name, "vocab.model")).read_bytes()
    path.unlink()
    assert main(["train", "--config", f"{name}/config.toml", "--steps", "61", "--memory=90%"]) == 0
    assert path.read_bytes() == before


def test_a_child_finds_the_weights_of_codes_that_its_parent_has_in_capitals(tmp_path, monkeypatch):
    config = toy_config(tmp_path, steps=1, valid=(), para_directions="en-fr,fr-en", share_dec=0)
    config = replace(config, train=[f"{path.suffix[1:].upper()}:{path}" for path in config.train])
    with monkeypatch.context() as patch:
        patch.setattr(TextFiles.__init__, "__defaults__", (RULES_BY_VERSION[1],))
        scrimp.train(config)
    child = replace(config, init=config.out, out=tmp_path / "child", para_directions="fr-en", lr=0)
    scrimp.train(child)
    theirs, ours = (load_file(each.out / "model.safetensors") for each in (config, child))
    assert torch.equal(ours[name := "decoder.0.feed_forward.input"], theirs[f"{name}@EN"])


def test_free_space_has_to_hold_three_checkpoints(tmp_path, scratch, monkeypatch, capsys, caplog):
    scratch.mkdir()
    scrimp.train(config := toy_config(tmp_path, steps=3))
    one = sum(path.stat().st_size for path in config.out.rglob("*.safetensors"))
    for times, is_enough in ((2.5, False), (4, True)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, n=times: SimpleNamespace(free=n * one))
        caplog.clear()
        scrimp.train(replace(config, out=scratch / f"{times}"))
        assert ("does not fit" not in caplog.text) == is_enough
        summary = scrimp.tasks._train.plan(replace(config, out=scratch / "new"))
        assert (summary["no_streaming"] is None) == is_enough


def warnings_of(tmp_path, caplog, train, valid, **changes):
    for name, pairs in (("t", train), ("v", valid)):
        for language, side in zip(("en", "fr"), zip(*pairs, strict=True), strict=True):
            (tmp_path / f"{name}.{language}").write_text("".join(f"{line}\n" for line in side))
    files = {
        name: [tmp_path / f"{name[0]}.{x}" for x in ("en", "fr")] for name in ("train", "valid")
    }
    scrimp.train(toy_config(tmp_path, steps=1, **files, **changes))
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


PAIRS = [
    (f"the {a} sees {n} cats", f"le {b} voit {n} chats")
    for n in range(20)
    for a, b in (("dog", "chien"), ("bird", "merle"))
]


@pytest.mark.parametrize(
    ("train", "valid", "expected"),
    [
        (PAIRS[:30], PAIRS[30:], None),
        (
            PAIRS[:30],
            [(f" {a}", b) for a, b in PAIRS[27:]],
            "3 en-fr training pairs have a sentence that validation translates",
        ),
        ([*PAIRS[:30], ("ok", "ok"), ("Paris", "Paris")], PAIRS[30:], "2 of the 32 en-fr training"),
        (PAIRS[:30], [pair[::-1] for pair in PAIRS[30:]], "swapped: in 10 of 10"),
    ],
    ids=["clean", "leaked", "identical", "swapped"],
)
def test_doubtful_pairs_get_a_warning_with_their_count(tmp_path, caplog, train, valid, expected):
    found = warnings_of(tmp_path, caplog, train, valid)
    assert [expected in each for each in found] == [True] if expected else not found


def test_characters_that_a_parent_only_spells_in_bytes_are_counted(tmp_path, caplog):
    words = {"tokens": "bpe", "vocab_size": 1000}
    assert not warnings_of(tmp_path, caplog, PAIRS[:30], PAIRS[30:], **words)
    child = {"init": tmp_path / "run", "out": tmp_path / "child", **words}
    (found,) = warnings_of(
        tmp_path, caplog, [*PAIRS[:30], ("the dog", "le ж")], PAIRS[30:], **child
    )
    assert found.startswith("2 of the") and "lacks some characters" in found


@pytest.mark.parametrize(("changes", "hints"), [({"valid": ()}, True), ({}, False)])
def test_a_run_with_no_score_hints_at_holdout(tmp_path, caplog, changes, hints):
    with caplog.at_level(logging.INFO, "scrimp"):
        scrimp.train(toy_config(tmp_path, steps=1, **changes))
    assert ("--holdout" in caplog.text) == hints
