"""The real peak for long rows and coupled losses, at the minimum that a refusal states."""

import json

import pytest
import torch
import torch.nn.functional as F

import scrimp
from tests.support import MIB, in_a_child, run_python

hf = pytest.importorskip("transformers")
SIZES = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}


def minimum_or(work):
    try:
        return work()
    except scrimp.BudgetTooSmall as refusal:
        return refusal.minimum_bytes


def long_row(memory, length, method, scratch):
    config = hf.LlamaConfig(**SIZES, intermediate_size=1024, max_position_embeddings=2**17)
    model = hf.LlamaForCausalLM(config).train()
    optimizer = torch.optim.AdamW(model.parameters()) if method == "train" else None
    step = scrimp.TrainStep(model, optimizer, int(memory), offload=scratch)
    ids = torch.randint(3, 512, (1, int(length)))
    batch = {"input_ids": ids, "labels": ids}
    methods = {
        "train": lambda: step(batch),
        "evaluate": lambda: step.evaluate(batch),
        "generate": lambda: step.generate(input_ids=ids, max_new_tokens=3).float().mean().item(),
    }
    return minimum_or(methods[method])


def contrastive(memory, rows):
    def loss(model, batch):
        first, second = (model(ids).last_hidden_state.mean(1) for ids in batch)
        return F.cross_entropy(first @ second.T, torch.arange(len(first))), 1

    model = hf.BertModel(hf.BertConfig(**SIZES, intermediate_size=512)).train()
    step = scrimp.TrainStep(model, torch.optim.AdamW(model.parameters()), int(memory), loss)
    return minimum_or(lambda: step(list(torch.randint(512, (2, int(rows), 64)))))


def minimum(job, *args):
    return json.loads(run_python(*in_a_child(job, MIB, *args)).out)


def assert_fits(budget, job, *args):
    done = run_python(*in_a_child(job, budget, *args))
    assert isinstance(json.loads(done.out), float), "it was refused"
    assert 0.8 * budget <= done.peak_bytes <= budget


@pytest.mark.slow
@pytest.mark.parametrize("method", ["train", "evaluate", "generate"])
def test_a_rows_length_does_not_set_the_minimum(method, scratch):
    least = minimum(long_row, 65_536, method, scratch)
    assert least <= 1.1 * minimum(long_row, 2048, method, scratch)
    assert_fits(least, long_row, 16_384, method, scratch)


@pytest.mark.slow
def test_a_coupled_batchs_height_hardly_sets_the_minimum():
    least = minimum(contrastive, 1024)  # whole, its activations take over 1 GiB
    assert least <= 1.1 * minimum(contrastive, 16)
    assert_fits(least, contrastive, 1024)
