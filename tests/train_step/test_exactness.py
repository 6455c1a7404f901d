"""Losses and models that a split could get wrong. Each must give plain PyTorch's update."""

import copy
import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.train_step.restoring import _hooks
from tests.support import minimum_of, run_python
from tests.train_step.hugging_face import BART, LLAMA, SMALL, build, hf, uneven_batch
from tests.train_step.losses import contrastive, examples, flat, network
from tests.train_step.plain import force


def reseed(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def compare(make, batches, **options):
    """Train `make()`, a model and its loss, both ways. Return the plan of the last update."""
    found = []
    for ours in (True, False):
        reseed(0)
        model, loss = make()
        start, optimizer = flat(model.train()), torch.optim.SGD(model.parameters(), lr=0.05)
        step = ours and scrimp.TrainStep(model, optimizer, "90%", loss, **options)
        for seed, batch in enumerate(copy.deepcopy(batches)):
            reseed(seed)
            if ours:
                step(batch)
                plan = step.plan
            else:
                optimizer.zero_grad()
                total, count = loss(model, batch) if loss else (model(**batch).loss, 1)
                (total / count).backward()
                optimizer.step()
        found.append((flat(model) - start, random_state()))
    (change, state), (expected, expected_state) = found
    assert (change - expected).norm() <= 1e-4 * expected.norm()
    assert state == expected_state
    return plan


def token_sum(logits, batch, **options):
    options = {"reduction": "sum"} | options
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), **options)


def tokens(batch):
    return (batch["labels"] >= 0).sum()


WEIGHTS = torch.tensor([1.0, 1.0, 5.0, 1.0])
# Each term, as a function of the logits and the batch, and whether it is a sum over rows.
TERMS = {
    "tokens": (token_sum, True),
    "weighted tokens": (lambda y, b: token_sum(y, b, weight=WEIGHTS), True),
    "sentences": (lambda y, b: F.cross_entropy(y[:, 0], b["classes"], reduction="sum"), True),
    "sentence mean": (lambda y, b: y.square().mean() * tokens(b), False),
    "class mean": (lambda y, b: F.cross_entropy(y[:, 0], b["classes"], WEIGHTS) * len(y), False),
    "contrastive": (lambda y, b: (y[:, 0] @ y[:, 1].T).logsumexp(1).sum(), False),
    "centred": (lambda y, b: (y - y.mean(0)).square().sum(), False),
    "third largest": (lambda y, b: y[:, 0, 0].sort().values[:-2].sum(), False),
    "penalty": (lambda y, b: y.square().sum().sqrt(), False),
}
# What happens before each layer, and whether that leaves the rows independent.
QUIRKS = {
    "none": (lambda x, batch, rng: x, True),
    "torch once": (lambda x, batch, rng: x * (torch.rand([]) + 0.5), True),
    "numpy once": (lambda x, batch, rng: x * (np.random.random() + 0.5), True),
    "random once": (lambda x, batch, rng: x * (random.random() + 0.5), True),
    "own generator": (lambda x, batch, rng: x * (rng.random() + 0.5), True),
    "in place": (lambda x, batch, rng: x + batch["x"].mul_(0.9).clone(), True),
    "noise": (lambda x, batch, rng: x + torch.randn_like(x), False),
    "numpy noise": (lambda x, batch, rng: x + torch.tensor(rng.random(x.shape)).float(), False),
    "activation hook": (lambda x, batch, rng: clamped(x), False),
}


def clamped(x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad.clamp(-0.003, 0.003))
    return x


@settings(max_examples=80)
@given(
    terms=st.dictionaries(
        st.sampled_from(list(TERMS)), st.sampled_from([1, 0.05]), min_size=1, max_size=2
    ),
    quirk=st.sampled_from(list(QUIRKS)) | st.just("none"),
    hook=st.sampled_from([None, None, "register_hook", "register_post_accumulate_grad_hook"]),
    starts_even=st.booleans(),
    micro_batches=st.sampled_from([2, 7]),
    level=st.sampled_from([0, -1]),
)
@pytest.mark.slow
def test_any_loss_gives_the_plain_update(terms, quirk, hook, starts_even, micro_batches, level):
    def make():
        model, rng = network(), np.random.default_rng(0)

        def loss(model, batch):
            x = batch["x"].clone()
            for layer in model:
                x = layer(QUIRKS[quirk][0](x, batch, rng))
            return sum(TERMS[name][0](x, batch) * gain for name, gain in terms.items()), tokens(
                batch
            )

        for weight in model.parameters():
            if hook == "register_hook":
                weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
            elif hook:
                getattr(weight, hook)(lambda w: [w.grad.clamp_(-0.01, 0.01), None][1])
        return model, loss

    reseed(1)
    with pytest.MonkeyPatch.context() as patch:
        force(patch, micro_batches, level)
        plan = compare(make, [examples(even=starts_even), examples()])
    if QUIRKS[quirk][1] and all(TERMS[name][1] for name in terms):
        assert len(plan.micro_batches) == micro_batches
    assert len(plan.micro_batches) > 1 or plan.unsplit_because


