"""Tokenizers whose real files transformers would misread."""

import io
import json
import shutil
from dataclasses import replace

import pytest
import sentencepiece
import transformers as hf

import scrimp
from scrimp import InputError, Translator
from scrimp.backends.huggingface import _starting
from scrimp.cli import main
from scrimp.tasks._train import plan
from tests.pretrained.folders import LINES, edit
from tests.pretrained.reference import EN_FR, config_for
from tests.support import losses

RARE = f"{LINES[0]} \u8a9e\U0001f600 x\u00e9{LINES[1]}"
MADLAD = {"unk_id": 0, "bos_id": 1, "eos_id": 2}
MT5 = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "byte_fallback": True}


def with_subwords(built, folder, options, form="spiece.model"):
    """A T5 with a SentencePiece model of these options, and a processor of that."""
    shutil.copytree(built("mt5", vocab_size=400), folder, ignore=shutil.ignore_patterns("token*"))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        vocab_size=330,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}
    if options["unk_id"] == 0:
        settings["pad_token"] = "<s>"
        for name in "config.json", "generation_config.json":
            edit(folder / name, decoder_start_token_id=0, pad_token_id=1, eos_token_id=2)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if form == "tokenizer.json":
        hf.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "spiece.model").unlink()
    return folder, sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def tokenizer_of(folder):
    return Translator.load(folder, device="cpu", prefix="")._backend.tokenizer


@pytest.mark.parametrize("form", ["spiece.model", "tokenizer.json"])
@pytest.mark.parametrize("options", [MADLAD, MT5, MADLAD | {"byte_fallback": True}])
def test_rare_characters_are_encoded_as_sentencepiece_does(built, tmp_path, options, form):
    folder, processor = with_subwords(built, tmp_path / "model", options, form)
    tokenizer = tokenizer_of(folder)
    (ids,) = tokenizer.encode_all([RARE], None)
    assert tokenizer.add_special_tokens(ids) == processor.encode(RARE, add_eos=True)
    assert (tokenizer.decode(ids) == RARE) == ("byte_fallback" in options)
    assert tokenizer.lacks(ids)
    assert not tokenizer.lacks(processor.encode(LINES[0]))


@pytest.mark.parametrize("options", [MADLAD, MT5])
def test_a_rare_character_reaches_the_translation(built, tmp_path, options):
    folder, _ = with_subwords(built, tmp_path / "model", options)
    (found,) = Translator.load(folder, device="cpu").translate([f"{LINES[0]} \U0001f600"], beam=1)
    assert "\U0001f600" in found
    assert "<0x" not in found


@pytest.mark.parametrize("options", [MADLAD, MT5])
def test_transformers_reads_a_runs_and_an_exports_tokenizer_right(built, tmp_path, options):
    parent, processor = with_subwords(built, tmp_path / "parent", options)
    scrimp.train(config := config_for(parent, tmp_path, steps=1))
    for form in "huggingface", "ctranslate2":
        assert main(["export", str(parent), "--format", form, "--out", str(tmp_path / form)]) == 0
    for folder in config.out, tmp_path / "huggingface", tmp_path / "ctranslate2":
        theirs = hf.AutoTokenizer.from_pretrained(folder)
        ids = theirs(RARE).input_ids
        assert ids == processor.encode(RARE, add_eos=True)
        assert (theirs.decode(ids, skip_special_tokens=True) == RARE) == (options is MT5)


def test_characters_can_be_added_beside_bytes(built, tmp_path):
    parent, processor = with_subwords(built, tmp_path / "parent", MT5)
    scrimp.train(config := config_for(parent, tmp_path, steps=1, add_language="fr"))
    tokenizer = tokenizer_of(config.out)
    added, rare = tokenizer.encode_all([LINES[0].upper(), RARE], None)
    assert not tokenizer.lacks(added)
    assert rare == processor.encode(RARE)


def test_an_earlier_run_keeps_the_tokens_of_its_training(built, tmp_path, monkeypatch):
    parent, _ = with_subwords(built, tmp_path / "parent", MT5)
    whole = config_for(parent, tmp_path, steps=2)
    resumed = replace(whole, out=tmp_path / "resumed")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(_starting, "corrected", lambda files, _: files)
        scrimp.train(whole)
        scrimp.train(replace(resumed, steps=1))
    scrimp.train(resumed)
    assert losses(resumed.out) == losses(whole.out)
    expected = hf.AutoTokenizer.from_pretrained(parent)(RARE, add_special_tokens=False).input_ids
    assert tokenizer_of(resumed.out).encode_all([RARE], None) == [expected]


@pytest.mark.parametrize(
    ("family", "empty", "has_map"),
    [
        ("mbart50", {"additional_special_tokens": None}, True),
        ("mbart50", {"additional_special_tokens": None}, False),
        ("mbart50", {"extra_special_tokens": {}}, False),
        ("mbart", {"additional_special_tokens": []}, False),
        ("nllb", {"additional_special_tokens": None}, True),
    ],
)
def test_an_empty_list_of_special_tokens_hides_no_code(built, tmp_path, family, empty, has_map):
    folder = shutil.copytree(built(family), tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    codes = {"additional_special_tokens": settings.pop("extra_special_tokens")}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | empty))
    if has_map:
        (folder / "special_tokens_map.json").write_text(json.dumps(codes))

    def translated(model):
        return Translator.load(model, device="cpu").translate(LINES[:2], beam=1, raw=True, **EN_FR)

    assert translated(folder) == translated(built(family))
    if has_map:
        scrimp.train(config := config_for(folder, tmp_path, steps=1))
        assert tokenizer_of(config.out).codes == tokenizer_of(built(family)).codes


def test_byt5_is_sent_to_train_step(built, tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(built("t5"), folder, ignore=shutil.ignore_patterns("token*", "*.model"))
    hf.ByT5Tokenizer().save_pretrained(folder)
    config = config_for(folder, tmp_path)
    for use in Translator.load, lambda _: scrimp.train(config), lambda _: plan(config):
        with pytest.raises(InputError, match=r"uses ByT5Tokenizer.*scrimp\.TrainStep"):
            use(folder)
