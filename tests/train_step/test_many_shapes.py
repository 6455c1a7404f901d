"""A long run meets many shapes of batch, and must not keep something for each."""

import json

import pytest

from tests.support import run_python

SCRIPT = """
import gc, json, random, sys, torch, scrimp, transformers as hf
from scrimp.memory._allocator import trim_heap
from scrimp.memory._host import resident_bytes
torch.manual_seed(0)
config = hf.GPT2Config(vocab_size=999, n_embd=64, n_head=8, n_layer=2)
model = hf.GPT2LMHeadModel(config).train()
optimizer = torch.optim.AdamW(model.parameters())
def batch(rows, length):
    ids = torch.randint(999, (rows, length))
    return {"input_ids": ids, "labels": ids.masked_fill(ids < 200, -100)}
try:
    scrimp.TrainStep(model, optimizer, 1)(batch(9, 360))
except scrimp.BudgetTooSmall as refusal:
    budget = refusal.minimum_bytes
step = scrimp.TrainStep(model, optimizer, budget, seed=0)
shapes = [(rows, length) for rows in range(2, 10) for length in range(8, 361)]
held, splits = [], 0
for index, shape in enumerate(random.Random(0).sample(shapes, 500), 1):
    step(batch(*shape))
    splits += len(step.plan.micro_batches) > 1
    if index % 100 == 0:
        gc.collect()
        trim_heap()
        held.append(resident_bytes())
print(json.dumps([budget, splits, held]))
"""


@pytest.mark.slow
def test_memory_is_flat_over_500_shapes():
    done = run_python("-c", SCRIPT)
    budget, splits, held = json.loads(done.out)
    print(f"MiB: {[size >> 20 for size in held]}, peak {done.peak_bytes >> 20} of {budget >> 20}")
    assert splits > 25
    assert done.peak_bytes <= budget
    assert held[-1] - held[0] < 16 * 2**20
