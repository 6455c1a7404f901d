"""Long rows and gradient caching on a card, against plain PyTorch on it."""

import pytest
import torch
import torch.nn.functional as F

import scrimp
from scrimp.train_step.offloading._shelf import Shelf
from tests.support import minimum_of
from tests.train_step.hugging_face import LLAMA, SMALL, hf
from tests.train_step.pieces import assert_updates_as, force_pieces, plain_update, whole_update

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


def llama(**settings):
    config = hf.LlamaConfig(**SMALL | LLAMA | settings, use_cache=False)
    return hf.LlamaForCausalLM(config).cuda().train()


def tokens(rows, length):
    ids = torch.randint(3, 50, (rows, length), device="cuda")
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_chunks_of_positions_give_the_plain_update(is_offloaded, tmp_path, monkeypatch):
    model = llama()
    batch = tokens(1, 21)
    expected = plain_update(model, lambda model, batch: model(**batch).loss, batch)
    force_pieces(monkeypatch, positions=8)
    monkeypatch.setattr(Shelf, "_has_room", lambda _: False)
    step = assert_updates_as(expected, model, batch, offload=tmp_path if is_offloaded else None)
    assert step.plan.positions == 8


def test_parts_and_chunks_get_the_whole_calls_dropout(monkeypatch):
    def loss(model, batch):
        first, second = model(batch["input_ids"]).logits.mean(1).chunk(2)
        return F.cross_entropy(first @ second.T, torch.arange(len(first), device="cuda")), 1

    model = llama(attention_dropout=0.2)
    batch = tokens(6, 13)
    expected = whole_update(model, batch, loss, seed=1)
    force_pieces(monkeypatch, rows=4, positions=8)
    plan = assert_updates_as(expected, model, batch, loss, seed=1).plan
    assert (plan.cached_rows, plan.positions) == (4, 8)


def test_a_long_row_stays_inside_its_minimum(card, tmp_path):
    model = llama(intermediate_size=8192, max_position_embeddings=4096)
    batch = tokens(1, 4096)

    def update(memory):
        optimizer = torch.optim.AdamW(model.parameters())
        step = scrimp.TrainStep(model, optimizer, memory, offload=tmp_path)
        step(batch)
        return step.plan

    least = minimum_of(update)
    assert update(least).positions
    assert card.peak_bytes <= least
