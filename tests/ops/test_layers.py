import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from scrimp.ops import _aten, _gemm
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._gemm import gemm
from scrimp.ops._geometry import Tiling
from tests.tensor_meter import tensor_peak


def masks(key=(1, 1), site=0, sentences=range(100), rate=0.3):
    dropout = KeyedDropout(rate, 256, key, torch.device("cpu"))
    keys = dropout.token_keys(np.repeat(sentences, 20), np.tile(np.arange(20), len(sentences)))
    return dropout.mask(keys, site, torch.empty(len(keys), 256))


def test_dropout_has_its_rate_and_keeps_the_mean():
    mask = masks()
    assert mask.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert mask.eq(0).float().mean(0).sub(0.3).abs().max() < 0.05
    assert mask.mean() == pytest.approx(1, abs=0.01)


def test_a_mask_does_not_depend_on_its_neighbours_in_the_batch():
    assert torch.equal(masks(sentences=[57, 3])[:20], masks()[57 * 20 : 58 * 20])


def test_masks_are_uncorrelated_along_every_part_of_the_key():
    mask = masks()
    others = masks(key=(2, 1)), masks(key=(1, 2)), masks(site=1)
    for other in (*others, mask.roll(1, 0), mask.roll(20, 0), mask.roll(1, 1)):
        assert torch.corrcoef(torch.stack([mask.flatten(), other.flatten()]))[0, 1].abs() < 0.015


def test_the_fast_fp32_matmul_loses_no_precision():
    a, b, out = torch.randn(256, 512), torch.randn(512, 384), torch.empty(256, 384)
    gemm(out, a, b, add=False, tiled=True)
    assert_close(out.double(), a.double() @ b.double(), rtol=0, atol=2e-4)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 0, 5), (300, 700, 520)])
def test_bf16_without_its_instructions_rounds_once_within_its_scratch(monkeypatch, shape, add):
    monkeypatch.setattr(_gemm, "_cpu_has_bf16", lambda: False)
    rows, inner, columns = shape
    # Sums of small integers are exact in fp32, so only the last rounding can lose anything.
    a, b, wide = (
        torch.randint(-50, 50, size).bfloat16()
        for size in ((rows, inner), (columns, inner), (rows, columns + 2))
    )
    out, want = wide[:, 1:-1], wide.double()
    want[:, 1:-1] = a.double() @ b.double().T + add * out.double()
    if not add:
        out.fill_(torch.nan)
    with tensor_peak() as peak:
        gemm(out, a, b.T, add=add, tiled=True)
    assert torch.equal(wide, want.bfloat16())
    assert peak() <= _gemm.choose_tiling(Tiling(), out, spare=0)[1]


@given(st.integers(1, 5000), st.sampled_from([(64,), (256, 64), (512, 128, 64)]))
def test_padded_rows_are_covered_once_by_whole_tiles(rows, tiles):
    tiling = Tiling(tiles)
    spans = list(tiling.split(tiling.pad(rows)))
    assert [0] + [span.stop for span in spans] == [*(s.start for s in spans), tiling.pad(rows)]
    assert {span.stop - span.start for span in spans} <= set(tiles)
    assert 0 <= tiling.pad(rows) - rows < 64


@pytest.mark.parametrize("private", [True, False])
def test_gradient_kernels_and_their_public_fallbacks(monkeypatch, private):
    for name in ("_layer_norm", "_layer_norm_backward", "_threshold_backward"):
        assert getattr(_aten, name) is not None
        if not private:
            monkeypatch.setattr(_aten, name, None)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((9, 7), (7,), (7,))]
    x, grad = leaves[0], torch.randn(9, 7)
    want = torch.autograd.grad(F.layer_norm(x, (7,), *leaves[1:]), leaves, grad)
    with torch.no_grad():
        normed, moments = _aten.layer_norm(*leaves, 1e-5)
        assert_close(normed, F.layer_norm(x, (7,), *leaves[1:]))
        assert_close(_aten.layer_norm_backward(grad, *leaves, moments), want)
        assert_close(_aten.relu_backward_(grad.clone(), x.relu()), grad * (x > 0))
