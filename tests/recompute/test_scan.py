from collections import namedtuple
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import scrimp
from scrimp.memory import _tracking
from tests.recompute.optimum import revolve
from tests.support import MIB, minimum_of, run_python
from tests.tensor_meter import tensor_peak

TIME, BATCH, WIDTH = 40, 4, 6
Pair = namedtuple("Pair", "h c")


def leaf(*shape, device="cpu", dtype=torch.float64):
    return (torch.randn(shape, dtype=dtype, device=device) / 2).requires_grad_()


def plain_scan(fn, carry, xs):
    ys = []
    for x in xs:
        carry, y = fn(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def budgets(*args, **options):
    """Return three budgets: the minimum, enough for some segments, and enough for all steps."""
    least = minimum_of(scrimp.scan, *args, **options)
    return least, least + 60_000, "1GiB"


def loss_of(*results):
    return sum(result.sin().sum() for result in results)


def test_dropout_gives_a_plain_loops_gradients_and_random_state(device):
    leaves = w, h, xs = [
        leaf(*s, device=device) for s in ((WIDTH,) * 2, (BATCH, WIDTH), (TIME, BATCH, WIDTH))
    ]

    def fn(h, x):
        h = F.dropout(torch.tanh(h @ w + x), 0.5) + h / 2
        return h, h * x

    def outcome(scan):
        torch.manual_seed(1)
        results = scan(fn, h, xs)
        loss, between = loss_of(*results), torch.rand(3, device=device)
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        return (
            results,
            first,
            torch.autograd.grad(loss, leaves),
            between,
            torch.rand(3, device=device),
        )

    for memory in budgets(fn, h, xs):
        assert_close(outcome(lambda *args, m=memory: scrimp.scan(*args, m)), outcome(plain_scan))


def test_nested_values_integer_inputs_and_closures_of_every_kind():
    cell, table = torch.nn.LSTMCell(WIDTH, WIDTH).double(), torch.nn.Embedding(9, WIDTH).double()
    gain, late = leaf(WIDTH), leaf(WIDTH)
    cell.bias_hh.requires_grad_(False)
    leaves = [gain, late, table.weight, cell.weight_ih, cell.weight_hh, cell.bias_ih]
    ids, hooked = torch.randint(9, (TIME, BATCH)), []
    gain.register_hook(hooked.append)

    def outcome(scan):
        derived = gain.exp()  # captured along with what it was computed from

        def fn(carry, x):
            state, step = carry
            h, c = cell(table(x["id"]) * derived + gain, state)
            h = h + late if step == 30 else h
            return (Pair(h, c), step + 1), (h, {"best": h.argmax(1)})

        start = Pair(*torch.zeros(2, BATCH, WIDTH, dtype=torch.float64)), torch.tensor(0)
        (state, step), (hs, extra) = scan(fn, start)
        return state.c, step, hs, extra["best"], torch.autograd.grad(loss_of(state.c, hs), leaves)

    def plain(fn, carry):
        ys = []
        for x in ids:
            carry, y = fn(carry, {"id": x})
            ys.append((y[0], y[1]["best"]))
        hs, best = map(torch.stack, zip(*ys, strict=True))
        return carry, (hs, {"best": best})

    got = outcome(lambda fn, carry: scrimp.scan(fn, carry, {"id": ids}, "100KiB"))
    assert len(hooked) == 1
    assert_close(got, outcome(plain))


@pytest.mark.parametrize("lengths", [[40, 17, 17, 1], [3, 0, 31, 9], [0, 0, 0, 0]])
def test_finished_rows_leave_with_their_context(device, lengths):
    shapes = (WIDTH,) * 2, (BATCH, WIDTH), (TIME, BATCH, WIDTH), (BATCH, 5, WIDTH)
    leaves = w, h, xs, memory = [leaf(*shape, device=device) for shape in shapes]
    seen = set()

    def fn(h, x, context):
        seen.add(len(h))
        h = torch.tanh(h @ w + x + ((context @ h[:, :, None]).softmax(1) * context).sum(1))
        return h, 2 * h

    want_h, want_ys = h, []
    for time, x in enumerate(xs):
        running = (torch.tensor(lengths, device=device) > time)[:, None]
        new, y = fn(want_h, x, memory)
        want_h = new.where(running, want_h)
        want_ys.append(y * running)
    want = want_h, torch.stack(want_ys)
    want_grads = torch.autograd.grad(loss_of(*want), leaves)

    options = {"lengths": torch.tensor(lengths), "context": memory}
    for budget in budgets(fn, h, xs, **options) if any(lengths) else ["1MiB"]:
        got = scrimp.scan(fn, h, xs, budget, **options)
        assert_close(got, want)
        assert_close(torch.autograd.grad(loss_of(*got), leaves, materialize_grads=True), want_grads)
    assert seen >= {sum(n > time for n in lengths) for time in range(max(lengths))}
    with torch.no_grad():
        assert_close(scrimp.scan(fn, h, xs, 1, **options), want)


def test_autocast_is_replayed_in_backward():
    w, h, xs = (
        leaf(*s, dtype=torch.float32) for s in ((WIDTH,) * 2, (BATCH, WIDTH), (12, BATCH, WIDTH))
    )

    def fn(h, x):
        h = torch.tanh(h @ w + x @ w)
        return h, h

    with torch.autocast("cpu", cache_enabled=False):
        got, want = (
            scrimp.scan(fn, h, xs, minimum_of(scrimp.scan, fn, h, xs)),
            plain_scan(fn, h, xs),
        )
    assert_close(got, want, rtol=0, atol=0)
    grads = (torch.autograd.grad(loss_of(*results), (w, h, xs)) for results in (got, want))
    assert_close(*grads, rtol=0.05, atol=0.05)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x, factor)
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        x, factor = ctx.saved_tensors
        return grad * factor, (grad * x).sum(0)


