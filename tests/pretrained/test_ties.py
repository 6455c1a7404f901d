"""A model's embeddings and head are tied as its config says, whichever of them its files hold."""

import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import scrimp
from scrimp import InputError, Translator
from scrimp.cli import main
from tests.pretrained.folders import LINES, edit
from tests.pretrained.reference import EN_FR, assert_same_model, config_for

HEAD = "lm_head.weight"


def rewritten(source, folder, change, form="safetensors"):
    """A copy of a model, whose weights `change` has edited."""
    shutil.copytree(source, folder)
    weights = load_file(source / "model.safetensors")
    change(weights)
    if form == "safetensors":
        weights = {name: tensor.clone() for name, tensor in weights.items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    else:
        (folder / "model.safetensors").unlink()
        is_zip = form == "bin"
        torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    return folder


def add_a_head(weights):
    names = "model.shared.weight", "shared.weight", "model.decoder.embed_tokens.weight"
    weights[HEAD] = torch.randn_like(next(weights[name] for name in names if name in weights))


def translated(folder):
    return Translator.load(folder, device="cpu").n_best(LINES[:2], 1, beam=1, raw=True, **EN_FR)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("marian", "safetensors"),
        ("marian", "bin"),
        ("marian", "old bin"),
        ("marian-apart", "safetensors"),
        ("nllb", "safetensors"),
        ("t5", "safetensors"),
    ],
)
def test_a_stale_head_is_not_used(built, tmp_path, caplog, family, form):
    stale = rewritten(built(family), tmp_path / "stale", add_a_head, form)
    assert translated(stale) == translated(built(family))
    assert caplog.text.count(f"different {HEAD}") == 1


@pytest.mark.slow
def test_a_run_from_a_stale_head_is_the_run_without_it(built, tmp_path):
    clean = built("marian", dim=640, ffn=16, layers=1)  # whose table stays in its file
    parents = clean, rewritten(clean, tmp_path / "stale", add_a_head)
    configs = [config_for(p, tmp_path / f"from-{p.name}", steps=1) for p in parents]
    for config in configs:
        scrimp.train(config)
    assert_same_model(*(config.out for config in configs), relative=0)


@pytest.mark.parametrize("form", ["safetensors", "old bin"])
def test_an_export_has_no_stale_head(built, tmp_path, form):
    clean = built("marian", dim=640, ffn=16, layers=1)  # whose table stays in its file
    stale = rewritten(clean, tmp_path / "stale", add_a_head, form)
    out = tmp_path / "out"
    assert main(["export", str(stale), "--format", "huggingface", "--out", str(out)]) == 0
    models = map(hf.AutoModelForSeq2SeqLM.from_pretrained, [out, clean])
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_a_copy_of_the_embedding_is_no_stale_head(built, tmp_path, caplog):
    def repeat(weights):
        for name in HEAD, "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight":
            weights[name] = weights["model.shared.weight"]

    folder = rewritten(built("marian"), tmp_path / "model", repeat, "bin")
    assert translated(folder) == translated(built("marian"))
    assert HEAD not in caplog.text


def test_the_warnings_way_out_keeps_the_head(built, tmp_path):
    folder = rewritten(built("marian"), tmp_path / "model", add_a_head)
    untied = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    edit(folder / "config.json", tie_word_embeddings=False)
    assert translated(folder) != translated(built("marian"))
    scrimp.train(config := config_for(folder, tmp_path, steps=1, lr=1e-9))
    kept = hf.AutoModelForSeq2SeqLM.from_pretrained(config.out)
    torch.testing.assert_close(kept.state_dict(), untied.state_dict())


def test_a_run_that_trained_a_head_of_its_own_keeps_it(built, tmp_path, monkeypatch, caplog):
    stale = rewritten(built("marian"), tmp_path / "stale", add_a_head)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("scrimp.backends.huggingface._model.tie", lambda *_: 0)
        scrimp.train(config := config_for(stale, tmp_path, steps=1))
        expected = translated(config.out)
    assert HEAD in load_file(config.out / "model.safetensors")
    assert translated(config.out) == expected
    assert HEAD not in caplog.text


@pytest.mark.parametrize(
    ("family", "stored"),
    [("flan-t5", "decoder.embed_tokens.weight"), ("mt5", "encoder.embed_tokens.weight")],
)
def test_an_embedding_is_never_taken_from_a_head(built, tmp_path, monkeypatch, family, stored):
    """MADLAD-400's file has only the decoder's embedding and the head."""
    expected = translated(built(family))
    folder = rewritten(
        built(family), tmp_path / "model", lambda w: w.update({stored: w.pop("shared.weight")})
    )
    # The order in which transformers 5.15 looks for a weight that a file lacks.
    names = HEAD, "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
    for kind in hf.T5ForConditionalGeneration, hf.MT5ForConditionalGeneration:
        monkeypatch.setattr(kind, "_tied_weights_keys", dict.fromkeys(names, "shared.weight"))
    assert translated(folder) == expected
    scrimp.train(config := config_for(folder, tmp_path, steps=1))
    kept = load_file(config.out / "model.safetensors")
    assert kept.keys() == load_file(built(family) / "model.safetensors").keys()


@pytest.mark.parametrize("name", [HEAD, "shared.weight"])
def test_an_untied_model_needs_both_of_its_tables(built, tmp_path, name):
    folder = rewritten(built("flan-t5"), tmp_path / "model", lambda weights: weights.pop(name))
    with pytest.raises(InputError, match=f"lacks {name}"):
        translated(folder)
