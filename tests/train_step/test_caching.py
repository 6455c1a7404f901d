"""Losses that couple rows, while the model takes them in parts, against plain PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import scrimp
from scrimp.train_step._choosing import Cost
from scrimp.train_step._choosing_pieces import Leeway, choose_pieces
from scrimp.train_step._pieces import Pieces
from scrimp.train_step.caching._call import CachedCall
from scrimp.train_step.offloading._placement import placed
from tests.support import quick_only
from tests.train_step.hugging_face import LAYERS, LLAMA, SMALL, build, hf
from tests.train_step.pieces import (
    assert_updates_as,
    force_pieces,
    plain_update,
    step_of,
    whole_update,
)

ROWS = 7


def encoder(dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = hf.BertConfig(**SMALL, **LAYERS, **rates, intermediate_size=32, initializer_range=0.2)
    return hf.BertModel(config).train()


def texts(rows=ROWS, length=9):
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {"input_ids": torch.randint(3, 50, mask.shape), "attention_mask": mask.long()}


def triplets():
    return [texts(), texts(length=6), texts()]


def mean_pooled(model, text):
    hidden = model(**text).last_hidden_state
    mask = text["attention_mask"].unsqueeze(-1).expand(hidden.size()).float()
    return F.normalize(torch.sum(hidden * mask, 1) / mask.sum(1).clamp(min=1e-9), p=2, dim=1)


def in_batch_negatives(queries, passages, every=1):
    targets = every * torch.arange(len(queries))
    return F.cross_entropy(5 * queries @ passages.T, targets, reduction="sum"), len(queries)


def three_calls(model, batch):
    query, *passages = (mean_pooled(model, text) for text in batch)
    return in_batch_negatives(query, torch.cat(passages))


def one_call(model, batch):
    joined = {name: torch.cat([batch[0][name], batch[2][name]]) for name in batch[0]}
    return in_batch_negatives(*model(**joined)[0][:, 0].chunk(2))


def last_tokens(model, batch):
    def embedded(text):
        hidden = model(**text).last_hidden_state
        return hidden[torch.arange(len(hidden)), text["attention_mask"].sum(1) - 1]

    return in_batch_negatives(embedded(batch[0]) / 4, embedded(batch[1]) / 4)


def several_passages(model, batch):
    return in_batch_negatives(*(mean_pooled(model, text) for text in batch), every=3)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def own_function(model, batch):
    pooled = [Square.apply(model(**text).last_hidden_state).mean(1) / 8 for text in batch[:2]]
    return in_batch_negatives(*pooled)


def every_layer(model, batch):
    layers = [model(**text, output_hidden_states=True).hidden_states for text in batch[:2]]
    totals = [in_batch_negatives(a[:, 0] / 4, b[:, 0] / 4)[0] for a, b in zip(*layers, strict=True)]
    return sum(totals), len(layers[0][0])


CONTRASTIVE = {
    three_calls: triplets,
    one_call: triplets,
    last_tokens: triplets,
    several_passages: lambda: [texts(), texts(3 * ROWS)],
    own_function: triplets,
    every_layer: triplets,
}


def assert_caches_as_plain(model, batch, loss, cached=None, **options):
    def mean(*given):
        total, count = loss(*given)
        return total / count

    expected = plain_update(model, mean, batch)
    step = assert_updates_as(expected, model, batch, loss, atol=2e-5, **options)
    assert step.plan.cached == (cached or (type(model).__name__,))
    return step


@pytest.fixture
def filled(monkeypatch):
    """The shapes of all that is computed for a whole call."""
    shapes = set()
    values = CachedCall.values

    def noting(call, firsts):
        found = values(call, firsts)
        shapes.update(tuple(each.shape) for each in found.values())
        return found

    monkeypatch.setattr(CachedCall, "values", noting)
    return shapes


@pytest.mark.parametrize("loss", quick_only([last_tokens, several_passages], CONTRASTIVE))
def test_a_contrastive_loss_gets_the_whole_batchs_update(loss, monkeypatch):
    force_pieces(monkeypatch, rows=3)
    step = assert_caches_as_plain(encoder(), CONTRASTIVE[loss](), loss)
    assert "gradient caching in parts of 3 rows" in str(step.plan)


@pytest.mark.parametrize("loss", quick_only([one_call], [three_calls, one_call, several_passages]))
def test_parts_get_the_whole_calls_dropout(loss, monkeypatch):
    model = encoder(dropout=0.2)
    batch = CONTRASTIVE[loss]()
    expected = whole_update(model, batch, loss, seed=1)
    force_pieces(monkeypatch, rows=2, level=-1)
    assert assert_updates_as(expected, model, batch, loss, seed=1, atol=2e-5).plan.cached_rows == 2


def test_only_what_the_loss_needs_of_all_rows_is_kept(filled, monkeypatch):
    monkeypatch.setattr("scrimp.train_step.caching._deferring._SMALL", 0)
    force_pieces(monkeypatch, rows=3)
    assert_caches_as_plain(encoder(), triplets(), three_calls)
    assert {len(shape) for shape in filled} == {2}


def test_preference_pairs_never_hold_their_logits(filled, monkeypatch):
    reference = build("llama").eval()

    def log_probabilities(model, ids):
        logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
        return logits.log_softmax(-1).gather(2, ids[:, 1:, None]).squeeze(2).sum(-1)

    def preference(model, batch):
        ids = torch.cat(batch)
        with torch.no_grad():
            baseline = log_probabilities(reference, ids)
        chosen, rejected = (log_probabilities(model, ids) - baseline).chunk(2)
        margins = chosen.sort().values - rejected.sort().values
        return -F.logsigmoid(margins).sum(), len(margins)

    monkeypatch.setattr("scrimp.train_step.caching._deferring._SMALL", 0)
    force_pieces(monkeypatch, rows=3)
    batch = list(torch.randint(3, 50, (2, ROWS, 9)))
    assert_caches_as_plain(build("llama"), batch, preference, ("LlamaForCausalLM",) * 2)
    assert {len(shape) for shape in filled} == {1}


def test_a_mixtures_balancing_loss_sees_all_its_routers(filled, monkeypatch):
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, **LLAMA, **experts)).train()
    batch = texts()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    expected = plain_update(model, lambda model, batch: model(**batch).loss, batch)
    monkeypatch.setattr("scrimp.train_step.caching._deferring._SMALL", 0)
    force_pieces(monkeypatch, rows=2)
    assert assert_updates_as(expected, model, batch).plan.cached == ("model",)
    assert SMALL["vocab_size"] not in {shape[-1] for shape in filled}


def tower():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8))


class Towers(nn.Module):
    """As CLIP does, it compares the rows itself. Its head takes statistics over them."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 5)
        self.left = tower()
        self.right = tower()
        self.head = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))

    def forward(self, x, y):
        return self.head(self.left(self.first(x))) @ self.head(self.right(y)).T


