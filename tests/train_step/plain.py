"""Small models, and plain PyTorch to compare their updates with."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.train_step import _planning
from scrimp.train_step._choosing import Choice
from scrimp.train_step.interception import _in_place


def force(patch, micro_batches, level=0):
    """Measure as usual, but force the number of micro-batches and the checkpointing level."""

    def chosen(measure, shares, rows, room, *, splittable):
        at = range(len(shares))[level]
        return Choice(
            min(micro_batches, rows) if splittable else 1,
            at,
            measure(1 if splittable else rows, at).nbytes,
        )

    patch.setattr(_planning, "choose", chosen)
    patch.setattr(_in_place, "_SMALLEST", 1)


class Residual(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(8, 16), nn.Linear(16, 8), nn.Dropout(dropout)

    def forward(self, x, *, gain):
        return x + gain * self.drop(self.down(self.up(x).relu_()))


class Tagger(nn.Module):
    def __init__(self, dropout=0.0, sparse=False):
        super().__init__()
        self.table = nn.Embedding(11, 8, padding_idx=0, sparse=sparse)
        self.blocks = nn.ModuleList(Residual(dropout) for _ in range(4))
        self.head, self.unused = nn.Linear(8, 11), nn.Parameter(torch.ones(2))
        self.gain = nn.Parameter(torch.tensor(0.5))
        if not sparse:
            self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x, gain=self.gain)
        return self.head(x)


def tagging_loss(model, batch):
    ids, labels = batch.values() if isinstance(batch, dict) else batch
    loss = F.cross_entropy(model(ids).flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return loss, (labels != -100).sum()


def tagged(lengths=(2, 50, 0, 0, 7, 1, 30), device="cpu"):
    ids = torch.randint(11, (len(lengths), 50), device=device)
    unlabelled = torch.arange(50, device=device) >= ids.new_tensor(lengths)[:, None]
    return ids, ids.roll(1, 1).masked_fill(unlabelled, -100)


def conv_net():
    def layers(channels):
        return nn.Conv2d(channels, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True)

    trunk = [*layers(3), *(layer for _ in range(4) for layer in layers(6))]
    return nn.Sequential(*trunk, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4))


def classing_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def sgd(weights):
    return torch.optim.SGD(weights, lr=0.1, momentum=0.9, weight_decay=0.01)


def assert_trains_as_plain(model, loss, batches, make=sgd, clip=None, around=nullcontext, **close):
    plain = copy.deepcopy(model)
    attributes = [set(vars(module)) for module in model.modules()]
    optimizers = [make(list(each.parameters())) for each in (model, plain)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    step = scrimp.TrainStep(model, optimizers[0], "90%", loss, clip)
    for seed, batch in enumerate(batches):

        def closure(batch=batch):
            plain.zero_grad()
            with around():
                total, count = loss(plain, batch)
            (total / count).backward()
            if clip:
                nn.utils.clip_grad_norm_(plain.parameters(), clip)
            return (total / count).item()

        torch.manual_seed(seed)
        expected, state = optimizers[1].step(closure), torch.get_rng_state()
        torch.manual_seed(seed)
        with around():
            assert step(batch) == pytest.approx(expected, rel=close.get("rtol", 1e-5))
        assert torch.equal(state, torch.get_rng_state())
        for scheduler in schedulers:
            scheduler.step()
    assert_close(model.state_dict(), plain.state_dict(), **close)
    assert attributes == [set(vars(module)) for module in model.modules()]
    return step
