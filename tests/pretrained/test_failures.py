"""Downloads, and failures of the machine while a model loads."""

import errno
import os
import resource
import shutil
from contextlib import contextmanager

import huggingface_hub
import pytest
import torch
import transformers as hf
from huggingface_hub.utils._runtime import is_xet_available

import scrimp
from scrimp import InputError, Translator
from scrimp.cli import main
from scrimp.utils._hub import plain_downloads
from tests.pretrained.folders import write_text


@contextmanager
def files_of_at_most(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def training(parent, folder):
    files = map(str, write_text(folder))
    return ["train", "--init", str(parent), "--train", *files, "--out", str(folder / "run")]


def error_in(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("nbytes", [2000, 255_000], ids=["tokenizer", "converted weights"])
def test_a_failed_write_is_not_blamed_on_the_model(built, tmp_path, capsys, nbytes):
    parent = built("marian", dim=256, ffn=256, layers=1, dtype=torch.float16)
    command = [*training(parent, tmp_path), "--steps", "1", "--device", "cpu"]
    with files_of_at_most(nbytes):
        code = main(command)
    assert code == 1
    assert "File too large" in (error := error_in(capsys))
    assert "Restore" not in error
    assert main(command) == 0


def test_a_full_disk_is_found_behind_another_librarys_error(built, tmp_path, capsys, monkeypatch):
    def fail(*_, **__):
        raise ValueError("Could not convert") from OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = training(built("marian"), tmp_path)
    monkeypatch.setattr(hf.AutoModelForSeq2SeqLM, "from_pretrained", fail)
    assert main([*command, "--device", "cpu"]) == 1
    assert "No space left" in error_in(capsys)


@pytest.fixture
def hub(built, tmp_path, monkeypatch):
    """A stand-in for the hub, as in a program that imported transformers before scrimp ran."""

    class Hub:
        def __init__(self):
            self.folder = built("marian")
            self.used_xet = []
            self.failing_on = None

        def download(self, name, *, allow_patterns, **_):
            self.used_xet.append(is_xet_available())
            if self.failing_on in allow_patterns:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            (tmp_path / "snapshot").mkdir(exist_ok=True)
            for path in (path for each in allow_patterns for path in self.folder.glob(each)):
                shutil.copy(path, tmp_path / "snapshot")
            return tmp_path / "snapshot"

    pytest.importorskip("hf_xet")
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
    stand_in = Hub()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", stand_in.download)
    return stand_in


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_download_that_fills_the_disk_says_so(hub, tmp_path, capsys, name):
    hub.failing_on = name
    assert main([*training("someone/model", tmp_path), "--device", "cpu"]) == 1
    assert "No space left" in error_in(capsys)


def test_a_download_avoids_xet_and_leaves_no_setting_changed(hub):
    Translator.load("someone/model", device="cpu")
    assert hub.used_xet and not any(hub.used_xet)
    assert is_xet_available()
    assert "HF_HUB_DISABLE_XET" not in os.environ


@pytest.mark.parametrize("offloads", [True, False])
def test_from_pretrained_avoids_xet_too(hub, scratch, offloads):
    class Model:
        @staticmethod
        def from_pretrained(name):
            folder = hub.download(name, allow_patterns=["*"])
            return hf.AutoModelForSeq2SeqLM.from_pretrained(folder)

    scrimp.from_pretrained(Model, "someone/model", offload=scratch if offloads else None)
    assert hub.used_xet == [False]
    assert is_xet_available()


def test_the_user_may_ask_for_xet(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    Translator.load("someone/model", device="cpu")
    assert all(hub.used_xet)


def test_downloads_may_overlap(hub):
    first, second = plain_downloads(), plain_downloads()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not is_xet_available()
    assert is_xet_available()


def test_only_the_shards_of_the_index_count(hub, tmp_path):
    hub.folder = shutil.copytree(hub.folder, tmp_path / "sharded")
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(hub.folder)
    (hub.folder / "model.safetensors").rename(tmp_path / "whole")
    model.save_pretrained(hub.folder, max_shard_size="50KB")
    shard = min(hub.folder.glob("model-*"))
    (hub.folder / "model-00009-of-00009.safetensors").write_text("of an earlier save")
    for name in hub.folder, "someone/model":
        assert Translator.load(name, device="cpu").directions == [("en", "fr")]
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        Translator.load(hub.folder, device="cpu")
