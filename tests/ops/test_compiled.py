"""Each compiled kernel against its torch fallback, and against plain PyTorch."""

import os
import platform
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from scrimp import InputError
from scrimp.models._architectures import footprint_of, start_decoding
from scrimp.models.transformer import _compiled_search
from scrimp.models.transformer._compiled_model import Sizes
from scrimp.models.transformer._compiled_search import CompiledSearch, Framing, Means, scratch_bytes
from scrimp.models.transformer._spec import SINUSOIDS, sinusoids
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._matrix import TorchMatrix
from scrimp.ops._quantising import weight_levels
from scrimp.ops.compiled._fused import FusedKernels
from scrimp.ops.compiled._library import usable_kernels
from scrimp.ops.compiled._matrix import CompiledMatrix
from scrimp.ops.compiled._packed import PackedMatrix
from scrimp.planner._footprint import Shape
from scrimp.planner._plan import MicroBatch
from scrimp.search._beam_search import beam_search
from scrimp.search._forcing import token_scores
from scrimp.search._settings import SearchSettings
from tests.reference import END, make_batch, make_compute, make_model, make_spec, reference_of
from tests.support import ROOT

CPU = torch.device("cpu")
BUILDS = usable_kernels(CPU)[:-1]
each_build = pytest.mark.parametrize("build", BUILDS)
UNEVEN = [(5, 2), (1, 50), (17, 9), (33, 1), (4, 4)]
PRECISIONS = "fp32", "bf16", "int8"


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(1)


def test_the_kernels_are_built_wherever_they_can_be():
    can_build = shutil.which("g++") and (platform.system(), platform.machine()) == (
        "Linux",
        "x86_64",
    )
    can_run = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (can_build and can_run) or "SCRIMP_KERNELS" in os.environ:
        pytest.skip("no kernels are expected here")
    assert "avx2" in BUILDS


@pytest.mark.slow
def test_the_package_builds_and_runs_without_a_compiler(tmp_path):
    ignored = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=ignored)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    env = os.environ | {"CC": "absent", "CXX": "absent", "PYTHONPATH": "built"}
    build = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "built", "."]
    subprocess.run(build, cwd=tmp_path, env=env, check=True)
    script = "import torch; from scrimp.ops.compiled._library import usable_kernels;"
    script += "print(usable_kernels(torch.device('cpu')))"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True
    )
    assert (done.stdout, done.stderr) == (b"['torch']\n", b"")


def test_a_variable_turns_the_kernels_off(monkeypatch):
    monkeypatch.setenv("SCRIMP_KERNELS", "torch")
    assert usable_kernels(CPU) == ["torch"]
    monkeypatch.setenv("SCRIMP_KERNELS", "fast")
    with pytest.raises(InputError, match="avx2, torch"):
        usable_kernels(CPU)


def gradients(model, batch, kernels, rate=0.5, recomputed=0, smoothing=0.1):
    compute = replace(make_compute(model, (64, 16), 2**25), kernels=kernels)
    dropout = KeyedDropout(rate, 2 * model.spec.dim, (1, 2), CPU) if rate else None
    model.weights.grads.zero_()
    micro_batch = MicroBatch(slice(None), recomputed, 64)
    loss = model.add_gradients(batch, compute, micro_batch, dropout, smoothing, scale=0.25)
    return (loss, model.weights.grads.double()), dropout, compute.arena.peak_bytes