def test_a_refusal_gives_the_reason_and_a_minimum_that_works_and_always_overrides(monkeypatch):
    def update(memory, **options):
        step = scrimp.TrainStep(
            model, torch.optim.SGD(model.parameters()), memory, contrastive, **options
        )
        step(x)
        return step.plan

    model, x = network(), torch.randn(16, 100_000, 6)
    with pytest.raises(scrimp.BudgetTooSmall, match=r"not split, .* its rows meet in") as refusal:
        update(1)
    assert update(refusal.value.minimum_bytes).micro_batches == (16,)
    assert minimum_of(update, split="always") < refusal.value.minimum_bytes
    force(monkeypatch, 4)
    assert len(update("90%", split="always").micro_batches) == 4
    with pytest.raises(scrimp.InputError, match="always"):
        update("90%", split="yes")


class Weighted:
    def forward(self, labels=None, **inputs):
        logits = super().forward(**inputs).logits
        weights = torch.ones(logits.shape[-1]).index_fill_(0, torch.tensor([2]), 20)
        loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), weights)
        return hf.modeling_outputs.MaskedLMOutput(loss=loss, logits=logits)


class PerSentence:
    def forward(self, labels=None, **inputs):
        logits = super().forward(**inputs).logits
        each = F.cross_entropy(logits.mT, labels, reduction="none")
        loss = (each.sum(1) / (labels >= 0).sum(1).clamp(min=1)).mean()
        return hf.modeling_outputs.MaskedLMOutput(loss=loss, logits=logits)


@pytest.mark.parametrize(
    ("mixin", "head"),
    [
        (Weighted, "SequenceClassification"),
        (Weighted, "TokenClassification"),
        (Weighted, "MaskedLM"),
        (PerSentence, "MaskedLM"),
    ],
)
def test_a_subclass_with_its_own_loss(monkeypatch, mixin, head):
    force(monkeypatch, 5)
    config, batch = build("masked").config, dict(uneven_batch())
    config.num_labels, batch["labels"][1, -1] = 50, 2
    if head == "SequenceClassification":
        batch["labels"] = torch.tensor([0, 1, 1, 2, 3])
    kind = type("Model", (mixin, getattr(hf, f"BertFor{head}")), {})
    plan = compare(lambda: (kind(config), None), [batch])
    assert plan.unsplit_because
    assert not plan.chunked_loss


def test_a_mixture_of_experts_is_split_only_without_its_balancing_loss(monkeypatch):
    force(monkeypatch, 5)
    for balances in (True, False):
        config = hf.MixtralConfig(
            **SMALL, **LLAMA, num_local_experts=4, output_router_logits=balances
        )
        plan = compare(lambda c=config: (hf.MixtralForCausalLM(c), None), [uneven_batch()])
        assert len(plan.micro_batches) == (1 if balances else 5)


def test_layer_drop_drops_the_same_layers_in_every_micro_batch(monkeypatch):
    force(monkeypatch, 5)
    config = hf.BartConfig(
        **SMALL, **BART, dropout=0.0, encoder_layerdrop=0.5, decoder_layerdrop=0.5
    )
    batches = [uneven_batch() for _ in range(3)]
    plan = compare(lambda: (hf.BartForConditionalGeneration(config), None), batches)
    assert len(plan.micro_batches) == 5


