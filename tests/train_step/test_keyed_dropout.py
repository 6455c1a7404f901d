"""With `seed=`, every budget trains the same model with dropout on."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.train_step.interception import _noise
from scrimp.train_step.interception._keyed_dropout import RowDropout
from tests.support import run_python
from tests.train_step.test_hugging_face import build, uneven_batch
from tests.train_step.test_train_step import force, sgd


def trained(model, loss, batches, micro_batches, level=0, seed=0):
    model = copy.deepcopy(model)
    with pytest.MonkeyPatch.context() as patch:
        force(patch, micro_batches, level)
        step = scrimp.TrainStep(model, sgd(model.parameters()), "90%", loss, seed=seed)
        before = torch.get_rng_state()
        losses = [step(batch) for batch in batches]
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(1)
    return (losses, model.state_dict()), step.plan


@pytest.mark.parametrize(
    "name",
    ["t5", "gpt2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bart", "llama"))],
)
def test_any_plan_trains_the_same_model(device, name):
    model, batches = build(name, dropout=0.1).to(device), [uneven_batch()] * 2
    whole, _ = trained(model, None, batches, 1)
    split, plan = trained(model, None, batches, 3, level=-1)
    assert len(plan.micro_batches) == 3
    assert_close(split, whole, rtol=1e-4, atol=1e-5)
    assert trained(model, None, batches, 1, seed=1)[0][0] != pytest.approx(whole[0], rel=1e-5)


@pytest.mark.parametrize("case", ["rows first", "time first", "opaque attention"])
def test_dropout_that_cannot_be_keyed_by_row_keeps_the_batch_whole(monkeypatch, case):
    def loss(model, x):
        return model(x.transpose(0, 1) if case == "time first" else x).sin().sum(), len(x)

    if case == "opaque attention":
        monkeypatch.setattr("scrimp.train_step.interception._calls.transparent", lambda _: None)
    model = nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=case != "time first")
    batches = [torch.randn(4, 12, 8)] * 2
    split, plan = trained(model, loss, batches, 2)
    assert len(plan.micro_batches) == (2 if case == "rows first" else 1)
    assert_close(split, trained(model, loss, batches, 1)[0], rtol=1e-4, atol=1e-5)
    assert _noise.transparent(loss) is None


def test_masks_have_the_rate_and_differ_by_row_update_and_site():
    def mask(update=0):
        x = torch.ones(2, 300, 64, requires_grad=True)
        y = RowDropout((0, update), range(2)).call(F.dropout, [x], {"p": 0.25, "inplace": False})
        assert torch.equal(*torch.autograd.grad(y.sum(), x), y)
        return y.detach()

    first, next_site = mask(), mask()
    torch.manual_seed(0)
    next_update = mask(update=1)
    assert first.unique().tolist() == [0, pytest.approx(4 / 3)]
    assert first.mean() == pytest.approx(1, abs=0.02)
    for a, b in ((first, next_site), (first, next_update), (first[0], first[1])):
        assert ((a == 0) & (b == 0)).float().mean() == pytest.approx(1 / 16, abs=0.01)


SCRIPT = """
import copy, sys, torch, scrimp, transformers as hf
torch.manual_seed(0)
if sys.argv[1] == "t5":
    config = hf.T5Config(vocab_size=999, d_model=64, d_ff=256, d_kv=8, num_layers=2)
    config.decoder_start_token_id = 0
    model = hf.T5ForConditionalGeneration(config).train()
else:
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=999, n_embd=64, n_head=8, n_layer=2))
ids = torch.randint(999, (8, 400))
batch = {"input_ids": ids, "labels": ids.masked_fill(ids < 200, -100)}
def train(memory):
    own = copy.deepcopy(model)
    step = scrimp.TrainStep(own, torch.optim.SGD(own.parameters(), 0.1), memory, seed=0)
    for _ in range(5):
        step(batch)
    return own.state_dict(), step.plan
try:
    train(1)
except scrimp.BudgetTooSmall as refusal:
    (tight, plan), (roomy, other) = (train(n * refusal.minimum_bytes) for n in (1, 4))
assert len(plan.micro_batches) > len(other.micro_batches), (plan, other)
torch.testing.assert_close(tight, roomy, rtol=1e-4, atol=1e-5)
print("equal")
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_the_minimum_and_four_times_it_reach_the_same_weights(name):
    assert run_python("-c", SCRIPT, name).out == "equal\n"
