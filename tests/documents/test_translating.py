"""All that goes in comes out, or the line is named."""

import random
from dataclasses import replace

import numpy as np
import pytest

import scrimp
from scrimp import InputError, Translator
from scrimp.cli import main
from scrimp.settings._text_files import TextFiles
from scrimp.text._rules import RULES_BY_VERSION
from scrimp.text._vocabulary import Vocabulary
from scrimp.text.documents import _reasons
from scrimp.text.documents._protected import protected
from tests.documents.kept import KEPT
from tests.pretrained.folders import build
from tests.support import losses, toy_config


@pytest.mark.parametrize(
    ("line", "expected", "reasons"),
    [
        (" Dog runs.  Cat eats.\tMan sees. ", " Chien court.  Chat mange.\tHomme voit. ", []),
        ("Old <b>dog</b> sees cat.", "Vieux <b>chien</b> voit chat.", ["PLACED"]),
        ("Dog sees %1$s and {name} here.", "Chien voit %1$s et {name} ici.", ["PLACED"]),
        ("Man eats 283.82 and runs. 😀", "Homme mange 283.82 et court. 😀", ["PLACED"]),
        ("<i>Dog runs.</i>", "<i>Chien court.</i>", []),
        ("Dog sees Łódź here.", "Chien voit Łódź ici.", ["COPIED"]),
        ("OLD DOG SEES %s", "VIEUX CHIEN VOIT %s", []),
        ("Old Dog Sees Cat.", "Vieux chien voit chat.", []),
        ("Old dog\nsees cat.\r\n", "Vieux chien voit chat.", []),
        ("Old\u00a0dog runs.\u2028", "Vieux chien court. ", []),
        ("%s: 12", "%s: 12", []),
        (" ", "", []),
        ("Old Dog Sees %m/%d/%Y", "Vieux chien voit %m/%d/%Y", []),
        ("Old Dog Sees dd/MM/yyyy", "Vieux chien voit dd/MM/yyyy", []),
        ("Dog sees ({{ x }}) here.", "Chien voit ({{ x }}) ici.", ["PLACED"]),
        ("Dog eats -$40", "Chien mange -$40", []),
        ("Dog _sees cat", "_Chien voit chat", []),
        ("Old m&an", "&Vieux homme", []),
        ("Dog\tcat   -a, --all  man", "Chien\tchat   -a, --all  homme", ["UNSURE"]),
        ("Dog sees <code>old cat</code>", "Chien voit <code>old cat</code>", []),
    ],
)
def test_a_line_comes_out_whole(french, line, expected, reasons, device):
    translator = Translator.load(french, device=str(device))
    assert translator.translate(["Dog runs.", line]) == ["Chien court.", expected]
    assert translator.needs_review == [(2, getattr(_reasons, reason)) for reason in reasons]
    assert translator.n_best([line], 3)[0][0].text == expected


def test_raw_and_no_split_take_a_line_whole(french):
    translator, line = Translator.load(french, device="cpu"), "Dog runs. Cat eats 42. Man sees."
    (raw,) = translator.translate([line], raw=True)
    assert "42" not in raw and raw.count(".") < 3 and not translator.needs_review
    (whole,) = translator.translate([line], split=False)
    assert "42" in whole and whole != translator.translate([line])[0]
    with pytest.raises(InputError, match="--raw turns off"):
        translator.translate([line], raw=True, glossary={})


def test_the_users_own_patterns_are_protected(french):
    translator = Translator.load(french, device="cpu")
    found = translator.translate(["Man sees old dog", "Old cat"], protect=r"(?<=sees )\w+ dog")
    assert found == ["Homme voit old dog", "Vieux chat"]


def test_the_command_takes_several_patterns(french, tmp_path, capsys):
    (source := tmp_path / "a.en").write_text("Man sees dog\nMan sees cat\n")
    patterns = ["--protect", "[d]o{1,2}g", "--protect=cat"]
    assert main(["translate", str(french), "--input", str(source), *patterns]) == 0
    assert capsys.readouterr().out == "Homme voit dog\nHomme voit cat\n"


def test_a_short_text_is_named_if_the_model_is_unsure(french, monkeypatch):
    def token_scores(sources, targets, direction):
        return [np.array([-0.3, -0.3 - 3 * (len(ids) == 2)]) for ids in targets]

    translator = Translator.load(french, device="cpu")
    monkeypatch.setattr(translator._backend, "token_scores", token_scores)
    assert len(translator._backend.tokenizer.encode("Chien court")) == 2
    translator.translate(["Old dog sees cat", "Dog runs"])
    assert translator.needs_review == [(2, _reasons.UNSURE)]


def test_a_documents_own_breaks_survive(french, tmp_path):
    (source := tmp_path / "en.json").write_text(r'{"a": "\u0007Dog runs.\r", "b": "Dog\fcat"}')
    out = tmp_path / "fr.json"
    assert main(["translate", str(french), "--input", str(source), "--output", str(out)]) == 0
    assert out.read_text() == r'{"a": "\u0007Chien court.\r", "b": "Chien\fchat"}'


def test_a_line_with_hundreds_of_placeholders_is_not_aligned(french, monkeypatch):
    translator = Translator.load(french, device="cpu")
    monkeypatch.delattr(type(translator._backend), "token_scores")
    (found,) = translator.translate(["dog %s " * 240])
    assert found.count("%s") == 240
    assert (1, _reasons.PLACED) in translator.needs_review


