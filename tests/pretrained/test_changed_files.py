"""A file of weights that changes while it is in use gives the same result, or a clear error."""

import gc
import os
import shutil
import subprocess
import sys
from functools import partial

import psutil
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import scrimp
from scrimp import InputError, ScrimpError, Translator
from scrimp.backends.huggingface import _inference, _planning, _searching
from scrimp.checkpoint._tensor_file import TensorReader
from scrimp.cli import main
from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store
from scrimp.train_step.saving._pretrained import _Loader
from tests.pretrained.folders import LINES, write_text
from tests.pretrained.reference import config_for
from tests.support import MIB

WIDE = {"dim": 256, "ffn": 256, "layers": 1}
CHANGED = r"(model\S*\.safetensors|pytorch_model\.bin) was changed while"


def other_bytes(path):
    """The same header, and so the same size, with other weights."""
    contents = path.read_bytes()
    middle = len(contents) // 8 * 4
    return contents[:middle] + bytes(len(contents) - middle)


def overwrite(path):
    path.write_bytes(other_bytes(path))


def overwrite_and_keep_the_time(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 100)


def rename_over(path):
    new = path.with_name("new")
    new.write_bytes(other_bytes(path))
    new.replace(path)


def move_away_and_write_anew(path):
    path.write_bytes(other_bytes(path.rename(path.with_name("old"))))


HARMFUL = [overwrite, overwrite_and_keep_the_time, truncate]
HARMLESS = [
    rename_over,
    move_away_and_write_anew,
    os.unlink,
    partial(os.chmod, mode=0o400),
    lambda path: os.link(path, path.with_name("backup")),
]


@pytest.fixture
def weights(built, tmp_path):
    """The file of a model whose matrices are large enough to stay in it."""
    return shutil.copytree(built("marian", **WIDE), tmp_path / "model") / "model.safetensors"


def stream(monkeypatch, device="cpu"):
    """Leave no room for weights."""
    room = _searching._with_overhead(8 * MIB, get_device(device))
    monkeypatch.setattr(_inference.PretrainedInference, "_room", lambda *_: (room, 0))
    monkeypatch.setattr(_inference.PackedModel, "room_in", lambda *_: 0)


def after_each_call(monkeypatch, owner, name, action):
    function = getattr(owner, name)

    def followed(*args, **kwargs):
        result = function(*args, **kwargs)
        action()
        return result

    monkeypatch.setattr(owner, name, followed)


def translated(translator):
    return translator.n_best(LINES[:1], 1, beam=1, raw=True)


def assert_is_the_clear_error(operation):
    with pytest.raises(ScrimpError, match=CHANGED) as raised:
        operation()
    assert not isinstance(raised.value, InputError)


@pytest.mark.parametrize("change", HARMFUL)
def test_streaming_from_a_changed_file_is_an_error(weights, monkeypatch, device, change):
    stream(monkeypatch, device)
    translator = Translator.load(weights.parent, device=str(device))
    translated(translator)
    change(weights)
    for _ in range(2):
        assert_is_the_clear_error(lambda: translated(translator))


@pytest.mark.parametrize("change", HARMLESS)
def test_a_file_that_keeps_its_bytes_is_still_streamed(weights, monkeypatch, change):
    stream(monkeypatch)
    translator = Translator.load(weights.parent, device="cpu")
    expected = translated(translator)
    change(weights)
    assert translated(translator) == expected
    assert translator._backend.memory().offloads


@pytest.mark.parametrize("has_disk", [True, False])
def test_a_model_in_memory_needs_its_file_only_to_stream_again(weights, monkeypatch, has_disk):
    if not has_disk:
        monkeypatch.setattr("scrimp.memory.storage._places.is_in_ram", lambda _: True)
    translator = Translator.load(weights.parent, device="cpu")
    expected = translated(translator)
    overwrite(weights)
    assert translated(translator) == expected
    assert translated(Translator.load(weights.parent, device="cpu")) != expected
    stream(monkeypatch)
    assert_is_the_clear_error(lambda: translated(translator))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_no_tensor_in_memory_is_left_in_the_file(built, tmp_path, name):
    # With a real model's vocabulary, the head's bias is as large as a weight that is streamed.
    folder = shutil.copytree(built("marian", vocab_size=70_000), tmp_path / "model")
    if name == "pytorch_model.bin":
        torch.save(hf.AutoModelForSeq2SeqLM.from_pretrained(folder).state_dict(), folder / name)
        (folder / "model.safetensors").unlink()
    translator = Translator.load(folder, device="cpu")
    expected = translated(translator)
    (folder / name).write_bytes(bytes((folder / name).stat().st_size))
    assert translated(translator) == expected


@pytest.mark.parametrize("command", ["translate", "score"])
def test_a_command_exits_with_1_and_writes_nothing(weights, tmp_path, monkeypatch, capsys, command):
    stream(monkeypatch)
    after_each_call(monkeypatch, Translator, "__init__", lambda: overwrite(weights))
    source, target = map(str, write_text(tmp_path, 2))
    flags = {
        "translate": ["--input", source, "--output", str(tmp_path / "out")],
        "score": ["--test", source, target],
    }
    assert main([command, str(weights.parent), *flags[command], "--device", "cpu"]) == 1
    assert "was changed while" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", [overwrite, truncate])
