"""`TrainStep.save` and `load`, and `scrimp.from_pretrained`."""

import copy
import errno
import inspect
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.memory.storage._scratch_file import ScratchFile, extent_of
from scrimp.train_step.offloading import _offloader
from tests.support import ROOT, on_ranks
from tests.train_step.hugging_face import LLAMA, SMALL, build, hf, uneven_batch
from tests.train_step.placements import adamw, offload_as, values_of
from tests.train_step.plain import Tagger, classing_loss, conv_net, tagged, tagging_loss


def step_of(model, folder=None, loss=None, make=adamw, **options):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return scrimp.TrainStep(model, make(weights), "90%", loss, 1.0, offload=folder, **options)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("offloads", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("name", ["t5", "gpt2"])
@pytest.mark.slow
def test_3_updates_and_4_more_after_a_load_equal_7(
    device, monkeypatch, tmp_path, scratch, name, offloads
):
    offload_as(monkeypatch, device, chunks=2, host=name == "t5")
    batches = [uneven_batch() for _ in range(7)]
    model, other = (build(name, dropout=0.1).to(device) for _ in range(2))
    first = step_of(model, scratch if offloads[0] else None, seed=5)
    for batch in batches[:3]:
        first(batch)
    first.save(tmp_path / "saved")
    alone = type(model).from_pretrained(tmp_path / "saved")
    assert alone.lm_head.weight is alone.get_input_embeddings().weight
    assert_close(values_of(alone), values_of(model), rtol=0, atol=0)

    second = step_of(other, scratch if offloads[1] else None)
    second.load(tmp_path / "saved")
    close = {"rtol": 0, "atol": 0} if len(set(offloads)) == 1 else {"rtol": 1e-3, "atol": 1e-4}
    assert_close(*([step(batch) for batch in batches[3:]] for step in (first, second)), **close)
    assert_close(values_of(other), values_of(model), **close)
    assert second.updates == 7 and other.lm_head.weight is other.get_input_embeddings().weight


@pytest.mark.parametrize("make", [adamw, torch.optim.Adafactor])
def test_a_plain_module_goes_on_with_its_buffers_rate_and_draws(
    monkeypatch, tmp_path, scratch, make
):
    def update(step):
        x = torch.randn(6, 3, 8, 8) * (random.random() + np.random.rand())
        return step((x, torch.randint(4, (6,))))

    offload_as(monkeypatch)
    models, optimizers = [conv_net().to(memory_format=torch.channels_last) for _ in range(2)], []
    first, second = (
        step_of(m, scratch, classing_loss, lambda w: optimizers.append(make(w)) or optimizers[-1])
        for m in models
    )
    update(first)
    optimizers[0].param_groups[0]["lr"] = np.float64(0.5) / 100
    first.save(tmp_path / "saved")
    expected = [update(first), update(first)]
    second.load(tmp_path / "saved")
    assert [update(second), update(second)] == expected
    assert_close(*map(values_of, models), rtol=0, atol=0)


def test_bf16_weights_are_saved_as_bf16_and_go_on_from_their_masters(
    monkeypatch, tmp_path, scratch
):
    offload_as(monkeypatch)
    models, batch = [build("llama").bfloat16() for _ in range(3)], uneven_batch()
    first, second = (step_of(model, scratch) for model in models[:2])
    first(batch)
    first.save(tmp_path)
    second.load(tmp_path)
    assert [first(batch) for _ in range(3)] == [second(batch) for _ in range(3)]
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    third = step_of(models[2])
    for step in first, third:
        step.load(tmp_path)
    expected = [first(batch) for _ in range(3)]
    assert [third(batch) for _ in range(3)] == pytest.approx(expected, rel=2e-3)


def test_lora_saves_its_adapter_for_peft(monkeypatch, tmp_path, scratch):
    peft = pytest.importorskip("peft")
    offload_as(monkeypatch)
    base, batch = build("llama"), uneven_batch()
    models = [peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2)) for _ in range(2)]
    first, second = (step_of(model, scratch) for model in models)
    first(batch)
    first.save(tmp_path)
    alone = peft.PeftModel.from_pretrained(base, tmp_path)
    assert alone(**batch).loss.item() == pytest.approx(first.evaluate(batch), rel=1e-5)
    second.load(tmp_path)
    assert [first(batch), first(batch)] == [second(batch), second(batch)]


