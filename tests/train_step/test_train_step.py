"""`TrainStep` against a plain loop."""

import copy
import math
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import scrimp
from scrimp.memory import _tracking
from scrimp.memory._devices import get_device
from scrimp.train_step import Budget, FunctionLoss, _planning
from scrimp.train_step._blocks import checkpointing_levels
from scrimp.train_step._choosing import Cost, choose
from scrimp.train_step._measuring import Meter
from scrimp.train_step._passes import Passes
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.probing._optimizer_cost import held_bytes, optimizer_cost
from tests.support import MIB, on_ranks, run_python
from tests.train_step.plain import (
    Residual,
    Tagger,
    assert_trains_as_plain,
    classing_loss,
    conv_net,
    force,
    sgd,
    tagged,
    tagging_loss,
)


@pytest.mark.parametrize(("micro_batches", "level"), [(1, 0), (7, 0), (3, 2), (2, -1)])
def test_any_plan_equals_the_plain_update(device, monkeypatch, micro_batches, level):
    force(monkeypatch, micro_batches, level)
    batches = [tagged(device=device), dict(zip("xy", tagged(device=device), strict=True))]
    plan = assert_trains_as_plain(Tagger().to(device), tagging_loss, batches, clip=0.5).plan
    assert (len(plan.micro_batches), sum(plan.micro_batches)) == (micro_batches, 7)
    assert plan.recomputed == tuple(f"blocks.{n}" for n in range({0: 0, 2: 2, -1: 4}[level]))


@pytest.mark.parametrize("level", [1, -1])
def test_dropout_under_recomputation_and_a_frozen_embedding(monkeypatch, level):
    start, batch, found = Tagger(dropout=0.5), tagged(), []
    start.table.requires_grad_(False)
    for each in (0, level):
        force(monkeypatch, 1, each)
        model = copy.deepcopy(start)
        torch.manual_seed(1)
        scrimp.TrainStep(model, sgd(model.parameters()), "90%", tagging_loss)(batch)
        found.append((model.state_dict(), torch.get_rng_state()))
    assert_close(*found)
    assert not torch.equal(model.blocks[0].up.weight, start.blocks[0].up.weight)


OPTIMIZERS = ["AdamW", "Adafactor", "Adagrad", "ASGD", "NAdam", "RMSprop", "Rprop", "Adadelta"]


@pytest.mark.parametrize("name", [*OPTIMIZERS, "LBFGS"])
def test_any_optimizer(monkeypatch, name):
    force(monkeypatch, 3)
    options = {"max_iter": 2} if name == "LBFGS" else {}
    model, make = Tagger().double(), getattr(torch.optim, name)
    close = {"rtol": 1e-4, "atol": 1e-5}
    assert_trains_as_plain(
        model, tagging_loss, [tagged()] * 2, lambda w: make(w, 0.01, **options), **close
    )


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}, {"amsgrad": True}])
@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_an_optimizers_cost_is_known_before_its_first_step(name, options):
    weights = [nn.Parameter(torch.ones(shape)) for shape in ((300, 1000), (500, 400), (9,))]
    optimizer = getattr(torch.optim, name)(weights, **options if name == "AdamW" else {})
    predicted = optimizer_cost(optimizer, get_device("cpu"))
    assert not optimizer.state
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    with (tracker := _tracking.TensorTracker()).watch():
        optimizer.step()
    assert predicted.state_bytes == held_bytes(optimizer)
    assert predicted.step_bytes == pytest.approx(tracker.peak_bytes, abs=1000)


def test_sparse_gradients_and_autocast(monkeypatch):
    force(monkeypatch, 3, -1)
    plain_sgd = lambda weights: torch.optim.SGD(weights, 0.1)  # noqa: E731
    assert_trains_as_plain(Tagger(sparse=True), tagging_loss, [tagged()] * 2, plain_sgd)
    assert_trains_as_plain(
        Tagger(),
        tagging_loss,
        [tagged()] * 2,
        around=lambda: torch.autocast("cpu"),
        rtol=0.02,
        atol=0.01,
    )


