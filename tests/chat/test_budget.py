"""The real peak of each command on a language model, at the minimum that it states."""

import json
import re

import pytest

from tests.chat.models import WORDS, conversation, conversations, save_model, write_rows
from tests.support import MIB, losses, run_scrimp


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """It has 210 MiB of weights in fp32, which is more than any minimum leaves room for."""
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 6}
    return save_model(tmp_path_factory.mktemp("large"), vocab_size=32_000, **sizes)


def at_its_minimum(*command):
    """Run a command in the least budget that it does not refuse, and return that budget."""
    budget = MIB
    for _ in range(3):  # loading, and then the work itself, each say what they need
        done = run_scrimp(*command, "--memory", f"{budget}B", code=None)
        if done.code != 3:
            break
        budget = int(re.search(r"at least (\d+)MiB", done.err)[1]) * MIB
    assert done.code == 0, done.err
    assert 0.6 * budget <= done.peak_bytes <= budget
    return done


@pytest.mark.parametrize("lora", [pytest.param([], marks=pytest.mark.slow), ["--lora", 4]])
def test_training_fits(large, scratch, lora):
    rows = write_rows(scratch.parent / "chat.jsonl", conversations(3, longest=4))
    flags = ["--train", rows, "--holdout", 1, "--steps", 2, "--device", "cpu", *lora]
    done = at_its_minimum("train", "--init", large, "--out", scratch / "run", *flags)
    assert "is offloaded" in done.err
    written = sum(path.stat().st_size for path in (scratch / "run").rglob("*"))
    assert (written < 20 * MIB) == bool(lora)


@pytest.mark.slow
def test_generating_scoring_and_exporting_fit(large, scratch):
    rows = write_rows(scratch.parent / "chat.jsonl", conversations(3, longest=4))
    run = scratch / "run"
    run_scrimp("train", "--init", large, "--train", rows, "--out", run, "--lora", 4, "--steps", 1)
    generating = "generate", run, "--input", rows, "--max-new-tokens", 8, "--device", "cpu"
    assert at_its_minimum(*generating).out == run_scrimp(*generating).out
    assert json.loads(at_its_minimum("score", run, "--test", rows, "--json").out)["tokens"] > 0
    for kind in "huggingface", "peft", "gguf":
        at_its_minimum("export", run, "--format", kind, "--out", scratch / kind)


@pytest.mark.slow
def test_a_long_example_needs_no_more_than_a_short_one(scratch):
    base = save_model(scratch.parent / "base", intermediate_size=2048, max_position_embeddings=9000)

    def command(words):
        text = " ".join(WORDS * (words // len(WORDS)))
        talks = [conversation(text, "dog"), conversation(f"big {text}", "cat"), *conversations(2)]
        rows = write_rows(scratch.parent / f"{words}.jsonl", talks)
        flags = ["--train", rows, "--valid", rows, "--steps", 1, "--device", "cpu"]
        return "--init", base, *flags

    def minimum(words):
        return json.loads(run_scrimp("plan", *command(words), "--json").out)["minimum_bytes"]

    assert minimum(8000) <= 1.05 * minimum(500)
    at_its_minimum("train", *command(8000), "--out", scratch / "tight")
    run_scrimp("train", *command(8000), "--out", scratch / "roomy", "--memory", "4GiB")
    (_, tight), (_, roomy) = (*losses(scratch / "tight"), *losses(scratch / "roomy"))
    assert tight == pytest.approx(roomy, abs=1e-4)
    rows = scratch.parent / "8000.jsonl"
    generating = "generate", base, "--input", rows, "--max-new-tokens", 4, "--device", "cpu"
    assert at_its_minimum(*generating).out == run_scrimp(*generating).out
    at_its_minimum("score", base, "--test", rows, "--json")
