"""Made-up text, and scrimp run in a child process whose memory the kernel measures."""

import json
import random
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from scrimp import BudgetTooSmall, TrainConfig

MIB = 2**20

# A child's high-water mark starts at its parent's size, so a small process stands in between.
_LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]],
                                           os.environ), 0)
print(f"\\n{usage.ru_maxrss * 1024}", end="", file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass
class Finished:
    code: int
    out: str
    err: str
    peak_bytes: int


def run_python(*args, stdin=b"", code=0):
    command = [sys.executable, "-c", _LAUNCHER, *map(str, args)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=300)
    err, _, peak = done.stderr.decode().rpartition("\n")
    assert done.returncode == code, err
    return Finished(done.returncode, done.stdout.decode(), err, int(peak))


def run_scrimp(*args, **options):
    return run_python("-m", "scrimp", *args, **options)


def minimum_of(operation, *args, **options):
    """The least `memory=` that an operation says it needs."""
    with pytest.raises(BudgetTooSmall) as refusal:
        operation(*args, **options, memory=1)
    return refusal.value.minimum_bytes


def write_pairs(folder, name, lengths, words=12, seed=0):
    """A toy language pair: the target is the source with every word respelled."""
    rng = random.Random(seed)
    spell = random.Random(0)
    lexicon = ["".join(spell.choices("abcdefghijklmnop", k=5)) for _ in range(words)]
    sources = [" ".join(rng.choices(lexicon, k=length)) for length in lengths]
    paths = [Path(folder) / f"{name}.{language}" for language in ("en", "fr")]
    paths[0].write_text("".join(f"{line}\n" for line in sources))
    paths[1].write_text("".join(f"{line.upper()}\n" for line in sources))
    return paths


def toy_config(folder, **changes):
    """A model that takes milliseconds an update, with 9 updates in an epoch."""
    config = TrainConfig(
        train=write_pairs(folder, "train", [1 + n % 6 for n in range(120)]),
        valid=write_pairs(folder, "valid", [4, 5, 6] * 4, seed=1),
        out=folder / "run",
        device="cpu",
        precision="fp32",
        tokens="word",
        n_enc_layers=1,
        n_dec_layers=1,
        dim=32,
        ffn=64,
        heads=2,
        batch_tokens=64,
        warmup=10,
        cooldown=0.0,
        steps=20,
        valid_every=5,
        save_every=3,
    )
    return replace(config, **changes)


def events(run, kind="update"):
    found = map(json.loads, (Path(run) / "log.jsonl").read_text().splitlines())
    return [event for event in found if event["event"] == kind]


def losses(run, kind="update"):
    return [(event["step"], event["loss"]) for event in events(run, kind)]


def last_checkpoint(run):
    return max((Path(run) / "checkpoints").glob("step-*"))
