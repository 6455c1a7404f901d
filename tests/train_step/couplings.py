"""Terms of a loss, and layers, that do or do not let a batch's rows affect each other.

A term takes the model's output `y` of (rows, time, 4) and the batch, and gives a sum. The rare
couplings touch only the rows 5 and 9 of twelve, which no sample of four need include.
"""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import scrimp

ROWS, TIME, WIDTH = 12, 5, 6
HEAD = torch.linspace(-1, 1, 28).view(7, 4)
CLASS_WEIGHTS = torch.ones(40).index_fill(0, torch.tensor(29), 1.5)


def examples(*, rare=True):
    lengths = torch.randperm(ROWS) % TIME + 1
    topics = torch.arange(ROWS) + 20
    if rare:
        topics[5] = topics[9]
    mask = torch.arange(TIME) < lengths[:, None]
    return {
        "x": torch.randn(ROWS, TIME, WIDTH),
        "labels": torch.randint(4, (ROWS, TIME)).masked_fill(~mask, -100),
        "mask": mask,
        "lengths": lengths,
        "topics": topics,
    }


def each(y):
    return y.square().sum((1, 2))


def in_chunks(y, batch):
    logits, labels = y.flatten(0, 1).split(7), batch["labels"].flatten().split(7)
    pairs = zip(logits, labels, strict=True)
    return sum(F.cross_entropy(part, target, reduction="sum") for part, target in pairs)


def one_by_one(y, batch):
    total = 0
    for row, length in enumerate(batch["lengths"].tolist()):
        total = total + y[row, :length].square().sum().sqrt() / length
    return total


def into_a_buffer(y, batch):
    out = y.new_zeros(len(y), TIME)
    for time in range(TIME):
        out[:, time] = y[:, : time + 1].sum((1, 2)).tanh()
    return out.sum()


def packed(y, batch):
    sequence = pack_padded_sequence(y, batch["lengths"], batch_first=True, enforce_sorted=False)
    padded, lengths = pad_packed_sequence(sequence._replace(data=sequence.data.sin()))
    return (padded.sum(0) / lengths[:, None]).square().sum()


def routed(y, batch):
    tokens = y.flatten(0, 1)
    choice, out = tokens.argmax(1), torch.zeros_like(tokens)
    for expert in range(4):
        (places,) = torch.where(choice == expert)
        out.index_add_(0, places, (tokens[places] + HEAD[expert]).sin())
    return out.square().sum()


def logged(y, batch):
    total = each(y).sum()
    assert torch.isfinite(total)
    f"{total.item():.3f} {y.argmax(2).tolist()} {y}".encode()
    return total


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def pairs_of(y):
    """Chosen and rejected answers, joined along the rows as preference losses do."""
    chosen, rejected = torch.cat([y, y.flip(1).cos()]).cumsum(1)[:, -1].chunk(2)
    return -F.logsigmoid(chosen - rejected).sum()


APART = {
    "tokens": lambda y, b: F.cross_entropy(y.mT, b["labels"], reduction="sum"),
    "token mean": lambda y, b: F.cross_entropy(y.mT, b["labels"]) * b["mask"].sum(),
    "smoothed": lambda y, b: F.cross_entropy(
        y.flatten(0, 1), b["labels"].flatten(), label_smoothing=0.1, reduction="sum"
    ),
    "row mean": lambda y, b: F.mse_loss(y, b["x"][..., :4]) * len(y),
    "flat": lambda y, b: F.binary_cross_entropy_with_logits(
        y.flatten(), b["x"][..., :4].sigmoid().flatten(), reduction="sum"
    ),
    "masked": lambda y, b: (y.square().sum(2) * b["mask"]).sum(),
    "selected": lambda y, b: y[b["mask"]].abs().sum(),
    "filled": lambda y, b: y.masked_fill(~b["mask"][..., None], -9).amax(1).sum(),
    "last token": lambda y, b: y[torch.arange(len(y)), b["lengths"] - 1].square().sum(),
    "gathered": lambda y, b: y.log_softmax(2).gather(2, b["labels"].clamp(0)[..., None]).sum(),
    "trimmed": lambda y, b: (
        y[:, : (n := max(b["lengths"].tolist()))].square() * b["mask"][:, :n, None]
    ).sum(),
    "dice for each row": lambda y, b: (y.sigmoid().sum((1, 2)) / (1 + each(y))).sum(),
    "time first": lambda y, b: torch.einsum("tbi,sbi->bts", *[y.transpose(0, 1)] * 2).sin().sum(),
    "triplets": lambda y, b: F.triplet_margin_loss(y[:, 0], y[:, 1], y[:, 2], reduction="sum"),
    "scrimp's head": lambda y, b: scrimp.nn.linear_cross_entropy(
        y, HEAD, b["labels"], reduction="sum"
    ),
    "scan": lambda y, b: scrimp.scan(
        lambda h, x: ((h + x).tanh(), None), y[:, 0], y.transpose(0, 1), lengths=b["lengths"]
    )[0].sum(),
    "reversed": lambda y, b: each(Reversed.apply(y)).sum(),
    "preferences": lambda y, b: pairs_of(y),
    "in chunks": in_chunks,
    "one by one": one_by_one,
    "into a buffer": into_a_buffer,
    "packed": packed,
    "routed": routed,
    "logged": logged,
}


def same_topic(batch):
    return (batch["topics"][:, None] == batch["topics"]).triu(1)