@each_build
@pytest.mark.parametrize(
    ("changes", "lengths", "how"),
    [
        ({}, UNEVEN, {}),
        ({"dim": 15, "heads": 5, "tie_output": False}, UNEVEN, {"rate": 0, "smoothing": 0}),
        ({"dim": 128, "heads": 2, "vocab_size": 4501}, UNEVEN * 3, {"recomputed": 7}),
        ({"dim": 40, "heads": 1}, [(300, 131)], {}),
        ({"arch": "lstm"}, UNEVEN, {}),
    ],
    ids=["usual", "odd", "wide", "long", "lstm"],
)
def test_training_matches_the_fallback_and_plain_pytorch(build, threads, changes, lengths, how):
    model, batch = make_model(make_spec(**changes)), make_batch(lengths)
    found, dropout, _ = gradients(model, batch, FusedKernels(build, threads), **how)
    assert_close(found, gradients(model, batch, None, **how)[0], rtol=1e-4, atol=1e-4)
    assert_close(
        found, gradients(model, batch, FusedKernels(build, threads), **how)[0], rtol=0, atol=0
    )
    reference = reference_of(model, dropout)
    loss = reference.summed_loss(batch, smoothing=how.get("smoothing", 0.1))
    (0.25 * loss).backward()
    assert_close(found, (loss.detach(), reference.flat_grads()), rtol=1e-4, atol=1e-4)


@each_build
@pytest.mark.parametrize("arch", ["transformer", "gru"])
def test_bf16_is_as_near_to_fp32_as_the_fallback_is(build, arch):
    spec, batch = make_spec(arch, vocab_size=5000), make_batch(UNEVEN)
    (loss, exact), *_ = gradients(make_model(spec), batch, None, 0.1)
    model = make_model(spec, dtype=torch.bfloat16)
    ours, theirs = (gradients(model, batch, k, 0.1)[0] for k in (FusedKernels(build, 1), None))
    assert_close(ours[0], loss, rtol=2e-3, atol=0)
    assert (ours[1] - exact).norm() < 1.5 * (theirs[1] - exact).norm() < 0.08 * exact.norm()


@each_build
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_broken_weight_still_shows_in_the_gradient(build, dtype, value):
    model = make_model(make_spec(tie_output=False), dtype=dtype)
    model.projection.operand[5, 3] = value
    (_, grads), *_ = gradients(model, make_batch(UNEVEN), FusedKernels(build, 1))
    assert not grads.norm().isfinite()


@each_build
@settings(max_examples=20)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150)), min_size=1, max_size=4),
    heads=st.sampled_from([1, 4]),
    ffn=st.sampled_from([16, 512]),
    vocab_size=st.sampled_from([10, 4500]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    recomputed=st.integers(0, 10),
    threads=st.sampled_from([1, 2, 5]),
)
def test_the_footprint_is_a_tight_upper_bound(build, lengths, dtype, recomputed, threads, **sizes):
    spec, kernels = make_spec(dim=32, **sizes), FusedKernels(build, threads)
    model, batch = make_model(spec, dtype=dtype), make_batch(lengths, spec.vocab_size)
    sources, targets = batch.lengths()
    shape = Shape(len(lengths), sum(sources), sum(targets), max(sources), max(targets))
    footprint, compute = footprint_of(spec, dtype, kernels), make_compute(model, (64, 16), 2**24)
    peak = gradients(model, batch, kernels, recomputed=recomputed)[2]
    assert (
        peak
        <= footprint.training_bytes(shape, compute.tiling, recomputed, 64)
        <= 1.5 * peak + 2**16
    )
    model.score(batch, replace(compute, kernels=kernels), MicroBatch(slice(None), 0, 64))
    assert compute.arena.peak_bytes <= footprint.scoring_bytes(shape, compute.tiling, 64)


def written(matrix, weight):
    for block in matrix.blocks():
        matrix.write(block, weight[block])
    return matrix


@each_build
@given(
    precision=st.sampled_from(PRECISIONS),
    rows=st.integers(1, 40),
    height=st.sampled_from([1, 17, 64, 130, 700]),
    width=st.sampled_from([1, 3, 16, 45, 1030]),
)
def test_a_packed_product_matches_the_fallback(build, precision, rows, height, width):
    x, weight = torch.randn(rows, width), torch.randn(height, width) / width**0.5
    packed = written(CompiledMatrix(weight.shape, precision, build), weight)
    assert_close(
        packed(x), written(TorchMatrix(weight.shape, precision), weight)(x), rtol=0, atol=3e-5
    )
    tolerance = {"fp32": 1e-5, "bf16": 0.04, "int8": 0.15}[precision]
    assert_close(packed(x), x @ weight.T, rtol=0, atol=tolerance)
    assert torch.equal(packed(x[-1:]), packed(x)[-1:])


