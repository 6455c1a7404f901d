"""Exports translate as scrimp does, also after a language was added."""

import json

import ctranslate2
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import scrimp
from scrimp import InputError, Translator
from scrimp.cli import main
from scrimp.text._reading import clean
from tests.pretrained.folders import CODES, LINES, NEW_CODES, respelled, write_text
from tests.pretrained.reference import config_for, limit_of

SOME = LINES[:8]


def trained(parent, family, folder, *, adds):
    target = NEW_CODES.get(family, "myv") if adds else "fr"
    files = write_text(folder, name="new", respell=respelled if adds else str.upper)
    names = [f"en:{files[0]}", f"{target}:{files[1]}"]
    changes = {
        "add_language": target if adds else None,
        "prefix": "Say: " * (family.endswith("t5")) or None,
    }
    scrimp.train(
        config := config_for(
            parent, folder, train=names, lr=0.0003 if family == "t5" else 0.003, **changes
        )
    )
    return config.out, target


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.slow
def test_both_exports_give_our_greedy_output(built, family, tmp_path, capsys, adds):
    run, target = trained(built(family), family, tmp_path, adds=adds)
    translator = Translator.load(run, device="cpu")
    ours, limits = (
        translator.translate(SOME, beam=1, raw=True),
        [limit_of(translator, x) for x in SOME],
    )
    assert any(ours)
    for name in "huggingface", "ctranslate2":
        assert main(["export", str(run), "--format", name, "--out", str(tmp_path / name)]) == 0
    start = {"marian-multi": f">>{'myv' if adds else 'fra'}<< "}.get(
        family, "Say: " * (family.endswith("t5"))
    )
    assert not start or f'Put "{start}" before' in " ".join(capsys.readouterr().err.split())
    assert Translator.load(tmp_path / "huggingface", device="cpu").translate(
        SOME[:2], beam=1, raw=True
    )

    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "huggingface")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "huggingface")
    engine = ctranslate2.Translator(str(tmp_path / "ctranslate2"))
    assert type(hf.AutoTokenizer.from_pretrained(tmp_path / "ctranslate2")) is type(tokenizer)
    vocabulary = translator._backend.tokenizer.vocabulary(target=True)
    forced = translator._backend.tokenizer.prompt(("en", target))[1:]
    for line, limit, expected in zip(SOME, limits, ours, strict=True):
        batch, most = tokenizer(start + line, return_tensors="pt"), limit + len(forced)
        ids = model.generate(**batch, num_beams=1, max_new_tokens=most, forced_eos_token_id=None)
        assert (
            clean(tokenizer.decode(ids[0, 1 + len(forced) :], skip_special_tokens=True)) == expected
        )
        names = {i: t for t, i in translator._backend.tokenizer.vocabulary(target=False).items()}
        options = {"beam_size": 1, "max_decoding_length": most, "min_decoding_length": 0}
        prefix = [tokenizer.convert_ids_to_tokens(forced)] if forced else None
        (result,) = engine.translate_batch(
            [[names[i] for i in batch.input_ids[0].tolist()]], prefix, **options
        )
        ids = [vocabulary[t] for t in result.hypotheses[0][len(forced) :] if t in vocabulary]
        assert clean(tokenizer.decode(ids, skip_special_tokens=True)) == expected


def test_an_added_language_keeps_every_old_id_and_has_no_unknown_token(built, family, tmp_path):
    run, target = trained(built(family), family, tmp_path, adds=True)
    old, new = (Translator.load(f, device="cpu")._backend.tokenizer for f in (built(family), run))
    for is_target in False, True:
        assert old.vocabulary(target=is_target).items() <= new.vocabulary(target=is_target).items()
    before, side = old.side("fr", target=True), new.side(target, target=True)
    known, lines = [line.upper() for line in SOME], list(map(respelled, SOME))
    assert side.encode_all(known, None) == before.encode_all(known, None)
    assert [side.decode(ids) for ids in side.encode_all(lines, None)] == lines
    assert family == "bart" or any(old.unknown in ids for ids in before.encode_all(lines, None))
    assert len(new.codes) == len(old.codes) + (family in (*CODES, "marian-multi"))
    theirs = hf.AutoTokenizer.from_pretrained(run)
    text = {"text_target" if "marian" in family else "text": lines}
    assert theirs(**text, add_special_tokens=False).input_ids == side.encode_all(lines, None)


def test_old_rows_start_as_they_were_and_new_ones_differ(built, tmp_path):
    files = write_text(tmp_path, name="new", respell=respelled, languages=("en", "myv"))
    config = config_for(
        built("nllb"),
        tmp_path,
        train=[files[0], f"myv:{files[1]}"],
        add_language="myv_Cyrl",
        lr=0.0,
        steps=1,
    )
    scrimp.train(config)
    old, new = (
        load_file(f / "model.safetensors")["model.shared.weight"]
        for f in (built("nllb"), config.out)
    )
    assert torch.equal(new[: len(old)], old) and len(new[len(old) :].unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("language", "added", "message"),
    [
        ("myv_Cyrl", None, "no language 'myv_Cyrl'"),
        ("myv_Cyrl", "myv_Cryl", "--add-language has 'myv_Cryl'"),
        ("myv", "myv", "like myv_Cyrl"),
    ],
)
def test_a_mistyped_code_is_refused(built, tmp_path, language, added, message):
    source, target = write_text(tmp_path)
    with pytest.raises(InputError, match=message):
        scrimp.train(
            config_for(
                built("nllb"), tmp_path, train=[source, f"{language}:{target}"], add_language=added
            )
        )


def test_int8_scores_as_fp32_does(built, tmp_path):
    scores = []
    for kind in "float32", "int8":
        flags = ["--quantization", kind, "--out", str(tmp_path / kind)]
        assert main(["export", str(built("marian", init_std=0.1)), *flags]) == 0
        tokens = json.loads((tmp_path / kind / "shared_vocabulary.json").read_text())
        engine = ctranslate2.Translator(str(tmp_path / kind))
        scores.append(engine.score_batch([tokens[5:12]], [tokens[20:30]])[0].log_probs)
    assert scores[0] != scores[1] and scores[0] == pytest.approx(scores[1], abs=0.1)


@pytest.mark.parametrize("name", ["huggingface", "ctranslate2"])
def test_an_export_refuses_a_small_budget_and_other_files(built, tmp_path, capsys, name):
    command = ["export", str(built("marian")), "--format", name, "--out"]
    assert main([*command, str(tmp_path / "out"), "--memory", "50MiB"]) != 0
    assert "This export needs at least" in capsys.readouterr().err
    assert main([*command, str(built("marian"))]) != 0
    assert "is the model that is being exported" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "out").exists()
