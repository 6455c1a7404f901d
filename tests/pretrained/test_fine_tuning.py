"""`scrimp train --init` with a pretrained model, against a plain loop and against itself."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import scrimp
from scrimp import InputError, TrainConfig, Translator
from scrimp.backends.huggingface import _planning
from scrimp.backends.huggingface._planning import PretrainedPlanner
from scrimp.backends.huggingface._trainer import PretrainedTrainer
from scrimp.cli import main
from scrimp.memory._devices import Device
from scrimp.tasks._train import plan
from scrimp.tasks.translation.training._validation import Validation
from tests.pretrained.folders import LINES, edit, inputs, write_text
from tests.pretrained.reference import (
    EN_FR,
    assert_same_model,
    config_for,
    generated,
    limit_of,
    state_of,
)
from tests.support import MIB, events, losses, minimum_of, run_ranks

WIDE = {"dim": 256, "ffn": 256, "layers": 1}


@pytest.fixture
def seen(monkeypatch):
    """The line numbers and the rate of each update's batches."""
    found, update = [], PretrainedTrainer.update

    def watched(self, tasks, step, lr):
        found.append(([task.batch.numbers.tolist() for task in tasks], lr))
        return update(self, tasks, step, lr)

    monkeypatch.setattr(PretrainedTrainer, "update", watched)
    return found


def starve(monkeypatch):
    """Offload everything, and take one row at a time, however much memory there is."""
    from scrimp.train_step.offloading._planner import KINDS, OffloadPlanner

    place, trainers = OffloadPlanner._place, []
    monkeypatch.setattr(
        OffloadPlanner, "_place", lambda self, _, __, saved=0: place(self, KINDS, 0, saved)
    )
    monkeypatch.setattr(
        OffloadPlanner,
        "_best_fit",
        lambda self, *args: (self._streamed_fit(*args, leanest=True), KINDS),
    )
    build = PretrainedPlanner.build
    monkeypatch.setattr(
        PretrainedPlanner,
        "build",
        lambda *args, **kw: trainers.append(build(*args, **kw)) or trainers[-1],
    )
    return trainers


def plain_loop(parent, family, config, seen, directions=(None,)):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(parent).eval()
    trained = [
        w
        for name, w in model.named_parameters()
        if "marian" not in family or "positions" not in name
    ]
    decay = 0.01 if config.weight_decay is None else config.weight_decay
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.98), weight_decay=decay)
    found = []
    for batches, rate in seen:
        model.zero_grad()
        each = []
        for numbers, codes in zip(batches, directions, strict=True):
            lines = [LINES[number % 2**40] for number in numbers]
            sides = [lines, [line.upper() for line in lines]]
            sides = sides[::-1] if codes and codes[0].startswith("fr") else sides
            tokenizer, batch, _ = inputs(parent, family, *sides, codes=codes)
            batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
            each.append(model(**batch).loss)
        sum(each).backward()
        torch.nn.utils.clip_grad_norm_(trained, config.clip_norm)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        found.append(sum(loss.item() for loss in each) / len(each))
    return model, found


def test_with_no_dropout_it_is_a_plain_loop(built, family, tmp_path, seen):
    config = config_for(built(family), tmp_path, dropout=0.0, weight_decay=0.1)
    scrimp.train(config)
    model, expected = plain_loop(built(family), family, config, seen)
    assert [loss for _, loss in losses(config.out)] == pytest.approx(expected, rel=2e-5)
    model.save_pretrained(tmp_path / "plain")
    hf.AutoModelForSeq2SeqLM.from_pretrained(config.out).save_pretrained(tmp_path / "ours")
    assert_same_model(tmp_path / "ours", tmp_path / "plain", relative=1e-4)


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_a_tuned_bart_writes_its_forced_token_once(built, tmp_path, has_generation_config):
    parent = tmp_path / "parent"
    shutil.copytree(built("bart"), parent)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(parent)
    model.final_logits_bias[0, 0] = 100  # as fond of <s> as the real one soon becomes
    model.save_pretrained(parent)
    if not has_generation_config:
        (parent / "generation_config.json").unlink()
        edit(parent / "config.json", forced_bos_token_id=0)
    config = config_for(parent, tmp_path, steps=1)
    scrimp.train(config)
    scrimp.train(replace(config, steps=2))
    translator, lines = Translator.load(config.out, device="cpu"), LINES[:3]
    ours = translator.translate(lines, beam=1, raw=True)
    assert any(ours)
    assert ours == generated(config.out, "bart", lines, [limit_of(translator, x) for x in lines])