@each_build
def test_the_largest_int8_products_do_not_saturate(build):
    weight, x = torch.tensor([[1.0], [-1.0]]).expand(2, 512), torch.ones(1, 512)
    x[0, 0] = 0
    assert_close(written(CompiledMatrix((2, 512), "int8", build), weight)(x), x @ weight.T)


@each_build
@given(height=st.sampled_from([1, 70]), width=st.sampled_from([1, 6, 16, 67]))
def test_int8_is_rounded_to_the_same_bits_by_torch_and_by_the_kernels(build, height, width):
    weight, x = torch.randn(height, width), torch.randn(3, width)
    weight[0] = 0
    weight[-1, -1] = weight[-1].abs().max() * 2.5 / 64  # half way between two levels
    levels, steps = weight_levels(weight)
    given_levels = CompiledMatrix(weight.shape, "int8", build)
    given_levels.packed.write_levels(
        slice(0, height), levels.char().numpy(), steps.view(-1).numpy()
    )
    own = written(CompiledMatrix(weight.shape, "int8", build), weight)
    assert torch.equal(own(x), given_levels(x))


@each_build
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_broken_weight_still_shows_in_a_packed_product(build, precision, value):
    weight = torch.ones(2, 40)
    weight[1, 7] = value
    product = written(CompiledMatrix(weight.shape, precision, build), weight)(torch.rand(1, 40))
    assert product.isfinite().tolist() == [[True, False]]


FRAMING = Framing([END], END)


def compiled(model, build, precision="fp32"):
    spec = model.spec
    weights = {SINUSOIDS: sinusoids(spec.positions, spec.dim)}
    flat = model.weights.values.split([np.prod(shape) for shape in spec.shapes.values()])
    for (name, shape), values in zip(spec.shapes.items(), flat, strict=True):
        weights[name] = values.view(shape).clone().numpy()
        if len(shape) == 2:
            matrix = PackedMatrix(shape, precision, build)
            matrix.write(slice(0, shape[0]), weights[name])
            weights[name] = matrix
    return CompiledSearch(spec.network, weights, build)


@pytest.fixture(autouse=True)
def dirty_scratch(monkeypatch):
    """The kernels may assume nothing of their scratch memory."""
    real = _compiled_search.aligned_zeros

    def dirty(nbytes):
        scratch = real(nbytes)
        scratch[:] = 255
        return scratch

    monkeypatch.setattr(_compiled_search, "aligned_zeros", dirty)


@each_build
@pytest.mark.parametrize(
    ("search", "changes"),
    [
        (SearchSettings(1), {"vocab_size": 9}),
        (SearchSettings(5, 1.1, 3), {"vocab_size": 9, "dim": 15, "heads": 5}),
        (SearchSettings(7, 1.4, 7), {"vocab_size": 5, "dim": 64, "heads": 2}),
        (SearchSettings(4, 0, 2), {"vocab_size": 1300, "dim": 128, "heads": 2}),
        (SearchSettings(140), {"targets": ("fr", "de"), "own_decoder_layers": 1}),
    ],
    ids=["greedy", "odd", "few classes", "many classes", "wide beam"],
)
def test_search_finds_what_the_fallback_finds_in_any_room(build, threads, search, changes):
    model = make_model(make_spec(tie_output=False, **changes))
    model = model.toward(("src", model.spec.targets[-1]))
    model.projection.value[END] *= 2  # so that sentences end, at different steps
    lengths, limits = (2, 9, 3, 150, 5, 4, 37, 6), [3, 12, 5, 9, 21, 1, 8, 10]
    sources = make_batch([(n, 1) for n in lengths], model.spec.vocab_size).sources
    compute = make_compute(model)
    decoder = start_decoding(model, sources, search.beam, max(limits), compute)
    expected = beam_search(decoder, compute.arena, limits, search, [END], END, [0, 1])

    ours = compiled(model, build)
    least = scratch_bytes(Sizes.of(model.spec.network), Shape.single(150, 21), search.beam)
    found, tight = (
        ours.search(sources, limits, search, FRAMING, [0, 1], Means(nbytes, threads))
        for nbytes in (8 * least, least)
    )
    assert found == tight
    for own, theirs in zip(found, expected, strict=True):
        assert [ids for _, ids in own] == [ids for _, ids in theirs]
        assert [score for score, _ in own] == pytest.approx([s for s, _ in theirs], abs=1e-4)


