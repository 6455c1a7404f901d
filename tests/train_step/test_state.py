"""Whatever a pass changes ends as in plain PyTorch, however often scrimp runs the pass."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import scrimp
from tests.support import minimum_of
from tests.train_step.plain import force

ROWS, WIDTH = 12, 6


class Block(nn.Module):
    """A layer whose `change` takes the layer and its output, and returns another output."""

    def __init__(self, change):
        super().__init__()
        self.change = change
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.bank = torch.zeros(2**16, WIDTH)
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.calls = 0

    def forward(self, x):
        return self.change(self, self.layer(x) - self.centre).tanh()


def network(change):
    return nn.Sequential(Block(change), Block(change), nn.Linear(WIDTH, 4))


def squares(model, x):
    return model(x).square().sum(), len(x)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def state_of(model):
    blocks = (module for module in model.modules() if isinstance(module, Block))
    return model.state_dict(), [(block.bank[:8], block.calls) for block in blocks]


def compared(model, loss=squares, before=lambda model, index: None):
    """Check three updates against plain PyTorch's. Return the last plan."""
    plain = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.05) for each in (model, plain))
    step = scrimp.TrainStep(model, ours, "90%", loss)
    for index, x in enumerate(torch.randn(3, ROWS, WIDTH)):
        before(model, index)
        seed_all(index)
        found = step(x)

        before(plain, index)
        seed_all(index)
        theirs.zero_grad()
        total, count = loss(plain, x)
        (total / count).backward()
        theirs.step()
        assert found == pytest.approx((total / count).item(), rel=1e-5)
        assert_close(state_of(model), state_of(plain), rtol=1e-5, atol=1e-6)
    return step.plan


def assigned(block, y):
    block.centre.data = 0.5 * block.centre + 0.5 * y.detach().mean(0)
    return y


def taught(block, y):
    with torch.no_grad():
        block.teacher.weight.lerp_(block.layer.weight, 0.3)
    return y + block.teacher(y).detach()


def banked(block, y):
    block.bank[:8] += 0.1
    return y + block.bank[0].clone()


def counted(block, y):
    block.calls += 1
    return y * (1 + block.calls / 10)


def clamped(block, y):
    block.teacher.weight.data = block.teacher.weight.data * 0.9
    return block.teacher(y)


CHANGES = {
    "a buffer's data is assigned": assigned,
    "a frozen teacher follows": taught,
    "a large attribute": banked,
    "a counter": counted,
    "a weight's data is assigned": clamped,
    "Python's random numbers": lambda block, y: y * random.random(),
    "NumPy's random numbers": lambda block, y: y * np.random.rand(),
}


@pytest.mark.parametrize("level", [0, -1])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_happens_once(monkeypatch, name, level):
    force(monkeypatch, 3, level)
    compared(network(CHANGES[name]))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_inside_scan_happens_once_for_each_step(name):
    def run(loop):
        seed_all(0)
        block, xs = Block(CHANGES[name]), torch.randn(20, 2, WIDTH, requires_grad=True)
        loop(block, torch.zeros(2, WIDTH), xs).sum().backward()
        return state_of(block), block.layer.weight.grad, xs.grad

    def plain(block, h, xs):
        return functools.reduce(lambda h, x: block(h + x), xs, h)

    def scanned(memory):
        def loop(block, h, xs):
            return scrimp.scan(lambda h, x: (block(h + x), None), h, xs, memory=memory)[0]

        return run(loop)

    assert_close(scanned(minimum_of(scanned)), run(plain))


def test_a_coupling_whose_weight_is_scheduled_from_zero_is_seen(monkeypatch):
    def loss(model, x):
        y = model(x)
        return y.square().sum() + model.gain * len(x) * y.mean(0).square().sum(), len(x)

    def schedule(model, index):
        model.gain = index / 2

    force(monkeypatch, 3)
    assert compared(network(lambda block, y: y), loss, schedule).micro_batches == (ROWS,)


