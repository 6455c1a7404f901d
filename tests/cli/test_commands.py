import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch

import scrimp
from scrimp.cli import main
from scrimp.memory import _torch_build
from scrimp.memory.storage import _places
from tests.support import BUILD_BYTES, MIB, as_toml, losses, run_python, run_scrimp, toy_config


def call(capsys, *words, code=0):
    assert main(list(map(str, words))) == code
    return capsys.readouterr()


def plan(capsys, *words):
    return json.loads(call(capsys, "plan", "--json", *words).out)


def test_help_and_import_leave_torch_alone():
    script = (
        "import sys, scrimp.cli; scrimp.cli.main(['train', '-h']); print('torch' in sys.modules)"
    )
    out = run_python("-c", script).out
    assert "--no-share-lang-emb" in out
    assert out.endswith("False\n")


def test_the_version_is_the_installed_one(capsys):
    assert call(capsys, "--version").out.strip() == scrimp.__version__ == version("scrimp")


def test_plan_needs_no_data_and_answers_even_if_it_does_not_fit(capsys):
    found = plan(capsys, "--vocab-size", 8000, "--max-len", 100, "--memory", "100MiB")
    assert (found["fits"], round(found["parameters"], -5)) == (False, 7_600_000)
    assert found["parts"]["gradients"] == 4 * found["parameters"] <= found["parts"]["weights"]
    assert 100 * MIB < found["minimum_bytes"] - MIB < found["predicted_peak_bytes"]
    assert found["predicted_peak_bytes"] <= found["minimum_bytes"]
    assert "does not fit in 100MiB" in call(capsys, "plan", "--memory", "100MiB").out


@pytest.mark.slow
@pytest.mark.parametrize("in_ram", [False, True])
def test_each_piece_of_advice_is_true(capsys, tmp_path, monkeypatch, in_ram):
    def above_runtime(found, figure):  # this process grows as other tests run
        return found[figure] - found["parts"]["runtime"]

    flags = ["--no-share-decpro-emb", "--max-len", 2000, "--share-enc", 3, "--share-dec", 1]
    flags += ["--word-swap", 0, "--out", tmp_path]
    monkeypatch.setattr(_places, "is_in_ram", lambda _: in_ram)
    first = plan(capsys, *flags)
    words = {word for advice in first["advice"] for word in advice["flags"]}
    assert {"--share-decpro-emb", "--share-dec", "--n-enc-layers", "--max-len"} < words
    assert {"--vocab-size", "adamw8bit", "adafactor"} - words == (
        set() if in_ram else {"adamw8bit", "adafactor"}
    )
    for advice in first["advice"] + [a for a in first["alternatives"] if a["flags"]]:
        assert advice["changes_model"]
        found = plan(capsys, *flags, *advice["flags"])
        for figure in ("minimum_bytes", "in_memory_bytes"):
            assert above_runtime(found, figure) == advice[figure] - first["parts"]["runtime"]
    text = call(capsys, "plan", *flags).out
    assert "less) with --share-decpro-emb: changes the model" in text
    assert "with 2 ranks, for each: the same model" in text
    assert ("is kept in RAM" in text) == in_ram


def test_state_is_not_offloaded_to_a_disk_that_has_no_room(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(_places, "is_in_ram", lambda _: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MIB))
    found = plan(capsys, "--out", tmp_path / "run")
    assert found["minimum_bytes"] == found["in_memory_bytes"]
    assert f"{tmp_path} has 1MiB free" in found["no_streaming"]


def test_plan_takes_a_command_whose_files_are_not_there_if_it_has_the_sizes(capsys):
    flags = ["--mono", "en:no.txt", "no.fr", "--share_enc", 2, "--pretrained_emb", "no.vec"]
    assert "no.txt" in call(capsys, "plan", *flags, code=2).err
    found = plan(capsys, *flags, "--vocab-size", 8000, "--max-len", 100)
    assert round(found["parameters"], -5) == 8_300_000


def test_later_flags_win_in_any_spelling(capsys, trained):
    files = [trained.parent / "valid.en", trained.parent / "valid.fr", "--tokens", "word"]
    noisy = ["--train", "no.en", "no.fr", "--dim", 64, "--no_share_encdec_emb", "--train", *files]
    found = plan(capsys, *noisy, "--dim=32", "--share-encdec-emb")
    assert found["parameters"] == plan(capsys, "--train", *files, "--dim", 32)["parameters"]


def test_a_runs_config_trains_the_same_run_again(capsys, tmp_path):
    (tmp_path / "c.toml").write_text(as_toml(toy_config(tmp_path, steps=3)))
    err = call(capsys, "train", "--config", tmp_path / "c.toml").err
    assert "80% of what is available" in err
    assert "tokens/s" in err
    call(capsys, "train", "--config", tmp_path / "run/config.toml", "--out", tmp_path / "again")
    assert losses(tmp_path / "again") == losses(tmp_path / "run")


