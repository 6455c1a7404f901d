"""Every budget trains the same model with dropout on, with or without `seed=`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import scrimp
from scrimp.train_step.interception import _noise
from scrimp.train_step.interception._keyed_dropout import RowDropout
from scrimp.train_step.interception._recurrent import RNNS, RnnCall, by_layers
from tests.support import minimum_of, run_python
from tests.train_step.hugging_face import build, uneven_batch
from tests.train_step.plain import force, sgd


def trained(model, loss, batches, micro_batches, level=0, torch_seed=0, **options):
    model = copy.deepcopy(model)
    torch.manual_seed(torch_seed)
    with pytest.MonkeyPatch.context() as patch:
        force(patch, micro_batches, level)
        step = scrimp.TrainStep(model, sgd(model.parameters()), "90%", loss, **options)
        losses = [step(batch) for batch in batches]
    return (losses, model.state_dict(), torch.get_rng_state()), step.plan


@pytest.mark.parametrize("seed", [None, pytest.param(0, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name",
    ["t5", "gpt2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bart", "llama"))],
)
def test_any_plan_trains_the_same_model(device, name, seed):
    model, batches = build(name, dropout=0.1).to(device), [uneven_batch()] * 2
    whole, _ = trained(model, None, batches, 1, seed=seed)
    split, plan = trained(model, None, batches, 3, level=-1, seed=seed)
    assert len(plan.micro_batches) == 3
    assert_close(split, whole, rtol=1e-4, atol=1e-5)


def test_masks_follow_torchs_seed_unless_one_is_given():
    def losses(**options):
        return trained(model, lambda m, x: (m(x).sum(), len(x)), [x, x], 2, **options)[0]

    model, x = nn.Sequential(nn.Linear(4, 40), nn.Dropout()), torch.randn(4, 4)
    assert losses(torch_seed=1)[0] == losses(torch_seed=1)[0] != losses(torch_seed=2)[0]
    assert losses(seed=1)[0] == losses(seed=1, torch_seed=2)[0] != losses(seed=2)[0]
    assert torch.equal(losses(seed=1)[2], torch.manual_seed(0).get_state())


class DropPath(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x * self.draw(x) * 2


def packed(model, x):
    lengths = 2 + (x[:, :9, 0] > 0).sum(1)
    sequence = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(model(sequence)[0], batch_first=True)[0]


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, 0.3, **options)


def after_linear(layer):
    return nn.Sequential(nn.Linear(8, 8), layer)


STACK = {"num_layers": 3, "dropout": 0.4}
# The model, and how it is called on a batch of (rows, time, features).
KINDS = {
    "rows first": (lambda: encoder(batch_first=True), lambda m, x: m(x)),
    "time first": (encoder, lambda m, x: m(x.transpose(0, 1))),
    "flat, time first": (
        lambda: after_linear(nn.Dropout()),
        lambda m, x: m(x.transpose(0, 1).flatten(0, 1)),
    ),
    "two views": (lambda: after_linear(nn.Dropout()), lambda m, x: m(torch.cat([x, -x]))),
    "of a weight": (lambda: nn.Linear(8, 8), lambda m, x: F.linear(x, F.dropout(m.weight))),
    "channels": (lambda: after_linear(nn.Dropout1d()), lambda m, x: m(x)),
    "timm's paths": (
        lambda: after_linear(DropPath(lambda x: x.new_empty(len(x), 1, 1).bernoulli_(0.5))),
        lambda m, x: m(x),
    ),
    "transformers' paths": (
        lambda: after_linear(DropPath(lambda x: (0.5 + torch.rand((len(x), 1, 1))).floor_())),
        lambda m, x: m(x),
    ),
    "lstm": (lambda: nn.LSTM(8, 6, **STACK, batch_first=True), lambda m, x: m(x)[0]),
    "gru, time first": (
        lambda: nn.GRU(8, 6, **STACK, bidirectional=True),
        lambda m, x: m(x.transpose(0, 1))[1],
    ),
    "packed lstm": (lambda: nn.LSTM(8, 6, **STACK, bidirectional=True), packed),
    "scrimp's packed lstm": (lambda: scrimp.nn.LSTM(8, 6, **STACK, memory="8MiB"), packed),
}


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_of_any_kind_and_layout_is_the_same_in_a_split(kind):
    make, call = KINDS[kind]
    model, batches = make(), [torch.randn(6, 12, 8)] * 2

    def loss(model, x):
        return call(model, x).sin().sum(), len(x)

    split, plan = trained(model, loss, batches, 4)
    assert len(plan.micro_batches) == 4, plan.unsplit_because
    for options in {}, {"split": False}:
        assert_close(split, trained(model, loss, batches, 1, **options)[0], rtol=1e-4, atol=1e-4)
    assert split[0] != pytest.approx(trained(model, loss, batches, 1, torch_seed=1)[0][0])


@pytest.mark.parametrize("case", ["alpha dropout", "opaque attention"])
def test_dropout_that_cannot_be_keyed_by_row_keeps_the_batch_whole(monkeypatch, case):
    def loss(model, x):
        return model(x).sin().sum(), len(x)

    monkeypatch.setattr("scrimp.train_step.interception._calls.transparent", lambda _: None)
    model = after_linear(nn.AlphaDropout()) if "alpha" in case else encoder(batch_first=True)
    batches = [torch.randn(4, 12, 8)] * 2
    split, plan = trained(model, loss, batches, 2)
    assert plan.micro_batches == (4,)
    assert_close(split, trained(model, loss, batches, 1)[0], rtol=1e-4, atol=1e-5)
    assert _noise.transparent(loss) is None


def test_a_split_that_is_not_checked_does_not_repeat_its_noise():
    def loss(model, x):
        noise = torch.randn_like(x)
        seen.append((torch.rand([]).item(), noise[0, 0].item()))
        return model(x + noise).sum(), len(x)

    seen = []
    trained(nn.Linear(2, 2), loss, [torch.ones(8, 2)], 4, split="always")
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [1, 4]


def test_masks_have_the_rate_and_differ_by_row_update_and_site():
    def mask(update=0):
        x = torch.ones(2, 300, 64, requires_grad=True)
        y = RowDropout((0, update), range(2)).call(F.dropout, [x], {}, 0.25)
        assert torch.equal(*torch.autograd.grad(y.sum(), x), y)
        return y.detach()

    first, next_site = mask(), mask()
    torch.manual_seed(0)
    next_update = mask(update=1)
    assert first.unique().tolist() == [0, pytest.approx(4 / 3)]
    assert first.mean() == pytest.approx(1, abs=0.02)
    for a, b in ((first, next_site), (first, next_update), (first[0], first[1])):
        assert ((a == 0) & (b == 0)).float().mean() == pytest.approx(1 / 16, abs=0.01)


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "learned"])
def test_attention_equals_torchs_with_the_same_mask(kind):
    shape = 2, 3, 7, 7
    q, k, v = inputs = [torch.randn(2, 3, 7, 4, requires_grad=True) for _ in range(3)]
    options = {"is_causal": kind == "causal", "scale": 0.7 if kind == "none" else None}
    if kind == "bool":
        options["attn_mask"] = (torch.rand(2, 1, 7, 7) < 0.7).index_fill(2, torch.tensor(0), False)
    if kind == "learned":
        bias = torch.randn(shape).index_fill(2, torch.tensor(3), -math.inf)
        inputs = [*inputs, options.setdefault("attn_mask", bias.requires_grad_())]

    def with_gradients(function):
        torch.manual_seed(1)
        out = function(RowDropout((0,), range(2)))
        return out, torch.autograd.grad(out.sin().sum(), inputs)

    def plain(keyed):
        weights = F.scaled_dot_product_attention(q, k, torch.eye(7).expand(shape), **options)
        return (weights * keyed.call(F.dropout, [torch.ones(shape)], {}, 0.3)) @ v

    def ours(keyed):
        attention = F.scaled_dot_product_attention
        return keyed.call(attention, (q, k, v), options | {"dropout_p": 0.3}, 0.3)

    assert_close(with_gradients(ours), with_gradients(plain))


class OneLayerAtATime(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in RNNS:
            return by_layers(func, RnnCall.of(args), lambda x: x)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_stack_run_by_layers_equals_torchs(device, kind, is_packed):
    model = kind(8, 6, 3, bidirectional=True, batch_first=True).to(device)
    x = torch.randn(4, 5, 8, device=device)
    if is_packed:
        x = pack_padded_sequence(x, [5, 4, 4, 1], batch_first=True)

    def with_gradients():
        out, state = model(x)
        out = out.data if is_packed else out
        return out, state, torch.autograd.grad(out.sin().sum(), list(model.parameters()))

    with OneLayerAtATime():
        found = with_gradients()
    assert_close(found, with_gradients(), rtol=1e-3, atol=1e-3)


class LikeCudnn(TorchFunctionMode):
    """Draws an RNN's masks from a state that is seeded only after the GPU's generator was set."""

    def __init__(self, patch):
        super().__init__()
        self.state, real = None, torch.cuda.set_rng_state
        patch.setattr(torch.cuda, "set_rng_state", lambda *args: self.reset(real(*args)))

    def reset(self, _):
        self.state = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in RNNS or not RnnCall.of(args).has_dropout:
            return func(*args, **kwargs or {})
        if self.state is None:
            self.state = torch.Generator().manual_seed(int(torch.randint(999, ()))).get_state()
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.state)
            result = func(*args)
            self.state = torch.get_rng_state()
        return result


@pytest.fixture
def cudnn(monkeypatch):
    if torch.version.cuda and torch.backends.cudnn.is_acceptable(torch.ones(1).cuda()):
        yield
    else:
        with LikeCudnn(monkeypatch):
            yield


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, 2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


@pytest.mark.cuda
def test_a_recomputed_lstm_replays_its_dropout_on_a_card(cudnn):
    def loss(model, x):
        return model(x).sin().sum(), len(x)

    model = nn.Sequential(Recurrent(), Recurrent()).cuda()
    batches = [torch.randn(4, 6, 8, device="cuda")] * 2
    recomputed, plan = trained(model, loss, batches, 1, level=-1)
    assert len(plan.recomputed) == 2
    assert_close(recomputed, trained(model, loss, batches, 1)[0], rtol=1e-3, atol=1e-4)


@pytest.mark.cuda
def test_a_scan_replays_an_lstms_dropout_on_a_card(cudnn):
    def gradients(memory):
        torch.manual_seed(1)
        carry, _ = scrimp.scan(lambda h, x: (model(h + x), None), xs[0], xs, memory)
        model.zero_grad()
        # `backward` would suspend the stand-in for cuDNN.
        torch.autograd.backward([get_gradient_edge(carry.sum())], [carry.new_ones(())])
        return [weight.grad for weight in model.parameters()]

    model, xs = Recurrent().cuda(), torch.randn(12, 4, 3, 8, device="cuda")
    assert_close(gradients(minimum_of(gradients)), gradients("1GiB"))


SCRIPT = """
import copy, sys, torch, scrimp, transformers as hf
torch.manual_seed(0)
if sys.argv[1] == "t5":
    config = hf.T5Config(vocab_size=999, d_model=64, d_ff=256, d_kv=8, num_layers=2)
    config.decoder_start_token_id = 0
    model = hf.T5ForConditionalGeneration(config).train()
