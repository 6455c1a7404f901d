"""The optimizer's step: master weights for half precision, and an update that is never torn."""

import copy
import signal

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import scrimp
from tests.train_step.hugging_face import build, uneven_batch
from tests.train_step.optimizers import Lion, doubling_loss, with_a_gain
from tests.train_step.placements import offload_as, values_of
from tests.train_step.plain import Tagger, force, tagged, tagging_loss


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, Lion])
def test_steps_too_small_for_half_precision_add_up(device, kind, dtype):
    exact = with_a_gain().to(device)
    model, x = copy.deepcopy(exact).to(dtype), torch.randn(8, 16, device=device).to(dtype)
    ours, theirs = (kind(each.parameters(), lr=4e-4) for each in (model, exact))
    seen = set()
    ours.register_step_post_hook(lambda *_: seen.add(model[1].weight.dtype))
    step = scrimp.TrainStep(model, ours, "90%", doubling_loss)
    for _ in range(40):
        step(x)
        theirs.zero_grad()
        torch.div(*doubling_loss(exact, x.float())).backward()
        theirs.step()
    gain = model[1].weight
    assert seen == {gain.dtype, gain.grad.dtype, gain.grad_dtype} == {dtype}
    assert exact[1].weight.min() > 1.012
    assert_close(ours.state[gain]["master_weight"], exact[1].weight, rtol=0, atol=2e-4)
    assert_close(gain, ours.state[gain]["master_weight"].to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["in memory", "offloaded", "in place"])
def test_many_micro_batches_are_summed_in_fp32(monkeypatch, scratch, way):
    """A bf16 sum of equal terms stops growing at 256 of them."""

    def loss(model, ids):
        return model(ids).float().sum(), len(ids)

    force(monkeypatch, 300)
    if way == "in memory":
        monkeypatch.setattr("scrimp.train_step.interception._in_place._SMALLEST", 2**30)
    if way == "offloaded":
        offload_as(monkeypatch, micro_batches=300)
    model = nn.Sequential(nn.Embedding(2, 4), nn.Linear(4, 4)).bfloat16()
    plain, ids = copy.deepcopy(model).float(), torch.zeros(300, dtype=torch.long)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    folder = scratch if way == "offloaded" else None
    scrimp.TrainStep(model, optimizer, "90%", loss, offload=folder)(ids)
    torch.div(*loss(plain, ids)).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        master = optimizer.state[ours]["master_weight"]
        assert_close(theirs.detach() - master, theirs.grad, rtol=2**-7, atol=1e-6)


def test_a_bf16_language_model_trains_alike_whole_split_and_offloaded(monkeypatch, scratch):
    def change(**options):
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        step = scrimp.TrainStep(model, optimizer, "90%", **options)
        step(batch)
        assert step.plan.parts["optimizer"] + step.plan.offloaded.get("optimizer", 0) == 2 * nbytes
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        return torch.cat([(optimizer.state[a]["master_weight"] - b).flatten() for a, b in pairs])

    start, batch = build("llama").bfloat16(), uneven_batch()
    nbytes = sum(weight.nbytes for weight in start.parameters())
    whole = change()
    force(monkeypatch, 5, -1)
    split = change()
    offload_as(monkeypatch, chunks=2)
    for found in split, change(offload=scratch):
        assert (found - whole).norm() < 0.01 * whole.norm()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam])
def test_masters_survive_the_optimizers_own_state_dict_and_follow_an_edited_weight(kind):
    def started():
        model = with_a_gain().bfloat16()
        optimizer = kind(model.parameters(), lr=1e-4)
        return model, optimizer, scrimp.TrainStep(model, optimizer, "90%", doubling_loss)

    x = torch.randn(8, 16).bfloat16()
    (model, optimizer, step), (other, loaded, second) = started(), started()
    for _ in range(3):
        step(x)
    other.load_state_dict(model.state_dict())
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(loaded.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    other[1].weight.data[0] = 5
    second(x)
    assert other[1].weight[0] == 5


def test_an_optimizer_with_a_closure_runs_the_model_in_its_own_type():
    model, x = with_a_gain().bfloat16(), torch.randn(8, 16).bfloat16()
    step = scrimp.TrainStep(model, torch.optim.LBFGS(model.parameters()), "90%", doubling_loss)
    assert step(x) > 2 * step(x)
    assert model[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ctrl_c_in_the_optimizers_step_ends_the_update_first(tmp_path, dtype):
    def started(after_each):
        model = copy.deepcopy(start)
        return model, scrimp.TrainStep(
            model, Lion(model.parameters(), 0.1, after_each), "90%", tagging_loss
        )

    start, batch, signals = Tagger().to(dtype), tagged(), []
    model, step = started(lambda: signals and signal.raise_signal(signals.pop()))
    plain, unbroken = started(lambda: None)
    assert step(batch) == unbroken(batch)
    signals.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        step(batch)
    unbroken(batch)
    assert step.updates == 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    step.save(tmp_path)
    assert step(batch) == unbroken(batch)
    assert_close(values_of(model), values_of(plain), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_after_any_other_failure_there_only_load_is_accepted(tmp_path, failure, dtype):
    def fail():
        if is_failing and failure is KeyboardInterrupt:  # the second Ctrl-C does not wait
            signal.raise_signal(signal.SIGINT)
        elif is_failing:
            raise failure

    model, batch, is_failing = Tagger().to(dtype), tagged(), False
    step = scrimp.TrainStep(model, Lion(model.parameters(), 0.1, fail), "90%", tagging_loss)
    step(batch)
    step.save(tmp_path)
    expected, is_failing = step(batch), True
    with pytest.raises(failure):
        step(batch)
    is_failing = False
    assert model.gain.dtype == dtype
    for refused in step, step.evaluate, lambda _: step.save(tmp_path), lambda _: step.generate():
        with pytest.raises(scrimp.ScrimpError, match="stopped half way"):
            refused(batch)
    step.load(tmp_path)
    assert step(batch) == expected
