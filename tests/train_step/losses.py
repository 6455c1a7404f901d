"""A network, its examples, and a loss that couples their rows."""

import torch
import torch.nn.functional as F
from torch import nn


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def network():
    layers = (nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3))
    return nn.Sequential(*layers, nn.Linear(6, 4))


def examples(rows=7, *, even=False):
    lengths = torch.full((rows, 1), 5) if even else torch.randperm(rows)[:, None] % 5 + 1
    labels = torch.randint(4, (rows, 5)).masked_fill(torch.arange(5) >= lengths, -100)
    classes = torch.zeros(rows).long() if even else torch.randperm(rows) % 4
    return {"x": torch.randn(rows, 5, 6), "labels": labels, "classes": classes}


def contrastive(model, x):
    y = model(x).mean(1)
    return F.cross_entropy(y @ y.T, torch.arange(len(y)), reduction="sum"), len(y)