@pytest.mark.slow
@pytest.mark.parametrize("failing", range(8))
def test_a_full_disk_leaves_the_last_save_as_it_was(monkeypatch, tmp_path, scratch, failing):
    def fsync(handle, calls=iter(range(99))):  # noqa: B008
        if not Path(f"/proc/self/fd/{handle}").is_dir() and next(calls) == failing % 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    offload_as(monkeypatch)
    step, batch = step_of(build("gpt2"), scratch if failing < 4 else None), uneven_batch()
    step(batch)
    step.save(tmp_path / "saved")
    before, expected = files_in(tmp_path / "saved"), step(batch)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(scrimp.ScrimpError, match="No space left"):
        step.save(tmp_path / "saved")
    assert files_in(tmp_path / "saved") == before
    step.load(tmp_path / "saved")
    assert step(batch) == expected


def test_an_update_that_stops_half_way_is_never_saved(monkeypatch, tmp_path, scratch):
    def write(file, offset, source, real=ScratchFile.write):
        if any(frame.function == "_before" for frame in inspect.stack(0)):  # in the step
            raise KeyboardInterrupt
        real(file, offset, source)

    offload_as(monkeypatch)
    step, batch = step_of(Tagger(), scratch, tagging_loss), tagged()
    step(batch)
    step.save(tmp_path / "saved")
    expected = step(batch)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ScratchFile, "write", write)
        step(batch)
    for refused in lambda: step.save(tmp_path / "saved"), lambda: step(batch):
        with pytest.raises(scrimp.ScrimpError, match="stopped half way"):
            refused()
    step.load(tmp_path / "saved")
    assert step(batch) == expected
    step.save(tmp_path / "saved")
    assert len(files_in(tmp_path / "saved")) == 2


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-600] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("weights", "model.safetensors is damaged"),
        ("state", r"state-\w+.safetensors is damaged"),
        ("no state", "is missing"),
        ("no folder", "There is no"),
        ("foreign", "not written by TrainStep.save"),
        ("dtype", "does not match the model"),
        ("optimizer", "AdamW where this one has SGD"),
        ("order", "another list of weights"),
    ],
)
def test_a_save_that_does_not_fit_is_refused_before_anything_changes(tmp_path, fault, message):
    step, model, folder = step_of(build("gpt2")), build("gpt2"), tmp_path / "saved"
    step(uneven_batch())
    step.save(folder)
    (state,) = folder.glob("*/*.safetensors")
    {
        "weights": lambda: flip_a_byte(folder / "model.safetensors"),
        "state": lambda: flip_a_byte(state),
        "no state": state.unlink,
        "no folder": lambda: shutil.rmtree(folder),
        "foreign": lambda: model.save_pretrained(folder),
        "dtype": model.double,
    }.get(fault, bool)()
    make = {"optimizer": torch.optim.SGD, "order": lambda w: adamw(w[::-1])}.get(fault, adamw)
    before = copy.deepcopy(values_of(model))
    with pytest.raises(scrimp.InputError, match=message):
        step_of(model, make=make).load(folder)
    assert_close(values_of(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["transformers", "lora", "torch", "config alone"])
def test_a_save_with_the_same_shapes_and_another_head_count_is_refused(tmp_path, kind):
    def step(heads, dropout=0.0):
        if kind == "torch":
            return step_of(nn.MultiheadAttention(16, heads, dropout), loss=tagging_loss)
        shape = (
            {"n_head": 2, "layer_norm_epsilon": 1.0 * heads}
            if "config" in kind
            else {"n_head": heads}
        )
        config = hf.GPT2Config(**SMALL, **shape, n_embd=16, n_layer=1, resid_pdrop=dropout)
        model = hf.GPT2LMHeadModel(config)
        if kind == "lora":
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))
        return step_of(model)

    step(2).save(tmp_path)
    with pytest.raises(scrimp.InputError, match=r"another model: its \S+ is [\d.]+, and"):
        step(4).load(tmp_path)
    step(2, dropout=0.3).load(tmp_path)


