"""What training and translating ask of a card: counts of work, and never timings."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import scrimp
from scrimp.cli import main
from scrimp.models.recurrent._decoding import RecurrentDecoding
from scrimp.models.transformer._decoding import Decoding
from scrimp.optim._optimizer import _RULES
from scrimp.settings._config import sizes
from tests.support import MIB, losses, minimum_of, toy_config, write_halves, write_pairs

pytestmark = pytest.mark.cuda


@pytest.fixture
def config(tmp_path):
    files = write_pairs(tmp_path, "train", [1 + n % 9 for n in range(400)], words=3000)
    settings = {"device": "cuda", "tokens": "word", "batch_tokens": 64, "steps": 3}
    return scrimp.TrainConfig(train=files, out=tmp_path / "run", **settings)


def second_update(card, config):
    """Train, and return the counts and the copies of the second update."""
    found = []

    def note(event):
        if event["event"] == "update":
            found.append((card.counts.copy(), card.copies.copy()))
        card.counts.clear()
        card.copies.clear()

    scrimp.train(config, on_event=note)
    return found[1]


def plain_launches(card, config):
    """Count a step of `nn.Transformer`, with no masks and fused attention."""
    encoder, decoder, dim, ffn, heads = sizes(config).values()
    body = nn.Transformer(dim, heads, encoder, decoder, ffn, 0.1, batch_first=True)
    model = nn.ModuleList([nn.Embedding(100, dim), body]).cuda()
    optimizer, ids = (
        torch.optim.AdamW(model.parameters(), fused=True),
        torch.ones(4, 9).long().cuda(),
    )
    for module in body.modules():
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0  # or the stand-in would run attention as many kernels
    for _ in range(2):
        with card.counting() as counts:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=config.precision == "bf16"):
                logits = F.linear(body(model[0](ids), model[0](ids)), model[0].weight)
                loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return counts["launches"]


@pytest.mark.parametrize("preset", ["small", pytest.param("base", marks=pytest.mark.slow)])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_an_update_launches_no_more_than_plain_pytorch(card, config, preset, precision):
    config = replace(config, preset=preset, precision=precision)
    counts, _ = second_update(card, config)
    assert counts["launches"] <= plain_launches(card, config)
    assert counts["waits"] <= 2
    assert not counts["empty_cache"] + counts["driver queries"]


@pytest.mark.parametrize("arch", ["transformer", "lstm"])
def test_a_pass_makes_three_copies_to_the_card_from_pinned_memory(card, config, arch):
    _, copies = second_update(card, replace(config, arch=arch, dim=32, ffn=32))
    assert [pinned for to, _, pinned, _ in copies if to == "card"] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["small", "base"])
@pytest.mark.parametrize("optimizer", ["adamw8bit", "adafactor"])
def test_lean_optimizers_at_most_double_an_update_and_never_wait(
    card, config, monkeypatch, optimizer, preset
):
    def apply(*arguments, real=_RULES[optimizer].apply):
        before = card.counts["waits"]
        real(*arguments)
        assert card.counts["waits"] == before

    monkeypatch.setattr(_RULES[optimizer], "apply", apply)
    config = replace(config, preset=preset)
    lean, _ = second_update(card, replace(config, optimizer=optimizer))
    usual, _ = second_update(card, replace(config, out=config.out / "adamw"))
    assert lean["launches"] <= 2 * usual["launches"]
    assert lean["waits"] == usual["waits"]


@pytest.mark.slow
def test_offloaded_state_moves_in_large_copies_on_a_side_stream(card, config):
    config = replace(config, dim=1024, n_enc_layers=1, n_dec_layers=1, precision="fp32")
    least = minimum_of(lambda memory: scrimp.train(replace(config, memory=memory)))
    counts, copies = second_update(card, replace(config, memory=least))
    assert card.peak_bytes <= least
    state = [(size, pinned) for _, size, pinned, aside in copies if aside]
    assert len(copies) - len(state) <= 8
    assert all(pinned for _, pinned in state)
    assert 0 < len(state) <= 4 + sum(size for size, _ in state) / (16 * MIB)
    assert counts["waits"] <= 2
    roomy = scrimp.train(replace(config, out=config.out / "roomy")).folder
    assert losses(config.out) == losses(roomy)


@pytest.mark.parametrize(
    ("arch", "decoder"),
    [("transformer", Decoding), pytest.param("gru", RecurrentDecoding, marks=pytest.mark.slow)],
)
def test_beam_search_waits_once_in_four_steps(card, tmp_path, monkeypatch, arch, decoder):
    config = toy_config(tmp_path, arch=arch, steps=60, valid=(), lr=0.01, save_every=60)
    lines = config.train[0].read_text().splitlines()[:30]
    run, steps = scrimp.train(config).folder, []
    expected = scrimp.Translator.load(run, device="cpu").translate(lines, raw=True)
    translator, real = scrimp.Translator.load(run, device="cuda"), decoder.log_probabilities
    monkeypatch.setattr(decoder, "log_probabilities", lambda *a: steps.append(1) or real(*a))
    with card.counting() as counts:
        assert translator.translate(lines, raw=True) == expected
    assert 0 < 4 * counts["waits"] <= len(steps)


@pytest.mark.parametrize("kind", ["pairs", "mono", "sparse"])
@pytest.mark.slow
def test_a_run_on_a_card_equals_one_on_a_cpu_and_resumes_there(tmp_path, kind):
    changes = {
        "pairs": {"average": 3, "optimizer": "adamw8bit"},
        "mono": write_halves(tmp_path) | {"lambda_xe_otfd": 1, "optimizer": "adafactor"},
        "sparse": {"sparse_emb": True, "share_encdec_emb": False, "arch": "lstm"},
    }[kind]
    config = toy_config(tmp_path, **changes, steps=6)
    on_cpu = scrimp.train(replace(config, out=tmp_path / "cpu")).folder
    for steps, device in ((2, "cuda"), (4, "cuda"), (6, "cpu")):
        scrimp.train(replace(config, steps=steps, device=device))
    found, expected = ([loss for _, loss in losses(run)] for run in (config.out, on_cpu))
    assert found == pytest.approx(expected, rel=1e-3)


def test_the_readmes_commands_fit_their_budgets(card, config, tmp_path):
    files, run = list(map(str, config.train)), str(config.out)
    assert main(["train", "--train", *files, "--out", run, "--memory=1.5GiB", "--steps=1"]) == 0
    (tmp_path / "in.en").write_text("abc\n")
    assert main(["translate", run, "--input", str(tmp_path / "in.en"), "--memory=1GiB"]) == 0
    assert 300 * MIB < card.peak_bytes <= 1024 * MIB


def test_a_card_that_another_program_fills_gets_smaller_micro_batches(card, config, caplog):
    def take_memory(event):
        if event["event"] == "start":
            card.capacity = card.CONTEXT_BYTES + card.allocated + 24 * MIB
            torch.cuda.empty_cache()

    config = replace(config, preset="tiny", batch_tokens=2000, steps=1, precision="fp32")
    roomy = scrimp.train(replace(config, out=config.out / "roomy")).folder
    scrimp.train(config, on_event=take_memory)
    assert "smaller micro-batches" in caplog.text
    assert losses(config.out)[0][1] == pytest.approx(losses(roomy)[0][1], rel=1e-5)