def compared(model, batch):
    scores = model(*batch)
    return F.cross_entropy(scores, torch.arange(len(scores)), reduction="sum"), len(scores)


def test_the_outermost_modules_that_keep_rows_apart_go_in_parts(monkeypatch):
    force_pieces(monkeypatch, rows=2)
    assert_caches_as_plain(Towers(), list(torch.randn(2, ROWS, 5)), compared, ("left", "right"))


def groups_of_eight(model, batch):
    scores = model(batch[0]).sum(1).view(-1, 8)
    return -scores.log_softmax(1)[:, 0].sum(), len(scores)


def hardest_five(model, batch):
    return (model(batch[0]) @ model(batch[1]).T).topk(5).values.logsumexp(1).mean(), 1


def given_targets(model, batch):
    return F.cross_entropy(model(batch[0]) @ model(batch[1]).T, batch[2]), 1


@pytest.mark.parametrize("loss", [groups_of_eight, hardest_five, given_targets])
def test_a_loss_that_cannot_take_a_few_rows_is_checked_on_more(loss, monkeypatch):
    force_pieces(monkeypatch, rows=5)
    assert_caches_as_plain(tower(), [*torch.randn(2, 24, 5), torch.arange(24).flip(0)], loss)


class Features(nn.Module):
    """As in sentence-transformers, it writes its results into the dict that it is given."""

    def __init__(self):
        super().__init__()
        self.tower = tower()

    def forward(self, features):
        features["tokens"] = self.tower(features["x"])
        features["pooled"] = features["tokens"].mean(1)
        return features


