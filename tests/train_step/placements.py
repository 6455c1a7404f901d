"""Forcing where offloaded tensors go, and reading them back."""

from dataclasses import replace

import torch

from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store
from scrimp.train_step._choosing import Choice
from scrimp.train_step.offloading import _offloader, _planner, _streamed_blocks
from scrimp.train_step.offloading._placement import KINDS, placed


def offload_as(patch, device="cpu", kinds=KINDS, kept=0.0, micro_batches=1, chunks=1, host=False):
    """Offload all of `kinds` but the share `kept`, in slices that are tiny too."""

    def streamed(measure, level, rows, room, *, splittable, chunkable):
        parts, each = min(rows, micro_batches) if splittable else 1, chunks if chunkable else 1
        cost = measure(-(-rows // parts), each)
        return Choice(parts, level, cost.nbytes, chunks=each, saved_bytes=cost.saved_bytes)

    def best_fit(planner, batch, constraints):
        fit = planner._streamed_fit if kinds == KINDS else planner._fit_in_memory
        return fit(batch, constraints), kinds

    def partly(items, spare, saved=0, *others):
        return placed(items, int(kept * (saved + sum(i.nbytes for i in items))), saved, *others)

    where = get_device(device)
    patch.setattr(where, "profile", replace(where.profile, slice_elements=200))
    patch.setattr(_offloader, "_SMALLEST", 1)
    patch.setattr(_streamed_blocks, "_SMALLEST_INPUT", 1)
    patch.setattr(_planner, "choose_streamed", streamed)
    patch.setattr(_planner, "placed", partly)
    patch.setattr(_planner.OffloadPlanner, "_best_fit", best_fit)
    if not host:
        patch.setattr(Store, "host_room", lambda _: 0)


def adamw(weights):
    """A large epsilon keeps rounding errors in gradients near 0 from becoming whole steps."""
    weights = list(weights)
    groups = [{"params": weights[::2], "weight_decay": 0.3}, {"params": weights[1::2], "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4)


def values_of(model):
    return {name: value.cpu() for name, value in model.state_dict().items()}
