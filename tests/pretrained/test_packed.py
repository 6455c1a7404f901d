"""A packed export translates as its model does, with neither torch nor transformers."""

import shutil

import pytest
import transformers as hf

import scrimp
from scrimp import InputError, Translator
from scrimp.backends.packed import _subwords
from scrimp.cli import main
from tests.pretrained.folders import LINES, NEW_CODES, edit, respelled, write_text
from tests.pretrained.reference import EN_FR, config_for
from tests.support import MIB, least_in, needs_kernels, packed, run_scrimp, run_scrimp_without

pytestmark = needs_kernels
SOME = [*LINES[:5], f"<b>{LINES[5]}</b> {{name}} </s> 語 12", f"{LINES[6]} {LINES[7]}"]


def n_best(folder, precision="fp32", prefix=None, **languages):
    translator = Translator.load(folder, device="cpu", precision=precision, prefix=prefix)
    found = [translator.n_best(SOME, 2, beam=3, raw=raw, **languages) for raw in (True, False)]
    return found, translator.needs_review, translator.translate(SOME, beam=1, **languages)


def test_it_gives_the_models_own_bits(built, family, tmp_path):
    model = built(family)
    for quantization, precision in ("float32", "fp32"), ("int8", "int8"):
        out = packed(model, tmp_path, "--quantization", quantization)
        assert n_best(out, **EN_FR) == n_best(model, precision, **EN_FR)


def test_it_keeps_every_language_and_takes_the_chosen_pair_unasked(built, tmp_path):
    model = built("nllb")
    out = packed(model, tmp_path, "--from", "fr", "--to", "en")
    assert n_best(out) == n_best(model, source="fr", target="en")
    assert n_best(out, **EN_FR) == n_best(model, **EN_FR) != n_best(out)
    with pytest.raises(InputError, match="no language 'xyz'"):
        n_best(out, source="en", target="xyz")


def test_it_keeps_the_prefix_and_takes_another(built, tmp_path):
    model = built("t5")
    out = packed(model, tmp_path, "--prefix", "abc: ")
    assert n_best(out) == n_best(model, prefix="abc: ")
    assert n_best(out, prefix="def ") == n_best(model, prefix="def ") != n_best(out)


@pytest.mark.slow
def test_a_run_with_a_new_language_and_new_characters_is_packed(built, family, tmp_path):
    code = NEW_CODES.get(family, "myv")
    source, target = write_text(tmp_path, name="new", respell=respelled)
    train = [f"en:{source}", f"{code}:{target}"]
    config = config_for(built(family), tmp_path, train=train, add_language=code)
    scrimp.train(config)
    out = packed(config.out, tmp_path / "packed")
    assert n_best(out) == n_best(config.out)
    ours, theirs = (
        Translator.load(each, device="cpu")._backend.tokenizer.side(code, target=True)
        for each in (out, config.out)
    )
    lines = list(map(respelled, LINES[:20]))
    assert ours.encode_all(lines, None) == theirs.encode_all(lines, None)


@pytest.mark.parametrize("name", ["marian", "t5"])
def test_it_closes_up_spaces_where_transformers_does(built, tmp_path, name):
    model = shutil.copytree(built(name), tmp_path / "model")
    edit(model / "tokenizer_config.json", clean_up_tokenization_spaces=True)
    tokenizer = Translator.load(packed(model, tmp_path / "out"))._backend.tokenizer
    (ids,) = tokenizer.encode_all(["abc ."], None)
    assert tokenizer.decode(ids) == hf.AutoTokenizer.from_pretrained(model).decode(ids) == "abc."


@pytest.mark.parametrize(
    ("method", "wrong", "message"),
    [
        ("split", lambda found: [ids[1:] for ids in found], "other ids"),
        ("join", str.upper, "write"),
    ],
)
def test_a_tokenizer_that_would_differ_is_refused(
    built, tmp_path, monkeypatch, capsys, method, wrong, message
):
    real = getattr(_subwords._FastSubwords, method)
    monkeypatch.setattr(_subwords._FastSubwords, method, lambda *a, **k: wrong(real(*a, **k)))
    assert main(["export", str(built("t5")), "--format=packed", f"--out={tmp_path / 'out'}"]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["t5", pytest.param("marian", marks=pytest.mark.slow)])
def test_it_translates_at_its_minimum_with_neither_library(built, tmp_path, name):
    out = packed(built(name), tmp_path, "--quantization", "int8")
    command = ("torch", "transformers"), "translate", out, "--memory"
    text = "".join(f"{line}\n" for line in SOME).encode()
    least = least_in(run_scrimp_without(*command, "20MiB", stdin=text, code=3))
    done = run_scrimp_without(*command, f"{least}MiB", stdin=text)
    assert done.out.splitlines() == Translator.load(out).translate(SOME)
    assert done.peak_bytes <= least * MIB <= 128 * MIB


@pytest.mark.slow
def test_a_model_larger_than_the_exports_room_is_packed_at_the_stated_minimum(built, tmp_path):
    model = built("nllb", dim=1024, ffn=4096, layers=2, heads=8)
    command = "export", model, "--format=packed", "--quantization=int8", f"--out={tmp_path}"
    least = least_in(run_scrimp(*command, "--memory=100MiB", code=3))
    assert run_scrimp(*command, f"--memory={least}MiB").peak_bytes <= least * MIB