@pytest.mark.parametrize("moment", [(_Loader, "_loaded"), (_planning, "loaded")])
def test_a_run_does_not_start_from_a_changing_file(weights, tmp_path, monkeypatch, moment, change):
    after_each_call(monkeypatch, *moment, lambda: change(weights))
    config = config_for(weights.parent, tmp_path)
    assert_is_the_clear_error(lambda: scrimp.train(config))
    assert not (config.out / "model.safetensors").exists()


@pytest.mark.parametrize("use", ["update", "evaluate", "generate", "save", "write and update"])
@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_step_notices_a_change_since_from_pretrained(weights, tmp_path, scratch, change, use):
    model = scrimp.from_pretrained(hf.AutoModelForSeq2SeqLM, weights.parent, offload=scratch)
    if use == "write and update":
        model.lm_head.weight.data[5] = 0
    change(weights)
    ids = torch.randint(3, 50, (2, 6))

    def work():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = scrimp.TrainStep(model, optimizer, "90%", offload=scratch)
        if use == "save":
            step.save(tmp_path / "saved")
        elif use == "generate":
            step.generate(input_ids=ids, max_new_tokens=2)
        elif use == "evaluate":
            step.evaluate({"input_ids": ids, "labels": ids})
        else:
            step({"input_ids": ids, "labels": ids})

    assert_is_the_clear_error(work)


def test_a_shard_is_watched_before_its_turn_to_load(built, tmp_path, scratch, monkeypatch):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(built("marian", **WIDE))
    model.half().save_pretrained(tmp_path, max_shard_size="500KB")
    waiting = sorted(tmp_path.glob("*.safetensors"))[-2:-1]
    after_each_call(monkeypatch, _Loader, "_loaded", lambda: waiting and overwrite(waiting.pop()))
    options = {"offload": scratch, "dtype": torch.float32}
    assert_is_the_clear_error(lambda: scrimp.from_pretrained(type(model), tmp_path, **options))


def test_experts_are_not_joined_from_a_file_that_was_cut(tmp_path, scratch, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 50}
    config = hf.MixtralConfig(**sizes, num_hidden_layers=1, num_local_experts=2)
    hf.MixtralForCausalLM(config).save_pretrained(tmp_path)
    call = _Loader._call

    def cutting(loader, function, *args):
        if function is torch.stack:
            truncate(tmp_path / "model.safetensors")
        return call(loader, function, *args)

    monkeypatch.setattr(_Loader, "_call", cutting)
    load = partial(scrimp.from_pretrained, hf.MixtralForCausalLM, tmp_path, offload=scratch)
    assert_is_the_clear_error(load)


def test_any_view_of_a_mapped_tensor_is_read_from_its_file(tmp_path):
    values = torch.arange(60_000.0).view(200, 300)
    torch.save({"first": torch.ones(7), "values": values}, path := tmp_path / "pytorch_model.bin")
    mapped = torch.load(path, mmap=True, weights_only=True)["values"]
    views = [
        lambda t: t,
        lambda t: t[3, 4],
        lambda t: t[150:],
        lambda t: t.T,
        lambda t: t[5::7, 290:],
        lambda t: t[-1].expand(3, -1),
    ]
    store = Store(get_device("cpu"), None)
    with store.checkpoints.including([mapped]):
        for view in views:
            assert_close(store.on_host(view(mapped)), view(values), rtol=0, atol=0)
        truncate(path)
        for view in views:
            assert_is_the_clear_error(partial(store.on_host, view(mapped)))


def test_the_file_is_closed_with_its_model(weights, scratch):
    def is_open():
        return str(weights) in [file.path for file in psutil.Process().open_files()]

    model = scrimp.from_pretrained(hf.AutoModelForSeq2SeqLM, weights.parent, offload=scratch)
    gc.collect()
    assert is_open()
    del model
    gc.collect()
    assert not is_open()


@pytest.mark.parametrize("change", [overwrite, truncate, rename_over])
def test_scrimps_own_model_is_never_loaded_from_two_files(trained, tmp_path, monkeypatch, change):
    run = shutil.copytree(trained, tmp_path / "run")
    lines = (trained.parent / "valid.en").read_text().splitlines()
    expected = Translator.load(run, device="cpu").translate(lines)
    waiting = [run / "model.safetensors"]
    after_each_call(monkeypatch, TensorReader, "fill", lambda: waiting and change(waiting.pop()))
    if change is rename_over:  # as training does when it saves
        assert Translator.load(run, device="cpu").translate(lines) == expected
    else:
        assert_is_the_clear_error(lambda: Translator.load(run, device="cpu"))


@pytest.mark.slow
def test_copying_over_the_model_of_a_running_command(built, tmp_path):
    sizes = {"dim": 512, "ffn": 2048, "layers": 2, "heads": 8}
    folder = shutil.copytree(built("marian", **sizes), tmp_path / "model")
    doubled = {name: 2 * t for name, t in load_file(folder / "model.safetensors").items()}
    save_file(doubled, tmp_path / "other")
    command = [sys.executable, "-m", "scrimp", "translate", folder, "--device", "cpu", "--memory"]
    refusal = subprocess.run([*command, "1MiB"], input="", capture_output=True, text=True).stderr
    least = refusal.split("needs at least ")[1].split("MiB")[0]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, f"{least}MiB"], text=True, **pipes) as child:
        print(LINES[0], file=child.stdin, flush=True)
        assert child.stdout.readline()
        shutil.copyfile(tmp_path / "other", folder / "model.safetensors")
        out, err = child.communicate(LINES[0], timeout=100)
    assert (child.returncode, out) == (1, "")
    assert "was changed while" in " ".join(err.split()) and "Traceback" not in err
