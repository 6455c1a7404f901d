"""Whole runs in this process: what they write, how they stop, and how they resume."""

import errno
import math
import os
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import scrimp
from scrimp.backends.native._trainer import NativeTrainer
from scrimp.data._batches import Batches
from scrimp.memory._devices import Device
from scrimp.memory._workspace import Workspace
from scrimp.runs import _saving
from scrimp.runs._folder import RunFolder
from scrimp.settings._saved import read_run
from scrimp.tasks.translation.training._validation import Validation
from scrimp.text._vocabulary import Vocabulary
from tests.support import events, last_checkpoint, toy_config, write_pairs
from tests.translation.outcomes import Killed, outcome, train_until


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(scrimp.train(toy_config(tmp_path_factory.mktemp("unbroken"))).folder)


def test_the_folder_and_the_log(tmp_path):
    result = scrimp.train(toy_config(tmp_path, steps=None, epochs=1))
    names = {
        "config.toml",
        "vocab.model",
        "model.safetensors",
        "log.jsonl",
        "checkpoints",
        "corpus",
        "report.html",
    }
    assert {path.name for path in result.folder.iterdir()} == names
    updates = events(result.folder)
    assert [update["step"] for update in updates] == list(range(1, result.steps + 1))
    assert sum(update["target_tokens"] for update in updates) == 20 * (2 + 3 + 4 + 5 + 6 + 7)
    assert all(update["seconds"] > 0 and update["peak_bytes"] > 0 for update in updates)
    assert result.stopped_by == "epochs"


@pytest.mark.parametrize(
    ("step", "kind"), [(1, "update"), (7, "update"), (10, "update"), (10, "validation")]
)
def test_a_killed_run_resumes_bit_for_bit(tmp_path, unbroken, step, kind):
    config = toy_config(tmp_path)
    train_until(config, step, kind)
    assert outcome(scrimp.train(config).folder) == unbroken


@pytest.mark.parametrize("arch", ["lstm", "gru"])
@pytest.mark.slow
def test_a_recurrent_model_learns_resumes_and_translates(tmp_path, arch):
    config = toy_config(tmp_path, arch=arch, steps=150, lr=0.03, valid_every=150, save_every=50)
    whole = scrimp.train(replace(config, out=tmp_path / "whole")).folder
    train_until(config, 110)
    assert outcome(scrimp.train(config).folder) == outcome(whole)
    pairs = zip(*(path.read_text().splitlines()[:24] for path in config.train), strict=True)
    translator = scrimp.Translator.load(whole)
    assert sum(translator.translate([source]) == [target] for source, target in pairs) >= 12


def test_a_kill_between_the_checkpoint_and_the_model(tmp_path, unbroken, monkeypatch):
    config = toy_config(tmp_path)

    def killed_at_the_best(path, arrays, metadata, ranks):
        if metadata.get("step") == best:
            raise Killed
        real(path, arrays, metadata, ranks)

    real, best = _saving.save, scrimp.train(replace(config, out=tmp_path / "x")).best["step"]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(_saving, "save", killed_at_the_best)
        scrimp.train(config)
    assert outcome(scrimp.train(config).folder) == unbroken


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_current_update(tmp_path, unbroken, number):
    config, before = toy_config(tmp_path), signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        scrimp.train(config, on_event=lambda e: e["step"] == 10 and signal.raise_signal(number))
    assert last_checkpoint(config.out).name == "step-00000010.safetensors"
    assert signal.getsignal(number) == before
    assert outcome(scrimp.train(config).folder) == unbroken


def test_a_finished_run_can_be_made_longer_with_another_budget(tmp_path, unbroken):
    scrimp.train(toy_config(tmp_path, steps=15))
    assert outcome(scrimp.train(toy_config(tmp_path, memory="90%")).folder) == unbroken


