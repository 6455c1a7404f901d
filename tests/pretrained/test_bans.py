"""Banned tokens, in scrimp's search, in transformers and in the exports."""

import json
import shutil

import ctranslate2
import numpy as np
import pytest
import torch
import transformers as hf

import scrimp
from scrimp import Translator
from scrimp.cli import main
from tests.pretrained.folders import LINES, edit, inputs
from tests.pretrained.reference import EN_FR, config_for

STEPS = 6


def fond_of(built, family, folder, token=None, **generation):
    """A model that gives most of its probability to one token, by default to its padding."""
    shutil.copytree(built(family), folder)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    model.final_logits_bias[0, model.config.pad_token_id if token is None else token] = 9
    # Only transformers' beam search may end before its first token.
    model.final_logits_bias[0, model.config.eos_token_id] = -9
    model.save_pretrained(folder)
    edit(folder / "generation_config.json", **generation)
    return folder


def ours(folder):
    """The text and the summed log-probability of each line's best hypothesis."""
    translator = Translator.load(folder, device="cpu")
    translator._lines._most_steps = lambda _: STEPS
    found = translator.n_best(LINES[:4], 1, beam=3, length_penalty=0, raw=True, **EN_FR)
    return [each[0].text for each in found], pytest.approx([x[0].score for x in found], abs=2e-3)


def theirs(folder, family, **options):
    tokenizer, batch, forcing = inputs(folder, family, LINES[:4])
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    forced = int(model.generation_config.forced_bos_token_id is not None or bool(forcing))
    found = model.generate(
        **batch | forcing | options,
        num_beams=3,
        length_penalty=0.0,
        max_new_tokens=forced + STEPS,
        forced_eos_token_id=None,
        return_dict_in_generate=True,
        output_scores=True,
    )
    texts = tokenizer.batch_decode(found.sequences, skip_special_tokens=True)
    return [text.strip() for text in texts], found.sequences_scores.tolist()


@pytest.mark.parametrize(
    ("family", "generation"),
    [
        ("marian", {"renormalize_logits": True}),
        ("marian-multi", {}),
        ("marian-apart", {"bad_words_ids": None}),
    ],
)
def test_marians_padding_is_left_out_of_the_softmax(built, tmp_path, family, generation):
    folder = fond_of(built, family, tmp_path / "model", **generation)
    ban = [[json.loads((folder / "config.json").read_text())["pad_token_id"]]]
    expected = theirs(folder, family, bad_words_ids=ban, renormalize_logits=True)
    assert ours(folder) == expected
    assert ours(folder) != theirs(folder, family, renormalize_logits=False)
    assert main(["export", str(folder), *_to(tmp_path / "out", "huggingface")]) == 0
    assert ours(folder) == theirs(tmp_path / "out", family)


def _to(out, form):
    return "--format", form, "--out", str(out), "--to", "fr"


@pytest.mark.parametrize("renormalizes", [True, False])
def test_another_family_bans_where_its_config_says(built, tmp_path, renormalizes):
    settings = {"suppress_tokens": [20], "renormalize_logits": renormalizes}
    folder = fond_of(built, "mbart50", tmp_path / "model", 20, **settings)
    assert ours(folder) == theirs(folder, "mbart50")


def test_the_scores_of_given_tokens_are_those_of_ctranslate2(built, tmp_path):
    folder = fond_of(built, "marian", tmp_path / "model")
    assert main(["export", str(folder), *_to(tmp_path / "out", "ctranslate2")]) == 0
    backend = Translator.load(folder, device="cpu")._backend
    source = [5, 9, 7, backend.tokenizer.end]
    target = [6, 8, 11]
    with torch.no_grad():
        (found,) = backend.token_scores([np.array(source, np.int32)], [target], ("en", "fr"))
    sides = ([list(map(backend.tokenizer.subword, ids))] for ids in (source, target))
    (expected,) = ctranslate2.Translator(str(tmp_path / "out")).score_batch(*sides)
    assert found.tolist() == pytest.approx(expected.log_probs[:3], abs=2e-3)


@pytest.mark.parametrize(
    "has_generation_config", [pytest.param(True, marks=pytest.mark.slow), False]
)
def test_a_marian_run_searches_alike_in_transformers(built, tmp_path, has_generation_config):
    parent = fond_of(built, "marian", tmp_path / "parent")
    if not has_generation_config:
        (parent / "generation_config.json").unlink()
        edit(parent / "config.json", no_repeat_ngram_size=20)
    scrimp.train(config := config_for(parent, tmp_path, steps=1))
    assert ours(config.out) == theirs(config.out, "marian")
    kept = hf.GenerationConfig.from_pretrained(config.out).no_repeat_ngram_size
    assert has_generation_config or kept == 20


@pytest.mark.parametrize(
    ("in_config", "in_generation_config"),
    [
        ({"forced_bos_token_id": 0}, {"bad_words_ids": [[30]]}),
        ({"bad_words_ids": [[30]]}, {"forced_bos_token_id": 0}),
    ],
)
def test_barts_forced_token_is_banned_whichever_config_has_it(
    built, tmp_path, in_config, in_generation_config
):
    parent = fond_of(built, "bart", tmp_path / "parent", 0)
    edit(parent / "config.json", **in_config)
    ends = {"decoder_start_token_id": 2, "eos_token_id": 2, "pad_token_id": 1}
    (parent / "generation_config.json").write_text(json.dumps(ends | in_generation_config))
    scrimp.train(config := config_for(parent, tmp_path, steps=1))
    assert Translator.load(config.out, device="cpu")._backend.tokenizer.banned_ids() == [30, 0]
    assert ours(config.out) == theirs(config.out, "bart")