@pytest.mark.parametrize("is_for_each_row", [True, False])
def test_a_penalty_on_the_weights_counts_once(monkeypatch, is_for_each_row):
    def loss(model, x):
        penalty = 0.1 * model[2].weight.square().sum()
        return model(x).square().sum() + penalty * (len(x) if is_for_each_row else 1), len(x)

    force(monkeypatch, 3)
    plan = compared(network(lambda block, y: y), loss)
    assert len(plan.micro_batches) == (3 if is_for_each_row else 1)


def test_a_model_that_keeps_its_losses_has_one_for_each_update(monkeypatch):
    def loss(model, x):
        total = model(x).square().sum()
        model.losses.append(total.detach())
        return total, len(x)

    force(monkeypatch, 3)
    model = network(lambda block, y: y)
    model.losses = []
    assert "losses" in compared(model, loss).unsplit_because
    assert len(model.losses) == 3
    assert all(type(each) is torch.Tensor for each in model.losses)


def new_table(length):
    return torch.arange(length).mul(0.01).sin()


class Tables:
    """Caches that no model refers to."""

    cached = staticmethod(functools.cache(new_table))
    own = {}  # noqa: RUF012


@pytest.mark.parametrize("rehearsal", ["trace", "probe"])
def test_a_table_that_a_rehearsal_has_cached_is_made_again(monkeypatch, rehearsal):
    def loss(model, x):
        return squares(model, x + Tables.cached(100_000)[-WIDTH:])

    Tables.cached.cache_clear()
    model = network(lambda block, y: y)
    if rehearsal == "trace":
        force(monkeypatch, 3)
        compared(model, loss)
    else:
        step = scrimp.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), 1, loss)
        with pytest.raises(scrimp.BudgetTooSmall):
            step(torch.randn(1, WIDTH))
    assert_close(Tables.cached(100_000), new_table(100_000))


def test_a_table_in_a_models_class_is_made_again(monkeypatch):
    class Positions(nn.Linear):
        tables = {}  # noqa: RUF012

        def forward(self, x):
            if len(x) not in self.tables:
                self.tables[len(x)] = new_table(100_000)
            return super().forward(x + self.tables[len(x)][-WIDTH:])

    force(monkeypatch, 3)
    compared(Positions(WIDTH, 4))
    for table in Positions.tables.values():
        assert_close(table, new_table(100_000))


def test_a_table_that_scrimp_cannot_take_back_is_never_used_as_zeros(monkeypatch):
    def loss(model, x):
        if not Tables.own:
            Tables.own["table"] = new_table(100_000)
        return squares(model, x + Tables.own["table"][-WIDTH:])

    monkeypatch.setattr(Tables, "own", {})
    force(monkeypatch, 3)
    try:
        compared(network(lambda block, y: y), loss)
    except scrimp.ScrimpError as error:
        assert "functools.cache" in str(error)
    else:
        assert_close(Tables.own["table"], new_table(100_000))


def with_a_gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    y = model(F.layer_norm(x, [WIDTH]))
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y.square().sum() + gradient.square().sum()


def with_assertions(model, x):
    p = model(x).softmax(1)
    if not p.min() >= 0 or not p.max() <= 1:
        raise ValueError("these are no probabilities")
    return -p[:, 0].log().sum()


SOUND = {
    "distances to a codebook": lambda m, x: torch.cdist(m[0](x), m[2].weight).amin(1).sum(),
    "bilinear": lambda m, x: F.bilinear(m[0](x), x, m[1].layer.weight[None]).square().sum(),
    "bags": lambda m, x: F.embedding_bag(x.argsort(1)[:, :3], m[0].layer.weight).square().sum(),
    "gradient penalty": with_a_gradient_penalty,
    "assertions": with_assertions,
}


@pytest.mark.parametrize("name", SOUND)
def test_a_less_usual_loss_is_split(monkeypatch, name):
    force(monkeypatch, 3)
    plan = compared(network(lambda block, y: y), lambda m, x: (SOUND[name](m, x), len(x)))
    assert len(plan.micro_batches) == 3, plan.unsplit_because


@pytest.mark.parametrize("transform", [lambda f: f, torch.func.jacrev])
def test_a_loss_may_use_function_transforms(monkeypatch, transform):
    force(monkeypatch, 3)
    model = network(lambda block, y: y)
    compared(model, lambda m, x: (torch.vmap(transform(m))(x).square().sum(), len(x)))
