"""An export destroys nothing, replaces an earlier one whole, and refuses broken weights."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from scrimp.backends import _export_folder
from scrimp.cli import main
from tests.pretrained.folders import edit
from tests.support import MIB, ROOT, run_scrimp

FORMATS = ["huggingface", "ctranslate2"]
# A backend's model, and the format that it is exported to.
KINDS = ["native:ctranslate2", "marian:ctranslate2", "marian:huggingface"]
LAYOUTS = ["whole", "shards", "one-shard", "zip", "zip-shards", "old"]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
_RUNS = {"native": ROOT / "tests/saved/v4/native", "tuned": ROOT / "tests/saved/v4/marian"}


def export(source, out, format="huggingface"):
    return main(["export", str(source), "--format", format, "--out", str(out)])


def contents(folder):
    return {p.name: p.is_file() and p.read_bytes() for p in folder.iterdir()}


@pytest.fixture
def said(capsys):
    return lambda: " ".join(capsys.readouterr().err.split())


@pytest.fixture
def model(built):
    """A function from a kind to a folder that no test may change, and a format."""

    def find(kind):
        name, format = kind.split(":")
        return _RUNS.get(name) or built(name), format

    return find


def laid_out(source, folder, layout):
    """Copy a model with other weights, in one of the ways in which transformers stores them."""
    shutil.copytree(source, folder)
    weights = {name: 2 * t for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    stem, suffix = ("model", "safetensors") if layout in LAYOUTS[:3] else ("pytorch_model", "bin")

    def save(tensors, name):
        if suffix == "safetensors":
            save_file(tensors, folder / name, {"format": "pt"})
        else:
            torch.save(tensors, folder / name, _use_new_zipfile_serialization=layout != "old")

    if "shard" not in layout:
        save(weights, f"{stem}.{suffix}")
        return folder
    count = 1 if layout == "one-shard" else 3
    names = [f"{stem}-{n + 1:05d}-of-{count:05d}.{suffix}" for n in range(count)]
    places = {key: names[n % count] for n, key in enumerate(weights)}
    for name in names:
        save({key: weights[key] for key in weights if places[key] == name}, name)
    index = {"metadata": {}, "weight_map": places}
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps(index))
    return folder


def last_weights(folder):
    return max([*folder.glob("*.safetensors"), *folder.glob("*.bin")])


def linked(source, folder):
    """Make a folder of relative links, as the hub's cache has."""
    folder.mkdir()
    for path in source.iterdir():
        (folder / path.name).symlink_to(Path("..", source.name, path.name))
    return folder


def state_of(folder):
    return hf.AutoModelForSeq2SeqLM.from_pretrained(folder).state_dict()


@pytest.mark.parametrize("format", FORMATS)
def test_the_source_is_never_written_to(built, tmp_path, said, format):
    tuned = tmp_path / "tuned"
    assert export(built("marian"), tuned) == 0
    before = contents(tuned)
    (tmp_path / "alias").symlink_to("tuned")
    links = linked(tuned, tmp_path / "links")
    further = linked(links, tmp_path / "further")
    for source, out, cause in (
        (tuned, tuned, "being exported"),
        (tuned, tmp_path / "alias", "being exported"),
        (links, tuned, "is a link to"),
        (further, links, "is a link to"),
    ):
        assert export(source, out, format) == 2
        assert cause in said()
    assert export(further, tmp_path / "copy", format) == 0
    assert not any(path.is_symlink() for path in (tmp_path / "copy").iterdir())
    assert export(tuned, links, format) == 0  # the links are replaced, not written through
    assert contents(tuned) == before


@pytest.mark.parametrize("kind", ["native:ctranslate2", "tuned:ctranslate2", "tuned:huggingface"])
def test_a_run_is_never_written_to(model, tmp_path, kind):
    source, format = model(kind)
    run = shutil.copytree(source, tmp_path / "run")
    assert export(run, run, format) == export(source, run, format) == 2
    assert contents(run) == contents(source)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_replaces_and_is_replaced_by_a_whole_file(built, tmp_path, layout):
    source = laid_out(built("marian"), tmp_path / "source", layout)
    (source / "model-00001-of-00009.safetensors").write_text("from an earlier save")
    out = tmp_path / "out"
    assert export(built("marian"), out) == 0
    first = contents(out)
    assert export(source, out) == 0
    torch.testing.assert_close(state_of(out), state_of(source), rtol=0, atol=0)
    assert not (out / "model-00001-of-00009.safetensors").exists()
    assert export(built("marian"), out) == 0
    assert contents(out) == first


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_any_export_replaces_any_other_whole(model, tmp_path, lists_its_files):
    out = tmp_path / "out"
    out.mkdir()
    mine = {"README.md": b"mine", "model-best.safetensors": b"mine", ".a.scrimp-partial": b"live"}
    for name, text in mine.items():
        (out / name).write_bytes(text)
    kinds = [*KINDS, "marian-apart:ctranslate2", "t5:huggingface", "native:ctranslate2"]
    for number, kind in enumerate(kinds):
        source, format = model(kind)
        assert export(source, out, format) == export(source, tmp_path / f"{number}", format) == 0
        assert contents(out) == contents(tmp_path / f"{number}") | mine
        if not lists_its_files:  # as the first release wrote it
            config = json.loads((out / "config.json").read_text())
            del config["scrimp_files"]
            (out / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("native:ctranslate2", "source_vocabulary.json"),
        ("marian:ctranslate2", "tokenizer.json"),
        ("marian:huggingface", "pytorch_model.bin"),
        ("marian:huggingface", "adapter_config.json"),
    ],
)
def test_a_users_file_that_an_engine_would_load_is_refused(model, tmp_path, said, kind, name):
    source, format = model(kind)
    assert export(source, tmp_path, format) == 0
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    assert export(source, tmp_path, format) == 2
    assert "is not from scrimp export" in said()
    assert contents(tmp_path) == before


