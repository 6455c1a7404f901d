from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close

import scrimp
from scrimp.nn import _rnn
from tests.support import MIB, minimum_of, run_python
from tests.tensor_meter import tensor_peak


def least(layer, *args):
    def call(memory):
        layer.memory = memory
        layer(*args)

    return minimum_of(call)


def poison(device="cpu"):
    space = scrimp.workspace(device)
    with space.borrow(max(space.nbytes, 2**16)) as scratch:
        scratch.fill_(255)


def outcome(layer, x, state=None, lengths=None):
    """Return a layer's results, and the gradients of its inputs and parameters."""
    given = x
    if lengths is not None:
        given = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    poison(x.device)
    out, last = layer(given, state)
    poison(x.device)
    results = [out.data if isinstance(out, PackedSequence) else out]
    results += last if isinstance(last, tuple) else [last]
    states = [] if state is None else state if isinstance(state, tuple) else [state]
    leaves = [t for t in (x, *states, *layer.parameters()) if t.requires_grad]
    return results, torch.autograd.grad(sum(result.sin().sum() for result in results), leaves)


def check_against_torch(data, device, budgets):
    name = data.draw(st.sampled_from(["LSTM", "GRU", "RNN"]))
    switches = {key: data.draw(st.booleans()) for key in ("bias", "batch_first", "bidirectional")}
    options = {"num_layers": data.draw(st.integers(1, 3)), **switches}
    if name == "LSTM":
        options["proj_size"] = data.draw(st.sampled_from([0, 3]))
    elif name == "RNN":
        options["nonlinearity"] = data.draw(st.sampled_from(["tanh", "relu"]))
    theirs = getattr(torch.nn, name)(4, 5, **options).to(device, torch.float64)
    ours = getattr(scrimp.nn, name)(4, 5, **options).to(device, torch.float64)
    ours.load_state_dict(theirs.state_dict())

    def leaf(*shape):
        return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)

    steps, form = (
        data.draw(st.integers(1, 23)),
        data.draw(st.sampled_from(["dense", "packed", "one"])),
    )
    batch = () if form == "one" else (3,)
    x = leaf(*batch, steps, 4) if options["batch_first"] else leaf(steps, *batch, 4)
    lengths = [data.draw(st.integers(1, steps)) for _ in range(3)] if form == "packed" else None
    state, cells = None, options["num_layers"] * (1 + options["bidirectional"])
    if data.draw(st.booleans()):
        state = leaf(cells, *batch, options.get("proj_size") or 5)
        state = (state, leaf(cells, *batch, 5)) if name == "LSTM" else state

    want = outcome(theirs, x, state, lengths)
    for memory in budgets(least(ours, x, state)):
        ours.memory = memory
        assert_close(outcome(ours, x, state, lengths), want)


@given(st.data())
def test_every_option_matches_torch_at_every_budget(data):
    check_against_torch(data, "cpu", lambda least: (least + 4096, 2 * least, "1GiB"))


@pytest.mark.cuda
@given(st.data())
@pytest.mark.slow
def test_every_option_matches_torch_on_a_gpu(data):
    check_against_torch(data, "cuda", lambda least: (2 * least, "1GiB"))


@pytest.mark.parametrize(
    "fused", [(False, False), pytest.param((True, False), marks=pytest.mark.slow), (True, True)]
)
@given(data=st.data(), steps=st.integers(1, 6), slots=st.integers(0, 3), both_ways=st.booleans())
def test_every_kind_of_plan_matches_torch(fused, data, steps, slots, both_ways):
    """Fused segments go through torch's own layer; on a GPU, all segments are fused."""

    def forced(shape, budget, device):
        plan = real(shape, budget, device)._replace(scratch_bytes=MIB, fused=fused, slots=slots)
        return plan._replace(segment_steps=steps, both_ways=both_ways and shape.directions == 2)

    real = _rnn.plan_rnn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_rnn, "plan_rnn", forced)
        check_against_torch(data, "cpu", lambda least: ["1GiB"])


