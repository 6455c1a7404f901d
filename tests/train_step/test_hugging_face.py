import copy

import pytest
import torch
from torch.testing import assert_close

import scrimp
from scrimp.train_step._blocks import checkpointing_levels
from tests.support import ROOT, run_python
from tests.train_step.hugging_face import (
    MODELS,
    build,
    hf,
    uneven_batch,
)
from tests.train_step.plain import assert_trains_as_plain, force, sgd


@pytest.mark.parametrize("name", MODELS)
def test_three_updates_equal_plain_pytorchs(monkeypatch, name):
    force(monkeypatch, micro_batches=5, level=-1)
    model = build(name)
    plain = copy.deepcopy(model)
    step, theirs = scrimp.TrainStep(model, sgd(model.parameters()), "90%"), sgd(plain.parameters())
    for _ in range(3):
        theirs.zero_grad()
        (loss := plain(**(batch := uneven_batch())).loss).backward()
        theirs.step()
        assert step(batch) == pytest.approx(loss.item(), rel=1e-5)
    assert step.plan.chunked_loss == MODELS[name][2]
    assert len(step.plan.recomputed) == (4 if name in ("t5", "bart") else 2)
    assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    assert model.config.to_dict() == plain.config.to_dict()


def test_the_model_still_saves_and_generates(tmp_path):
    model, batch = build("t5"), uneven_batch()
    with torch.autocast("cpu"):
        scrimp.TrainStep(model, torch.optim.AdamW(model.parameters()), "90%")(batch)
    model.save_pretrained(tmp_path)
    models = model.eval(), type(model).from_pretrained(tmp_path)
    assert_close(*(each.generate(batch["input_ids"], max_new_tokens=5) for each in models))


def test_a_loss_that_is_no_mean_over_labels_is_not_split(monkeypatch):
    force(monkeypatch, micro_batches=5)
    model = build("llama")
    model.register_forward_hook(lambda _, __, out: type(out)(loss=out.logits.square().sum()))
    step = scrimp.TrainStep(model, sgd(model.parameters()), "90%")
    expected = model(**(batch := uneven_batch())).loss.item()
    assert step(batch) == pytest.approx(expected)
    assert "not a mean" in step.plan.unsplit_because


def test_layers_that_may_be_dropped_are_all_measured():
    def working(layerdrop):
        model.model.encoder.layerdrop = model.model.decoder.layerdrop = layerdrop
        step = scrimp.TrainStep(model, torch.optim.SGD(model.parameters()), "90%")
        step(batch)
        return step.plan.parts["working"]

    model, batch = build("bart"), uneven_batch()
    assert working(0.99) == working(0.0)


def test_a_resnet_recomputes_its_residual_blocks_and_its_stem(monkeypatch):
    model = hf.ResNetModel(hf.ResNetConfig(hidden_sizes=[64, 64], depths=[2, 2], embedding_size=8))
    blocks = [f"encoder.stages.{s}.layers.{n}" for s in range(2) for n in range(2)]
    assert [block.name for block in checkpointing_levels(model)[5]] == ["embedder", *blocks]

    def loss(model, pixels):
        return model(pixels).pooler_output.square().sum(), len(pixels)

    force(monkeypatch, 1, level=0)
    batches = [torch.randn(4, 3, 64, 64)]
    kept = assert_trains_as_plain(model, loss, batches).plan.parts["working"]
    force(monkeypatch, 1, level=4)
    assert assert_trains_as_plain(model, loss, batches).plan.parts["working"] < kept


def test_a_batch_needs_labels():
    model = build("gpt2")
    with pytest.raises(scrimp.InputError, match='"labels"'):
        scrimp.TrainStep(model, sgd(model.parameters()))({"input_ids": torch.ones(1, 2).long()})


@pytest.mark.downloads
@pytest.mark.parametrize(("job", "budget"), [("t5", 1.75 * 2**30), ("gpt2", 2 * 2**30)])
def test_pretrained_models_train_in_their_budgets(job, budget):
    done = run_python(ROOT / "bench/train_step.py", job, "--side", "ours", "--updates", 2)
    assert done.peak_bytes <= budget


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_hooks_that_a_model_adds_at_its_first_call_are_added_once(monkeypatch, micro_batches):
    def loss(model, ids):
        states = model(input_ids=ids, output_hidden_states=True).hidden_states
        assert len(states) == model.config.num_hidden_layers + 1
        return states[-2].square().sum(), ids.numel()

    force(monkeypatch, micro_batches)
    model = build("llama")
    step = scrimp.TrainStep(model, sgd(model.parameters()), None, loss)
    ids = torch.randint(3, 20, (4, 6))
    expected = torch.div(*loss(copy.deepcopy(model), ids)).item()
    assert step(ids) == pytest.approx(expected, 1e-5)
    assert len(step.plan.micro_batches) == micro_batches
    loss(model, ids)