def test_spec_augment_masks_once_and_leaves_the_callers_features(monkeypatch):
    force(monkeypatch, 4)
    shape = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 8}
    shape |= {"max_source_positions": 100, "decoder_start_token_id": 1, "decoder_ffn_dim": 8}
    config = hf.WhisperConfig(**SMALL, **shape, encoder_ffn_dim=8, apply_spec_augment=True)
    batch = {"input_features": torch.randn(4, 8, 200), "labels": torch.randint(50, (4, 6))}
    plan = compare(lambda: (hf.WhisperForConditionalGeneration(config), None), [batch])
    assert "random numbers for each row" in plan.unsplit_because
    model = hf.WhisperForConditionalGeneration(config).train()
    scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), "90%")(batch)
    assert batch["input_features"].all()


class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.empty(len(x), 1, 1).bernoulli_(0.5) * 2 if self.training else x


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.Dropout1d(0.5), DropPath()])
def test_micro_batches_that_share_a_draw_do_not_share_their_dropout(monkeypatch, layer):
    def loss(model, x):
        y = model(x)
        seen.append((torch.rand([]).item(), str((y == 0).tolist())))
        return y.sum(), len(x)

    force(monkeypatch, 4)
    model, seen = nn.Sequential(nn.Linear(3, 3), layer), []
    step = scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), "90%", loss)
    step(torch.randn(120, 2, 3))
    assert not step.plan.unsplit_because
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [1, 4]


CALLS = 0


def count_call(*_):
    global CALLS
    CALLS += 1


@pytest.mark.parametrize("micro_batches", [1, 5])
def test_hooks_see_each_micro_batch_once_and_no_measuring(monkeypatch, micro_batches):
    def total(*_):
        nonlocal in_closure
        in_closure += 1
        tally.add_(1)

    force(monkeypatch, micro_batches)
    model, rows, in_closure, tally, mock, on_weight = (
        build("gpt2"),
        [],
        0,
        torch.zeros(()),
        Mock(return_value=None),
        [],
    )
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    model.register_forward_hook(total)
    model.transformer.register_forward_pre_hook(mock)
    model.transformer.register_forward_hook(count_call)
    model.lm_head.weight.register_hook(on_weight.append)
    before = CALLS
    scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), "90%")(uneven_batch())
    assert sum(rows) == 5
    assert {len(rows), in_closure, tally.item(), mock.call_count, CALLS - before} == {micro_batches}
    assert len(on_weight) == 1


def test_without_torchs_private_hook_lists_a_plain_model_still_trains(monkeypatch):
    force(monkeypatch, 5)
    for name in ("_OF_WEIGHTS", "_OF_MODULES"):
        monkeypatch.setattr(_hooks, name, ("_no_such_attribute",))
    assert not compare(lambda: (build("gpt2"), None), [uneven_batch()]).chunked_loss


def test_a_batch_with_no_label_warns(caplog):
    model, batch = build("t5"), uneven_batch()
    batch["labels"].fill_(-100)
    before = flat(model)
    assert scrimp.TrainStep(model, torch.optim.AdamW(model.parameters()), "90%")(batch) == 0
    assert "every label is -100" in caplog.text
    assert_close(flat(model), before, rtol=0, atol=0)


@pytest.mark.slow
def test_a_compiled_model_is_bypassed_and_says_so_once():
    script = """
import torch, scrimp
graphs = []
model = torch.compile(torch.nn.Linear(2, 2), backend=lambda graph, _: graphs.append(1) or graph)
loss = lambda model, x: (model(x).sum(), len(x))
step = scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), "90%", loss)
for rows in (3, 4):
    step(torch.ones(rows, 2))
print(len(graphs), model(torch.ones(1, 2)) is not None and len(graphs))
"""
    done = run_python("-c", script)
    assert (done.out, done.err.count("torch.compile is bypassed")) == ("0 1\n", 1)


def test_a_pass_leaves_room_for_both_gradients_of_large_logits(monkeypatch):
    def loss(model, labels):
        logits = model(labels[:, None].float())
        return nn.functional.cross_entropy(logits, labels, reduction="sum"), len(labels)

    asked = []
    monkeypatch.setattr("scrimp.train_step._passes.make_room", lambda _, n, __: asked.append(n))
    model = nn.Linear(1, 2**14)
    optimizer = torch.optim.SGD(model.parameters())
    scrimp.TrainStep(model, optimizer, "90%", loss, split=False)(torch.arange(128))
    assert min(asked) >= 0.99 * 2 * 128 * 2**14 * 4
