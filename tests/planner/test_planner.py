from typing import get_args

import torch
from hypothesis import given
from hypothesis import strategies as st

from scrimp.data._batches import BatchSize
from scrimp.memory._estimates import stable_estimate
from scrimp.models._architectures import footprint_of
from scrimp.optim._kinds import Kind
from scrimp.planner._footprint import Shape
from scrimp.planner._planner import Limits, Machine, plan_search, plan_training
from scrimp.planner._state import State
from tests.reference import ARCHS, make_spec
from tests.support import MIB

specs = st.builds(
    make_spec,
    arch=st.sampled_from(ARCHS),
    vocab_size=st.integers(5, 70_000),
    dim=st.sampled_from([48, 256, 1024]),
    ffn=st.integers(1, 4096),
    heads=st.sampled_from([1, 4, 16]),
    encoder_layers=st.integers(1, 8),
    decoder_layers=st.integers(1, 8),
    tie_output=st.booleans(),
)
footprints = st.builds(footprint_of, specs, st.sampled_from([torch.bfloat16, torch.float32]))
machines = st.sampled_from(
    [
        Machine(270 * MIB, 700 * 1024, 2, is_host=True),
        Machine(400 * MIB, 0, 16, is_host=True),
        Machine(600 * MIB, 0, 4, is_host=False),
    ]
)
spares = st.just(0) | st.integers(0, 64 * MIB) | st.integers(0, 2**33)


def draw_lengths(data, longest):
    length = st.integers(1, min(longest, 30)) | st.integers(1, longest) | st.just(longest)
    pairs = data.draw(st.lists(st.tuples(length, length), min_size=1, max_size=40))
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def shapes(lengths, spans):
    """Check that the spans cover the batch exactly, and return the shape of each."""
    indices = range(len(lengths[0]))
    assert [index for span in spans for index in indices[span]] == list(indices)
    sides = ((lengths[0][span], lengths[1][span]) for span in spans)
    return [Shape(len(s), sum(s), sum(t), max(s), max(t)) for s, t in sides]


@given(footprints, machines, spares, st.integers(1, 1500), st.integers(1, 30_000), st.data())
def test_any_batch_fits_any_budget_from_the_minimum_up(
    model, machine, spare, max_len, tokens, data
):
    limits = Limits.for_max_len(max_len, back_translates=data.draw(st.booleans()))
    state = State(tuple(model.spec.shapes.values()), data.draw(st.sampled_from(get_args(Kind))))
    can_offload, size = data.draw(st.booleans()), BatchSize(tokens, "tokens")

    def planned(budget):
        return plan_training(model, machine, budget, limits, size, state, can_offload=can_offload)

    minimum = planned(1).minimum_bytes
    assert not planned(minimum - 1).fits
    plan = planned(minimum + spare)
    assert plan.fits
    assert plan.offloads == (minimum + spare < plan.in_memory_bytes)
    assert can_offload or not plan.offloads
    assert plan.predicted_peak_bytes <= minimum + spare

    sources, targets = draw_lengths(data, limits.trained_source)
    lengths = sources, [min(length, limits.trained) for length in targets]
    micro_batches = plan.split_for_training(lengths)
    for (_, *how), shape in zip(
        micro_batches, shapes(lengths, [p.span for p in micro_batches]), strict=True
    ):
        assert model.training_bytes(shape, plan.tiling, *how) <= plan.workspace_bytes

    lengths = draw_lengths(data, limits.scored)
    micro_batches = plan.split_for_scoring(lengths)
    for micro_batch, shape in zip(
        micro_batches, shapes(lengths, [p.span for p in micro_batches]), strict=True
    ):
        assert (
            model.scoring_bytes(shape, plan.tiling, micro_batch.loss_rows) <= plan.workspace_bytes
        )


@given(footprints, machines, spares, st.integers(1, 20), st.data())
def test_any_search_fits_any_budget_from_the_minimum_up(model, machine, spare, beam, data):
    limits = Limits.for_max_len(100)
    budget = plan_search(model, machine, 1, limits, beam).minimum_bytes + spare
    plan = plan_search(model, machine, budget, limits, beam)
    assert plan.predicted_peak_bytes <= budget
    sources = draw_lengths(data, limits.searched)[0]
    lengths = sources, [2 * length + 10 for length in sources]
    for shape in shapes(lengths, plan.split_for_search(lengths, beam)):
        assert model.search_bytes(shape, plan.tiling, beam) <= plan.workspace_bytes


def test_spare_memory_is_used_to_avoid_splitting_and_checkpointing():
    model = footprint_of(make_spec(dim=256, ffn=1024, heads=4, encoder_layers=6), torch.float32)
    machine, size = Machine(0, 0, 1, is_host=True), BatchSize(2048, "tokens")
    tight, roomy = (
        plan_training(model, machine, budget, Limits.for_max_len(256), size, State(()))
        for budget in (1, 2**32)
    )
    lengths = [257] * 4, [257] * 4
    assert [micro_batch.recomputed for micro_batch in roomy.split_for_training(lengths)] == [0]
    assert all(micro_batch.recomputed for micro_batch in tight.split_for_training(lengths))


def test_a_noisy_measurement_gives_one_estimate(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for first in range(800, 880, 3):
        stable = stable_estimate(f"from{first}", first, 80)
        assert {stable_estimate(f"from{first}", first + d, 80) for d in (40, -39, 1, 0)} == {stable}
        assert stable_estimate(f"from{first}", stable + 1, 80) > stable


def test_an_estimate_for_later_holds_for_a_slightly_larger_process(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for planning in range(740, 820, 3):
        name = f"at{planning}"
        assert stable_estimate(name, 750, 80) == 800
        stable = stable_estimate(name, planning, 80, for_later=True)
        assert {stable_estimate(name, planning + d, 80) for d in (20, -19, 0)} == {stable}


def test_an_earlier_estimate_holds_even_with_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert [stable_estimate("x", 790, 80, earlier) for earlier in (None, 800, 720)] == [
        880,
        800,
        880,
    ]