def test_translate_in_place_and_score(capsys, trained, tmp_path):
    source, reference = trained.parent / "valid.en", trained.parent / "valid.fr"
    text = tmp_path / "text"
    text.write_text("\n" + source.read_text() + " \n\n")
    call(capsys, "translate", trained, "--input", text, "--output", text, "--to", "fr")
    assert text.read_text().split("\n")[:2] == ["", reference.read_text().split("\n")[0]]
    assert [bool(line) for line in text.read_text().splitlines()] == [0, *[1] * 12, 0, 0]
    scores = json.loads(call(capsys, "score", trained, "--test", source, reference, "--json").out)
    assert list(scores) == ["bleu", "chrf", "signature"]
    assert scores["bleu"] > 90


def test_score_compares_two_models_and_keeps_the_translations(capsys, trained, tmp_path):
    test = [trained.parent / f"valid.{language}" for language in ("en", "fr")] * 2
    poor = scrimp.train(toy_config(tmp_path, steps=1)).folder
    kept = tmp_path / "kept.fr"
    scores = call(
        capsys, "score", trained, "--test", *test, "--against", poor, "--output", kept, "--json"
    )
    found = json.loads(scores.out)
    assert found["bleu"] > 90 > 10 > found["against"]["bleu"]
    assert max(found["p_value"], found["chrf_p_value"]) < 0.01
    assert kept.read_text() == 2 * call(capsys, "translate", trained, "--input", test[0]).out
    same = call(capsys, "score", trained, "--test", *test, "--against", trained).out
    assert "BLEU may be noise (p = 1.000)" in same
    refused = call(
        capsys,
        "score",
        trained,
        "--test",
        *test,
        "--against",
        poor,
        "--output",
        poor / "config.toml",
        code=2,
    )
    assert "a model's own files" in refused.err


def test_n_best_is_one_json_line_for_each_line(capsys, trained):
    source = trained.parent / "valid.en"
    flags = ["--input", source, "--n-best", 2, "--length-penalty", 0]
    found = list(map(json.loads, call(capsys, "translate", trained, *flags).out.splitlines()))
    assert [len(each) for each in found] == [2] * 12
    assert found[0][0]["text"] == source.read_text().splitlines()[0].upper()
    assert 0 > found[0][0]["score"] > found[0][1]["score"]


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("train --bogus", 2, "--bogus"),
        ("train --steps many", 2, "--steps"),
        ("train --out {tmp}/x", 2, "--train"),
        ("train --train a.en a.fr --out {tmp}/x", 2, "a.en"),
        ("train --train [bold]\x1b.en a.fr --out {tmp}/x", 2, r"[bold]\x1b.en"),
        ("plan --memory 512", 2, "512MiB"),
        ("translate {tmp}", 2, "not a run folder"),
        ("translate {run} --to de", 2, "en to fr"),
        ("translate {run} --memory 50MiB", 3, "at least"),
    ],
)
def test_expected_failures_have_a_code_and_a_cause(capsys, trained, tmp_path, words, code, message):
    assert message in call(capsys, *words.format(tmp=tmp_path, run=trained).split(), code=code).err


def test_translate_answers_each_line_before_the_next_arrives(trained):
    line = (trained.parent / "valid.en").read_text().splitlines()[0]
    command = [sys.executable, "-m", "scrimp", "translate", trained]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        for _ in range(2):
            print(line, file=child.stdin, flush=True)
            assert child.stdout.readline() == f"{line.upper()}\n"
    assert child.returncode == 0


def test_a_terminal_gets_a_live_bar(tmp_path):
    (tmp_path / "c.toml").write_text(as_toml(toy_config(tmp_path)))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "scrimp", "train", "--config", tmp_path / "c.toml"]
    screen = b""
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):  # which is how a terminal reports its end
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    assert all(part in screen.decode() for part in ("━", "loss", "tokens/s", "MiB of", "left"))


@pytest.mark.slow
def test_the_demo_runs_in_its_budget():
    done = run_scrimp("demo", "--steps", 10)
    assert "word error rate" in done.out
    assert done.peak_bytes <= 512 * MIB + BUILD_BYTES


@pytest.mark.parametrize("is_cuda", [False, True])
def test_a_refusal_names_the_cuda_build_as_a_cause(capsys, monkeypatch, trained, tmp_path, is_cuda):
    assert _torch_build.is_cuda_build() == bool(torch.version.cuda)
    monkeypatch.setattr(_torch_build, "is_cuda_build", lambda: is_cuda)
    train = "train", "--config", trained / "config.toml", "--out", tmp_path
    for command in (train, ("translate", trained)):
        printed = call(capsys, *command, "--memory", "1MiB", "--device", "cpu", code=3).err
        assert ("CUDA build" in printed and "whl/cpu" in printed) == is_cuda
