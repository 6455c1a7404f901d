"""`step.evaluate` and `step.generate`."""

import pytest
import torch
from torch import nn

import scrimp
from tests.support import run_python
from tests.train_step.evaluating import two_rows_at_a_time
from tests.train_step.hugging_face import build, uneven_batch
from tests.train_step.losses import contrastive, flat, network
from tests.train_step.plain import force, sgd


@pytest.mark.parametrize("name", ["t5", "gpt2", "capped"])
def test_evaluate_gives_the_plain_loss_in_eval_mode_and_changes_nothing(device, monkeypatch, name):
    force(monkeypatch, 5)
    model, batch = build(name, dropout=0.5).to(device), uneven_batch().to(device)
    next(model.children()).eval()
    modes, before = [m.training for m in model.modules()], flat(model)
    found = scrimp.TrainStep(model, sgd(model.parameters()), "90%").evaluate(batch)
    assert modes == [m.training for m in model.modules()]
    assert torch.equal(before, flat(model))
    assert all(weight.grad is None for weight in model.parameters())
    assert found == pytest.approx(model.eval()(**batch).loss.item(), rel=1e-5)


def test_evaluate_does_not_split_a_loss_that_ties_rows_together(monkeypatch):
    force(monkeypatch, 3)
    model, x = network(), torch.randn(6, 5, 6)
    step = scrimp.TrainStep(model, sgd(model.parameters()), "90%", contrastive)
    assert step.evaluate(x) == pytest.approx(contrastive(model, x)[0].item() / 6)


@pytest.mark.parametrize("name", ["t5", "gpt2", "bart"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}])
def test_generate_gives_the_models_own_tokens(device, monkeypatch, name, options):
    two_rows_at_a_time(monkeypatch)
    model = build(name, dropout=0.5).to(device)
    for weight in model.parameters():
        weight.data.normal_()
    ids = torch.randint(3, 50, (5, 7), device=device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 9}
    inputs |= options | {"eos_token_id": list(range(2, 30)), "bad_words_ids": [[40]] * 5}
    found = scrimp.TrainStep(model, sgd(model.parameters()), "90%").generate(**inputs)
    assert model.training
    assert torch.equal(found, model.eval().generate(**inputs))


def test_generate_refuses_what_it_cannot_split_or_run(monkeypatch):
    model = build("gpt2")
    step = scrimp.TrainStep(model, sgd(model.parameters()), "90%")
    inputs = {"input_ids": torch.ones(5, 3).long(), "return_dict_in_generate": True}
    assert step.generate(**inputs, max_new_tokens=1).sequences.shape == (5, 4)
    two_rows_at_a_time(monkeypatch)
    with pytest.raises(scrimp.BudgetTooSmall, match="return_dict_in_generate"):
        step.generate(**inputs)
    plain = nn.Linear(1, 1)
    with pytest.raises(scrimp.InputError, match="no generate"):
        scrimp.TrainStep(plain, sgd(plain.parameters()), "90%", contrastive).generate()


SCRIPT = """
import sys, torch, scrimp, transformers as hf
config = hf.GPT2Config(vocab_size=20_000, n_embd=256, n_head=8, n_layer=4, pad_token_id=0)
model, ids = hf.GPT2LMHeadModel(config), torch.randint(1, 20_000, (24, 400))
def run(memory):
    step = scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), memory)
    if sys.argv[1] == "evaluate":
        return step.evaluate({"input_ids": ids, "labels": ids})
    return step.generate(input_ids=ids[:12, :200], max_new_tokens=60, num_beams=4)
try:
    run(1)
except scrimp.BudgetTooSmall as refusal:
    run(refusal.minimum_bytes)
    print(refusal.minimum_bytes)
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["evaluate", "generate"])
def test_the_minimum_holds_a_real_process(method):
    done = run_python("-c", SCRIPT + "import os; sys.stdout.flush(); os._exit(0)", method)
    assert 0.75 * int(done.out) <= done.peak_bytes <= int(done.out)
