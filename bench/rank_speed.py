"""Training in two ranks of one thread, beside one process of one thread and of two.

    python bench/rank_speed.py MULTI30K_FOLDER [--rounds 3] [--updates 12] [FLAGS OF scrimp train]

The job is the `small` preset with 8,000 pieces and 2,048 target tokens an update, in 512 MiB.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from watching import measured

WARM_UP = 3
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
CONTENDERS = {"1 rank, 1 thread": ([], 1), "1 rank, 2 threads": ([], 2), "2 ranks": (TORCHRUN, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with train.en and train.fr")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=12)
    args, flags = parser.parse_known_args()
    files = [str(next(args.data.glob(f"train.{language}*"))) for language in ("en", "fr")]
    train = ["-m", "scrimp", "train", "--train", *files, "--device", "cpu", "--memory", "512MiB"]
    train += ["--steps", str(WARM_UP + args.updates), *flags]

    speeds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(args.rounds):
        for name, (launcher, threads) in CONTENDERS.items():
            with tempfile.TemporaryDirectory() as run:
                command = [*launcher, *train, "--threads", str(threads), "--out", run]
                speeds[name].append(measured(command, Path(run, "log.jsonl"), WARM_UP)[0])
    print("| | Tokens/s | Against one thread (range) |\n|---|---|---|")
    for name, own in speeds.items():
        ratios = [ours / one for ours, one in zip(own, speeds["1 rank, 1 thread"], strict=True)]
        ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {statistics.median(own):,.0f} | {ratio} |")


if __name__ == "__main__":
    main()