def test_a_custom_function_gets_its_gradient_or_a_clear_error():
    w, h, xs = leaf(WIDTH), leaf(BATCH, WIDTH), leaf(TIME, BATCH, WIDTH)

    def grad(scan, factor, shift):
        _, ys = scan(lambda h, x: (Scale.apply(h + x + shift, factor).tanh(), h), h, xs)
        return torch.autograd.grad(ys.sum(), w)

    assert_close(grad(scrimp.scan, w, w), grad(plain_scan, w, w))
    assert_close(grad(scrimp.scan, w.cos(), 0), grad(plain_scan, w.cos(), 0))
    with pytest.raises(scrimp.InputError, match="inside the step"):
        grad(scrimp.scan, w.cos(), w)


@pytest.mark.parametrize("private_mode", [True, False])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("extra", [0, 2 * MIB])
def test_it_holds_no_more_than_its_budget(monkeypatch, private_mode, ragged, extra):
    assert _tracking.TorchDispatchMode is not None
    if not private_mode:
        monkeypatch.setattr(_tracking, "TorchDispatchMode", None)
    cell, zero = torch.nn.LSTMCell(64, 64), torch.zeros(64, 64)
    xs, context = leaf(50, 64, 64, dtype=torch.float32), leaf(64, 64, dtype=torch.float32)

    def fn(state, x, context):
        return cell(F.dropout(x, 0.1) + context, state), None

    options = {"context": context, "lengths": torch.randint(40, 51, (64,)) if ragged else None}
    memory = minimum_of(scrimp.scan, fn, (zero, zero), xs, **options) + extra
    with tensor_peak() as peak:
        scrimp.scan(fn, (zero, zero), xs, memory, **options)[0][0].sum().backward()
    gradients = xs.nbytes + context.nbytes + sum(p.nbytes for p in cell.parameters())
    assert peak() - gradients - 4 * zero.nbytes <= memory


@pytest.mark.slow
def test_a_long_loop_stays_in_its_budget_and_near_the_fewest_recomputed_steps():
    script = """
import sys, torch, scrimp
w, calls = torch.full((128,), 0.5, requires_grad=True), 0
def fn(h, x):
    global calls
    calls += 1
    return torch.tanh(h * w + x), None
for steps in (300, 10_000):
    xs, calls = torch.ones(steps, 1, 1), 0
    with scrimp.measure() as usage:
        scrimp.scan(fn, torch.zeros(16, 128), xs, "1MiB")[0].sum().backward()
print(calls, usage.added_bytes, int("sympy" in sys.modules))
"""
    calls, added, sympy = map(int, run_python("-c", script).out.split())
    assert calls - 10_000 <= 1.1 * revolve(10_000, MIB // (16 * 128 * 4))
    assert added <= 2 * MIB
    assert not sympy


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda h, x: (torch.cat([h, x]), None), "shape or nesting of its carry"),
        (lambda h, x: ((h,), None), "shape or nesting of its carry"),
        (lambda h, x, n=count(1): (h, x.repeat(1, next(n))), "of y"),  # noqa: B008
        (lambda h, x: h, "a pair"),
        (lambda h, x: (h, 3), "int"),
    ],
)
def test_a_step_that_changes_form_is_refused(fn, message):
    with pytest.raises(scrimp.InputError, match=message):
        scrimp.scan(fn, leaf(BATCH, WIDTH), leaf(TIME, BATCH, WIDTH))


@pytest.mark.parametrize("where", ["carry", "y"])
def test_a_step_that_does_not_repeat_itself_never_gives_a_gradient(where):
    h, xs, own = leaf(BATCH, WIDTH), leaf(TIME, BATCH, WIDTH), torch.Generator()

    def fn(h, x):
        noise = torch.rand(WIDTH, generator=own)
        return (h * noise, x) if where == "carry" else (h + x, x * noise)

    results = scrimp.scan(fn, h, xs, minimum_of(scrimp.scan, fn, h, xs))
    with pytest.raises(scrimp.InputError, match="recomputed"):
        loss_of(*results).backward()
    assert xs.grad is None


@pytest.mark.parametrize("lengths", [[1, 2], [1, 2, 3, 41], [1.0, 2, 3, 4]])
def test_bad_lengths_are_refused(lengths):
    with pytest.raises(scrimp.InputError, match="lengths must be 4 whole numbers"):
        scrimp.scan(lambda h, x: (h, x), leaf(BATCH, 1), leaf(TIME, BATCH, 1), lengths=lengths)
