import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from scrimp.models._architectures import footprint_of, start_decoding
from scrimp.ops._dropout import KeyedDropout
from scrimp.planner._footprint import Shape
from scrimp.planner._plan import MicroBatch
from scrimp.search._beam_search import beam_search
from scrimp.search._settings import SearchSettings
from tests.reference import (
    ARCHS,
    END,
    make_batch,
    make_compute,
    make_model,
    make_spec,
    reference_of,
)

UNEVEN = [(5, 2), (1, 50), (17, 9), (30, 1), (4, 4)]
ALL = slice(None)


@pytest.fixture(params=ARCHS)
def arch(request):
    return request.param


def gradients(model, batch, spans=(ALL,), tiles=(), recomputed=0, loss_rows=16, rate=0.5):
    compute = make_compute(model, tiles)
    dropout = KeyedDropout(rate, 2 * model.spec.dim, (1, 2), compute.arena.device)
    model.weights.grads.zero_()
    loss = sum(
        model.add_gradients(
            batch[span], compute, MicroBatch(span, recomputed, loss_rows), dropout, 0.1, scale=0.25
        )
        for span in spans
    )
    return loss.cpu(), model.weights.grads.cpu().double()


def plain_gradients(model, batch, rate=0.5):
    dropout = KeyedDropout(rate, 2 * model.spec.dim, (1, 2), model.weights.values.device)
    reference = reference_of(model, dropout)
    loss = reference.summed_loss(batch, smoothing=0.1)
    (0.25 * loss).backward()
    return loss.detach(), reference.flat_grads()


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"tiles": (64, 16)},
        {"recomputed": 3},
        {"recomputed": 7, "tiles": (32,)},
        {"recomputed": 10, "loss_rows": 1},
        {"spans": (slice(0, 1), slice(1, 2), slice(2, 5))},
    ],
    ids=str,
)
def test_every_way_to_run_a_batch_matches_plain_pytorch(device, arch, how):
    model, batch = make_model(make_spec(arch), device), make_batch(UNEVEN)
    assert_close(
        gradients(model, batch, **how), plain_gradients(model, batch), rtol=1e-4, atol=2e-5
    )


@pytest.mark.parametrize(
    ("changes", "lengths"),
    [
        ({"tie_source": False, "tie_output": False}, UNEVEN),
        ({"dim": 15, "heads": 5, "encoder_layers": 1, "decoder_layers": 3}, UNEVEN),
        ({"vocab_size": 8195}, UNEVEN),  # three blocks of weight rows, the last one shorter
        ({}, [(300, 131), (129, 260)]),  # several chunks of queries
    ],
    ids=["untied", "odd", "tall", "long"],
)
def test_other_shapes_match_plain_pytorch(device, arch, changes, lengths):
    model, batch = make_model(make_spec(arch, **changes), device), make_batch(lengths)
    found = gradients(model, batch, tiles=(64, 16))
    assert_close(found, plain_gradients(model, batch), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("direction", [("en", "fr"), ("de", "en")])
@pytest.mark.parametrize("tied", [True, False])
def test_each_direction_of_a_partly_shared_model_matches_plain_pytorch(arch, direction, tied):
    languages = {"sources": ("en", "de"), "targets": ("fr", "en"), "share_inputs": tied}
    own = {"own_encoder_layers": 1, "own_decoder_layers": 1, "tie_output": tied}
    model = make_model(make_spec(arch, **languages, **own, share_outputs=tied)).toward(direction)
    found = gradients(model, make_batch(UNEVEN), tiles=(16,))
    assert_close(found, plain_gradients(model, make_batch(UNEVEN)), rtol=1e-4, atol=2e-5)
    for name, grad in model.weights.named(found[1]).items():
        language = direction[0] if name.startswith("encoder") else direction[1]
        if not name.startswith("tables"):
            assert grad.any() == (name.partition("@")[2] in ("", language)), name


def test_bf16_stays_close_to_plain_pytorch(device, arch):
    model = make_model(make_spec(arch, vocab_size=5000), device, torch.bfloat16)
    loss, grads = gradients(model, make_batch(UNEVEN), tiles=(32, 16), recomputed=5, rate=0.1)
    plain_loss, plain_grads = plain_gradients(model, make_batch(UNEVEN), rate=0.1)
    assert_close(loss, plain_loss, rtol=2e-3, atol=0)
    assert (grads - plain_grads).norm() < 0.05 * plain_grads.norm()


def test_recomputation_changes_no_bit_and_no_random_state(device):
    model, batch = make_model(make_spec(), device), make_batch(UNEVEN)
    state = torch.get_rng_state()
    assert_close(gradients(model, batch, recomputed=10), gradients(model, batch), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_scoring_matches_plain_pytorch(device, arch):
    model, batch = make_model(make_spec(arch), device), make_batch([*UNEVEN, (200, 140)])
    found = model.score(batch, make_compute(model, (64, 16)), MicroBatch(ALL, 0, 32))
    assert_close(found.cpu(), reference_of(model).summed_loss(batch).detach(), rtol=1e-5, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
@settings(max_examples=20)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150)), min_size=1, max_size=6),
    heads=st.sampled_from([1, 4]),
    dim=st.sampled_from([32, 64]),
    ffn=st.sampled_from([16, 512]),
    vocab_size=st.sampled_from([10, 4500]),
    layers=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    tiles=st.sampled_from([(), (64,)]),
    recomputed=st.integers(0, 15),
    beam=st.integers(1, 6),
)
def test_the_footprint_is_a_tight_upper_bound(
    arch, lengths, layers, dtype, tiles, recomputed, beam, **sizes
):
    spec = make_spec(arch, encoder_layers=layers[0], decoder_layers=layers[1], **sizes)
    model, batch = make_model(spec, dtype=dtype), make_batch(lengths, spec.vocab_size)
    footprint, micro_batch = footprint_of(spec, dtype), MicroBatch(ALL, recomputed, 64)
    sources, targets = batch.lengths()
    shape = Shape(len(lengths), sum(sources), sum(targets), max(sources), max(targets))

    def check(compute, predicted):
        assert compute.arena.peak_bytes <= predicted <= 1.3 * compute.arena.peak_bytes + 2**15

    compute = make_compute(model, tiles, 2**24 + 2**23)
    dropout = KeyedDropout(0.1, 2 * spec.dim, (0,), torch.device("cpu"))
    model.add_gradients(batch, compute, micro_batch, dropout, 0.1, 1.0)
    check(compute, footprint.training_bytes(shape, compute.tiling, recomputed, 64))

    compute = make_compute(model, tiles, 2**24 + 2**23)
    model.score(batch, compute, micro_batch)
    check(compute, footprint.scoring_bytes(shape, compute.tiling, 64))

    compute, steps = make_compute(model, tiles, 2**24 + 2**23), min(12, shape.longest_target)
    decoder = start_decoding(model, batch.sources, beam, steps, compute)
    beam_search(
        decoder,
        compute.arena,
        [steps] * len(lengths),
        SearchSettings(beam),
        [END],
        END,
        banned=[END],
    )
    shape = shape._replace(longest_target=steps)
    check(compute, footprint.search_bytes(shape, compute.tiling, beam))
