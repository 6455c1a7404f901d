"""The loop, validation and the translator, run against a second backend."""

import json
from dataclasses import replace

import pytest

import scrimp
from scrimp.backends._registry import BACKENDS
from scrimp.cli import main
from tests.support import events, losses, toy_config
from tests.translation.toy_backend import TOY


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", TOY)
    return toy_config(tmp_path, tokens="char", lr=20.0, warmup=0, batch_tokens=300)


def test_it_trains_validates_translates_and_exports(config, tmp_path, capsys):
    result = scrimp.train(config)
    assert result.best["bleu"] == pytest.approx(100)
    assert len(events(config.out, "validation")) == 4
    assert (config.out / "alphabet.txt").exists()
    assert not (config.out / "vocab.model").exists()
    assert 'backend = "toy"' in (config.out / "config.toml").read_text()

    lines = config.valid[0].read_text().splitlines()
    translator = scrimp.Translator.load(config.out, device="cpu")
    assert translator.translate(lines) == [line.upper() for line in lines]
    assert main(["score", str(config.out), "--test", *map(str, config.valid), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bleu"] == pytest.approx(100)
    assert main(["plan", "--config", str(config.out / "config.toml"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == 128**2
    assert main(["export", str(config.out), "--out", str(tmp_path / "exported")]) == 0
    assert (tmp_path / "exported").read_text() == "en-fr"


def test_it_resumes_exactly(config, tmp_path):
    whole = scrimp.train(replace(config, out=tmp_path / "whole")).folder
    scrimp.train(replace(config, steps=7))
    assert losses(scrimp.train(config).folder) == losses(whole)


def test_a_native_run_names_no_backend(config):
    scrimp.train(replace(config, tokens="word", lr=None, steps=1))
    assert "backend" not in (config.out / "config.toml").read_text()


def test_a_run_of_an_unknown_backend_is_refused_by_name(config):
    scrimp.train(replace(config, steps=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(BACKENDS, "toy")
        with pytest.raises(scrimp.InputError, match="unknown backend, 'toy'"):
            scrimp.Translator.load(config.out)
