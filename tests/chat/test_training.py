"""`scrimp train` on a causal language model, against a plain loop with hand-made masks."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import scrimp
from scrimp.cli import main
from tests.chat.models import (
    FAMILIES,
    chat_config,
    conversation,
    conversations,
    hf,
    in_fp32,
    offload_everything,
    plain_loss,
    plain_losses,
    save_model,
    tokenizer,
    write_rows,
)
from tests.support import events, losses, quick_only, run_ranks

ROWS = [*conversations(5), conversation("dog", "cat " * 60)]  # answers of very different lengths
CASES = quick_only(["llama"], FAMILIES)


def values(run):
    return [loss for _, loss in losses(run)]


def rows_for(family):
    """Without its kernels, Mamba takes a step in Python for each token."""
    return [conversation("a", "b"), conversation("dog cat", "c")] if family == "mamba" else ROWS


@pytest.mark.parametrize("family", CASES)
def test_the_losses_are_a_plain_loops(base, tmp_path, family):
    rows = rows_for(family)
    run = scrimp.train(chat_config(tmp_path, base(family), rows)).folder
    model = in_fp32(base(family))
    assert values(run) == pytest.approx(plain_losses(model, tokenizer(), rows, 3), abs=1e-4)
    with torch.no_grad():  # transformers loads the run folder as it is
        expected = plain_loss(model, tokenizer(), rows).item()
        found = plain_loss(in_fp32(run), tokenizer(), rows).item()
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("is_offloaded", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", CASES)
def test_an_adapter_trains_as_pefts_does(base, tmp_path, monkeypatch, device, family, is_offloaded):
    peft = pytest.importorskip("peft")
    rows = rows_for(family)
    config = chat_config(tmp_path, base(family), rows, lora=4, device=device.type)
    start = scrimp.train(replace(config, lr=0, steps=1, out=tmp_path / "start")).folder
    assert main(["export", str(start), "--format", "peft", "--out", str(tmp_path / "peft")]) == 0
    if is_offloaded:
        offload_everything(monkeypatch, device)
    run = scrimp.train(config).folder
    model = peft.PeftModel.from_pretrained(
        in_fp32(base(family)), tmp_path / "peft", is_trainable=True
    )
    assert values(run) == pytest.approx(plain_losses(model, tokenizer(), rows, 3), abs=1e-4)
    for path in run / "model.safetensors", *(run / "checkpoints").iterdir():
        assert all(".lora_" in name for name in load_file(path))


def test_offloading_all_the_weights_changes_no_loss(base, tmp_path, monkeypatch, device):
    offload_everything(monkeypatch, device)
    run = scrimp.train(chat_config(tmp_path, base(), ROWS, device=device.type)).folder
    expected = plain_losses(in_fp32(base()), tokenizer(), ROWS, 3)
    assert values(run) == pytest.approx(expected, abs=1e-4)


def test_the_model_sees_no_padding(base, tmp_path):
    seen = []

    def note(module, args, output):
        if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
            seen.append(args[0].numel())

    def on_event(event):
        if event["event"] == "start":
            on_event.tokens = event["counts"]["train"]["tokens"]
        elif event["step"] == 1:  # by now it has been measured
            seen.clear()

    with torch.nn.modules.module.register_module_forward_hook(note):
        scrimp.train(chat_config(tmp_path, base(), ROWS, steps=2), on_event=on_event)
    assert seen == [on_event.tokens - len(ROWS)]  # a sequence's last token is only a label


@pytest.mark.parametrize("settings", quick_only([{}], [{}, {"lora": 2}, {"dropout": 0.2}]))
def test_a_resumed_run_reaches_the_same_bits(base, tmp_path, settings):
    config = chat_config(tmp_path, base(), ROWS, batch_sentences=4, steps=5, **settings)
    whole = scrimp.train(replace(config, out=tmp_path / "whole")).folder
    scrimp.train(replace(config, steps=2))
    assert main(["train", "--config", str(config.out / "config.toml"), "--steps", "3"]) == 0
    scrimp.train(config)
    assert losses(config.out) == losses(whole)
    ours, theirs = (load_file(run / "model.safetensors") for run in (config.out, whole))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"batch_sentences": 5}, {"lora": 2}, {"dropout": 0.2}])
def test_two_ranks_train_the_same_model(base, tmp_path, settings):
    valid = write_rows(tmp_path / "valid.jsonl", conversations(3, seed=1))
    config = chat_config(tmp_path, base(), ROWS, valid=valid, **settings)
    alone = scrimp.train(replace(config, out=tmp_path / "alone"))
    (tmp_path / "c.toml").write_text((alone.folder / "config.toml").read_text())
    run_ranks(2, "-m", "scrimp", "train", "--config", tmp_path / "c.toml", "--out", config.out)
    assert values(config.out) == pytest.approx(values(alone.folder), abs=1e-4)
    assert events(config.out, "validation")[-1]["loss"] == pytest.approx(alone.best["loss"], 1e-4)


def test_the_command_shows_an_example_and_what_it_left_out(base, tmp_path, capsys):
    rows = [conversation("dog", "cat\x1b[2J"), conversation("man"), *conversations(20), ROWS[-1]]
    path = write_rows(tmp_path / "chat.jsonl", [row[:2] for row in rows])
    run = tmp_path / "run"
    flags = ["--init", base(), "--train", path, "--out", run, "--max-len", 50, "--steps", 4]
    assert main(["train", *map(str, flags)]) == 0
    said = capsys.readouterr().err
    assert "<|start|>assistant\n⟦cat\\x1b[2J<|end|>⟧" in said
    assert "1 with no answer, 1 longer than --max-len 50 (--max-len 7" in said
    assert "2 for validation" in said and "Validation before training: loss" in said
    assert "will take about" in said and "to disk" in said
    report = (run / "report.html").read_text()
    assert report.count('<td dir="auto">before<') == report.count('<td dir="auto">after<') == 2
    assert "Best loss" in report and "BLEU" not in report


def test_validation_is_the_mean_over_answers_and_its_questions_are_not_trained(base, tmp_path):
    valid = write_rows(tmp_path / "valid.jsonl", ROWS[:2])
    result = scrimp.train(chat_config(tmp_path, base(), ROWS, valid=valid, steps=1))
    with torch.no_grad():
        model = in_fp32(base())
        held_out, trained = (plain_loss(model, tokenizer(), r).item() for r in (ROWS[:2], ROWS[2:]))
    assert result.start["loss"] == pytest.approx(held_out, abs=1e-4)
    assert values(result.folder) == pytest.approx([trained], abs=1e-4)
    assert "on_seen_text" not in result.best


def test_validating_on_the_training_file_is_labelled(base, tmp_path):
    config = chat_config(tmp_path, base(), ROWS, valid=tmp_path / "chat.jsonl", steps=1)
    assert scrimp.train(config).best["on_seen_text"]


def test_a_plan_is_for_the_longest_example(base, tmp_path, capsys):
    flags = ["--init", base(), "--train", write_rows(tmp_path / "a.jsonl", ROWS), "--json"]
    assert main(["plan", *map(str, flags), "--memory", "1MiB"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert not summary["fits"] and 60 < summary["longest_example"] < 150


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        ([conversation("dog")], {}, "No example of --train has an answer"),
        (ROWS, {"max_len": 4}, r"more tokens than --max-len 4\. --max-len \d+ would keep"),
        (ROWS, {"max_len": 513}, "Give 512 at most"),
        (ROWS, {"holdout": 6}, "would leave nothing"),
        (ROWS, {"prefix": "a"}, "--prefix does not apply"),
        (ROWS, {"prompt": "a"}, "--prompt has no {text}"),
    ],
)
def test_what_cannot_be_trained_is_refused_and_leaves_nothing(
    base, tmp_path, rows, settings, cause
):
    with pytest.raises(scrimp.InputError, match=cause):
        scrimp.train(chat_config(tmp_path, base(), rows, **settings))
    assert not (tmp_path / "run").exists()


def test_an_encoder_is_refused(tmp_path):
    hf.BertConfig().save_pretrained(tmp_path / "bert")
    with pytest.raises(scrimp.InputError, match="is an encoder"):
        scrimp.train(chat_config(tmp_path, tmp_path / "bert", ROWS))


def test_a_resume_refuses_other_examples_and_another_base(base, tmp_path):
    own = shutil.copytree(base(), tmp_path / "base")
    config = chat_config(tmp_path, own, ROWS, lora=2, steps=1)
    scrimp.train(config)
    write_rows(config.train[0], ROWS[::-1])
    with pytest.raises(scrimp.InputError, match="the examples of --train changed"):
        scrimp.train(replace(config, steps=2))
    write_rows(config.train[0], ROWS)
    save_model(own, initializer_range=0.03)
    with pytest.raises(scrimp.InputError, match="changed since the run"):
        scrimp.train(replace(config, steps=2))
    with pytest.raises(scrimp.InputError, match=r"are not those that .* was trained on"):
        scrimp.Generator.load(config.out)
