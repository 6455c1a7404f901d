"""A batch is split only if its structure allows it. Every case must give plain PyTorch's update."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.train_step import _planning
from scrimp.train_step.proving import _proof, _structure
from scrimp.train_step.tracing._dependence import Along, Crossed, to_grid
from scrimp.train_step.tracing._facts import Facts
from tests.support import minimum_of
from tests.train_step import couplings
from tests.train_step.couplings import APART, BUFFERS, ROWS, TOGETHER, WIDTH, examples
from tests.train_step.plain import force


def network(middle=nn.Identity):
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), middle(), nn.Tanh()) for _ in range(2))
    return nn.Sequential(*blocks, nn.Linear(WIDTH, 4))


def loss_of(*terms):
    def loss(model, batch):
        y = model(batch["x"])
        return sum(term(y, batch) for term in terms), len(y)

    return loss


def compared(model, loss, batches, memory="90%"):
    """Check the weights and the buffers after each update. Return the last plan."""
    plain = copy.deepcopy(model)
    theirs = torch.optim.SGD(plain.parameters(), 0.02)
    step = scrimp.TrainStep(model, torch.optim.SGD(model.parameters(), 0.02), memory, loss)
    for index, batch in enumerate(batches):
        couplings.CALLS_FOR_MIXUP[:] = [True] * index
        found = step(batch)
        theirs.zero_grad()
        total, count = loss(plain, batch)
        (total / count).backward()
        theirs.step()
        assert found == pytest.approx((total / count).item(), rel=1e-5, abs=1e-6)
        assert_close(model.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-6)
    return step.plan


def two_batches():
    return [examples(rare=False), examples()]


@pytest.mark.parametrize("name", APART)
def test_an_ordinary_loss_is_split(monkeypatch, name):
    force(monkeypatch, 4)
    plan = compared(network(), loss_of(APART[name]), two_batches())
    assert len(plan.micro_batches) == 4, plan.unsplit_because


@pytest.mark.parametrize("name", TOGETHER)
def test_structure_alone_keeps_rows_together_that_meet_rarely_or_faintly(monkeypatch, name):
    force(monkeypatch, 4)
    monkeypatch.setattr(_proof.SplitProof, "check", lambda *_: False)
    plan = compared(network(), loss_of(TOGETHER[name]), two_batches())
    assert plan.micro_batches == (ROWS,)
    assert "cannot follow" not in plan.unsplit_because


@pytest.mark.parametrize("level", [0, -1])
@pytest.mark.parametrize("name", BUFFERS)
def test_buffers_end_as_plain_pytorchs(monkeypatch, name, level):
    force(monkeypatch, 4, level)
    layer, can_split = BUFFERS[name]
    plan = compared(network(layer), loss_of(APART["tokens"]), two_batches())
    assert len(plan.micro_batches) == (4 if can_split else 1), plan.unsplit_because


def test_a_buffer_over_64_mib_changes_once_and_a_constant_one_is_not_copied(monkeypatch):
    def reserve(change):
        model = nn.Sequential(couplings.Stateful(change, 17 * 2**20), nn.Linear(WIDTH, 4))
        return compared(model, loss_of(APART["tokens"]), [examples()]).parts["reserve"]

    force(monkeypatch, 4)
    assert reserve(lambda m, y: m.state.add_(0.1)) == reserve(lambda m, y: None) + 68 * 2**20


def test_state_that_one_micro_batch_would_hand_to_the_next_keeps_the_batch_whole(monkeypatch):
    force(monkeypatch, 4)
    plan = compared(network(couplings.Remembering), loss_of(APART["tokens"]), two_batches())
    assert "keeps for the next" in plan.unsplit_because


@pytest.mark.parametrize("form", [list, np.array])
@pytest.mark.parametrize("is_coupled", [False, True])
def test_rows_that_come_as_python_data(monkeypatch, form, is_coupled):
    def loss(model, batch):
        topics = list(batch["topics"])
        weights = [1 / (topics.count(topic) if is_coupled else topic) for topic in topics]
        y = model(torch.from_numpy(batch["x"]))
        return (couplings.each(y) * torch.tensor(weights)).sum(), len(y)

    force(monkeypatch, 4)
    batches = [{"x": b["x"].numpy(), "topics": form(b["topics"].tolist())} for b in two_batches()]
    assert len(compared(network(), loss, batches).micro_batches) == (1 if is_coupled else 4)


@pytest.mark.parametrize("name", ["selected", "routed", "logged", "rare pairs", "top six"])
def test_the_same_on_a_card(device, monkeypatch, name):
    force(monkeypatch, 4)
    monkeypatch.setattr(couplings, "HEAD", couplings.HEAD.to(device))
    batch = {key: value.to(device) for key, value in examples().items()}
    term = (APART | TOGETHER)[name]
    plan = compared(network().to(device), loss_of(term), [batch])
    assert len(plan.micro_batches) == (4 if name in APART else 1), plan.unsplit_because


def test_a_routine_batch_is_not_traced_again(monkeypatch):
    force(monkeypatch, 4)
    traces, real = [], _structure.Trace
    monkeypatch.setattr(_structure, "Trace", lambda *args: traces.append(1) or real(*args))
    compared(network(), loss_of(APART["masked"]), [examples()])
    first = len(traces)
    compared(network(), loss_of(APART["masked"]), [examples()] * 4)
    assert len(traces) == 2 * first


def test_without_torchs_tensor_subclasses_the_batch_stays_whole(monkeypatch):
    force(monkeypatch, 4)
    monkeypatch.setattr(_structure, "HAS_GHOSTS", False)
    plan = compared(network(), loss_of(APART["tokens"]), [examples()])
    assert "version of torch" in plan.unsplit_because


@settings(max_examples=40, phases=[Phase.generate])
@given(
    apart=st.lists(st.sampled_from(list(APART)), min_size=1, max_size=2),
    together=st.lists(st.sampled_from(list(TOGETHER)), max_size=1),
    buffer=st.sampled_from(list(BUFFERS)) | st.just("none"),
    micro_batches=st.sampled_from([2, 5, ROWS]),
    level=st.sampled_from([0, -1]),
    fits_whole=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_loss_gives_the_plain_update_or_a_refusal_with_the_reason(
    apart, together, buffer, micro_batches, level, fits_whole, seed
):
    def choose(measure, shares, rows, room, *, splittable):
        choice = forced(measure, shares, rows, room, splittable=splittable)
        return choice if splittable or fits_whole else replace(choice, nbytes=2**50)

    torch.manual_seed(seed)
    terms = [APART[name] for name in apart] + [TOGETHER[name] for name in together]
    layer, can_split = BUFFERS[buffer]
    with pytest.MonkeyPatch.context() as patch:
        force(patch, micro_batches, level)
        forced = _planning.choose
        patch.setattr(_planning, "choose", choose)
        try:
            plan = compared(network(layer), loss_of(*terms), two_batches())
        except scrimp.BudgetTooSmall as refusal:
            assert "The batch is not split, because" in str(refusal)
            assert not fits_whole and (together or not can_split or "logged" in apart)
        else:
            assert len(plan.micro_batches) == micro_batches or plan.unsplit_because


def test_a_refusal_gives_the_minimum_of_the_whole_batch_for_a_rare_coupling():
    def update(memory, name):
        loss = loss_of((APART | TOGETHER)[name])
        step = scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), memory, loss)
        return step(examples() | {"x": x})

    model, x = network(), torch.randn(ROWS, 200_000, WIDTH)
    split = minimum_of(update, name="dice for each row")
    # The model can go in parts, but the loss still holds its outputs for all the rows.
    assert minimum_of(update, name="rare pairs") > split + 32 * 2**20


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.flatten(),
    lambda x: x.flatten(0, 1) if x.dim() > 1 else x,
    lambda x: x[1:],
    lambda x: x[::2],
    lambda x: x[..., :2],
    lambda x: x[-1] if x.dim() > 1 else x,
    lambda x: x[None].expand(2, *x.shape),
    lambda x: x.unflatten(0, (2, -1)) if len(x) % 2 == 0 else x,
]


@settings(max_examples=300)
@given(
    st.lists(st.integers(2, 4), min_size=1, max_size=3),
    st.integers(0, 2),
    st.lists(st.sampled_from(VIEWS), max_size=4),
    st.booleans(),
)
def test_any_view_has_the_rows_that_its_values_show(shape, dim, views, writes):
    """Each element holds its own row's number, so the labels can be checked against the values."""
    along = Along(dim % len(shape), np.arange(shape[dim % len(shape)]))
    x = torch.from_numpy(to_grid(along, len(shape))).expand(shape).clone()
    facts = Facts([], set(), {})
    if writes:
        for row in along.labels.tolist():
            facts.write(x.select(along.dim, row), Along(None, np.array([row])))
    else:
        facts.write(x, along)
    assert not isinstance(facts.dependence(x), Crossed)
    for view in views:
        y = view(x)
        if y.numel() and y.untyped_storage() is x.untyped_storage():
            x = y
    found = facts.dependence(x)
    varying = [d for d in range(x.dim()) if (x != x.narrow(d, 0, 1)).any()]
    assert isinstance(found, Crossed) == (len(varying) > 1)
    assert isinstance(found, Crossed) or (to_grid(found, x.dim()) == x.numpy()).all()
