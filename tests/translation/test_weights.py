"""Where a run's weights start, and which of them become its model."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import scrimp
from tests.support import last_checkpoint, losses, toy_config, write_pairs

NO_SHAPE = dict.fromkeys(["n_enc_layers", "n_dec_layers", "dim", "ffn", "heads"])


def trained_weights(run):
    state = load_file(last_checkpoint(run)).items()
    return {name.removeprefix("weights/"): t for name, t in state if name.startswith("weights/")}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.slow
def test_the_model_is_the_moving_average_and_training_is_unchanged(tmp_path, sparse):
    config = toy_config(tmp_path, sparse_emb=sparse, share_encdec_emb=not sparse, valid_every=11)
    plain, has_ema, means = replace(config, valid=()), tmp_path / "averaged", None
    for step in range(1, 14):
        weights = trained_weights(scrimp.train(replace(plain, steps=step)).folder)
        share = max(1 / 2, 9 / (step + 8))
        means = {name: (means or weights)[name].lerp(t, share) for name, t in weights.items()}
        if step == 11:
            validated = means
    scrimp.train(replace(config, out=has_ema, average=2, steps=11))
    assert_close(load_file(has_ema / "model.safetensors"), validated)
    scrimp.train(replace(config, out=has_ema, average=2, steps=13))
    assert_close(trained_weights(has_ema), weights, rtol=0, atol=0)
    state = load_file(last_checkpoint(has_ema))
    assert_close({name: state[f"average/{name}"] for name in means}, means)


def test_a_run_starts_from_anothers_weights_and_resumes_without_it(tmp_path, trained):
    parent = shutil.copytree(trained, tmp_path / "parent")
    config = toy_config(tmp_path, init=parent, steps=1, lr=0, **NO_SHAPE)
    run = scrimp.train(config).folder
    assert_close(*(load_file(each / "model.safetensors") for each in (run, parent)), rtol=0, atol=0)
    assert (run / "vocab.model").read_bytes() == (parent / "vocab.model").read_bytes()
    shutil.rmtree(parent)
    assert scrimp.train(replace(config, steps=2)).steps == 2


def test_one_sharing_flag_leaves_the_others_to_the_parent(tmp_path, caplog):
    config = toy_config(tmp_path, steps=1, lr=0)
    parent = scrimp.train(replace(config, share_encdec_emb=False, share_decpro_emb=False)).folder
    child = replace(config, init=parent, out=tmp_path / "child", sparse_emb=True)
    scrimp.train(replace(child, share_lang_emb=True))
    assert_close(*(load_file(run / "model.safetensors") for run in (child.out, parent)))
    scrimp.train(replace(child, out=tmp_path / "tied", share_decpro_emb=True))
    assert "keeps apart" in caplog.text


def test_a_child_with_more_languages_and_embeddings_starts_as_its_parent(tmp_path, trained):
    en, fr = write_pairs(tmp_path, "more", [3, 4, 5])
    sharing = {"share_encdec_emb": False, "sparse_emb": True, "share_dec": 0}
    config = toy_config(tmp_path, init=trained, steps=1, lr=0, valid=(), **sharing)
    run = scrimp.train(replace(config, train=[en, fr, en, f"de:{fr}"])).folder
    weights = load_file(run / "model.safetensors")
    assert torch.equal(weights["tables.source"], weights["tables.target"])
    lines = en.read_text().splitlines()
    expected = scrimp.Translator.load(trained).n_best(lines, 1)
    assert scrimp.Translator.load(run).n_best(lines, 1, target="de") == expected
    assert losses(run)[0][1] < 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 64}, "--dim is 64, but the run in .* has 32"),
        ({"preset": "tiny", **NO_SHAPE}, "--n-enc-layers is 4"),
        ({"init": "nowhere"}, "nowhere is not a run folder"),
        ({"vocab": "other.model"}, "Drop --vocab"),
    ],
)
def test_a_parent_that_does_not_suit_is_refused(tmp_path, trained, changes, message):
    with pytest.raises(scrimp.InputError, match=message):
        scrimp.train(toy_config(tmp_path, **{"init": trained} | changes))


def test_a_run_that_has_begun_cannot_be_given_a_parent(tmp_path, trained):
    scrimp.train(config := toy_config(tmp_path, steps=1))
    with pytest.raises(scrimp.InputError, match="--init was not given"):
        scrimp.train(replace(config, init=trained))
