import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from scrimp.train_step.interception._dropout import _draw, leaner

SHAPE = 2, 3, 7, 7


def with_gradients(function, inputs):
    torch.manual_seed(1)
    out = function()
    return out, torch.autograd.grad(out.sin().sum(), inputs)


def mask(shape):
    kept, gain = _draw(torch.empty(shape), 0.3)
    return kept * gain


def test_masks_keep_their_share_and_follow_torchs_seed():
    first, second = mask((1001, 999)), mask((1001, 999))
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.002)
    assert (first * second).mean() == pytest.approx(1, abs=0.005)
    torch.manual_seed(0)
    assert torch.equal(mask((1001, 999)), first)


def test_dropout_equals_multiplying_by_its_mask():
    x = torch.randn(9, 5).requires_grad_()
    options = {"p": 0.3, "training": True, "inplace": False}
    ours = with_gradients(lambda: leaner(F.dropout, (x.T,), options), x)
    assert_close(ours, with_gradients(lambda: x.T * mask((5, 9)), x))
    assert leaner(F.dropout, (x,), options | {"training": False}) is None


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "learned"])
def test_attention_equals_torchs_with_the_same_mask(kind):
    q, k, v = inputs = [torch.randn(2, 3, 7, 4, requires_grad=True) for _ in range(3)]
    options = {"is_causal": kind == "causal", "scale": 0.7 if kind == "none" else None}
    if kind == "bool":
        options["attn_mask"] = (torch.rand(2, 1, 7, 7) < 0.7).index_fill(2, torch.tensor(0), False)
    if kind == "learned":
        bias = torch.randn(SHAPE).index_fill(2, torch.tensor(3), -math.inf)
        inputs = [*inputs, options.setdefault("attn_mask", bias.requires_grad_())]

    def plain():
        weights = F.scaled_dot_product_attention(q, k, torch.eye(7).expand(SHAPE), **options)
        return (weights * mask(SHAPE)) @ v

    def ours():
        return leaner(F.scaled_dot_product_attention, (q, k, v), options | {"dropout_p": 0.3})

    assert_close(with_gradients(ours, inputs), with_gradients(plain, inputs))