@pytest.mark.parametrize("where", ["cut", 40, 300, -5])
def test_a_damaged_checkpoint_is_skipped_with_a_warning(tmp_path, unbroken, caplog, where):
    config = toy_config(tmp_path)
    train_until(config, 14)
    path = last_checkpoint(config.out)
    data = bytearray(path.read_bytes())
    if where == "cut":
        del data[len(data) // 2 :]
    else:
        data[where] ^= 1
    path.write_bytes(data)
    assert outcome(scrimp.train(config).folder) == unbroken
    assert f"{path} is damaged" in caplog.text


def test_a_model_with_no_checkpoint_left_is_not_overwritten(tmp_path):
    config = toy_config(tmp_path, steps=2)
    last_checkpoint(scrimp.train(config).folder).write_bytes(b"")
    with pytest.raises(scrimp.InputError, match="no whole checkpoint"):
        scrimp.train(config)


def test_a_full_disk_is_one_error_and_loses_nothing(tmp_path, unbroken, monkeypatch):
    def full(handle):
        if os.fstat(handle).st_size > 50_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config = toy_config(tmp_path)
    train_until(config, 4)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(scrimp.ScrimpError, match="No space left"):
            scrimp.train(config)
    assert not list(config.out.rglob(".*"))
    assert outcome(scrimp.train(config).folder) == unbroken


def test_changed_settings_and_changed_data_are_refused_by_name(tmp_path):
    config = toy_config(tmp_path, steps=2)
    scrimp.train(config)
    with pytest.raises(scrimp.InputError, match=r"--dropout was 0\.1 and is now 0\.2; --seed"):
        scrimp.train(replace(config, dropout=0.2, seed=5))
    config.train[1].write_text(config.train[1].read_text().replace("A", "B"))
    with pytest.raises(scrimp.InputError, match=r"train\.fr changed"):
        scrimp.train(config)


def test_tiny_has_its_own_defaults_but_a_run_with_the_usual_ones_resumes(tmp_path):
    config = toy_config(tmp_path, preset="tiny", steps=1)
    assert read_run(RunFolder(scrimp.train(config).folder)).config.dropout == 0.15
    config = replace(config, out=tmp_path / "earlier")
    scrimp.train(replace(config, dropout=0.1, weight_decay=0.01))
    assert read_run(RunFolder(scrimp.train(replace(config, steps=2)).folder)).config.dropout == 0.1


def test_a_folder_in_use_is_refused(tmp_path):
    config = toy_config(tmp_path)
    with RunFolder(config.out).claimed(), pytest.raises(scrimp.InputError, match="Another run"):
        scrimp.train(config)


@pytest.mark.parametrize("name", ["config.toml", "model.safetensors", "log.jsonl", "checkpoints"])
def test_someone_elses_files_are_never_touched(tmp_path, name):
    config = toy_config(tmp_path, steps=1, out=tmp_path)
    (tmp_path / name).write_text("mine = 1")
    with pytest.raises(scrimp.InputError, match=name):
        scrimp.train(config)
    (tmp_path / name).rename(tmp_path / "notes.tmp")
    scrimp.train(config)
    assert (tmp_path / "notes.tmp").read_text() == "mine = 1"


def test_patience_stops_the_run_and_the_best_weights_are_kept(tmp_path, monkeypatch):
    bleu = iter([10, 30, 20, 30, 99])
    monkeypatch.setattr(Validation, "run", lambda *_: {"loss": 1.0, "bleu": next(bleu)})
    config = toy_config(tmp_path, steps=100, patience=2, save_every=100)
    train_until(config, 11)
    best = load_file(last_checkpoint(config.out))
    train_until(config, 17)
    result = scrimp.train(config)
    assert (result.stopped_by, result.steps, result.best["step"]) == ("patience", 20, 10)
    for name, weight in load_file(config.out / "model.safetensors").items():
        assert torch.equal(weight, best[f"weights/{name}"])


def test_minutes_stop_a_run_that_has_nothing_to_validate_on(tmp_path):
    result = scrimp.train(toy_config(tmp_path, steps=None, minutes=1e-9, valid=()))
    assert (result.stopped_by, result.steps, result.best) == ("minutes", 1, None)
    assert (result.folder / "model.safetensors").exists()


def test_non_finite_gradients_are_skipped_and_then_stop_the_run(tmp_path, monkeypatch, caplog):
    def poisoned(backend, tasks, step):
        loss = real(backend, tasks, step)
        if step == 2 or step >= 5:
            backend.model.weights.grads[0] = math.nan
        return loss

    real, config = NativeTrainer.compute_gradients, toy_config(tmp_path)
    monkeypatch.setattr(NativeTrainer, "compute_gradients", poisoned)
    with pytest.raises(scrimp.ScrimpError, match="5 gradients in a row"):
        scrimp.train(config)
    assert [e["step"] for e in events(config.out) if e["skipped"]] == [2, 5, 6, 7, 8, 9]
    assert all(t.isfinite().all() for t in load_file(last_checkpoint(config.out)).values())
    assert "6 skipped so far" in caplog.text


def test_a_failed_allocation_retries_in_smaller_micro_batches(tmp_path, monkeypatch, caplog):
    def stingy(space, nbytes):
        return real(space, nbytes if nbytes < 3 * 2**20 else 2**60)

    config = toy_config(tmp_path, steps=3, batch_tokens=2000, valid=())
    config = replace(config, train=write_pairs(tmp_path, "train", [20] * 300))
    scrimp.train(config)
    real = Workspace._allocate
    monkeypatch.setattr(Workspace, "_allocate", stingy)
    retried = scrimp.train(replace(config, out=tmp_path / "retried")).folder
    assert "smaller micro-batches" in caplog.text
    weights = (load_file(run / "model.safetensors") for run in (retried, config.out))
    assert_close(*weights, rtol=0, atol=1e-4)


def test_a_given_vocabulary_is_used(tmp_path, trained):
    result = scrimp.train(toy_config(tmp_path, steps=1, vocab=trained / "vocab.model"))
    assert (result.folder / "vocab.model").read_bytes() == (trained / "vocab.model").read_bytes()


def test_fifty_lines_get_the_largest_vocabulary_that_they_allow_and_a_note(tmp_path, caplog):
    files = write_pairs(tmp_path, "few", [4] * 50)
    with caplog.at_level("INFO", "scrimp"):
        run = scrimp.train(
            toy_config(tmp_path, steps=1, tokens="bpe", train=files, valid=())
        ).folder
    vocabulary = Vocabulary((run / "vocab.model").read_bytes(), "bpe")
    assert f"allows {len(vocabulary)} subwords of --vocab-size 8,000" in caplog.text
    assert {len(vocabulary.encode(word)) for word in files[0].read_text().split()} == {1}


def test_a_resume_reads_no_batch_that_it_has_had(tmp_path, monkeypatch):
    scrimp.train(toy_config(tmp_path, steps=7))
    real, read = Batches.for_update, []
    monkeypatch.setattr(Batches, "for_update", lambda self, n: read.append(n) or real(self, n))
    scrimp.train(toy_config(tmp_path, steps=9))
    assert read[:2] == [8, 9]


def test_unequal_sides_are_refused_before_anything_is_written(tmp_path):
    config = toy_config(tmp_path)
    config.train[1].write_text(config.train[1].read_text() + "ONE MORE\n")
    with pytest.raises(scrimp.InputError, match=r"train\.en has 120 lines but .*train\.fr has 121"):
        scrimp.train(config)
    assert not config.out.exists()


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(scrimp.BudgetTooSmall, match="--memory"):
        scrimp.train(toy_config(tmp_path, memory="10MiB"))
    assert not (tmp_path / "run").exists()


def test_a_flag_that_equals_its_default_still_contradicts_the_parent(tmp_path):
    parent = toy_config(tmp_path, arch="lstm", ffn=None, heads=None, steps=1)
    scrimp.train(parent)
    child = scrimp.TrainConfig(train=parent.train, init=parent.out, out=tmp_path / "child", steps=1)
    with pytest.raises(scrimp.InputError, match="--arch is transformer"):
        scrimp.train(replace(child, arch="transformer"))
    assert scrimp.train(child).steps == 1


@pytest.mark.parametrize("precision", ["auto", "bf16"])
@pytest.mark.parametrize("is_fast", [False, True])
def test_bf16_gets_a_warning_where_it_is_slow(tmp_path, monkeypatch, caplog, precision, is_fast):
    monkeypatch.setattr(Device, "has_fast_bf16", lambda self: is_fast)
    scrimp.train(toy_config(tmp_path, precision=precision, steps=1))
    assert ("no bf16 instructions" in caplog.text) == (precision == "bf16" and not is_fast)