def save_on_ranks(folder):
    rank = torch.distributed.get_rank()
    with pytest.MonkeyPatch.context() as patch:
        offload_as(patch, kinds=("optimizer",))
        models = (Tagger(dropout=0.5) for _ in range(2))
        wrap = nn.parallel.DistributedDataParallel
        first, second = (step_of(wrap(model), folder, tagging_loss) for model in models)
        torch.manual_seed(rank)
        first(tagged())
        first.save(Path(folder) / "saved")
        expected = [first(tagged()) for _ in range(2)]
        second.load(Path(folder) / "saved")
        return expected, [second(tagged()) for _ in range(2)], list(second.plan.offloaded)


@pytest.mark.slow
def test_each_rank_goes_on_with_its_own_draws(scratch):
    for expected, found, offloaded in on_ranks(2, __name__, "save_on_ranks", scratch):
        assert (found, offloaded) == (expected, ["optimizer"])


@pytest.mark.parametrize("version", ["step-v1", "step-v2"])
def test_every_format_still_loads(version):
    folder = ROOT / "tests/saved" / version
    step = step_of(Tagger(), loss=tagging_loss)
    step.load(folder)
    expected = json.loads((folder / "expected.json").read_text())
    assert [step(tagged()) for _ in range(3)] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("offloads", [True, False])
def test_a_save_over_the_first_format_replaces_it_and_goes_on_exactly(
    monkeypatch, tmp_path, scratch, offloads
):
    offload_as(monkeypatch)
    folder = shutil.copytree(ROOT / "tests/saved/step-v1", tmp_path / "saved")
    first, second = (step_of(Tagger(), scratch if offloads else None, tagging_loss) for _ in "12")
    first.load(folder)
    first.save(folder)
    assert [path.suffix for path in files_in(folder / "training_state")] == [".safetensors"]
    expected = [first(tagged()) for _ in range(3)]
    second.load(folder)
    assert [second(tagged()) for _ in range(3)] == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["whole", "shards", "bin", "experts"])
@pytest.mark.slow
def test_from_pretrained_gives_what_transformers_does(
    device, monkeypatch, tmp_path, scratch, form, dtype
):
    offload_as(monkeypatch, device)
    source = build("t5")
    if form == "experts":
        source = hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, **LLAMA, num_local_experts=2))
    source.bfloat16().save_pretrained(tmp_path, max_shard_size=4000 if form == "shards" else "1GB")
    if form == "bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    kind, saved = type(source), files_in(tmp_path)
    model = scrimp.from_pretrained(kind, tmp_path, offload=scratch, dtype=dtype, device_map=device)
    plain = kind.from_pretrained(tmp_path, dtype=dtype)
    assert_close(values_of(model), values_of(plain), rtol=0, atol=0)
    assert len(list(model.parameters())) == len(list(plain.parameters()))
    large = _offloader.offloadable(model)
    assert all(w.is_cpu and not w.untyped_storage().resizable() for w in large)
    assert any(extent_of(w.data) for w in large) == (dtype == torch.float32 or form == "experts")

    if form == "experts" and device.type == "cuda":  # the stand-in lacks the default's kernels
        model.set_experts_implementation("eager")
    step, batch = step_of(model, scratch), uneven_batch()
    losses = [step(batch), step(batch)]
    assert losses[1] < losses[0] == pytest.approx(plain(**batch).loss.item(), rel=0.02)
    assert files_in(tmp_path) == saved


def test_from_pretrained_never_unpickles(tmp_path, scratch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (model := build("gpt2")).config.save_pretrained(tmp_path)
    torch.save({"lm_head.weight": Trap()}, tmp_path / "pytorch_model.bin")
    for options in {}, {"weights_only": False}:
        with pytest.raises(Exception, match=r"[Ww]eights.only"):
            scrimp.from_pretrained(type(model), tmp_path, offload=scratch, **options)
    assert not (tmp_path / "sprung").exists()
