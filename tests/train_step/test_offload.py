"""`TrainStep(offload=)` against a plain loop, at every level of offload."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.memory.storage import _places
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.train_step._choosing import Cost, choose_streamed
from scrimp.train_step.offloading import _offloader, _products, _streamed_blocks, _streamed_calls
from scrimp.train_step.offloading._placement import KINDS, Item, placed
from tests.train_step.hugging_face import MODELS, build, uneven_batch
from tests.train_step.placements import adamw, offload_as, values_of
from tests.train_step.plain import (
    Tagger,
    classing_loss,
    conv_net,
    sgd,
    tagged,
    tagging_loss,
)


def own_loss(model, batch):
    return model(**batch).loss, 1


def assert_offloads_as_plain(model, loss, batches, folder, make=adamw, clip=0.01, **close):
    plain, close = copy.deepcopy(model), {"rtol": 1e-4, "atol": 1e-5} | close
    ours, theirs = (make([w for w in m.parameters() if w.requires_grad]) for m in (model, plain))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in (ours, theirs)]
    step = scrimp.TrainStep(model, ours, "90%", loss, clip, offload=folder)
    for batch in batches:
        plain.zero_grad()
        total, count = (loss or own_loss)(plain, batch)
        (total / count).backward()
        if clip:
            nn.utils.clip_grad_norm_(plain.parameters(), clip)
        theirs.step()
        assert step(batch) == pytest.approx((total / count).item(), rel=close["rtol"])
        for scheduler in schedulers:
            scheduler.step()
    assert_close(values_of(model), values_of(plain), **close)
    assert_close(*(o.state_dict()["state"] for o in (ours, theirs)), check_device=False, **close)
    return step, plain


LEVELS = {
    "everything": ({"chunks": 3}, {*KINDS, "activations"}),
    "through host memory": ({"chunks": 2, "host": True}, {*KINDS, "activations"}),
    "in micro-batches": ({"micro_batches": 3, "chunks": 2}, {*KINDS, "activations"}),
    "some gradients": ({"kept": 0.8}, {"gradients", "optimizer"}),
    "optimizer": ({"kinds": ("optimizer",)}, {"optimizer"}),
    "half the optimizer": ({"kinds": ("optimizer",), "kept": 0.5}, {"optimizer"}),
    "nothing": ({"kinds": (), "kept": 1}, set()),
}


@pytest.mark.parametrize("level", LEVELS)
def test_every_level_equals_the_plain_update(device, monkeypatch, scratch, level):
    settings, kinds = LEVELS[level]
    offload_as(monkeypatch, device, **settings)
    batches = [tagged(device=device) for _ in range(3)]
    model = Tagger().to(device)
    step, plain = assert_offloads_as_plain(model, tagging_loss, batches, scratch)
    assert set(step.plan.offloaded) == kinds
    assert step.plan.chunks == settings.get("chunks", 1)
    assert model.head.weight is model.table.weight
    total, count = tagging_loss(plain, batches[0])
    assert step.evaluate(batches[0]) == pytest.approx((total / count).item(), rel=1e-5)
    on_disk = bool(kinds) and not (settings.get("host") and device.type == "cuda")
    assert (bool(step.plan.written_bytes), scratch.exists()) == (on_disk, on_disk)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_hugging_face_models_train_and_generate_as_plain(device, monkeypatch, scratch, name):
    offload_as(monkeypatch, device, chunks=2)
    batches = [uneven_batch().to(device) for _ in range(2)]
    step, plain = assert_offloads_as_plain(build(name).to(device), None, batches, scratch, sgd, 1)
    assert (step.plan.chunks, step.plan.chunked_loss) == (2, MODELS[name][2])
    assert step.evaluate(batches[0]) == pytest.approx(plain(**batches[0]).loss.item(), rel=1e-5)
    if plain.can_generate():
        inputs = {"input_ids": batches[0]["input_ids"][:, :4], "max_new_tokens": 3}
        assert_close(step.generate(**inputs), plain.eval().generate(**inputs))


OPTIMIZERS = {
    "Adam": {"amsgrad": True, "eps": 1e-4},
    "AdamW": {"fused": True, "eps": 1e-4},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adafactor": {},
    "Adagrad": {"eps": 1e-4},
    "NAdam": {"eps": 1e-4},
    "RMSprop": {"centered": True, "eps": 1e-3},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_users_own_optimizer_takes_the_step(monkeypatch, scratch, name):
    def make(weights):
        return getattr(torch.optim, name)(weights, lr=0.01, **OPTIMIZERS[name])

    offload_as(monkeypatch)
    model = nn.Sequential(nn.Embedding(11, 40), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 11))
    assert_offloads_as_plain(model, tagging_loss, [tagged() for _ in range(3)], scratch, make, 1)


def test_an_optimizer_that_needs_all_the_weights_is_refused_by_name(scratch):
    model = Tagger()
    with pytest.raises(scrimp.InputError, match="cannot step LBFGS"):
        scrimp.TrainStep(
            model, torch.optim.LBFGS(model.parameters()), "90%", tagging_loss, offload=scratch
        )


def test_batch_norm_sees_the_whole_batch(monkeypatch, scratch):
    offload_as(monkeypatch, micro_batches=2, chunks=2)
    batches = [(torch.randn(6, 3, 8, 8), torch.randint(4, (6,))) for _ in range(2)]
    step, _ = assert_offloads_as_plain(conv_net(), classing_loss, batches, scratch, sgd)
    assert (step.plan.micro_batches, step.plan.chunks) == ((6,), 1)


def test_torchs_own_layers_are_streamed(monkeypatch, scratch):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rnn = nn.Embedding(11, 16), nn.LSTM(16, 16, batch_first=True)
            layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2)

        def forward(self, ids):
            return self.encoder(self.rnn(self.table(ids))[0]) @ self.table.weight.T

    offload_as(monkeypatch, chunks=2)
    step, plain = assert_offloads_as_plain(Mixed(), tagging_loss, [tagged()] * 2, scratch, sgd)
    total, count = tagging_loss(plain, batch := tagged())
    assert step.evaluate(batch) == pytest.approx((total / count).item(), rel=1e-5)


def test_blocks_that_mix_rows_are_not_chunked(monkeypatch, scratch):
    offload_as(monkeypatch, chunks=3)
    model = Tagger()
    for block in model.blocks:
        block.drop.forward = lambda x: x - x.mean(0)
    step, _ = assert_offloads_as_plain(model, tagging_loss, [tagged()], scratch)
    assert step.plan.chunks == 1


def test_lora_on_a_frozen_base_writes_no_gradient_of_the_base(monkeypatch, scratch):
    peft = pytest.importorskip("peft")
    offload_as(monkeypatch, chunks=2)
    monkeypatch.setattr(_offloader, "_SMALLEST", 100)
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, init_lora_weights=False))
    step, _ = assert_offloads_as_plain(model, None, [uneven_batch()] * 2, scratch, clip=1)
    assert set(step.plan.offloaded) == {"weights", "activations"}


def test_a_weights_hook_sees_its_whole_gradient(monkeypatch, scratch):
    offload_as(monkeypatch)
    model, seen, batch = Tagger(), [], tagged()
    plain = copy.deepcopy(model)
    for each in (model, plain):
        each.blocks[1].up.weight.register_hook(lambda grad: seen.append(grad.clone()))
    scrimp.TrainStep(model, sgd(model.parameters()), "90%", tagging_loss, offload=scratch)(batch)
    torch.div(*tagging_loss(plain, batch)).backward()
    assert_close(*seen)


@pytest.mark.slow
def test_dropout_with_a_seed_is_the_same_at_every_level(monkeypatch, scratch):
    found, batch, start = [], uneven_batch(), build("t5", dropout=0.2)
    for settings in {"kinds": ()}, {"chunks": 3}, {"micro_batches": 2, "chunks": 2}:
        offload_as(monkeypatch, **settings)
        model = copy.deepcopy(start)
        step = scrimp.TrainStep(model, sgd(model.parameters()), "90%", seed=3, offload=scratch)
        found.append(([step(batch), step(batch)], values_of(model)))
        assert step.plan.chunks == settings.get("chunks", 1)
    assert_close(found[1:], [found[0]] * 2, rtol=1e-4, atol=1e-5)


def test_a_blocks_weights_are_read_once_a_pass_however_many_chunks(monkeypatch, scratch):
    read = []
    for chunks in 1, 7:
        offload_as(monkeypatch, chunks=chunks)
        monkeypatch.setattr(_streamed_blocks, "_SMALLEST_INPUT", 2**30)
        model = Tagger()
        model.head.weight = nn.Parameter(model.table.weight.clone())
        step = scrimp.TrainStep(
            model, adamw(model.parameters()), "90%", tagging_loss, offload=scratch
        )
        step(tagged()), step(tagged())
        read.append(step.plan.read_bytes / step.plan.offloaded["weights"])
        # The gradients, the weights and two moments.
        assert step.plan.written_bytes == 4 * step.plan.offloaded["weights"]
    # Two passes, and the four tensors of the step.
    assert 5.5 < read[0] == read[1] <= 6


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [KINDS, ()])
def test_bf16_weights_take_steps_too_small_for_bf16(monkeypatch, scratch, kinds):
    def loss(model, x):
        return F.mse_loss(model(x).float(), 2 * x.float(), reduction="sum"), x.numel()

    offload_as(monkeypatch, kinds=kinds)
    exact = nn.Sequential(nn.Linear(16, 16, bias=False), nn.RMSNorm(16, eps=1e-6))
    nn.init.eye_(exact[0].weight)
    model, x = copy.deepcopy(exact).bfloat16(), torch.randn(8, 16).bfloat16()
    ours, theirs = (torch.optim.AdamW(each.parameters(), lr=2e-4) for each in (model, exact))
    step = scrimp.TrainStep(model, ours, "90%", loss, offload=scratch)
    for _ in range(200):
        step(x)
        theirs.zero_grad()
        torch.div(*loss(exact, x.float())).backward()
        theirs.step()
    assert model[1].weight.dtype == torch.bfloat16
    assert exact[1].weight.min() > 1.03
    assert_close(model[1].weight.float(), exact[1].weight, rtol=0, atol=2**-7)


def test_autocast_gives_the_plain_update(monkeypatch, scratch):
    def loss(model, batch):
        with torch.autocast("cpu"):
            return tagging_loss(model, batch)

    offload_as(monkeypatch)
    assert_offloads_as_plain(Tagger(), loss, [tagged()] * 2, scratch, sgd, 1, rtol=0.02, atol=0.01)


def test_a_folder_in_memory_is_refused(monkeypatch, scratch):
    monkeypatch.setattr(_places, "is_in_ram", lambda _: True)
    model = Tagger()
    with pytest.raises(scrimp.InputError, match="kept in RAM"):
        scrimp.TrainStep(model, sgd(model.parameters()), "90%", tagging_loss, offload=scratch)


def test_too_little_space_is_refused_before_the_first_write(monkeypatch, scratch):
    offload_as(monkeypatch)
    usage = shutil.disk_usage(Path.cwd())._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    model = Tagger()
    before = copy.deepcopy(values_of(model))
    step = scrimp.TrainStep(model, sgd(model.parameters()), "90%", tagging_loss, offload=scratch)
    with pytest.raises(scrimp.ScrimpError, match="of disk space in"):
        step(tagged())
    assert not scratch.exists()
    assert_close(values_of(model), before)


def test_two_runs_share_a_folder_and_leave_no_file(monkeypatch, scratch):
    offload_as(monkeypatch)
    first, plain = assert_offloads_as_plain(Tagger(), tagging_loss, [tagged()], scratch)
    assert_offloads_as_plain(Tagger(), tagging_loss, [tagged()], scratch)
    total, count = tagging_loss(plain, batch := tagged())
    assert first.evaluate(batch) == pytest.approx((total / count).item(), rel=1e-5)
    assert list(scratch.iterdir()) == []  # a file with no name cannot outlive its process


@given(
    st.lists(st.tuples(st.sampled_from(KINDS), st.integers(1, 50))),
    st.integers(-5, 400),
    st.integers(0, 100),
)
def test_a_placement_fits_and_offloads_in_order(sizes, spare, saved):
    items = [Item(kind, torch.zeros(()), nbytes) for kind, nbytes in sizes]
    placement = placed(items, spare, saved)
    total, away = saved + sum(nbytes for _, nbytes in sizes), placement.sizes()
    assert total - sum(away.values()) <= max(0, spare)
    assert bool(away) == (total > max(0, spare))
    for index, kind in enumerate(["activations", *KINDS]):
        later = sum(item.nbytes for item in items if item.kind in KINDS[index:])
        assert kind not in away or sum(away.get(each, 0) for each in KINDS[index:]) == later


@given(st.integers(1, 70), st.integers(0, 3000), st.booleans(), st.booleans())
def test_a_streamed_choice_fits_whenever_any_would(rows, room, splittable, chunkable):
    def measure(rows, chunks):
        return Cost(100 + 5 * rows + 40 * -(-rows // chunks))

    choice = choose_streamed(measure, 1, rows, room, splittable=splittable, chunkable=chunkable)
    assert choice.nbytes == measure(-(-rows // choice.micro_batches), choice.chunks).nbytes
    assert choice.nbytes <= room or measure(1 if splittable else rows, 1).nbytes > room
    assert (splittable or choice.micro_batches == 1) and (chunkable or choice.chunks == 1)


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
def test_the_plan_counts_the_weights_that_are_read_from_any_file(
    tmp_path, scratch, monkeypatch, saved_as
):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    hf.LlamaForCausalLM(config).to(saved_as).save_pretrained(tmp_path)
    model = scrimp.from_pretrained(
        hf.LlamaForCausalLM, tmp_path, offload=scratch, dtype=torch.float32
    )
    trained = model.requires_grad_(False).model.layers[0].input_layernorm.requires_grad_()
    offload_as(monkeypatch)
    optimizer = torch.optim.SGD(trained.parameters(), 0.1)
    step = scrimp.TrainStep(model, optimizer, "90%", offload=scratch)
    ids = torch.randint(256, (1, 4))
    for _ in range(2):
        step({"input_ids": ids, "labels": ids})
    assert step.plan.read_bytes > step.plan.offloaded["weights"] > 0


class WideBlock(nn.Module):
    """Its wide layer runs twice, and its result is changed in place."""

    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(8, 1200), nn.Linear(1200, 8)

    def forward(self, x):
        for _ in range(2):
            x = x + self.wide(self.narrow(x).tanh()).relu_()
        return x.sin()


def squares(model, batch):
    return model(batch["x"]).square().sum(), len(batch["x"])


@pytest.mark.parametrize("chunks", [1, 3])
def test_wide_products_are_read_back_while_the_disk_has_room(monkeypatch, scratch, chunks):
    offload_as(monkeypatch, chunks=chunks)
    monkeypatch.setattr(_products, "_SMALLEST", 1)
    wide_products = []

    def counted(x, weight, transposed, *others, real=_streamed_calls._times):
        wide_products.append(transposed and x.shape[1] == 1200)
        return real(x, weight, transposed, *others)

    monkeypatch.setattr(_streamed_calls, "_times", counted)
    batches = [{"x": torch.randn(6, 8)} for _ in range(2)]
    start = nn.Sequential(*(WideBlock() for _ in range(3)))
    found = []
    inputs = 3 * batches[0]["x"].nbytes
    for free in 2**30, inputs:  # the blocks' inputs come first
        monkeypatch.setattr(ScratchFile, "free_bytes", lambda _, free=free: free)
        monkeypatch.setattr(ScratchFile, "require_space", lambda *_: None)
        model = copy.deepcopy(start)
        step, _ = assert_offloads_as_plain(model, squares, batches, scratch)
        wide_products.clear()
        step(batches[0])
        found.append((sum(wide_products), step.plan, values_of(model)))
    (fewer, keeping, kept), (more, recomputing, recomputed) = found
    assert (fewer, more) == (6 * chunks, 12 * chunks)
    assert_close(kept, recomputed, rtol=0, atol=0)
    for figure in "disk_bytes", "read_bytes", "written_bytes":
        assert getattr(keeping, figure) - getattr(recomputing, figure) == 6 * batches[0]["x"].nbytes