else:
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=999, n_embd=64, n_head=8, n_layer=2))
ids = torch.randint(999, (8, 400))
batch = {"input_ids": ids, "labels": ids.masked_fill(ids < 200, -100)}
def train(memory):
    own = copy.deepcopy(model)
    torch.manual_seed(1)
    step = scrimp.TrainStep(own, torch.optim.SGD(own.parameters(), 0.1), memory)
    for _ in range(5):
        step(batch)
    return own.state_dict(), step.plan
try:
    train(1)
except scrimp.BudgetTooSmall as refusal:
    (tight, plan), (roomy, other) = (train(n * refusal.minimum_bytes) for n in (1, 4))
assert len(plan.micro_batches) > len(other.micro_batches), (plan, other)
torch.testing.assert_close(tight, roomy, rtol=1e-4, atol=1e-5)
print("equal")
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_the_minimum_and_four_times_it_reach_the_same_weights(name):
    assert run_python("-c", SCRIPT, name).out == "equal\n"


def test_a_rate_that_rises_from_zero_is_keyed(monkeypatch):
    def weights(micro_batches):
        force(monkeypatch, micro_batches)
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 40), nn.Dropout(0)), torch.randn(6, 5, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = scrimp.TrainStep(model, optimizer, loss=lambda m, x: (m(x).sum(), len(x)))
        for rate in 0, 0, 0.2, 0.4:
            model[1].p = rate
            step(x)
        assert len(step.plan.micro_batches) == micro_batches
        return model.state_dict()

    assert_close(weights(3), weights(1))
