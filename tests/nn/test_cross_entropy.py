import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import scrimp
from scrimp.nn import linear_cross_entropy
from tests.support import minimum_of
from tests.tensor_meter import tensor_peak


def inputs(rows=(13,), classes=31, width=8, dtype=torch.float64, device="cpu"):
    hidden, weight, bias = (
        torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        for shape in ((*rows, width), (classes, width), (classes,))
    )
    target = torch.randint(classes, rows, device=device)
    target.view(-1)[::5] = -100
    return hidden, weight, target, bias


def plain(hidden, weight, target, bias=None, reduction="mean", **options):
    logits = F.linear(hidden, weight, bias).flatten(0, -2)
    loss = F.cross_entropy(logits, target.flatten(), reduction=reduction, **options)
    return loss.view(target.shape) if reduction == "none" else loss


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("extra", [0, 2000, 10**7], ids=["one row", "ragged", "whole"])
def test_values_and_gradients_match_plain_pytorch(device, reduction, smoothing, extra):
    args = inputs((3, 7), device=device)
    leaves, options = (*args[:2], args[3]), {"reduction": reduction, "label_smoothing": smoothing}
    with scrimp.workspace(device).borrow(10**6) as scratch:
        scratch.fill_(255)
    got = linear_cross_entropy(
        *args, **options, memory=minimum_of(linear_cross_entropy, *args) + extra
    )
    with scrimp.workspace(device).borrow(10**6) as scratch:
        scratch.fill_(255)
    want = plain(*args, **options)
    assert_close(got, want)
    seed = torch.randn_like(want)
    for _ in range(2):  # a second backward pass cannot reuse the gradients of the first
        grads = (torch.autograd.grad(y, leaves, seed, retain_graph=True) for y in (got, want))
        assert_close(*grads)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_the_fast_matmul_paths(device, dtype, error):
    hidden, weight, target, _ = inputs((700,), 4500, 16, dtype, device)
    exact = [t.detach().double().requires_grad_() for t in (hidden, weight)]
    got, want = linear_cross_entropy(hidden, weight, target), plain(*exact, target)
    assert got.item() == pytest.approx(want.item(), rel=error)
    grads = torch.autograd.grad(got, (hidden, weight)), torch.autograd.grad(want, exact)
    for ours, theirs in zip(*grads, strict=True):
        assert (ours - theirs).norm() < error * theirs.norm()
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "reduction": "none"}])
def test_the_budget_does_not_pick_the_precision_of_a_bf16_weights_gradient(device, options):
    """Alike rows add up, so a bf16 sum would stop growing after a few hundred chunks."""

    def gradient(memory):
        loss = linear_cross_entropy(hidden, weight, target, bias, **options, memory=memory)
        return torch.autograd.grad(loss.sum(), weight)[0].double()

    rows = 400 if device.type == "cuda" else 1500
    hidden, weight, target, bias = inputs((rows,), 40, 16, torch.bfloat16, device)
    hidden, target = hidden.detach()[:1].expand(rows, 16).contiguous(), target.clamp(max=1)
    exact = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight, bias)]
    (want,) = torch.autograd.grad(plain(*exact[:2], target, exact[2], **options).sum(), exact[1])
    tight, roomy = gradient(minimum_of(gradient)), gradient("64MiB")
    assert (tight - roomy).norm() < 2**-8 * roomy.norm()
    assert (tight - want).norm() < 0.03 * want.norm()


def test_a_frozen_weight_a_strided_input_and_autocast():
    hidden, weight, target, _ = inputs((4, 6), dtype=torch.float32)
    weight.requires_grad_(False)
    target = target.clamp(min=0)[:, 1:]
    with torch.autocast("cpu"):
        got = linear_cross_entropy(hidden[:, :-1], weight, target, ignore_index=0)
    want = plain(hidden[:, :-1], weight, target, ignore_index=0)
    assert_close(torch.autograd.grad(got, hidden), torch.autograd.grad(want, hidden))


@pytest.mark.parametrize("rows", [0, 4])
def test_nothing_but_padding_gives_a_zero_loss(rows):
    hidden, weight, target, _ = inputs((rows,))
    loss = linear_cross_entropy(hidden, weight, target.fill_(-100))
    loss.backward()
    assert loss == 0
    assert not weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("memory", [2**20, 2**22])
def test_it_holds_no_more_than_its_budget(dtype, reduction, memory):
    hidden, weight, target, bias = inputs((600,), 5000, 32, dtype)  # 12 MB of logits
    scrimp.workspace("cpu").release()
    with tensor_peak() as peak:
        options = {"label_smoothing": 0.1, "reduction": reduction, "memory": memory}
        linear_cross_entropy(hidden, weight, target, bias, **options).sum().backward()
    assert peak() - hidden.nbytes - weight.nbytes - bias.nbytes <= memory


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": torch.full((13,), 31)}, "target 31"),
        ({"target": torch.zeros(12, dtype=torch.long)}, r"\(12,\)"),
        ({"bias": torch.zeros(3)}, "bias"),
        ({"reduction": "avg"}, "avg"),
        ({"label_smoothing": 2}, "label_smoothing"),
    ],
)
def test_bad_arguments_are_named(change, message):
    args = dict(zip(("hidden", "weight", "target", "bias"), inputs(), strict=True))
    with pytest.raises(scrimp.InputError, match=message):
        linear_cross_entropy(**args | change)
