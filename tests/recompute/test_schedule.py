from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scrimp.recompute._schedule import Schedule
from tests.recompute.optimum import revolve


def replay(steps, spare, state, graph):
    """Follow a schedule, check that it is valid and fits, and count its recomputed steps."""
    stored, end, runs = [0], steps, 0
    for leg in Schedule(steps, spare, state, graph).legs():
        assert (leg.start, leg.saved.stop) == (stored[-1], end)
        stored += leg.stores
        assert stored[-1] <= leg.saved.start < end
        assert (len(stored) - 1) * state + (len(leg.saved) - 1) * graph <= spare
        runs, end = runs + end - leg.start, leg.saved.start
        if stored[-1] == end:
            stored.pop()
    assert end == 0
    return runs - steps


@given(st.integers(1, 600), st.integers(0, 40))
def test_with_one_saved_graph_it_is_revolve(steps, slots):
    assert replay(steps, slots, state=1, graph=slots + 1) == revolve(steps, slots + 1)


@given(st.integers(1, 600), st.integers(0, 400), st.integers(1, 9), st.integers(0, 50))
def test_more_saved_graphs_never_do_worse_than_revolve(steps, spare, state, extra):
    assert replay(steps, spare, state, state + extra) <= revolve(steps, spare // state + 1)


@settings(max_examples=30)
@given(st.integers(1, 70), st.integers(0, 40), st.integers(2, 8))
def test_it_is_close_to_the_best_mix_of_states_and_saved_graphs(steps, spare, graph):
    @cache
    def best(n, room):
        fit = 1 + room // graph
        if n <= fit:
            return 0
        stores = (
            left + best(n - left, room - 1) + best(left, room) for left in range(1, n) if room
        )
        return min([n - fit + best(n - fit, room), *stores])

    assert steps + replay(steps, spare, 1, graph) <= 1.06 * (steps + best(steps, spare))


@pytest.mark.parametrize(
    ("steps", "spare", "most"), [(1000, 9990, 0), (1000, 500, 999), (100_000, 255, 2 * 100_000)]
)
def test_everything_kept_one_level_and_binomial(steps, spare, most):
    assert replay(steps, spare, state=1, graph=10) <= most