@pytest.mark.parametrize("level", [0, 4, -1])
def test_batch_norm_is_never_split_and_its_statistics_move_once(monkeypatch, level):
    force(monkeypatch, 4, level)
    batches = [(torch.randn(8, 3, 5, 5), torch.arange(8) % 4) for _ in range(2)]
    plan = assert_trains_as_plain(conv_net(), classing_loss, batches).plan
    assert plan.micro_batches == (8,)
    assert "BatchNorm" in plan.unsplit_because
    assert len(plan.recomputed) == {0: 0, 4: 6, -1: 2}[level]
    assert (
        assert_trains_as_plain(conv_net().eval(), classing_loss, batches).plan.micro_batches
        == (2,) * 4
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_batch_norm_is_seen_and_instance_norm_is_split(monkeypatch):
    force(monkeypatch, 2)
    batch = torch.randn(4, 3, 5), torch.arange(4) % 3
    for norm, micro_batches in (
        (torch.jit.script(nn.BatchNorm1d(3)), 1),
        (nn.InstanceNorm1d(3), 2),
    ):
        model = nn.Sequential(norm, nn.Flatten(), nn.Linear(15, 3))
        step = scrimp.TrainStep(model, sgd(model.parameters()), "90%", classing_loss)
        step(batch)
        assert len(step.plan.micro_batches) == micro_batches


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpoints_change_nothing(monkeypatch, reentrant):
    force(monkeypatch, 3)
    models, batch = [Tagger(dropout=0.5)], tagged()
    models.append(copy.deepcopy(models[0]))
    for block in models[1].blocks:
        block.forward = lambda x, gain, real=block.forward: checkpoint(
            lambda x, gain: real(x, gain=gain), x, gain, use_reentrant=reentrant
        )
    for model in models:
        torch.manual_seed(1)
        scrimp.TrainStep(model, sgd(model.parameters()), "90%", tagging_loss)(batch)
    assert_close(*(model.state_dict() for model in models))


class Updating(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, state):
        state["x"] = state["x"] + self.layer(state["x"]).tanh()
        return state


def penalised(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().sum() + model(x + slope.detach().sign()).sum(), len(x)


@pytest.mark.parametrize("case", ["autograd.grad", "changes its argument", "spectral", "squeeze"])
def test_what_ordinary_code_does(monkeypatch, case):
    force(monkeypatch, 3, 0 if case in ("autograd.grad", "squeeze") else -1)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    if case == "spectral":
        nn.utils.parametrizations.spectral_norm(model[0])
    if case == "changes its argument":
        model = nn.Sequential(Updating(), Updating(), Updating())
    loss = {
        "autograd.grad": penalised,
        "changes its argument": lambda model, x: (model({"x": x})["x"].square().sum(), len(x)),
        "spectral": lambda model, x: (model(x).square().sum(), len(x)),
        "squeeze": lambda model, x: (model(x).squeeze() @ x[:, 0], len(x)),
    }[case]
    plan = assert_trains_as_plain(model, loss, [torch.randn(6, 4)] * 2).plan
    assert plan.micro_batches == ((6,) if case == "squeeze" else (2, 2, 2))
    assert case != "squeeze" or "1 of its rows fails (RuntimeError" in plan.unsplit_because


def test_a_fault_of_the_model_is_raised_as_it_is_and_split_can_be_turned_off(monkeypatch):
    force(monkeypatch, 2)
    model = Tagger()
    for split, micro_batches in ((True, 2), (False, 1)):
        step = scrimp.TrainStep(model, sgd(model.parameters()), "90%", tagging_loss, split=split)
        with pytest.raises(IndexError):
            step([100 + part for part in tagged()])
        step(tagged())
        assert len(step.plan.micro_batches) == micro_batches


def test_repeated_blocks_are_found_in_lists_stages_and_attributes():
    def names(model):
        return [block.name for block in checkpointing_levels(model)[-1]]

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert names(nn.TransformerEncoder(layer, 2)) == ["layers.0", "layers.1"]
    stages = (nn.Sequential(Residual(0), Residual(0)) for _ in range(2))
    fine = checkpointing_levels(nn.ModuleDict({"stages": nn.ModuleList(stages)}))[4]
    assert [block.name for block in fine][1:3] == ["stages.0.1", "stages.1.0"]
    twins = nn.Module()
    twins.first, twins.second = Residual(0), Residual(0)
    assert names(twins) == ["first", "second"]
    assert checkpointing_levels(nn.Linear(2, 2)) == [()]


def test_batches_are_split_with_their_types_and_lists():
    Pair = namedtuple("Pair", "x rest")
    batch = Pair(torch.arange(3), {"ids": ["a", "b", "c"], "all": torch.ones(1, 2), "k": 5})
    x, rest = part = RowBatch(batch).rows(slice(1, 3))
    assert (type(part), x.tolist(), rest["ids"], rest["k"]) == (Pair, [1, 2], ["b", "c"], 5)
    assert rest["all"].shape == (1, 2)
    assert "[3, 4]" in RowBatch((torch.ones(3), torch.ones(4, 3))).unsplittable


@pytest.mark.parametrize("kind", ["conv", "lstm", "attention"])
def test_a_pass_on_fake_tensors_is_measured_like_a_real_one_and_changes_nothing(kind):
    model, x = {
        "conv": lambda: (conv_net(), torch.randn(4, 3, 80, 80)),
        "lstm": lambda: (nn.LSTM(64, 64, batch_first=True), torch.randn(4, 300, 64)),
        "attention": lambda: (
            nn.TransformerEncoderLayer(64, 4, batch_first=True),
            torch.randn(4, 99, 64),
        ),
    }[kind]()

    model.caches = {}

    def loss(model, x):
        model.cache = model.caches.setdefault("x", 2 * x)
        model.register_buffer("lazy", 3 * x)
        return model(x)[0].square().sum(), len(x)

    before, passes = (
        copy.deepcopy(model.state_dict()),
        Passes(model, FunctionLoss(loss), Budget(get_device("cpu"), 2**40), trains=True),
    )
    passes.begin()
    real, *sized = (
        Meter(passes).measure(RowBatch(x), 4, 0, room, exact=True).nbytes
        for room in (2**40, 0, MIB)
    )
    assert all(0.95 * real <= cost <= 1.6 * real for cost in sized)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(model, "cache")
    assert not model.caches


def test_a_batch_that_costs_more_than_its_first_row_says_is_split_further(monkeypatch):
    def loss(model, lengths):
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        scores = model(torch.ones(*mask.shape, 2)).tanh().sum(2)
        return ((scores * mask).sum(1) / lengths).sum(), len(lengths)

    monkeypatch.setattr(_planning, "GAPS", 1)
    fixed = _planning.StepPlanner._fixed

    def nearly_full(planner, constraints):
        ledger = fixed(planner, constraints)
        return replace(ledger, parts={"all": ledger.budget - 8 * MIB})

    monkeypatch.setattr(_planning.StepPlanner, "_fixed", nearly_full)
    lengths = torch.tensor([1000] + [10_000] * 7)
    step = assert_trains_as_plain(nn.Linear(2, 32), loss, [lengths], rtol=1e-3, atol=1e-4)
    assert max(step.plan.micro_batches) <= 2


def test_bad_gradients_and_empty_counts_leave_the_weights_alone(caplog):
    model = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1))
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.AdamW(model.parameters())
    step = scrimp.TrainStep(model, optimizer, loss=lambda m, x: (m(x).sum(), int(x.any())))
    model.eval()
    assert step(torch.zeros(3, 2)) == step(torch.zeros(0, 2)) == 0
    model.train()
    for _ in range(4):
        assert math.isnan(step(torch.full((3, 2), math.nan)))
    with pytest.raises(scrimp.ScrimpError, match="5 gradients in a row"):
        step(torch.full((3, 2), math.nan))
    assert "4 skipped so far" in caplog.text
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def test_mistakes_are_named():
    model = nn.Linear(2, 1)
    with pytest.raises(scrimp.InputError, match="needs loss="):
        scrimp.TrainStep(model, sgd(model.parameters()))
    step = scrimp.TrainStep(model, sgd(model.parameters()), loss=lambda m, x: m(x).mean())
    for batch, message in ((torch.ones(2, 2), "how many terms"), ("text", "no tensor")):
        with pytest.raises(scrimp.InputError, match=message):
            step(batch)


