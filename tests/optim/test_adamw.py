import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from scrimp.optim import _adamw
from scrimp.optim._optimizer import Optimizer
from scrimp.optim._schedule import Schedule
from scrimp.ranks._group import ALONE
from scrimp.ranks._saving import Saved


def AdamW(values, grads, **settings):
    return Optimizer(Saved({"all": values.shape}, values), grads, {}, ALONE, **settings)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("clip_norm", [0, 1.0, 1e4])
def test_it_equals_torchs_adamw_after_clipping(device, monkeypatch, fused, clip_norm):
    assert _adamw._fused_adamw is not None
    if not fused:
        monkeypatch.setattr(_adamw, "_fused_adamw", None)
    values = torch.randn(300_001, device=device)
    grads, plain = torch.empty_like(values), values.double().requires_grad_()
    ours = AdamW(values, grads, weight_decay=0.1, clip_norm=clip_norm)
    theirs = torch.optim.AdamW([plain], lr=0.01, betas=(0.9, 0.98), weight_decay=0.1)
    for step in range(1, 5):
        plain.grad = grads.normal_(std=step).double()
        norm = torch.nn.utils.clip_grad_norm_(plain, clip_norm or math.inf)
        theirs.step()
        assert ours.step(0.01) == pytest.approx(norm.item(), rel=1e-5)
    assert_close(values, plain.detach().float())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_gradient_changes_nothing(bad):
    values = torch.ones(3)
    optimizer = AdamW(values, torch.tensor([1, bad, 1]), weight_decay=0.1, clip_norm=1)
    assert not math.isfinite(optimizer.step(0.1))
    assert values.eq(1).all()
    assert optimizer.steps == 0
    assert not any(moment.local.any() for moment in optimizer.saved())


def test_the_schedules_corners():
    schedule = Schedule(peak=2.0, warmup=100, cooldown=0.5, total=800)
    assert [schedule.rate(step) for step in (50, 100, 400)] == [1, 2, 1]
    assert schedule.rate(800) == pytest.approx(2 * math.sqrt(1 / 8) / 401)
    assert Schedule(2.0, 0, 0.0, 10).rate(10) == Schedule(2.0, 0, 0.5, None).rate(10**6) == 2


@given(st.integers(0, 50), st.floats(0, 1), st.integers(1, 200))
def test_the_rate_rises_then_falls_and_stays_positive(warmup, cooldown, total):
    rates = [Schedule(1.0, warmup, cooldown, total).rate(step) for step in range(1, total + 1)]
    assert all(0 < rate <= 1 for rate in rates)
    assert all(a < b for a, b in pairwise(rates[:warmup]))
    assert all(a >= b for a, b in pairwise(rates[max(0, warmup - 1) :]))
