import math
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scrimp.optim._loss_weight import LossWeight
from scrimp.optim._schedule import Schedule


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


def test_a_loss_weight_is_linear_between_its_points_and_constant_outside():
    weight = LossWeight.parse("0:1,100000:0.1,300000:0")
    assert [weight.at(n) for n in (0, 50_000, 200_000)] == pytest.approx([1, 0.55, 0.05])
    assert weight.at(300_000) == weight.at(10**9) == 0
    assert LossWeight.parse(" 5 : 2, 7:4").at(1) == LossWeight.parse("2").at(99) == 2


@given(st.dictionaries(st.integers(0, 99), st.floats(0, 1e9), min_size=2), st.integers(0, 120))
def test_a_loss_weight_reads_back_and_stays_between_its_points(points, step):
    weight = LossWeight(tuple(sorted(points.items())))
    assert LossWeight.parse(str(weight)) == weight
    assert min(points.values()) - 1e-6 <= weight.at(step) <= max(points.values()) + 1e-6
    assert weight.at(step) == points.get(step, weight.at(step))


def test_any_text_is_a_usable_loss_weight_or_a_value_error():
    accepted = []

    @settings(max_examples=300)
    @given(st.text("0123456789:,.-eninfa ", max_size=12))
    def check(text):
        with suppress(ValueError):
            assert 0 <= LossWeight.parse(text).at(3) < math.inf
            accepted.append(text)

    check()
    assert len(accepted) >= 10
