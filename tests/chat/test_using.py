"""Generating, scoring, translating and exporting with a causal language model."""

import json
import math
import os
import pty
import random
import subprocess
import sys

import pytest
import torch

import scrimp
from scrimp.cli import main
from tests.chat.models import (
    WORDS,
    chat_config,
    conversation,
    conversations,
    hf,
    in_fp32,
    offload_everything,
    plain_loss,
    save_model,
    tokenizer,
    write_rows,
)
from tests.support import events

PROMPTS = ["dog", "cat sees", "old man runs", "red sky and blue sea here", "tree"]


def exported(run, out, *flags):
    assert main(["export", str(run), "--out", str(out), *flags]) == 0
    return out


def plain_answers(folder, prompts, limit):
    """Each prompt alone, through transformers."""
    model, tok, found = in_fp32(folder), tokenizer(), []
    for prompt in prompts:
        ids = tok.apply_chat_template(conversation(prompt), add_generation_prompt=True)["input_ids"]
        new = model.generate(torch.tensor([ids]), max_new_tokens=limit)[0, len(ids) :]
        found.append(tok.decode(new).removesuffix("<|end|>"))
    return found


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_answers_are_those_of_the_merged_export(tuned, tmp_path, monkeypatch, device, is_offloaded):
    expected = plain_answers(exported(tuned.folder, tmp_path / "merged"), PROMPTS, 12)
    if is_offloaded:
        offload_everything(monkeypatch, device)
    generator = scrimp.Generator.load(tuned.folder, device=device.type)
    prompts = [*PROMPTS[:-1], conversation(PROMPTS[-1])]
    assert generator.generate(prompts, max_new_tokens=12) == expected
    assert all(generator.finished)  # by the end of the turn, which is not the end token


@pytest.mark.parametrize("family", ["mamba", "gpt2"])
def test_a_model_that_was_never_tuned_answers_as_in_transformers(base, family):
    generator = scrimp.Generator.load(base(family), device="cpu")
    assert generator.generate(PROMPTS, max_new_tokens=4) == plain_answers(base(family), PROMPTS, 4)
    assert not any(generator.finished)


def test_sampling_follows_from_the_seed_and_the_place(base):
    generator = scrimp.Generator.load(base(), device="cpu")
    state = torch.get_rng_state()

    def sampled(prompts, seed):
        return generator.generate(prompts, max_new_tokens=8, temperature=1.0, seed=seed)

    first, second = sampled(["dog", "dog"], 1)
    assert first != second and sampled(["cat", "dog"], 1)[1] == second
    assert sampled(["dog"], 2) != [first]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_prompt_that_the_model_cannot_take_is_refused(base):
    with pytest.raises(scrimp.InputError, match=r"Prompt 2: .* the model takes 512"):
        scrimp.Generator.load(base(), device="cpu").generate(["dog", "dog " * 600])


def test_the_command_writes_an_object_for_each_line(tuned, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("dog\n\ncat\n")
    write_rows(tmp_path / "in.jsonl", [conversation("dog", "unused"), {"prompt": "cat"}])
    found = []
    for name, limit in ("in.txt", "20"), ("in.jsonl", "20"), ("in.txt", "1"):
        flags = ["--input", str(tmp_path / name), "--output", str(tmp_path / "out.jsonl")]
        assert main(["generate", str(tuned.folder), *flags, "--max-new-tokens", limit]) == 0
        found.append(list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())))
    lines, rows, cut = found
    assert lines == [rows[0], {"text": "", "finished": True}, rows[1]] and rows[0]["finished"]
    assert not cut[0]["finished"] and "2 of 2 answers were cut" in capsys.readouterr().err


@pytest.mark.slow
def test_a_terminal_gets_a_chat(tuned):
    expected = scrimp.Generator.load(tuned.folder, device="cpu").generate(["dog"])[0]
    ours, theirs = pty.openpty()
    os.write(ours, b"dog\n/new\ndog\n\x04")
    command = [sys.executable, "-m", "scrimp", "generate", tuned.folder, "--device", "cpu"]
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True, check=True)
    assert done.stdout.replace("> ", "").split("\n")[:2] == [expected] * 2


