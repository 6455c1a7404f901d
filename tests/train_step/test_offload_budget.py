"""The peak memory of `offload=`, measured from outside, from the first import to the last save."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import scrimp
from tests.support import BUILD_BYTES, MIB, in_a_child, run_python

BUDGET = 704 * MIB + BUILD_BYTES


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """In fp32 it takes 770 MiB, and its embedding alone is larger than the budget's room."""
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8}
    config = hf.LlamaConfig(vocab_size=90_000, tie_word_embeddings=True, **sizes)
    folder = tmp_path_factory.mktemp("checkpoint")
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="200MB")
    return folder


def loaded(checkpoint, scratch):
    from transformers import AutoModelForCausalLM

    kind = AutoModelForCausalLM
    return scrimp.from_pretrained(kind, checkpoint, offload=scratch, dtype=torch.float32).train()


def whole_life(checkpoint, scratch):
    model, ids = loaded(checkpoint, scratch), torch.randint(90_000, (4, 16))
    optimizer, batch = (
        torch.optim.AdamW(model.parameters(), 1e-4),
        {"input_ids": ids, "labels": ids},
    )
    step = scrimp.TrainStep(model, optimizer, BUDGET, clip_norm=1.0, offload=scratch)
    first = step(batch)
    step.save(f"{scratch}-saved")
    step.load(f"{scratch}-saved")
    step.generate(input_ids=ids[:, :3], max_new_tokens=2)
    return first, step(batch), step.evaluate(batch)


def with_trainer(checkpoint, scratch):
    from transformers import TrainingArguments

    from scrimp.integrations.transformers import Trainer

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(90_000, (1, 16))] * 4
    settings = {"max_steps": 2, "save_steps": 1, "logging_steps": 1, "eval_strategy": "epoch"}
    args = TrainingArguments(f"{scratch}-out", use_cpu=True, save_total_limit=2, **settings)
    data = {"train_dataset": rows, "eval_dataset": rows}
    trainer = Trainer(loaded(checkpoint, scratch), args, **data, memory=BUDGET, offload=scratch)
    trainer.train()
    trainer.train(f"{scratch}-out/checkpoint-1")
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.slow
@pytest.mark.parametrize("job", [whole_life, with_trainer])
def test_a_model_larger_than_the_budget_is_loaded_trained_and_saved(checkpoint, scratch, job):
    done = run_python(*in_a_child(job, checkpoint, scratch))
    losses = json.loads(done.out.splitlines()[-1])
    assert losses == sorted(losses, reverse=True) and losses[0] > losses[-1]
    assert done.peak_bytes <= BUDGET


def plain_module(memory, scratch=None, forever=False):
    def loss(model, x):
        return model(x).square().sum(), len(x)

    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    optimizer = torch.optim.AdamW(model.parameters())
    step = scrimp.TrainStep(model, optimizer, int(memory), loss, offload=scratch)
    try:
        step(torch.randn(16, 1024)), step(torch.randn(16, 1024))
    except scrimp.BudgetTooSmall as refusal:
        return refusal.minimum_bytes, str(refusal)
    if forever:
        print("ready", flush=True)
        signal.pause()
    return step.plan.disk_bytes


@pytest.mark.slow
def test_a_refusal_names_offload_with_a_minimum_that_works(scratch):
    without, message = json.loads(run_python(*in_a_child(plain_module, MIB)).out)
    stated = message.splitlines()[-1].removeprefix("With offload=, a folder on a disk, it needs ")
    minimum = int(stated.removesuffix("MiB.")) * MIB
    assert minimum < without - 256 * MIB
    done = run_python(*in_a_child(plain_module, minimum, scratch))
    assert done.peak_bytes <= minimum and json.loads(done.out) > 192 * MIB


@pytest.mark.slow
def test_a_killed_run_leaves_nothing_on_the_disk(scratch):
    command = in_a_child(plain_module, 560 * MIB + BUILD_BYTES, scratch, True)
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"ready\n"
        held = [os.path.realpath(link) for link in Path(f"/proc/{child.pid}/fd").iterdir()]
        child.kill()
    assert any(path.startswith(str(scratch)) for path in held)
    assert list(scratch.iterdir()) == []


def half_precision(scratch):
    def loss(model, x):
        return model(x).float().square().sum(), len(x)

    layers = (nn.Linear(640, 640, dtype=torch.bfloat16) for _ in range(160))
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    step = scrimp.TrainStep(model, optimizer, BUDGET, loss, offload=scratch)
    for _ in range(3):
        step(torch.randn(1, 640, dtype=torch.bfloat16))
    return step.plan.parts["gradients"]


@pytest.mark.slow
def test_half_precision_gradients_that_fill_the_budget_are_not_copied(scratch):
    done = run_python(*in_a_child(half_precision, scratch))
    assert json.loads(done.out) > 128 * MIB
    assert done.peak_bytes <= BUDGET