def test_an_export_that_was_trained_further_is_the_users(built, tmp_path, said):
    assert export(built("marian"), tmp_path / "out") == 0
    tuned = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    tuned.final_logits_bias = tuned.final_logits_bias + 1
    tuned.save_pretrained(tmp_path / "mine")
    before = contents(tmp_path / "mine")
    assert export(built("marian"), tmp_path / "mine") == 2
    assert "has changed since" in said()
    assert contents(tmp_path / "mine") == before


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["whole", "shards", "zip", "old"])
def test_broken_files_are_refused_by_name(built, tmp_path, said, layout, format):
    source = laid_out(built("marian"), tmp_path / "source", layout)
    out = tmp_path / "out"
    assert export(source, out, format) == 0
    before = contents(out)
    path = last_weights(source)
    whole = path.read_bytes()
    for broken, cause in (
        (whole[:-1], "is damaged"),
        (whole[:100], "is damaged"),
        (b"", "is damaged"),
        (LFS_POINTER.encode(), "is a Git LFS pointer"),
    ):
        path.write_bytes(broken)
        assert export(source, out, format) == 2
        assert f"{path.name} {cause}" in said()
    path.unlink()
    path.symlink_to("a blob that the cache has lost")
    assert export(source, out, format) == export(source, tmp_path / "a/b", format) == 2
    assert path.name in said()
    assert contents(out) == before
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_whole_files_with_the_wrong_weights_are_refused(built, tmp_path, said, format):
    source = shutil.copytree(built("marian"), tmp_path / "source")
    edit(source / "config.json", encoder_layers=3)
    assert export(source, tmp_path / "out", format) == 2
    assert "layers.2" in said()
    edit(source / "config.json", encoder_layers=2, encoder_ffn_dim=50)
    assert export(source, tmp_path / "out", format) == 2

    flipped = tmp_path / "flipped"
    assert export(_RUNS["tuned"], flipped) == 0
    weights = bytearray((flipped / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (flipped / "model.safetensors").write_bytes(weights)
    assert export(flipped, tmp_path / "out", format) == 2
    assert "checksum" in said()


def test_each_family_passes_the_check(built, family, tmp_path):
    languages = ["--from", "en", "--to", "fr"]
    flags = ["--format", "huggingface", "--out", str(tmp_path), *languages]
    assert main(["export", str(built(family)), *flags]) == 0


def test_weights_that_change_meanwhile_are_refused(built, tmp_path, monkeypatch, said):
    source = shutil.copytree(built("marian"), tmp_path / "source")

    def cut_and_copy(path, target, copy=shutil.copyfile):
        path.write_bytes(path.read_bytes()[:-4])
        copy(path, target)

    monkeypatch.setattr(shutil, "copyfile", cut_and_copy)
    assert export(source, tmp_path / "out") == 2
    assert "changed while" in said()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_export_at_once_is_refused(model, tmp_path, monkeypatch, said, kind):
    source, format = model(kind)
    assert export(source, tmp_path / "alone", format) == 0
    codes = []

    def meanwhile(folder, seal=_export_folder._sealed):
        monkeypatch.undo()
        codes.append(export(_RUNS["native"], tmp_path / "out", "ctranslate2"))
        return seal(folder)

    monkeypatch.setattr(_export_folder, "_sealed", meanwhile)
    codes.append(export(source, tmp_path / "out", format))
    assert codes == [2, 0]
    assert "Another command is writing" in said()
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_stopped_at_any_move_it_leaves_no_mixture_and_can_be_repeated(built, tmp_path, monkeypatch):
    source = laid_out(built("marian"), tmp_path / "source", "shards")
    assert export(_RUNS["tuned"], tmp_path / "old") == export(source, tmp_path / "new") == 0
    old = contents(tmp_path / "old")
    new = contents(tmp_path / "new")
    for stop_at in range(len(old) + len(new) - 1):
        out = shutil.copytree(tmp_path / "old", tmp_path / f"{stop_at}")
        moves = iter(range(stop_at))

        def move(path, target, moves=moves, replace=Path.replace):
            if next(moves, None) is None:
                raise KeyboardInterrupt
            replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", move)
            assert export(source, out) == 130
        found = contents(out)
        could_load = found.keys() & {"model.safetensors", "model.safetensors.index.json"}
        assert found == old or not could_load
        assert export(source, out) == 0
        assert contents(out) == new


def test_what_a_killed_export_left_is_cleared(tmp_path):
    script = """
import os, pathlib, signal, sys
from scrimp.backends._export_folder import claimed
with claimed(*map(pathlib.Path, sys.argv[1:]), ()) as out, out.replacing() as staging:
    (staging / "model.bin").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""
    for _ in range(2):
        killed = subprocess.run([sys.executable, "-c", script, tmp_path, _RUNS["native"]])
        assert killed.returncode == -signal.SIGKILL
        assert len(list(tmp_path.iterdir())) == 1
    assert export(_RUNS["native"], tmp_path, "ctranslate2") == 0
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["shards", "zip", "old"])
def test_checking_large_files_keeps_to_the_stated_minimum(built, tmp_path, layout, format):
    large = built("marian", dim=512, ffn=2048, heads=8, vocab_size=60_000)
    source = laid_out(large, tmp_path / "source", layout)
    command = "export", source, "--format", format, "--out", tmp_path / "out", "--memory"
    refusal = run_scrimp(*command, "1MiB", code=3).err
    least = int(re.search(r"needs at least (\d+)MiB", refusal)[1])
    assert run_scrimp(*command, f"{least}MiB").peak_bytes <= least * MIB