def test_score_gives_the_mean_loss_over_the_answers(base, tmp_path, capsys):
    rows = conversations(30)
    test = write_rows(tmp_path / "test.jsonl", rows)
    assert main(["score", str(base()), "--test", str(test), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    with torch.no_grad():
        expected = plain_loss(in_fp32(base()), tokenizer(), rows).item()
    assert scores["loss"] == pytest.approx(expected, abs=1e-4)
    assert (
        scores["perplexity"] == pytest.approx(math.exp(expected), 1e-3) and scores["tokens"] > 100
    )


def test_score_compares_the_losses_of_two_models(tuned, base, tmp_path, capsys):
    rows = conversations(24, seed=5, longest=2)
    test = "--test", str(write_rows(tmp_path / "test.jsonl", rows)), "--json"
    assert main(["score", str(tuned.folder), *test, "--against", str(base())]) == 0
    found = json.loads(capsys.readouterr().out)
    with torch.no_grad():
        expected = plain_loss(in_fp32(base()), tokenizer(), rows).item()
    assert found["loss"] < found["against"]["loss"] == pytest.approx(expected, abs=1e-4)
    assert found["p_value"] < 0.01
    assert main(["score", str(base()), *test, "--against", str(base(template="prose"))]) == 2
    assert "different tokens" in capsys.readouterr().err


@pytest.mark.slow
def test_a_resumed_fine_tune_says_whether_its_gain_is_noise(base, tmp_path, capsys):
    rows = write_rows(tmp_path / "chat.jsonl", conversations(8, longest=2))
    valid = write_rows(tmp_path / "valid.jsonl", conversations(21, seed=1, longest=3))
    flags = ["--init", base(), "--train", rows, "--valid", valid, "--out", tmp_path / "run"]
    for steps in 1, 3:
        assert main(list(map(str, ["train", *flags, "--cooldown", 0, "--steps", steps]))) == 0
        assert "The change in loss is beyond noise (p = 0.001)" in capsys.readouterr().err


def test_a_merged_export_states_its_type_and_its_loss_and_stays_tied(tuned, tmp_path, capsys):
    peft = pytest.importorskip("peft")
    rows = conversations(4, seed=3)
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(
        exported(tuned.folder, tmp_path, "--format", "peft"), dtype=torch.float32
    )
    for precision, tolerance in ("fp32", 1e-4), ("bf16", 0.05):
        model = in_fp32(exported(tuned.folder, tmp_path, "--precision", precision))
        said = capsys.readouterr().err
        assert f"are in {precision}" in said and f"the run's is {tuned.best['loss']:.4f}" in said
        assert model.lm_head.weight is model.get_input_embeddings().weight
        with torch.no_grad():
            ours, theirs = (plain_loss(each, tokenizer(), rows).item() for each in (model, adapter))
        assert ours == pytest.approx(theirs, abs=tolerance)
    assert hf.GenerationConfig.from_pretrained(tmp_path).eos_token_id == [3, 1]


def test_each_kind_of_export_replaces_another_whole(tuned, tmp_path):
    pytest.importorskip("gguf")
    (tmp_path / "notes.txt").write_text("mine")
    for kind, weights in (
        ("huggingface", "model.safetensors"),
        ("gguf", "model.gguf"),
        ("peft", "adapter_model.safetensors"),
        ("huggingface", "model.safetensors"),
    ):
        names = {path.name for path in exported(tuned.folder, tmp_path, "--format", kind).iterdir()}
        assert {name for name in names if name.endswith(("tensors", "gguf"))} == {weights}
        assert ("Modelfile" in names) == (kind == "gguf") and "notes.txt" in names


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("mamba", ["--format", "gguf"], "mamba"),
        ("llama", ["--format", "peft"], "has no adapter"),
        ("llama", ["--format", "ctranslate2"], "Give --format huggingface"),
        ("llama", ["--quantization", "int8"], "is for --format gguf"),
    ],
)
def test_an_export_that_cannot_be_made_writes_nothing(base, tmp_path, capsys, family, flags, cause):
    assert main(["export", str(base(family)), "--out", str(tmp_path / "out"), *flags]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    """A base model with no template, which has learned to put one word into capitals."""
    folder = tmp_path_factory.mktemp("pairs")
    words = [*WORDS] * 8
    random.Random(0).shuffle(words)
    for name, lines in ("a", words), ("valid", WORDS):
        (folder / f"{name}.en").write_text("\n".join(lines))
        (folder / f"{name}.fr").write_text("\n".join(lines).upper())
    config = chat_config(
        folder,
        save_model(folder / "base", template=None),
        [],
        train=[folder / "a.en", folder / "a.fr"],
        valid=[folder / "valid.en", folder / "valid.fr"],
        prompt=r"{target_language}: {text}\n",
        batch_sentences=16,
        steps=60,
        lr=0.005,
    )
    return scrimp.train(config).folder


def test_a_run_on_pairs_translates_with_its_own_prompt(translator, capsys):
    assert "bleu" in events(translator, "validation")[-1]
    model = scrimp.Translator.load(translator, device="cpu")
    assert model.directions == [("en", "fr")]
    assert model.translate(["dog", "", "cat %s"], beam=1) == ["DOG", "", "CAT %s"]
    best, second = model.n_best(["dog"], 2, beam=2, raw=True)[0]
    assert best.text == "DOG" and second.score < best.score < 0
    test = [str(translator.parent / f"valid.{language}") for language in ("en", "fr")]
    assert main(["score", str(translator), "--test", *test, "--beam", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["chrf"] > 80


def test_an_export_remembers_its_prompt_and_any_other_model_needs_one(translator, base, tmp_path):
    model = scrimp.Translator.load(exported(translator, tmp_path), device="cpu")
    assert model.translate(["dog"], beam=1, target="fr", raw=True) == ["DOG"]
    with pytest.raises(scrimp.InputError, match="--prompt"):
        scrimp.Translator.load(base(), device="cpu")
    untuned = scrimp.Translator.load(base(), device="cpu", prompt="In French: {text}")
    assert len(untuned.translate(["dog"], beam=1)) == 1


def test_pairs_get_a_prompt_that_names_their_languages(base, tmp_path):
    (tmp_path / "a.csv").write_text("de,en\nHund,dog\n")
    shown = []
    config = chat_config(tmp_path, base(), [], train=tmp_path / "a.csv", batch_sentences=1, steps=1)
    scrimp.train(config, on_event=lambda event: shown.append(event.get("example")))
    (prompt, _), answer = shown[0]["parts"]
    assert "user\nTranslate from German to English:\nHund<|end|>" in prompt
    assert answer == ["dog<|end|>", True]