def test_each_direction_has_its_own_mean(built, tmp_path, seen):
    config = config_for(built("nllb"), tmp_path, dropout=0.0, para_directions="en-fr,fr-en")
    scrimp.train(config)
    codes = "eng_Latn", "fra_Latn"
    _, expected = plain_loop(built("nllb"), "nllb", config, seen, [codes, codes[::-1]])
    assert [loss for _, loss in losses(config.out)] == pytest.approx(expected, rel=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 4])
def test_offloading_and_splitting_keep_the_model_with_dropout_on(
    built, family, tmp_path, scratch, monkeypatch, lora, device
):
    settings = {
        "steps": 2,
        "batch_sentences": 3,
        "lora": lora,
        "device": str(device),
        "precision": "fp32",
    }
    roomy = config_for(built(family, **WIDE), tmp_path, **settings)
    scrimp.train(roomy)
    trainers = starve(monkeypatch)
    scrimp.train(tight := replace(roomy, out=scratch))
    assert trainers[0]._runner.plan.micro_batches == (1, 1, 1)
    assert trainers[0]._runner.plan.offloaded["weights"]
    assert dict(losses(tight.out)) == pytest.approx(dict(losses(roomy.out)), rel=1e-4)
    assert_same_model(tight.out, roomy.out, relative=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"lora": 2, "add_language": "fr"}])
def test_a_resume_gives_the_same_bits_without_its_parent(built, family, tmp_path, changes):
    parent = shutil.copytree(built(family), tmp_path / "parent")
    whole = config_for(parent, tmp_path, holdout=3, valid_every=2, **changes)
    scrimp.train(whole)
    scrimp.train(broken := replace(whole, out=tmp_path / "broken", steps=2))
    shutil.rmtree(parent)
    scrimp.train(replace(broken, steps=4))
    assert losses(broken.out) == losses(whole.out)
    assert losses(broken.out, "validation") == losses(whole.out, "validation")
    torch.testing.assert_close(state_of(broken.out), state_of(whole.out), rtol=0, atol=0)


def test_a_lost_file_is_restored_and_a_changed_one_refused(built, family, tmp_path, monkeypatch):
    scores = iter([1, 3, 2])
    found = {"loss": 1.0, "directions": {}}
    monkeypatch.setattr(Validation, "run", lambda *_: found | {"bleu": next(scores)})
    scrimp.train(config := config_for(built(family), tmp_path, holdout=3, valid_every=2))
    lost = {
        p: p.read_bytes()
        for p in map(
            config.out.joinpath, ["model.safetensors", "config.json", "tokenizer_config.json"]
        )
    }
    for path in lost:
        path.unlink()
    scrimp.train(config)
    assert {path: path.read_bytes() for path in lost} == lost
    path.write_bytes(lost[path] + b" ")
    for use in (lambda: scrimp.train(config), lambda: scrimp.Translator.load(config.out)):
        with pytest.raises(scrimp.InputError, match=r"tokenizer_config\.json"):
            use()


