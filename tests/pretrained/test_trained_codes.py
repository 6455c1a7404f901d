"""A run, its children and its exports keep the language codes that it was trained with."""

import json
import shutil
from dataclasses import replace

import pytest

import scrimp
from scrimp import InputError, Translator
from scrimp.backends.huggingface.tokenizing import _coded
from scrimp.backends.huggingface.tokenizing._trained_codes import first_codes
from scrimp.cli import main
from tests.pretrained.folders import edit, write_text
from tests.pretrained.reference import config_for
from tests.support import losses


@pytest.fixture
def portuguese(built, tmp_path):
    """A Marian model that has >>pob<< beside >>por<<."""
    folder = shutil.copytree(built("marian-multi"), tmp_path / "model")
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(vocabulary.read_text().replace(">>spa<<", ">>pob<<"))
    return folder


def training(parent, folder, target):
    config = config_for(parent, folder, steps=2)
    return replace(config, train=write_text(folder, languages=("en", target)))


def code_of(model, name):
    """The code that `--to name` gives."""
    backend = Translator.load(model, device="cpu")._backend
    return backend.tokenizer.code(backend.direction("en", name, ("--from", "--to"))[1])


def exported(model, out, *flags):
    assert main(["export", str(model), "--format", "huggingface", "--out", str(out), *flags]) == 0
    return out


def test_a_new_run_and_a_new_export_have_todays_code(portuguese, tmp_path):
    scrimp.train(config := training(portuguese, tmp_path, "pt-BR"))
    scrimp.train(replace(config, steps=3))
    untrained = exported(portuguese, tmp_path / "untrained", "--to", "pt-BR")
    for model in config.out, exported(config.out, tmp_path / "trained"), untrained:
        assert code_of(model, None) == ">>pob<<"


@pytest.mark.parametrize(
    ("target", "code"),
    [("pt-BR", ">>por<<"), pytest.param("zh-TW", "zh_CN", marks=pytest.mark.slow)],
)
def test_an_earlier_run_keeps_its_code(built, portuguese, tmp_path, monkeypatch, target, code):
    whole = training(portuguese if target == "pt-BR" else built("mbart50"), tmp_path, target)
    resumed = replace(whole, out=tmp_path / "resumed")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(_coded, "code_for", lambda n, c: first_codes([n], c)[n])
        scrimp.train(whole)
        scrimp.train(replace(resumed, steps=1))
    assert "scrimp_codes" not in json.loads((resumed.out / "config.json").read_text())
    scrimp.train(resumed)
    assert losses(resumed.out) == losses(whole.out)
    scrimp.train(child := training(resumed.out, tmp_path / "child", target))
    for model in resumed.out, child.out, exported(resumed.out, tmp_path / "export"):
        assert code_of(model, None) == code_of(model, target.lower()) == code


def test_a_language_that_a_run_did_not_train_has_todays_code(portuguese, tmp_path):
    scrimp.train(config := training(portuguese, tmp_path, "fr"))
    assert code_of(config.out, "pt-BR") == ">>pob<<"


def test_a_listed_code_that_the_model_lacks_is_refused(portuguese):
    edit(portuguese / "config.json", scrimp_codes={"de": ">>deu<<"})
    with pytest.raises(InputError, match=r"scrimp_codes in the config\.json"):
        Translator.load(portuguese, device="cpu")
