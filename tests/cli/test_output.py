"""`scrimp translate` destroys nothing, and its printed minimum holds for any line."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import scrimp
from scrimp.cli import main
from scrimp.cli._output import Output
from scrimp.tasks.translation.inference import _hypotheses
from scrimp.tasks.translation.inference._hypotheses import Hypothesis, Joined
from tests.support import MIB, run_scrimp, toy_config


@pytest.fixture
def line(trained, tmp_path, monkeypatch):
    """A line that the toy model translates into capitals. It is in a.en, in the working folder."""
    monkeypatch.chdir(tmp_path)
    text = (trained.parent / "valid.en").read_text().splitlines()[0]
    (tmp_path / "a.en").write_text(f"{text}\n")
    return text


def translate(run, output, *flags, code=0):
    words = "translate", run, "--device", "cpu", "--output", output, *(flags or ("--input", "a.en"))
    assert main(list(map(str, words))) == code


@pytest.mark.parametrize("name", ["a.en", "link.en", "hard.en"])
def test_an_input_that_is_also_the_output_is_kept(trained, line, tmp_path, capsys, name):
    (tmp_path / "link.en").symlink_to("a.en")
    if name == "hard.en":
        os.link("a.en", name)
    (tmp_path / "a.en").chmod(0o600)
    translate(trained, name)
    kept = tmp_path / name.replace(".", ".original.")
    assert (kept.read_text(), kept.stat().st_mode & 0o777) == (f"{line}\n", 0o600)
    assert (tmp_path / "a.en").read_text() == f"{line.upper()}\n"
    assert kept.name in capsys.readouterr().err
    translate(trained, name)
    assert (
        kept.read_text() == f"{line}\n" and (tmp_path / name.replace(".", ".original-2.")).exists()
    )


def test_so_is_a_table_or_a_glossary(trained, line, tmp_path):
    (tmp_path / "a.tsv").write_text(table := f"id\ten\n1\t{line}\n")
    translate(trained, "a.tsv", "--input", "a.tsv", "--columns", "en")
    assert (tmp_path / "a.original.tsv").read_text() == table
    (tmp_path / "g.tsv").write_text(terms := "cat\tchat\n")
    translate(trained, "g.tsv", "--input", "a.en", "--glossary", "g.tsv")
    assert (tmp_path / "g.original.tsv").read_text() == terms


def test_streams_are_written_to_and_a_redirected_input_is_safe(trained, line, tmp_path):
    def shell(rest):
        command = f"'{sys.executable}' -m scrimp translate '{trained}' --device cpu {rest}"
        return subprocess.run(command, shell=True, capture_output=True).returncode

    (tmp_path / "all.txt").write_text("earlier\n")
    assert shell("--output /dev/stdout < a.en >> all.txt") == 0
    assert (tmp_path / "all.txt").read_text() == f"earlier\n{line.upper()}\n"
    assert shell("--input a.en >> a.en") == 2
    assert shell("--output a.en < a.en") == 0
    assert (tmp_path / "a.original.en").read_text() == f"{line}\n"


def test_modes_and_links_are_kept_and_a_read_only_file_is_refused(trained, line, tmp_path, capsys):
    (out := tmp_path / "out").write_text("a much longer text than the translation " * 5)
    out.chmod(0o600)
    (tmp_path / "soft").symlink_to("out")
    translate(trained, "soft")
    assert (tmp_path / "soft").is_symlink() and out.stat().st_mode & 0o777 == 0o600
    out.write_text("a much longer text than the translation " * 5)
    os.link(out, "hard")
    translate(trained, "hard")
    assert out.read_text() == f"{line.upper()}\n" and out.samefile("hard")
    out.write_text("mine")
    out.chmod(0o444)
    translate(trained, out, code=2)
    assert "read-only" in capsys.readouterr().err and out.read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["config.toml", "model.safetensors", "log.jsonl", "corpus/train.ids"]
)
def test_no_runs_own_file_is_overwritten(trained, line, tmp_path, capsys, name):
    path = shutil.copytree(trained, tmp_path / "run") / name
    before = path.read_bytes()
    (tmp_path / "link").symlink_to(path)
    for run, output in (("run", path), ("run", "link"), (trained, path)):
        translate(run, output, code=2)
        assert "own files" in capsys.readouterr().err
    assert path.read_bytes() == before
    translate(trained, "run/config.json", code=2)
    translate("run", "run/test.fr")


@pytest.mark.parametrize("second", ["out", "soft", "hard"])
def test_a_second_translate_to_one_output_is_refused(trained, line, tmp_path, capsys, second):
    (out := tmp_path / "out").write_text("earlier\n")
    (tmp_path / "soft").symlink_to("out")
    if second == "hard":
        os.link(out, "hard")
    with Output(out, [], trained).opened() as first:
        first.write(b"first\n")
        translate(trained, second, code=2)
        assert "is writing" in " ".join(capsys.readouterr().err.split())
        assert out.read_text() == "earlier\n"
    assert out.read_text() == "first\n"
    translate(trained, second)
    assert out.read_text() == f"{line.upper()}\n"
    assert not list(tmp_path.glob(".*"))


def test_training_clears_a_killed_writers_file_but_not_a_live_ones(tmp_path):
    run = scrimp.train(toy_config(tmp_path, steps=1)).folder
    (run / ".killed.fr.scrimp-partial").write_text("half")
    with Output(run / "test.fr", [], run).opened() as file:
        file.write(b"whole\n")
        scrimp.train(toy_config(tmp_path, steps=2))
    assert (run / "test.fr").read_text() == "whole\n"
    assert not list(run.glob(".*"))


def test_long_n_best_lists_are_the_same_from_a_file(monkeypatch):
    def joined():
        found = Joined()
        for part in range(40):
            found.add([Hypothesis(f"é{part}.{rank}", -rank) for rank in range(1 + part % 4)])
        return found.finished("!")

    held = joined()
    monkeypatch.setattr(_hypotheses, "_HELD_BYTES", 50)
    assert not isinstance(written := joined(), list) and list(written) == held
    assert held[3].text.startswith("é0.0 é1.1 é2.2 é3.3 é4.0 ") and held[3].score == -1.5


@pytest.mark.slow
@pytest.mark.parametrize(("chars", "flags"), [(30_000, ()), (MIB, ()), (200_000, ["--raw"])])
def test_the_printed_minimum_works_for_any_line_within_the_limit(trained, line, chars, flags):
    command = "translate", trained, "--device", "cpu", "--n-best", 5, "--beam", 8, *flags
    refusal = run_scrimp(*command, "--memory", "1MiB", code=3).err
    least = int(refusal.partition("at least ")[2].partition("MiB")[0])
    text = f"{line}\n{(f'{line} ' * chars)[:chars]}\n".encode()
    done = run_scrimp(*command, "--memory", f"{least}MiB", stdin=text)
    assert [len(json.loads(each)) for each in done.out.splitlines()] == [5, 5]
    assert done.peak_bytes <= least * MIB