@each_build
@pytest.mark.parametrize("beam", [1, 6])
def test_sentences_that_outgrow_the_cache_start_again_to_the_same_result(build, threads, beam):
    """None may end, so each takes twice the room that it was expected to."""
    spec = make_spec(vocab_size=40, dim=32, heads=2)
    ours = compiled(make_model(spec), build)
    sources = make_batch([(1 + n % 4, 1) for n in range(30)], 40).sources
    limits = [30 + n for n in range(30)]
    least = scratch_bytes(Sizes.of(spec.network), Shape.single(5, 59), beam)
    settings = SearchSettings(beam, n_best=beam)
    roomy, *tight = (
        ours.search(sources, limits, settings, FRAMING, [END], Means(int(share * least), threads))
        for share in (200, 1, 1.2, 3.1)
    )
    assert tight == [roomy] * 3
    assert [len(found[0][1]) for found in roomy] == limits


@each_build
@pytest.mark.parametrize("precision", PRECISIONS)
def test_token_scores_match_the_fallback(build, threads, precision):
    spec = make_spec(vocab_size=700, dim=63, ffn=41, tie_source=False)
    model = make_model(spec, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    batch, ours = make_batch(UNEVEN, 700), compiled(model, build, precision)
    found = ours.token_scores(batch.sources, batch.targets, FRAMING, Means(2**23, threads))
    if precision == "int8":
        model.weights.round_to_int8()
    compute = replace(make_compute(model), int8=precision == "int8")
    decoder = start_decoding(model, batch.sources, 1, 50, compute)
    expected = token_scores(decoder, compute.arena, batch.targets, [END])
    errors = np.abs(np.concatenate(found) - np.concatenate(expected))
    # A tiny difference can round an activation the other way.
    typical, worst = {"fp32": (1e-5, 1e-4), "bf16": (0.02, 0.1), "int8": (0.005, 0.1)}[precision]
    assert np.median(errors) < typical and errors.max() < worst


@each_build
@pytest.mark.parametrize(
    ("count", "limits"),
    [(1, [250] * 40), (2, [250] * 40), (2, [250]), (2, [1, 250]), (2, [250, 1])],
    ids=["one thread", "two workers", "shared products", "first idle", "second idle"],
)
def test_a_signal_ends_the_search_before_it_is_done(build, count, limits, monkeypatch):
    """The handler raises only if it runs inside the compiled call, with a sentence unfinished."""
    spec = replace(make_spec(vocab_size=3000, dim=128, heads=2), positions=256)
    ours = compiled(make_model(spec), build)
    sources = make_batch([(5, 1)] * len(limits), 3000).sources
    least = scratch_bytes(Sizes.of(spec.network), Shape.single(5, 250), 200)
    means = Means(2 * least + 128, count)
    results = []

    def search(limits):
        settings = SearchSettings(200)
        return ours.search(sources, limits, settings, FRAMING, [END], means)

    def run(*args, real=ours._run):
        results.append(args[-2]["lengths"])
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        real(*args)

    def interrupt(_number, frame):
        if frame.f_code.co_name == "call_interruptibly":
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    expected = search([2] * len(limits))
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ours, "_run", run)
            search(limits)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert results[0].min() == 0
    assert search([2] * len(limits)) == expected