@pytest.mark.parametrize("reason", ["CUT", "UNSPELLED"])
def test_what_only_the_tokens_show_is_named(french, monkeypatch, reason):
    def search(sources, direction, limits, *_):
        ids = vocabulary.encode("Chien court.")
        ids = (ids * 99)[: limits[0]] if reason == "CUT" else [vocabulary.unknown, *ids]
        return [[(0.0, ids)]]

    translator = Translator.load(french, device="cpu")
    vocabulary = translator._backend.tokenizer
    monkeypatch.setattr(translator._backend, "search", search)
    translator.translate(["Dog runs."])
    assert (1, getattr(_reasons, reason)) in translator.needs_review


def test_a_glossary_replaces_only_what_differs(french):
    translator = Translator.load(french, device="cpu")
    lines, terms = ["Old dog sees cat.", "Dog runs.", "Cat eats."], {"dog": "toutou", "cat": "chat"}
    found = translator.translate(lines, glossary=terms)
    assert found == ["Vieux toutou voit chat.", "Toutou court.", "Chat mange."]
    assert translator.needs_review == [(1, _reasons.TERM), (2, _reasons.TERM)]


@pytest.mark.parametrize("kind", ["lstm", "transformer", "marian-multi", "t5"])
def test_even_an_untrained_model_loses_nothing(tmp_path, kind):
    if kind in ("lstm", "transformer"):
        sizes = {"ffn": None, "heads": None} if kind == "lstm" else {}
        run = scrimp.train(toy_config(tmp_path, steps=1, tokens="bpe", arch=kind, **sizes)).folder
    else:
        run = build(tmp_path, kind)
    rng = random.Random(0)
    lines = [f"abc {rng.choice(KEPT)} <b>de {rng.choice(KEPT)}</b> fgh." for _ in range(12)]
    found = Translator.load(run, device="cpu").n_best(lines, 2, beam=2, target="fr")
    for line, hypotheses in zip(lines, found, strict=True):
        for text, _ in hypotheses:
            wanted = [span.text for span in protected(line)]
            assert [span.text for span in protected(text) if span.text in wanted] == wanted


def test_a_run_that_trained_on_paragraphs_is_not_split(tmp_path):
    (text := tmp_path / "a.tsv").write_text("en\tfr\n" + "A dog runs. It is old.\tChien.\n" * 20)
    run = scrimp.train(toy_config(tmp_path, train=[text], valid=(), steps=60, lr=0.01)).folder
    translator, line = Translator.load(run, device="cpu"), "A dog runs. It is old."
    assert translator.translate([line]) == ["Chien."]
    assert translator.translate([line], split=True) == ["Chien. Chien."]


def test_the_commands_list_the_lines_to_check(french, tmp_path, capsys):
    (source := tmp_path / "a.en").write_text("Dog runs.\nDog sees %s here.\nOld dog eats 5 here.\n")
    (target := tmp_path / "a.fr").write_text(
        "Chien court.\nChien voit %s ici.\nVieux chien mange 5 ici.\n"
    )
    assert main(["translate", str(french), "--input", str(source)]) == 0
    out, err = capsys.readouterr()
    assert out == target.read_text() and "Check lines 2, 3: a placeholder" in err
    assert main(["score", str(french), "--test", str(source), str(target)]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("BLEU 100.00") and "Check lines 2, 3" in err
    assert main(["score", str(french), "--test", str(source), str(target), "--raw"]) == 0
    assert not capsys.readouterr().out.startswith("BLEU 100.00")


@pytest.mark.parametrize("tokens", ["bpe", "unigram"])
def test_a_new_vocabulary_holds_no_break_spaces_and_any_character(tmp_path, tokens):
    (text := tmp_path / "a.tsv").write_text("en\tfr\n" + "What? 5 km\tQuoi\u202f? 5\u00a0km\n" * 9)
    run = scrimp.train(toy_config(tmp_path, train=[text], valid=(), steps=1, tokens=tokens)).folder
    vocabulary = Vocabulary((run / "vocab.model").read_bytes(), tokens)
    for line, is_new in ("Quoi\u202f? 5\u00a0km", False), ("Quoi 😀 Łódź", True):
        ids = vocabulary.encode(line)
        assert vocabulary.decode(ids) == line and vocabulary.lacks(ids) == is_new


def test_an_earlier_run_resumes_under_the_rules_that_it_began_with(tmp_path, monkeypatch):
    unit = '<tu><tuv lang="en"><seg>a<ph>%d</ph>b</seg></tuv><tuv lang="fr"><seg>c</seg></tuv></tu>'
    (memory := tmp_path / "a.tmx").write_text(f"<tmx><body>{unit * 9}</body></tmx>")
    for name in "a.en.xlf", "a.fr.xlf":
        (tmp_path / name).write_text("<x>a b</x>\n" * 9)
    for name, files in (
        ("tmx", [memory]),
        ("xlf", [f"xlf:{tmp_path}/a.{x}.xlf" for x in ("en", "fr")]),
    ):
        config = toy_config(tmp_path, train=files, valid=(), steps=1, out=tmp_path / name)
        with monkeypatch.context() as patch:
            patch.setattr(TextFiles.__init__, "__defaults__", (RULES_BY_VERSION[1],))
            scrimp.train(config)
        saved = config.out / "config.toml"
        saved.write_text(saved.read_text().replace("text_rules = 1\n", "").replace("xlf:", ""))
        scrimp.train(replace(config, train=[str(f).removeprefix("xlf:") for f in files], steps=2))
        assert main(["train", "--config", str(saved), "--steps", "3"]) == 0
        assert len(losses(config.out)) == 3
    assert Translator.load(config.out, device="cpu").directions == [("xlf", "xlf")]
