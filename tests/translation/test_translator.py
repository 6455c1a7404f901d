import shutil

import pytest
import sacrebleu
from safetensors.torch import load_file, save_file

import scrimp
from scrimp.text._metrics import Metrics


@pytest.fixture(scope="module")
def translator(trained):
    return scrimp.Translator.load(trained)


@pytest.fixture
def lines(trained):
    return (trained.parent / "valid.en").read_text().splitlines()


@pytest.mark.parametrize("beam", [1, 5])
def test_the_toy_language_is_learned(translator, lines, beam):
    found = translator.translate(lines, beam=beam)
    assert sum(a == b.upper() for a, b in zip(found, lines, strict=True)) >= len(lines) - 1


def test_a_line_does_not_depend_on_its_neighbours(translator, lines):
    assert translator.translate(iter(lines)) == [translator.translate([line])[0] for line in lines]


def test_one_line_out_for_each_line_in(translator, lines, caplog):
    long = " ".join(lines * 20)
    found = translator.translate(["", " \t", "語 😀\ud800", f"{lines[0]}\n{lines[1]}", long, ""])
    assert [bool(line) for line in found] == [False, False, True, True, True, False]
    assert not any("⁇" in line or "\n" in line for line in found)
    assert "line 5" in caplog.text
    assert translator.translate([]) == []


def test_n_best_lists_start_with_the_translation(translator, lines):
    lines = ["", *lines, " ".join(lines * 5)]
    blank, *found = translator.n_best(lines, 3)
    assert blank == [("", 0.0)]
    assert [each[0].text for each in found] == translator.translate(lines)[1:]
    assert all(a.score >= b.score >= c.score for a, b, c in found)
    with pytest.raises(scrimp.InputError, match="--beam 6"):
        translator.n_best(lines, 6)


def test_bad_arguments_are_named(translator):
    for lines, beam in (("one string", 5), ([b"bytes"], 5), (["a"], 0)):
        with pytest.raises(scrimp.InputError):
            translator.translate(lines, beam)


def test_a_damaged_model_is_refused_and_one_saved_by_the_library_loads(trained, tmp_path, lines):
    model = shutil.copytree(trained, tmp_path / "run") / "model.safetensors"
    model.write_bytes(model.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(scrimp.InputError, match="checksum"):
        scrimp.Translator.load(model.parent)
    with model.open("wb") as file:
        file.write((2**26).to_bytes(8, "little") + b"{")
        file.truncate(2**27)
    with pytest.raises(scrimp.InputError, match="limit of 16 MiB"):
        scrimp.Translator.load(model.parent)
    save_file(load_file(trained / "model.safetensors"), model)
    assert scrimp.Translator.load(model.parent).translate(lines[:1]) == [lines[0].upper()]


@pytest.mark.parametrize("streams", [True, False])
def test_running_scores_equal_sacrebleus(streams):
    references = [f"Le chien n°{n} court, très vite." for n in range(700)]
    hypotheses = [f"Le chien n°{n // 2 * 2} court vite." if n % 9 else "" for n in range(700)]
    metrics = Metrics("fr", chrf=True)
    for running in metrics._running.values():
        assert running.streams
        running.streams = streams
    for pair in zip(hypotheses, references, strict=True):
        metrics.add(*pair)
    assert metrics.scores() == {
        "bleu": sacrebleu.corpus_bleu(hypotheses, [references]).score,
        "chrf": sacrebleu.corpus_chrf(hypotheses, [references]).score,
    }
    assert metrics.signature().startswith("nrefs:1|case:mixed|eff:no|tok:13a")
