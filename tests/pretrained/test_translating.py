"""Translating with a pretrained model gives what transformers gives."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from scrimp import BudgetTooSmall, InputError, Translator
from scrimp.backends.huggingface import _inference, _searching
from scrimp.cli import main
from tests.pretrained.folders import FAMILIES, LINES, edit, inputs, write_text
from tests.pretrained.reference import EN_FR, generated, limit_of

SOME = LINES[:12]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_is_that_of_generate(built, family):
    translator = Translator.load(built(family), device="cpu")
    ours = translator.translate(SOME, beam=1, raw=True, **EN_FR)
    assert ours == generated(built(family), family, SOME, [limit_of(translator, x) for x in SOME])
    assert len(set(ours)) > 1


@pytest.mark.parametrize(
    ("family", "prefix"), [("t5", "Say: "), ("t5", "Say:"), ("bart", "Say it: "), ("nllb", "Say ")]
)
def test_a_prefix_is_encoded_as_if_it_were_part_of_the_line(built, family, prefix):
    tokenizer = Translator.load(built(family), device="cpu", prefix=prefix)._backend.tokenizer
    side = tokenizer.side("en", target=False)
    theirs = inputs(built(family), family, [prefix + LINES[0]])[1]["input_ids"][0].tolist()
    assert side.add_special_tokens(side.encode_all(LINES[:1], None)[0]) == theirs
    assert side.encode_all([""], None) == [[]]


def test_the_scores_of_a_beam_are_the_models_own(built, family, device):
    backend = Translator.load(built(family), device=str(device))._backend
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(built(family))
    batch = inputs(built(family), family, SOME[:5])[1]
    sources = [
        ids[mask.bool()] for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)
    ]
    untagged = [ids[family == "marian-multi" :].int().numpy() for ids in sources]
    settings, prompt = _searching.SearchSettings(4, 0.0, 3), backend.tokenizer.prompt(("en", "fr"))
    limits = [3, 9, 5, 12, 7]
    with torch.no_grad():
        banned = backend.tokenizer.banned_ids()
        found = backend.search(untagged, ("en", "fr"), limits, settings, banned)
        for source, limit, hypotheses in zip(sources, limits, found, strict=True):
            assert len(hypotheses) > 1
            for score, ids in hypotheses:
                ids = torch.tensor([[*prompt, *[*ids, backend.tokenizer.end][:limit]]])
                logits = model(input_ids=source[None], decoder_input_ids=ids[:, :-1]).logits
                if "marian" in family:  # whose padding token is no part of the softmax
                    logits[..., banned] = -torch.inf
                each = logits.log_softmax(2).gather(2, ids[:, 1:, None])[0, len(prompt) - 1 :]
                assert score == pytest.approx(float(each.sum()), abs=2e-3)


def test_streamed_weights_and_a_full_cache_change_nothing(built, family, device, monkeypatch):
    folder = built(family, dim=256, ffn=256, layers=1)
    translator = Translator.load(folder, device=str(device))
    expected = translator.n_best(SOME[:6], 2, beam=2, **EN_FR)
    assert not translator._backend.memory().offloads

    room = _searching._with_overhead(1_500_000, translator._backend.device)
    monkeypatch.setattr(_inference.PretrainedInference, "_room", lambda *_: (room, 0))
    monkeypatch.setattr(_inference.PackedModel, "room_in", lambda *_: 0)
    monkeypatch.setattr(_searching, "_USUAL_SHARE", 0.05)
    found = translator.n_best(SOME[:6], 2, beam=2, **EN_FR)
    assert translator._backend.memory().offloads
    for ours, theirs in zip(found, expected, strict=True):
        assert ours[0].text == theirs[0].text
        assert ours[0].score == pytest.approx(theirs[0].score, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["bin", "old bin", "shards", "fp16"])
def test_every_form_of_weights_loads(built, tmp_path, form):
    folder = shutil.copytree(built("marian", dim=256, ffn=256, layers=1), tmp_path / "model")
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    (folder / "model.safetensors").rename(tmp_path / "old")
    if "bin" in form:
        torch.save(
            model.state_dict(),
            folder / "pytorch_model.bin",
            _use_new_zipfile_serialization=form == "bin",
        )
    else:
        (model.half() if form == "fp16" else model).save_pretrained(folder, max_shard_size="1MB")
    translator = Translator.load(folder, device="cpu")
    limits = [limit_of(translator, line) for line in SOME[:3]]
    assert translator.translate(SOME[:3], beam=1, raw=True) == generated(
        folder, "marian", SOME[:3], limits
    )


def test_a_line_beyond_the_positions_is_translated_in_parts(built, caplog):
    translator = Translator.load(built("mbart50", max_position_embeddings=24), device="cpu")
    (found,) = translator.translate([" ".join(LINES[:20])], beam=2, split=False, **EN_FR)
    assert found and "Input line 1 has more than 22 tokens" in caplog.text


def test_text_that_looks_like_a_special_token_stays_text(built):
    tokenizer = Translator.load(built("nllb"), device="cpu")._backend.tokenizer
    (ids,) = tokenizer.encode_all(["abc </s> fra_Latn"], None)
    assert not {tokenizer.end, *tokenizer.codes.values()} & set(ids)


@pytest.mark.parametrize(
    ("family", "asked", "message"),
    [
        ("nllb", {}, "several languages. Choose with source= and target="),
        ("nllb", {"target": "fr"}, "several languages"),
        ("nllb", {"source": "en", "target": "fra_Ltn"}, "nearest are .*fra_Latn"),
        ("nllb", {"source": "zh", "target": "fr"}, "may be zho_Hans, zho_Hant"),
        ("marian-multi", {}, "Choose with target="),
        ("marian-multi", {"target": "de"}, "no language 'de'"),
        ("marian", {"source": "fr", "target": "en"}, "translates en.*fr, so it cannot"),
    ],
)
def test_languages_are_never_guessed(built, family, asked, message):
    with pytest.raises(InputError, match=message):
        Translator.load(built(family), device="cpu").translate(SOME, **asked)


def _without_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "1.fc1" not in k}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit(f / "config.json", auto_map={"AutoConfig": "a.B"}), "code of its own"),
        (lambda f: edit(f / "tokenizer_config.json", auto_map={}), "code of its own"),
        (lambda f: edit(f / "config.json", model_type="llama"), "type 'llama'"),
        (lambda f: edit(f / "config.json", d_model="wide"), "Cannot load"),
        (lambda f: edit(f / "config.json", encoder_ffn_dim=50), "Cannot load"),
        (lambda f: (f / "config.json").write_text("{"), "is not JSON"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "Cannot load"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: (f / "vocab.json").unlink(), "has no tokenizer"),
        (_without_a_weight, "lacks 4 of its weights"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused(built, tmp_path, damage, message):
    damage(folder := shutil.copytree(built("marian"), tmp_path / "model"))
    with pytest.raises(InputError, match=message):
        Translator.load(folder, device="cpu")


def test_a_pickle_with_code_is_not_run(built, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    folder = shutil.copytree(built("marian"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Cannot load"):
        Translator.load(folder, device="cpu")
    assert not (tmp_path / "ran").exists()


def test_a_small_budget_is_refused_before_the_weights_are_needed(built, tmp_path):
    folder = shutil.copytree(built("t5"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    with pytest.raises(BudgetTooSmall, match="Translating with a beam of 5"):
        Translator.load(folder, "64MiB", device="cpu")


def test_the_commands_take_a_folder(built, tmp_path, capsys, caplog):
    files, model = list(map(str, write_text(tmp_path, 3))), str(built("nllb"))
    assert main(["score", model, "--test", *files, "--json", "--device", "cpu"]) == 0
    assert "bleu" in json.loads(capsys.readouterr().out)
    flags = ["--input", files[0], "--output", str(tmp_path / "out"), "--n-best", "2"]
    assert main(["translate", model, *flags, "--from", "English", "--to", "fr-FR"]) == 0
    assert [len(json.loads(x)) for x in (tmp_path / "out").read_text().splitlines()] == [2] * 3
    with caplog.at_level(logging.WARNING):
        Translator.load(built("t5"), device="cpu")
    assert "--prefix" in caplog.text


def some_scores(folder, device="cpu", **options):
    backend = Translator.load(folder, device=device, **options)._backend
    sources = [np.array([5 + n, 9, 7, backend.tokenizer.end], np.int32) for n in range(4)]
    with torch.no_grad():
        return np.array(backend.token_scores(sources, [[6, 8, 11]] * 4, ("en", "fr")))


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_narrower_precision_stays_close_and_equals_its_fallback(
    built, family, precision, monkeypatch
):
    exact, narrow = some_scores(built(family)), some_scores(built(family), precision=precision)
    assert 0 < (error := np.abs(narrow - exact).mean()) < 0.1 * np.abs(exact).mean()
    monkeypatch.setenv("SCRIMP_KERNELS", "torch")
    assert np.median(np.abs(some_scores(built(family), precision=precision) - narrow)) < 0.2 * error


@pytest.mark.cuda
def test_bf16_on_a_card_stays_close(built):
    exact, narrow = (some_scores(built("marian"), "cuda", precision=p) for p in ("fp32", "bf16"))
    assert 0 < np.abs(narrow - exact).mean() < 0.1 * np.abs(exact).mean()