@pytest.mark.slow
def test_an_offloaded_run_resumes_in_memory(built, tmp_path, scratch, monkeypatch):
    whole = config_for(built("flan-t5", **WIDE), tmp_path)
    scrimp.train(whole)
    with monkeypatch.context() as patch:
        starve(patch)
        for steps in 1, 2:
            scrimp.train(replace(whole, out=scratch, steps=steps))
    scrimp.train(replace(whole, out=scratch))
    assert_same_model(scratch, whole.out, relative=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("sentences", [1, 5])
def test_two_ranks_train_the_same_model(built, tmp_path, sentences):
    config = config_for(
        built("nllb"),
        tmp_path,
        batch_sentences=sentences,
        holdout=3,
        para_directions="en-fr,fr-en",
        add_language="fr",
    )
    scrimp.train(config)
    for steps in 2, 4:
        run_ranks(
            2,
            "-m",
            "scrimp",
            "train",
            "--config",
            config.out / "config.toml",
            "--out",
            tmp_path / "two",
            "--steps",
            steps,
        )
    assert dict(losses(tmp_path / "two")) == pytest.approx(dict(losses(config.out)), rel=1e-4)
    scores = (losses(run, "validation")[-1][1] for run in (config.out, tmp_path / "two"))
    assert next(scores) == pytest.approx(next(scores), rel=1e-4)


@pytest.mark.slow
def test_the_defaults_hold_text_out_and_report_the_gain(built, tmp_path, capsys):
    files, out = list(map(str, write_text(tmp_path))), tmp_path / "run"
    command = ["train", "--init", str(built("t5")), "--train", *files, "--out", str(out)]
    assert main([*command, "--prefix", "Say: ", "--device", "cpu"]) == 0
    printed = " ".join(capsys.readouterr().err.split())
    assert "5 pairs are held out" in printed and "(0.00%) are unknown" in printed
    assert "Validation before training: BLEU" in printed
    assert [event["step"] for event in events(out, "validation")] == [0, 6]
    translator = Translator.load(out, device="cpu")
    limits = [limit_of(translator, line) for line in LINES[:4]]
    assert translator.translate(LINES[:4], beam=1, raw=True) == generated(
        out, "t5", LINES[:4], limits, "Say: "
    )
    assert translator.directions == [("en", "fr")]
    assert "Validation BLEU" in (out / "report.html").read_text()

    child = config_for(out, tmp_path / "child", steps=1)
    scrimp.train(child)
    assert Translator.load(child.out, device="cpu")._backend.tokenizer.prefix == "Say: "


def test_weights_that_validate_worse_than_the_start_are_not_kept(built, tmp_path):
    (tmp_path / "v.en").write_text("\n".join(LINES[:4]))
    said = Translator.load(built("marian"), device="cpu").translate(LINES[:4], beam=1, raw=True)
    (tmp_path / "v.fr").write_text("\n".join(said))
    valid = [tmp_path / "v.en", tmp_path / "v.fr"]
    config = config_for(built("marian"), tmp_path, valid=valid, lr=0.1, steps=2)
    result = scrimp.train(config)
    assert result.best["step"] == 0 and result.start["loss"] == result.best["loss"]
    kept, start = (load_file(f / "model.safetensors") for f in (config.out, built("marian")))
    torch.testing.assert_close({name: kept[name] for name in start}, start, rtol=0, atol=0)


@pytest.mark.slow
def test_lora_is_merged_into_the_model_that_the_run_keeps(built, family, tmp_path):
    config = config_for(built(family), tmp_path, lora=3, lr=0.01)
    scrimp.train(config)
    state, kept = state_of(config.out), load_file(config.out / "model.safetensors")
    start, changed = load_file(built(family) / "model.safetensors"), 0
    for name in kept.keys() & start.keys():
        assert torch.equal(state[f"weights/{name}"], start[name]) and f"exp_avg/{name}" not in state
        layer = f"weights/{name.removesuffix('.weight')}"
        down, up = (state.get(f"{layer}.lora_{part}.default.weight") for part in "AB")
        torch.testing.assert_close(kept[name], start[name] + (0 if up is None else up @ down))
        changed += not torch.equal(kept[name], start[name])
    assert changed > 20


@pytest.mark.slow
def test_bf16_stays_close_to_fp32(built, tmp_path, device):
    exact = config_for(built("marian"), tmp_path, steps=2, device=str(device), precision="fp32")
    scrimp.train(exact)
    scrimp.train(fast := replace(exact, out=tmp_path / "fast", precision="bf16"))
    assert losses(fast.out) != losses(exact.out)
    assert dict(losses(fast.out)) == pytest.approx(dict(losses(exact.out)), rel=0.05)


def test_with_no_disk_for_offloading_it_trains_in_memory(built, tmp_path, monkeypatch):
    monkeypatch.setattr("scrimp.memory.storage._places.is_in_ram", lambda _: True)
    config = config_for(built("t5", **WIDE), tmp_path, holdout=2, steps=1)
    summary = plan(config)
    assert summary["no_streaming"] and summary["minimum_bytes"] == summary["in_memory_bytes"]
    assert scrimp.train(config).steps == 1
    assert (
        len(Translator.load(config.out, device="cpu").translate(LINES[:2], beam=1, raw=True)) == 2
    )


@pytest.mark.slow
def test_pricing_the_advice_leaves_the_next_process_the_same_minimum(built, tmp_path, monkeypatch):
    trials, measure = [], _planning.measured
    monkeypatch.setattr(_planning, "measured", lambda *args: trials.append(1) or measure(*args))
    # The last trial ends just under the rounding step that the first is rounded up to.
    monkeypatch.setattr(Device, "held_bytes", lambda _: (378 + 7 * len(trials)) * MIB)
    monkeypatch.setattr(_planning, "peak_resident_bytes", lambda: 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    config = config_for(built("t5"), tmp_path, holdout=2)
    stated = plan(config)["minimum_bytes"]
    trials.clear()
    assert minimum_of(lambda memory: scrimp.train(replace(config, memory=memory))) == stated


@pytest.mark.slow
def test_a_plan_needs_only_the_config(tmp_path, capsys):
    sizes = {"encoder_layers": 2, "decoder_layers": 2, "vocab_size": 256_206, "d_model": 1024}
    hf.M2M100Config(**sizes).save_pretrained(tmp_path)
    assert (
        main(["plan", "--init", str(tmp_path), "--memory", "2GiB", "--json", "--device", "cpu"])
        == 0
    )
    summary = json.loads(capsys.readouterr().out)
    assert summary["parameters"] > 256_206 * 1024 and summary["streams"]
    assert summary["in_memory_bytes"] > 16 * summary["parameters"] > 2 * summary["minimum_bytes"]
    (lora,) = (a for a in summary["advice"] + summary["alternatives"] if "--lora" in a["flags"])
    assert lora["in_memory_bytes"] < summary["in_memory_bytes"] - 11 * summary["parameters"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arch": "lstm"}, "--arch is lstm"),
        ({"tokens": "bpe"}, "--tokens is bpe"),
        ({"dim": 256}, "--dim is 256"),
        ({"preset": "small"}, "by --preset small"),
        ({"optimizer": "adafactor"}, "--optimizer is for scrimp's own"),
        ({"max_len": 400}, "too long for the 256 positions"),
    ],
)
def test_flags_that_contradict_the_model_are_refused(built, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        scrimp.train(config_for(built("marian"), tmp_path, **changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["prefix", "add_language", "lora"])
def test_its_flags_are_refused_without_a_pretrained_model(name):
    with pytest.raises(InputError, match=name.replace("_", "-")):
        TrainConfig(**{name: 4 if name == "lora" else "x"})


def test_a_resume_refuses_another_parent_or_prefix(built, tmp_path):
    scrimp.train(config := config_for(built("t5"), tmp_path, steps=1, prefix="Say: "))
    with pytest.raises(InputError, match=r"--init was .* and is now"):
        scrimp.train(replace(config, init=built("mt5")))
    with pytest.raises(InputError, match="--prefix was"):
        scrimp.train(replace(config, prefix="Go: "))


def test_files_in_the_wrong_order_or_with_no_language_are_noticed(built, tmp_path, caplog):
    config = config_for(built("marian"), tmp_path, steps=1)
    with caplog.at_level(logging.WARNING):
        scrimp.train(replace(config, train=config.train[::-1]))
    assert "Check the order of the files" in caplog.text and "are unknown" in caplog.text
    unnamed = [shutil.copy(path, tmp_path / f"{n}.txt") for n, path in enumerate(config.train)]
    with pytest.raises(InputError, match="like en:FILE fr:FILE"):
        scrimp.train(replace(config, init=built("nllb"), train=unnamed, out=tmp_path / "other"))
    assert Translator.load(config.out, device="cpu").directions == [tuple(EN_FR.values())[::-1]]
