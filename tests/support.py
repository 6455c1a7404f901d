"""Made-up text, and scrimp run in a child process whose memory the kernel measures."""

import json
import os
import random
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from scrimp import BudgetTooSmall, TrainConfig
from scrimp.cli import main
from scrimp.memory._torch_build import is_cuda_build
from scrimp.ops.compiled._library import usable_builds
from scrimp.settings._config_file import to_toml
from scrimp.settings._text_files import TextFiles

MIB = 2**20
# What a fixed budget must add for the libraries of torch's CUDA build.
BUILD_BYTES = 256 * MIB * is_cuda_build()
ROOT = Path(__file__).parent.parent

# A child's high-water mark starts at its parent's size, so a small process stands in between.
_LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]],
                                           os.environ), 0)
print(f"\\n{usage.ru_maxrss * 1024}", end="", file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""
_WITHOUT = """
import os, sys
banned = sys.argv.pop(1).split(",")
def watch(event, args):
    if event == "import" and args[0] in banned:
        import traceback
        traceback.print_stack()
        os._exit(99)
sys.addaudithook(watch)
from scrimp.cli._main import run
run()
"""
needs_kernels = pytest.mark.skipif(not usable_builds(), reason="needs the compiled kernels")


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
    assert code in (None, done.returncode), err
    return Finished(done.returncode, done.stdout.decode(), err, int(peak))


def in_a_child(function, *args):
    """The arguments that make Python call a test module's function, and print its result."""
    script = (
        f"import json, sys; sys.path.insert(0, {str(ROOT)!r});"
        f"from {function.__module__} import {function.__name__} as function;"
        "print(json.dumps(function(*sys.argv[1:])))"
    )
    return "-c", script, *map(str, args)


def run_scrimp(*args, **options):
    return run_python("-m", "scrimp", *args, **options)


def run_scrimp_without(packages, *args, **options):
    """Run a command, which must not even try to import any of `packages`."""
    return run_python("-c", _WITHOUT, ",".join(packages), *args, **options)


def packed(model, out, *flags):
    assert main(["export", str(model), "--format", "packed", "--out", str(out), *flags]) == 0
    return out


def least_in(refusal):
    return int(re.search(r"at\sleast\s(\d+)MiB", refusal.err)[1])


def minimum_of(operation, *args, **options):
    """The least `memory=` that an operation says it needs."""
    with pytest.raises(BudgetTooSmall) as refusal:
        operation(*args, **options, memory=1)
    return refusal.value.minimum_bytes


def quick_only(quick, cases):
    """The parameters for `cases`, of which only the `quick` ones run in the quick suite."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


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


def write_halves(folder, lines=600):
    """Two languages with no sentence in common, and pairs to validate on.

    Each word has a few that may follow it. In `xx`, every third word is spelled differently.
    """
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=4)) for _ in range(24)]
    respelled = {word: word.upper() if n % 3 == 1 else word for n, word in enumerate(words)}
    following = {word: rng.sample(words, 4) for word in words}
    sentences = {}
    while len(sentences) < 2 * lines + 12:
        sentence = [rng.choice(words)]
        for _ in range(rng.randint(3, 6)):
            sentence.append(rng.choice(following[sentence[-1]]))
        sentences[" ".join(sentence)] = " ".join(map(respelled.get, sentence))
    pairs = rng.sample(list(sentences.items()), len(sentences))
    parts = {
        "half.en": pairs[12::2],
        "half.xx": pairs[13::2],
        "v.en": pairs[:12],
        "v.xx": pairs[:12],
    }
    for name, part in parts.items():
        (folder / name).write_text("".join(f"{pair[name.endswith('xx')]}\n" for pair in part))
    paths = [folder / name for name in parts]
    return {"train": (), "mono": paths[:2], "valid": paths[2:]}


def events(run, kind="update"):
    found = map(json.loads, (Path(run) / "log.jsonl").read_text().splitlines())
    return [event for event in found if event["event"] == kind]


def losses(run, kind="update"):
    return [(event["step"], event["loss"]) for event in events(run, kind)]


def last_checkpoint(run):
    return max((Path(run) / "checkpoints").glob("step-*"))


@contextmanager
def started_ranks(count, *args, each=lambda rank: ()):
    """Python processes with the environment that torchrun gives, but no agent to clean up."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    common |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    common["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with ExitStack() as stack:
        children = []
        for rank in range(count):
            settings = common | {"RANK": rank, "LOCAL_RANK": rank}
            child = subprocess.Popen(
                [sys.executable, *map(str, (*args, *each(rank)))],
                env=os.environ | {name: str(value) for name, value in settings.items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        yield children


def run_ranks(count, *args, code=0, **options):
    """What each rank printed, on standard output and on standard error."""
    with started_ranks(count, *args, **options) as children:
        printed = [child.communicate(timeout=200) for child in children]
    assert [child.returncode for child in children] == [code] * count, printed
    return printed


def on_ranks(count, module, function, *args):
    """Call a test module's function in each rank of a gloo group, and return their results."""
    script = (
        "import json, sys, torch.distributed as dist; dist.init_process_group('gloo');"
        f"from {module} import {function}; print(json.dumps({function}(*sys.argv[1:])));"
        "dist.barrier(); dist.destroy_process_group()"
    )
    return [json.loads(out) for out, _ in run_ranks(count, "-c", script, *args)]


def as_toml(config):
    return to_toml(config, TextFiles(config))
