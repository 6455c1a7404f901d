"""Bad days: kills, a full disk, damaged files, and random models at their minimum budgets.

    python bench/faults.py [kills] [disk] [damage] [shapes] [--seed 0] [--share 1.0]

A run is lost unless the same command ends with the log and the model of an unbroken run, bit for
bit. The text is made up. It exits with 1 if any run is lost or goes over its budget.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from watching import Watched, watch

SCRIMP = [sys.executable, "-m", "scrimp"]
SMALL = [
    "--dim",
    "48",
    "--ffn",
    "96",
    "--heads",
    "4",
    "--n-enc-layers",
    "1",
    "--n-dec-layers",
    "1",
    "--vocab-size",
    "400",
    "--average",
    "20",
    "--batch-tokens",
    "200",
    "--warmup",
    "20",
    "--cooldown",
    "0",
    "--valid-every",
    "10",
    "--save-every",
    "1",
    "--threads",
    "1",
]
MOUNT = 'mount -t tmpfs -o size=16m none "$0" && exec "$@"'
TROUBLE = ("lost", "over budget", "failed")


def write_text(folder: Path, rng: random.Random) -> list[str | Path]:
    """Mostly short lines, a few of up to 250 words, and one longer still to validate on."""
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 7))) for _ in range(12_000)]
    lengths = [rng.randint(1, 25) for _ in range(2500)] + [rng.randint(25, 250) for _ in range(20)]
    flags: list[str | Path] = ["--device", "cpu"]
    for name, counts in (("train", lengths), ("valid", [3, 9, 5, 14]), ("long", [3, 9, 60])):
        text = "".join(" ".join(rng.choices(words, k=count)) + "\n" for count in counts)
        (folder / f"{name}.en").write_text(text)
        (folder / f"{name}.fr").write_text(text.upper())
    for name in ("train", "valid"):
        flags += [f"--{name}", folder / f"{name}.en", folder / f"{name}.fr"]
    return flags


class Job:
    """A small run at its minimum budget, which saves after every update."""

    def __init__(self, flags: list[str | Path], steps: int, folder: Path) -> None:
        self.budget = minimum([*flags, *SMALL], folder / "whole")
        self.command = [*SCRIMP, "train", *flags, *SMALL, "--memory", f"{self.budget}B"]
        self.command += ["--steps", str(steps)]
        done = watch([*self.command, "--out", folder / "whole"])
        self.start_seconds = done.matches("^Budget")[0][0]
        self._expected = outcome(folder / "whole")

    def run(self, out: Path, *flags: str) -> Watched:
        return watch([*self.command, "--out", out, *flags], may_fail=True)

    def finish(self, out: Path) -> Iterator[str]:
        done = self.run(out)
        if done.code or outcome(out) != self._expected or any(out.rglob(".*")):
            print("".join(line for _, line in done.lines[-5:]), file=sys.stderr)
            yield "lost"
        else:
            yield "ended with the same bits"
        if done.peak_bytes > self.budget:
            yield "over budget"
        shutil.rmtree(out)


def outcome(run: Path) -> object:
    events = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    losses = [(event["event"], event["step"], event["loss"]) for event in events]
    return losses, (run / "model.safetensors").read_bytes()


def minimum(flags: list[str | Path], out: Path) -> int:
    plan = watch([*SCRIMP, "plan", "--json", *flags, "--out", out]).matches("^{.*")[0][1][0]
    return json.loads(plan)["minimum_bytes"]


def kills(flags: list[str | Path], count: int, folder: Path, rng: random.Random) -> Iterator[str]:
    """A third come at any moment of the start, and the rest once updates have begun."""
    job, out = Job(flags, 150, folder), folder / "killed"
    while count:
        command = [*job.command, "--out", out]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
            if rng.random() < 1 / 3:
                time.sleep(rng.uniform(0, job.start_seconds))
            elif any(line.startswith("Budget") for line in child.stderr or ()):
                time.sleep(rng.uniform(0, 0.6))
            child.kill()
        if child.returncode == -9:
            count -= 1
            yield "kills"
            if any(out.rglob(".*partial")):
                yield "kills that left a file half written"
        if child.returncode != -9 or not count:
            yield from job.finish(out)


def disk(flags: list[str | Path], count: int, folder: Path, rng: random.Random) -> Iterator[str]:
    """`folder` is a small file system. It is filled up before a run starts, or half way."""
    job, out, ballast = Job(flags, 20, folder), folder / "full", folder / "ballast"
    job.run(folder / "half", "--steps", "10")
    for trial in range(count):
        if trial % 2:
            shutil.copytree(folder / "half", out)
        ballast.write_bytes(bytes(shutil.disk_usage(folder).free - rng.randrange(1_200_000)))
        done = job.run(out)
        clear = done.code == 1 and done.matches("No space left") and not done.matches("Traceback")
        if not done.code:
            yield "fitted in the room that was left"
        elif clear and not any(out.rglob(".*")):
            yield "one clear error"
        else:
            print(f"Exit {done.code}:", *(line for _, line in done.lines[-5:]), file=sys.stderr)
            yield "failed"
        ballast.unlink()
        yield from job.finish(out)


def damage(flags: list[str | Path], count: int, folder: Path, rng: random.Random) -> Iterator[str]:
    job, out = Job(flags, 20, folder), folder / "damaged"
    job.run(folder / "half", "--steps", "10")
    for _ in range(count):
        shutil.copytree(folder / "half", out)
        newest = max((out / "checkpoints").iterdir())
        path = rng.choice([newest] * 9 + sorted((out / "corpus").iterdir()))
        data = bytearray(path.read_bytes())
        place = rng.randrange(rng.choice([200, 8000, len(data)])) % len(data)
        match rng.choice(["flipped", "cut", "zeroed"]):
            case "flipped":
                data[place] ^= 1 << rng.randrange(8)
            case "cut":
                del data[place:]
            case "zeroed":
                data[place : place + 4096] = bytes(len(data[place : place + 4096]))
        path.write_bytes(data)
        yield f"damaged in {path.parent.name}"
        yield from job.finish(out)


def random_shape(folder: Path, rng: random.Random) -> list[str]:
    heads = rng.choice([1, 2, 3, 4, 6, 8, 16])
    settings = {
        "arch": rng.choice(["transformer"] * 4 + ["lstm", "gru"]),
        "heads": heads,
        "dim": heads * rng.randint(2, 448 // heads),
        "ffn": round(2 ** rng.uniform(4, 11.3)),
        "n-enc-layers": rng.randint(1, 4),
        "n-dec-layers": rng.randint(1, 3),
        "tokens": rng.choice(["bpe", "bpe", "unigram", "word", "char"]),
        "vocab-size": round(2 ** rng.uniform(7, 14.3)),
        "max-len": rng.choice([12, 50, 256, 600]),
        "optimizer": rng.choice(["adamw", "adamw", "adamw8bit", "adafactor"]),
        "average": rng.choice([0, 0, 50]),
        "precision": rng.choice(["fp32", "fp32", "auto", "bf16"]),
        "threads": rng.choice([1, 1, 1, 2]),
        "seed": rng.randrange(1000),
    }
    settings |= rng.choice([{"batch-tokens": rng.randint(30, 500)}, {"batch-sentences": 5}])
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    flags += [f"--no-share-{name}-emb" for name in ("encdec", "decpro") if rng.random() < 0.3]
    if settings["tokens"] == "word":  # with other pieces, an untrained model's output is very long
        flags += ["--valid", str(folder / "long.en"), str(folder / "long.fr")]
    return flags


def shapes(flags: list[str | Path], count: int, folder: Path, rng: random.Random) -> Iterator[str]:
    """Two updates, a validation and a save each."""
    shares, out = [], folder / "shape"
    for _ in range(count):
        shape = random_shape(Path(flags[-1]).parent, rng)
        budget = minimum([*flags, *shape], out)
        command = [*SCRIMP, "train", *flags, *shape, "--steps", 2, "--memory", f"{budget}B"]
        done = watch([*command, "--out", out], may_fail=True)
        shares.append(done.peak_bytes / budget)
        if done.code or shares[-1] > 1:
            print(*shape, f"{shares[-1]:.1%}", done.lines[-1][1], file=sys.stderr, flush=True)
        yield "failed" if done.code else "over budget" if shares[-1] > 1 else "within budget"
        shutil.rmtree(out, ignore_errors=True)
    print(f"Peaks were from {min(shares):.1%} to {max(shares):.1%} of the minimum.")


TRIALS = {
    "kills": (kills, 200),
    "disk": (disk, 10),
    "damage": (damage, 20),
    "shapes": (shapes, 100),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trials", nargs="*", help=f"any of {', '.join(TRIALS)}; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=1.0, help="of the usual number of each")
    parser.add_argument("--mounted", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    trouble = 0
    for name in args.trials or TRIALS:
        with TemporaryDirectory() as scratch:
            if name == "disk" and not args.mounted:  # again, in a mount namespace of its own
                again = [sys.executable, __file__, name, "--mounted", scratch]
                again += ["--seed", str(args.seed), "--share", str(args.share)]
                trouble += subprocess.call(["unshare", "-rm", "sh", "-c", MOUNT, scratch, *again])
                continue
            (trial, count), rng = TRIALS[name], random.Random(args.seed)
            flags, folder = write_text(Path(scratch), rng), args.mounted or Path(scratch)
            found = Counter(dict.fromkeys(TROUBLE, 0))
            found.update(trial(flags, max(1, round(args.share * count)), folder, rng))
        print(f"{name}: " + ", ".join(f"{n} {what}" for what, n in found.most_common()), flush=True)
        trouble += sum(found[what] for what in TROUBLE)
    return int(trouble > 0)


if __name__ == "__main__":
    sys.exit(main())
