"""What `TrainStep` asks of a card: counts of work, and never timings."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import scrimp
from tests.support import MIB, minimum_of
from tests.train_step.plain import (
    Tagger,
    classing_loss,
    conv_net,
    force,
    sgd,
    tagged,
    tagging_loss,
)

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.cuda
SHAPE = {"vocab_size": 4000, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}


def case(name):
    """Return a model, its `loss=`, and a batch."""
    ids = torch.randint(3, 4000, (6, 32), device="cuda")
    tokens = {"input_ids": ids, "labels": ids.masked_fill(ids < 900, -100)}
    if name == "t5":
        config = hf.T5Config(
            vocab_size=4000, d_model=256, d_ff=256, num_layers=3, decoder_start_token_id=0
        )
        return hf.T5ForConditionalGeneration(config), None, tokens
    if name == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**SHAPE)), None, tokens
    if name == "bert":
        model = hf.BertForSequenceClassification(hf.BertConfig(**SHAPE, intermediate_size=256))
        return model, None, tokens | {"labels": ids[:, 0] % 2}
    if name == "conv":
        return conv_net(), classing_loss, (torch.randn(6, 3, 8, 8, device="cuda"), ids[:, 0] % 4)
    return Tagger(), tagging_loss, tagged(device="cuda")


def plain_update(model, optimizer, loss, batch):
    optimizer.zero_grad()
    total, count = loss(model, batch) if loss else (model(**batch).loss, 1)
    (total / count).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return (total / count).item()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "gpt2", "bert", "conv", "tagger"])
def test_a_steady_update_that_fits_is_nearly_a_plain_one(card, name):
    model, loss, batch = case(name)
    plain = copy.deepcopy(model.cuda().train())
    ours, theirs = (torch.optim.AdamW(each.parameters()) for each in (model, plain))
    step = scrimp.TrainStep(model, ours, "8GiB", loss, clip_norm=1.0)
    has_dropout = loss is None  # keyed masks are not torch's
    for seed in range(3):
        with card.counting() as expected:
            torch.manual_seed(seed)
            plain_loss = plain_update(plain, theirs, loss, batch)
        with card.counting() as counts:
            torch.manual_seed(seed)
            assert step(batch) == pytest.approx(plain_loss, rel=0.5 if has_dropout else 1e-3)
    assert counts["launches"] <= (1.3 if has_dropout else 1.15) * expected["launches"]
    assert counts["waits"] <= 2
    assert not counts["memory_stats"] + counts["empty_cache"] + counts["driver queries"]


@pytest.mark.parametrize("name", ["gpt2", "bert", "tagger"])
def test_a_split_batch_from_the_host_waits_no_more(card, monkeypatch, name):
    force(monkeypatch, micro_batches=6)
    model, loss, batch = case(name)
    batch = {k: v.cpu() for k, v in batch.items()} if loss is None else [t.cpu() for t in batch]
    plain = copy.deepcopy(model.eval())
    step, theirs = (
        scrimp.TrainStep(model.cuda(), sgd(model.parameters()), "8GiB", loss, 1.0),
        sgd(plain.parameters()),
    )
    for _ in range(2):
        plain_update(plain, theirs, loss, batch)
        with card.counting() as counts:
            step(batch)
    assert counts["waits"] <= 2 + 6 * (name == "gpt2")  # its own forward pass waits once
    assert not counts["memory_stats"] + counts["empty_cache"] + counts["driver queries"]
    assert all(pinned for to, _, pinned, _ in card.copies if to == "card")
    assert_close(model.cpu().state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["split", pytest.param("batch norm", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_measuring_stays_under_the_budget_and_the_minimum_works(card, name):
    norm = nn.BatchNorm1d if name == "batch norm" else nn.Identity
    widths = [8, 16, 24, 32, 40, 48, 56, 64]  # each result outgrows the fake tensors before it
    blocks = [nn.Sequential(nn.Conv1d(a, a + 8, 1), norm(a + 8), nn.Tanh()) for a in widths[:-1]]
    model = nn.Sequential(*blocks).cuda()
    batch, optimizer = torch.randn(32, 8, 8192), torch.optim.AdamW(model.parameters())

    def update(memory):
        step = scrimp.TrainStep(model, optimizer, memory, lambda m, x: (m(x).sum(), len(x)))
        step(batch)
        return step.plan

    least = minimum_of(update)
    assert card.peak_bytes <= card.CONTEXT_BYTES + 80 * MIB  # one largest tensor, and the batch
    assert len(update(least).micro_batches) == 1 or name == "split"
    assert card.peak_bytes <= least


def test_memory_that_the_program_takes_later_comes_out_of_the_budget(card, caplog):
    model, batch = nn.Sequential(nn.Linear(8, 2048), nn.Tanh()).cuda(), torch.randn(64, 256, 8)
    loss = lambda model, x: (model(x).sum(), len(x))  # noqa: E731
    step = scrimp.TrainStep(model, sgd(model.parameters()), "1GiB", loss)
    step(batch)
    before = len(step.plan.micro_batches)
    torch.cuda.empty_cache()
    taken = torch.empty(500 * MIB, dtype=torch.uint8, device="cuda")
    step(batch)
    assert len(step.plan.micro_batches) > before
    assert taken.nbytes < card.peak_bytes <= 1024 * MIB
    assert card.fraction == 1
