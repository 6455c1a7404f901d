"""The peak memory of each command on a pretrained model, measured from outside."""

import json
import re
import subprocess
import sys
import time

import pytest
import torch

from tests.pretrained.folders import LINES, write_text
from tests.pretrained.reference import assert_same_model, state_of
from tests.support import MIB, losses, run_scrimp

# 46 million parameters, which take 700 MiB to train in memory.
LARGE = {"dim": 512, "ffn": 2048, "layers": 2, "heads": 8, "vocab_size": 60_000}


def minimum(*command, **options):
    refusal = run_scrimp(*command, "--memory", "1MiB", code=3, **options).err
    return int(re.search(r"needs at least (\d+)MiB", refusal)[1]) * MIB


def training(parent, folder, out, *flags):
    text = "--train", folder / "train.en", folder / "train.fr", "--holdout", 2
    return (
        "train",
        "--init",
        parent,
        *text,
        "--out",
        out,
        "--batch-sentences",
        4,
        "--device",
        "cpu",
        *flags,
    )


def test_fine_tuning_keeps_to_its_minimum(built, tmp_path, scratch):
    write_text(tmp_path, 6)
    parent = built("marian", **LARGE | {"vocab_size": 20_000})
    command = training(parent, tmp_path, scratch, "--max-len", 16, "--holdout", 0, "--steps", 1)
    least = minimum(*command)
    assert 0.7 * least <= run_scrimp(*command, "--memory", f"{least}B").peak_bytes <= least


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("marian", []),
        ("nllb", ["--add-language", "fr"]),
        ("flan-t5", ["--lora", 8, "--prefix", "Say: "]),
    ],
)
def test_every_command_keeps_to_the_minimum_that_it_states(built, tmp_path, scratch, family, flags):
    longest = " ".join(["a"] * 60)
    for path in write_text(tmp_path, 6):
        path.write_text(path.read_text() + "".join(f"{longest}{'.' * n}\n" for n in range(4)))
    command = training(built(family, **LARGE), tmp_path, scratch, "--max-len", 128, *flags)
    least = json.loads(run_scrimp("plan", *command[1:], "--json").out)["minimum_bytes"]
    assert 0 <= minimum(*command) - least < MIB
    for steps in 2, 3:
        assert run_scrimp(*command, "--steps", steps, "--memory", f"{least}B").peak_bytes <= least
    assert len(losses(scratch)) == 3

    text = f"{LINES[0]}\n{longest}\n".encode()
    for command in (
        ("translate", scratch, "--device", "cpu", "--beam", 2),
        ("export", scratch, "--out", tmp_path / "served"),
        ("export", scratch, "--out", tmp_path / "copy", "--format", "huggingface"),
    ):
        least = minimum(*command)
        assert run_scrimp(*command, "--memory", f"{least}B", stdin=text).peak_bytes <= least


@pytest.mark.slow
def test_two_budgets_train_one_model_and_a_killed_run_reaches_the_same_bits(
    built, tmp_path, scratch
):
    write_text(tmp_path)
    flags = "--steps", 8, "--save-every", 2, "--lr", 1e-4, "--warmup", 0
    roomy, tight, killed = (
        training(built("marian", **LARGE, init_std=0.02), tmp_path, scratch / name, *flags)
        for name in "abc"
    )
    budget = "--memory", f"{minimum(*tight) + 32 * MIB}B"
    run_scrimp(*roomy, "--memory", "3GiB")
    run_scrimp(*tight, *budget)
    assert dict(losses(scratch / "a")) == pytest.approx(dict(losses(scratch / "b")), rel=1e-5)
    assert_same_model(scratch / "a", scratch / "b")

    log = scratch / "c" / "log.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "scrimp", *map(str, killed + budget)], stderr=subprocess.DEVNULL
    ) as child:
        while child.poll() is None and not (log.exists() and '"step": 5' in log.read_text()):
            time.sleep(0.05)
        child.kill()
    assert len(losses(scratch / "c")) < 8
    run_scrimp(*killed, *budget)
    assert losses(scratch / "c") == losses(scratch / "b")
    torch.testing.assert_close(state_of(scratch / "c"), state_of(scratch / "b"), rtol=0, atol=0)