def duplicates_in_python(y, batch):
    topics = batch["topics"].tolist()
    pairs = [(a, b) for b in range(len(y)) for a in range(b) if topics[a] == topics[b]]
    return each(y).sum() + sum((y[a] - y[b]).square().sum() for a, b in pairs)


def weights_from_python(y, batch):
    topics = batch["topics"].tolist()
    return (each(y) * torch.tensor([1 / topics.count(topic) for topic in topics])).sum()


def partners(y, batch):
    firsts = (batch["topics"][:, None] == batch["topics"]).int().argmax(1)
    return (y * y[firsts]).sum()


def large_groups(y, batch):
    groups = [group for group in y.split(6) if len(group) == 6]
    return each(y).sum() + sum(group.mean(0).square().sum() for group in groups)


def hardest_by_numpy(y, batch):
    order = np.argsort(each(y).detach().numpy())
    return each(y)[order[-6:].copy()].sum()


def balancing(y, batch):
    counts = F.one_hot(y.argmax(2), 4).sum((0, 1)).float()
    return each(y).sum() + 1e-4 * (counts * y.softmax(2).sum((0, 1))).sum()


def branching(y, batch):
    if each(y).sum() > 8 * each(y).mean():
        y = y.tanh()
    return each(y).sum()


class ClippedTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * (7 / grad.ne(0).flatten(1).any(1).sum()).clamp(max=1)


def mixed_up(y, batch):
    """Only the second batch of a test, which has the rare topic, is mixed."""
    if CALLS_FOR_MIXUP:
        y = y + 0.001 * y.roll(1, 0)
    return each(y).sum()


CALLS_FOR_MIXUP = []
TOGETHER = {
    "rare pairs": lambda y, b: each(y).sum() + (y[:, 0] @ y[:, 1].T * same_topic(b)).sum(),
    "rare pairs, found": lambda y, b: each(y).sum() + each(y[same_topic(b).nonzero()[:, 0]]).sum(),
    "faint": lambda y, b: each(y).sum() + 1e-7 * y.mean(0).square().sum(),
    "top six": lambda y, b: each(y).topk(min(6, len(y))).values.sum(),
    "all but the first five": lambda y, b: each(y)[5:].sum() + y.sum(),
    "from five rows": lambda y, b: each(y).sum() + (y.std(0).sum() if len(y) > 4 else 0),
    "at most eight": lambda y, b: each(y).sum() * len(y) / min(8, len(y)),
    "rare class": lambda y, b: (
        F.cross_entropy(y[:, 0].repeat(1, 10), b["topics"], CLASS_WEIGHTS) * len(y)
    ),
    "rare flag": lambda y, b: (each(y) * (2 if (b["topics"] == 29).sum() > 1 else 1)).sum(),
    "rare branch": lambda y, b: each(y.tanh() if b["topics"].tolist().count(29) > 1 else y).sum(),
    "rare counts": lambda y, b: (each(y) / b["topics"].bincount()[b["topics"]]).sum(),
    "longest": lambda y, b: (each(y) / b["lengths"].max()).sum(),
    "dice": lambda y, b: len(y) * y.sigmoid().sum() / (1 + each(y).sum()),
    "scaled by a read": lambda y, b: each(y / max(20.0, each(y).sum().item())).sum(),
    "clipped in backward": lambda y, b: each(ClippedTogether.apply(y)).sum(),
    "duplicates in Python": duplicates_in_python,
    "weights from Python": weights_from_python,
    "partners": partners,
    "large groups": large_groups,
    "hardest by NumPy": hardest_by_numpy,
    "balancing": balancing,
    "branching": branching,
    "mixed up later": mixed_up,
}


class Stateful(nn.Module):
    """A layer that reads a buffer, and then lets `change` have its way with it."""

    def __init__(self, change, size=WIDTH):
        super().__init__()
        self.change = change
        self.register_buffer("state", torch.zeros(size))
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        y = self.layer(x) - self.state[:WIDTH]
        self.change(self, y.detach())
        return y.tanh()


class Remembering(nn.Module):
    """Its state is in an object of its own, so nothing would put it back between micro-batches."""

    def __init__(self):
        super().__init__()
        self.memory = SimpleNamespace(last=torch.zeros(WIDTH))
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        y = self.layer(x) - self.memory.last
        self.memory.last = y.detach().mean((0, 1))
        return y


def replace_state(layer, values):
    layer.state = 0.5 * layer.state + values


# Each makes a layer, and says whether a batch can still be split.
BUFFERS = {
    "none": (nn.Identity, True),
    "counter": (lambda: Stateful(lambda m, y: m.state.add_(0.1)), True),
    "replaced counter": (lambda: Stateful(lambda m, y: replace_state(m, 0.1)), True),
    "over 1 MiB": (lambda: Stateful(lambda m, y: m.state.data[:9].add_(0.1), 2**19), True),
    "spectral": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), True),
    "mean": (lambda: Stateful(lambda m, y: m.state.lerp_(y.mean((0, 1)), 0.5)), False),
    "replaced mean": (lambda: Stateful(lambda m, y: replace_state(m, y.mean((0, 1)))), False),
    "large mean": (lambda: Stateful(lambda m, y: m.state.add_(y.mean()), 2**19), False),
    "mean in Python": (lambda: Stateful(lambda m, y: m.state.add_(y.mean().item())), False),
    "rows seen": (lambda: Stateful(lambda m, y: m.state.add_(len(y) / 100)), False),
    "queue": (lambda: Stateful(lambda m, y: m.state.copy_(y[-1, 0])), False),
    "instance norm": (lambda: nn.InstanceNorm1d(TIME, track_running_stats=True), False),
}
