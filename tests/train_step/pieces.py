"""Forcing a model's calls into pieces, and comparing the result with the whole."""

import copy

import pytest
import torch
from torch.testing import assert_close

import scrimp
from scrimp.train_step import _planning
from scrimp.train_step._choosing import Choice
from scrimp.train_step._choosing_pieces import Chosen
from scrimp.train_step._pieces import Pieces
from scrimp.train_step.interception import _in_place
from scrimp.train_step.offloading import _planner
from scrimp.train_step.proving import _positions

TOO_LARGE = 2**50


def force_pieces(patch, rows=0, positions=0, level=0):
    """Let nothing fit but pieces of these sizes, as far as the proofs allow them."""

    def too_large(measure, level, count, room, *, splittable, chunkable=False):
        if splittable and not positions:
            return Choice(count, 0, 1)
        return Choice(count if splittable else 1, 0, TOO_LARGE)

    def chosen(measure, leeway, levels, room):
        allowed = leeway.smallest
        pieces = Pieces(
            allowed.cached if rows else (),
            allowed.rows and rows,
            allowed.positions and positions,
            allowed.longest,
        )
        cost = measure(pieces, levels[level])
        if not pieces:
            cost = type(cost)(TOO_LARGE)
        return Chosen(pieces, levels[level], cost)

    patch.setattr(_planning, "choose", too_large)
    patch.setattr(_planner, "choose_streamed", too_large)
    patch.setattr(_planning, "choose_pieces", chosen)
    patch.setattr(_positions, "least_chunk", lambda _: positions or TOO_LARGE)
    patch.setattr(_in_place, "_SMALLEST", 1)


def plain_update(model, mean_loss, batch):
    """Return the loss, and a copy of the model after one step of SGD at a rate of 1."""
    plain = copy.deepcopy(model)
    loss = mean_loss(plain, copy.deepcopy(batch))
    loss.backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    return loss.item(), plain


def step_of(model, loss=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    return scrimp.TrainStep(model, optimizer, "90%", loss, **options)


def assert_updates_as(expected, model, batch, loss=None, atol=2e-6, **options):
    """`expected` is a loss and the model after its update."""
    step = step_of(model, loss, **options)
    assert step(batch) == pytest.approx(expected[0], rel=1e-5)
    assert_close(model.state_dict(), expected[1].state_dict(), atol=atol, rtol=1e-4)
    return step


def whole_update(model, batch, loss=None, **options):
    """Return what `plain_update` does, from a `TrainStep` with room for everything."""
    whole = copy.deepcopy(model)
    return step_of(whole, loss, **options)(batch), whole