def test_outputs_that_go_into_a_dict_or_are_kept_have_their_values(monkeypatch):
    kept = []

    def loss(model, batch):
        for features in batch:
            model(features)
        kept.append(batch[0]["tokens"].detach())
        return in_batch_negatives(batch[0]["pooled"], batch[1]["pooled"])

    monkeypatch.setattr("scrimp.train_step.caching._deferring._SMALL", 0)
    force_pieces(monkeypatch, rows=2)
    assert_caches_as_plain(Features(), [{"x": x} for x in torch.randn(2, ROWS, 3, 5)], loss)
    plain, cached = kept
    torch.testing.assert_close(cached, plain)


def test_parts_go_with_offloaded_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("scrimp.train_step.offloading._offloader._SMALLEST", 1)
    force_pieces(monkeypatch, rows=3)
    monkeypatch.setattr(
        "scrimp.train_step.offloading._planner.OffloadPlanner._best_fit",
        lambda self, *given: (self._streamed_fit(*given), ("weights", "gradients", "optimizer")),
    )
    monkeypatch.setattr("scrimp.train_step.offloading._planner.placed", _all_offloaded)
    step = assert_caches_as_plain(encoder(), triplets(), three_calls, offload=tmp_path)
    assert step.plan.offloaded["weights"]


def _all_offloaded(items, spare, saved, may_stay):
    return placed(items, 0, saved, may_stay)


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.first = nn.Linear(5, 8)
        self.second = nn.Linear(8, 8)
        self.mix = mix

    def forward(self, x):
        return self.second(self.mix(self.first(x)))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + 1e-9 * x.mean(0),
        lambda x: x.flip(0),
        lambda x: x + torch.randn_like(x),
        lambda x: x / len(x),
    ],
)
def test_a_module_in_which_rows_meet_stays_whole(mix, monkeypatch):
    force_pieces(monkeypatch, rows=2)
    step = step_of(Mixing(mix), lambda model, batch: in_batch_negatives(*map(model, batch)))
    with pytest.raises(scrimp.BudgetTooSmall, match="The batch is not split"):
        step(list(torch.randn(2, ROWS, 5)))


def changes_its_input(model, batch):
    first = model(batch[0])
    batch[0].mul_(2)
    return in_batch_negatives(first, model(batch[0]))


def takes_a_gradient(model, batch):
    x = batch[0].requires_grad_()
    total, count = in_batch_negatives(model(x), model(batch[1]))
    return total + torch.autograd.grad(total, x, create_graph=True)[0].square().sum(), count


def uses_a_hook(model, batch):
    inner = []
    with model[1].register_forward_hook(lambda _, __, out: inner.append(out)):
        total, count = in_batch_negatives(*map(model, batch))
    return total + sum(each.square().sum() for each in inner), count


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (changes_its_input, "changes a tensor"),
        (takes_a_gradient, "asks autograd"),
        (uses_a_hook, "is not that of their parts"),
    ],
)
def test_a_loss_that_parts_would_change_stays_whole_and_says_why(loss, reason, monkeypatch):
    force_pieces(monkeypatch, rows=2)
    with pytest.raises(scrimp.BudgetTooSmall, match=f"in parts either, because .*{reason}"):
        step_of(tower(), loss)([torch.randn(ROWS, 5), torch.randn(ROWS, 5)])


def test_the_largest_pieces_that_fit_are_chosen():
    rng = random.Random(0)
    for _ in range(300):
        floor, fixed, each = (rng.randint(1, 10**digits) for digits in (5, 4, 3))
        most = rng.randint(1, 600)
        room = rng.randint(0, 10**5)

        def cost(pieces, level, floor=floor, fixed=fixed, each=each):
            return Cost(max(floor, fixed + each * pieces.rows))

        chosen = choose_pieces(cost, Leeway(Pieces(rows=1), most, 0), [0], room)
        sizes = [2**power for power in range(most.bit_length())]
        fitting = [size for size in sizes if cost(Pieces(rows=size), 0).nbytes <= room]
        assert max(fitting, default=1) <= chosen.pieces.rows <= most
        assert chosen.cost.nbytes <= room or not fitting