@pytest.mark.parametrize("bidirectional", [False, True])
def test_dropout_is_the_same_at_any_budget_and_has_the_right_gradient(bidirectional):
    layer = scrimp.nn.GRU(3, 4, 3, dropout=0.5, bidirectional=bidirectional).double()
    x = torch.randn(9, 2, 3, dtype=torch.float64, requires_grad=True)

    def seeded(x, memory="1GiB", seed=1):
        torch.manual_seed(seed)
        layer.memory = memory
        return layer(x)[0]

    results = [seeded(x), seeded(x, least(layer, x))]
    assert_close(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in results))
    assert not torch.allclose(seeded(x), seeded(x, seed=2))
    assert torch.autograd.gradcheck(seeded, x, fast_mode=True)
    layer.eval()
    assert_close(seeded(x), seeded(x, memory=None))


def test_frozen_weights_fp32_and_the_fast_matmul_path():
    ours, x = scrimp.nn.LSTM(48, 64, 2, memory="64MiB"), torch.randn(30, 70, 48)
    ours.weight_hh_l0.requires_grad_(False)
    got = outcome(ours, x)
    ours.memory = None
    assert_close(got, outcome(ours, x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"num_layers": 2, "proj_size": 16, "batch_first": True}),
        ("GRU", {"num_layers": 3, "dropout": 0.2}),
        ("LSTM", {"bidirectional": True}),
        ("RNN", {"num_layers": 3, "bidirectional": True, "dropout": 0.2}),
    ],
)
@pytest.mark.parametrize("factor", [1, 8])
def test_it_holds_no_more_than_its_budget(name, options, factor):
    layer, x = getattr(scrimp.nn, name)(40, 64, **options), torch.randn(48, 48, 40).requires_grad_()
    layer.memory = factor * least(layer, x)
    scrimp.workspace("cpu").release()
    with tensor_peak() as peak:
        out = layer(x)[0]
        out.sum().backward()
    gradients = x.nbytes + sum(p.nbytes for p in layer.parameters())
    assert peak() - out.nbytes - gradients <= layer.memory


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.slow
def test_1000_steps_of_width_256_take_32_mib_in_a_real_process(name):
    script = f"""
import torch, scrimp
layer = scrimp.nn.{name}(256, 256, memory="32MiB")
layer(torch.ones(40, 64, 256, requires_grad=True))[0].sum().backward()  # loads the kernels
scrimp.workspace("cpu").release()
x = torch.ones(1000, 64, 256, requires_grad=True)
with scrimp.measure() as usage:
    y = layer(x)[0]
    y.sum().backward()
print(usage.added_bytes - y.nbytes - x.grad.nbytes)
"""
    assert int(run_python("-c", script).out) <= 32 * MIB


def test_ten_layers_need_the_workspace_of_the_largest():
    layers = [scrimp.nn.GRU(8, 8 * n, memory="4MiB") for n in (3, 1, 10, 2, 9, 4, 8, 5, 7, 6)]
    space, x = scrimp.workspace("cpu"), torch.randn(20, 8, 8)
    needs = []
    for group in (layers[2:3], layers):
        space.release()
        sum(layer(x)[0].sum() for layer in group).backward()
        needs.append(space.nbytes)
    assert needs[0] == needs[1] > 0


@pytest.mark.slow
def test_the_bidirectional_tanh_case_gives_the_same_bits_100_times():
    layer = scrimp.nn.RNN(800, 800, 2, bidirectional=True, memory="32MiB")
    x = torch.randn(5, 20, 800, requires_grad=True)
    want = outcome(layer, x)

    def same(_):
        got = outcome(layer, x)
        return all(map(torch.equal, (*got[0], *got[1]), (*want[0], *want[1])))

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(same, range(100)))


def test_bad_inputs_are_refused_as_torch_refuses_them():
    layer = scrimp.nn.LSTM(4, 5, memory="1MiB")
    with pytest.raises(RuntimeError, match="input_size"):
        layer(torch.zeros(3, 2, 7))
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        layer(torch.zeros(3, 2, 4), (torch.zeros(1, 9, 5),) * 2)
    with pytest.raises(scrimp.InputError, match="unit"):
        scrimp.nn.GRU(4, 5, memory="32")
