"""The ledger that every plan is drawn up in."""

import subprocess
import sys
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from scrimp.memory._ledger import Ledger, runtime_estimate, start_up_estimate
from scrimp.memory._profiles import HOST, PROFILES
from scrimp.memory._sizes import MIB, parse_size

sizes = st.integers(0, 4096 * MIB)
parts = st.dictionaries(st.sampled_from(["runtime", "weights", "text", "workspace"]), sizes)


@st.composite
def ledgers(draw):
    profile = draw(st.sampled_from(list(PROFILES.values())))
    ledger = Ledger(1 + draw(sizes), profile, unit=draw(st.sampled_from([1, MIB])))
    ledger = ledger.adding(draw(parts)).with_reserve().adding_on_host(draw(parts))
    return ledger.with_other_peaks(*draw(st.lists(sizes, max_size=3)))


@given(ledgers())
def test_the_minimum_is_the_smallest_budget_that_fits(ledger):
    assert replace(ledger, budget=ledger.minimum).fits
    assert not replace(ledger, budget=ledger.minimum - 1).fits
    assert sum(ledger.breakdown().values()) == ledger.peak <= ledger.minimum


@given(ledgers(), st.sampled_from([0, HOST.retry_margin]))
def test_the_budget_that_a_refusal_states_fits_with_its_margin(ledger, margin):
    error = ledger.refusal("This", ledger.where_it_goes(), margin=margin, flag=True)
    stated = parse_size(str(error).partition("Pass --memory ")[2].split()[0], int)
    assert error.minimum_bytes <= stated < ledger.minimum + margin + MIB
    assert replace(ledger, budget=error.minimum_bytes).adding({"runtime": margin}).fits


@given(ledgers(), parts)
def test_parts_add_up_and_the_room_is_what_they_leave(ledger, more):
    before = dict(ledger.parts)
    assert ledger.adding(more).room == ledger.room - sum(more.values())
    assert ledger.adding({"workspace": ledger.room}).total == ledger.budget
    assert ledger.parts == before


@given(ledgers(), sizes)
def test_host_memory_counts_only_on_the_host_and_phases_do_not_add_up(ledger, nbytes):
    if ledger.profile.is_host:
        assert ledger.with_other_peaks(nbytes).peak == max(ledger.peak, nbytes)
        assert ledger.adding_on_host({"text": nbytes}).total == ledger.total + nbytes
    else:
        assert ledger.with_other_peaks(nbytes).adding_on_host({"text": nbytes}) == ledger


@given(st.integers(1, 4096 * MIB))
def test_the_retry_margin_covers_the_rounding_of_the_runtime(measured):
    assert measured <= runtime_estimate("any", measured, HOST) <= measured + HOST.retry_margin
    assert start_up_estimate("any-start", measured) >= measured
    assert start_up_estimate("any-start", 0) == 0


def test_it_loads_without_torch():
    script = "import sys, scrimp.memory._ledger; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
