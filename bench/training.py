"""Training in 512 MiB beside Marian: with and without the compiled kernels, and on a busy machine.

    python bench/training.py MULTI30K_FOLDER

Use an idle machine. compare.py has the other toolkits.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from peers import commands, text
from peers.environments import installed
from peers.results import Results
from watching import Command, watch

JOB, WARM_UP, BUSY = "Training, target tokens/s", 3, "fp32, beside a busy process"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with train.en, train.fr and test2016.*")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--updates", type=int, default=10, help="that are timed in each run")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="kept for reuse")
    args, results = parser.parse_args(), Results()
    marian, updates = installed("marian", args.folder / "environments"), WARM_UP + args.updates
    text.copy_raw(args.data, args.folder)
    learn = "-m scrimp train --train train.en train.fr --out vocabulary --steps 1 --device cpu"
    watch([sys.executable, *learn.split()], args.folder)
    (args.folder / "vocab.spm").write_bytes((args.folder / "vocabulary/vocab.model").read_bytes())

    def timed(name: str, command: Command, pattern: str = r"^update (\d+)$") -> None:
        with TemporaryDirectory(dir=args.folder) as folder:
            done = watch(command, Path(folder), args.threads)
        found = done.matches(pattern)[WARM_UP - 1 :]
        tokens = sum(int(match[1].replace(",", "")) for _, match in found[1:])
        results.add(JOB, name, tokens / (found[-1][0] - found[0][0]), done.peak_bytes)

    ours = [sys.executable, commands.METERED, "scrimp", updates, "../train.en", "../train.fr"]
    ours += ["out=run", "device=cpu", "memory=512MiB", "vocab=../vocab.spm"]
    for _ in range(args.rounds):
        timed(
            "fp32, on torch's operators", ["env", "SCRIMP_KERNELS=torch", *ours, "precision=fp32"]
        )
        timed("Marian", commands.marian(marian, updates, args.threads), commands.MARIAN_UPDATE)
        timed("fp32", [*ours, "precision=fp32"])
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                timed(BUSY, [*ours, "precision=fp32"])
            finally:
                other.kill()
        timed("bf16", [*ours, "precision=bf16"])
    print(f"{args.threads} threads of {torch.cpu.get_capabilities().get('cpu_name')}\n")
    print(results.table())
    print(f"\nBusy against alone: {results.against(JOB, BUSY, 'fp32', '{:.0%}')}")


if __name__ == "__main__":
    main()