def test_without_torchs_dispatch_mode_it_still_trains(monkeypatch):
    monkeypatch.setattr(_tracking, "TorchDispatchMode", None)
    assert_trains_as_plain(Tagger(), tagging_loss, [tagged()])


@given(
    st.lists(st.tuples(st.integers(0, 500), st.integers(1, 100)), min_size=1, max_size=3),
    st.integers(1, 200),
    st.integers(0, 5000),
    st.booleans(),
)
def test_a_choice_fits_whenever_any_does(lines, rows, room, splittable):
    def measure(count, level):
        nbytes = max(fixed + each * count / (1 + level) for fixed, each in lines)
        return Cost(nbytes, 1, count, 3)

    choice = choose(measure, [0, 0.5, 1], rows, room, splittable=splittable)
    leanest = measure(1 if splittable else rows, 2).nbytes
    assert measure(-(-rows // choice.micro_batches), choice.level).nbytes <= choice.nbytes + 1e-6
    assert choice.nbytes <= room + 1e-6 if leanest <= room else choice.nbytes == leanest
    assert splittable or choice.micro_batches == 1


def on_each_rank():
    torch.manual_seed(0)
    rank, model, batches = dist.get_rank(), Tagger(), [tagged(), tagged((0, 0, 3, 9))]
    plain = copy.deepcopy(model)
    wrapped, theirs = nn.parallel.DistributedDataParallel(model), sgd(plain.parameters())
    with pytest.raises(scrimp.BudgetTooSmall):
        scrimp.TrainStep(wrapped, theirs, ["40%", 1][rank], tagging_loss)(batches[0])
    step = scrimp.TrainStep(wrapped, sgd(model.parameters()), "40%", tagging_loss)
    with pytest.MonkeyPatch.context() as patch:
        force(patch, micro_batches=1 + 2 * rank, level=-rank)
        for batch in batches:
            theirs.zero_grad()
            total, count = tagging_loss(plain, batch)
            (total / count).backward()
            theirs.step()
            own = [part[2:] if rank else part[:2] for part in batch]
            assert step(own) == pytest.approx((total / count).item(), rel=1e-5)
    assert_close(model.state_dict(), plain.state_dict())
    return len(step.plan.micro_batches)


@pytest.mark.slow
def test_ranks_with_their_own_plans_and_counts_make_one_update():
    assert on_ranks(2, "tests.train_step.test_train_step", "on_each_rank") == [1, 2]


MEMORY_SCRIPT = """
import sys, torch, scrimp
from torch import nn
torch.manual_seed(0)
if sys.argv[1] == "conv":
    triple = lambda: (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    model = nn.Sequential(*(layer for _ in range(24) for layer in triple()))
    batches = [torch.randn(16, 8, 128, 128)] * 2
else:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 8, 256, batch_first=True), 3)
    batches = [torch.randn(rows, length, 64) for rows, length in ((20, 64), (3, 500), (4, 450))]
optimizer = torch.optim.AdamW(model.parameters())
loss = lambda model, x: (model(x).square().sum(), x.numel())
before = [tensor.clone() for tensor in model.state_dict().values()]
try:
    scrimp.TrainStep(model, optimizer, 1, loss)(batches[1])
except scrimp.BudgetTooSmall as refusal:
    assert not optimizer.state and all(map(torch.equal, before, model.state_dict().values()))
    step = scrimp.TrainStep(model, optimizer, refusal.minimum_bytes, loss)
for batch in batches:
    step(batch)
print(step.plan.budget_bytes, len(step.plan.micro_batches), len(step.plan.recomputed))
"""


@pytest.mark.parametrize("kind", ["conv", "attention"])
@pytest.mark.slow
def test_the_minimum_of_a_refusal_holds_a_real_process(kind):
    done = run_python("-c", MEMORY_SCRIPT, kind)
    budget, micro_batches, recomputed = map(int, done.out.split())
    assert 0.75 * budget <= done.peak_bytes <= budget
    assert recomputed if kind == "conv" else micro_batches > 1
