"""scrimp on a GPU: the `cuda` tests, then its peak memory and speed beside plain PyTorch.

    python bench/gpu.py [JOB ...] [--no-tests] [--out table.md]

It needs no network and no data, and an otherwise idle card. Plain PyTorch has bf16 autocast and
fused AdamW. scrimp runs with no limit, and then in half of plain's peak, or in its own minimum if
that is more. With no card, miniatures of the jobs run on the stand-in, where speed means nothing.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

ROOT = Path(__file__).absolute().parent.parent
MIB = 2**20
JOBS = {
    "base": "`base`, 2,048 tokens",
    "base-25k": "`base`, 25,000 tokens",
    "129m": "129M, pairs both ways",
    "129m-mono": "129M, denoising and back-translation",
    "gpt2": "`TrainStep`, GPT-2, 16 × 512 tokens",
}
WITHOUT_PLAIN = {"129m-mono"}  # it runs at its minimum


def run(job: str, memory: str) -> dict[str, Any]:
    paths = [ROOT, ROOT / "bench", os.environ.get("PYTHONPATH", ROOT)]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "bench/gpu_jobs.py"]
    if not torch.cuda.device_count():
        command[1:1], settings["SMALL"] = ["-m", "tests.card"], "1"
    with TemporaryDirectory() as folder:
        printed = subprocess.check_output(
            [*command, job, memory, folder], cwd=ROOT, env=os.environ | settings
        )
    found = json.loads(printed.splitlines()[-1])
    return run(job, f"{found['minimum']}B") if "minimum" in found else found | {"memory": memory}


def rows(job: str) -> Iterator[dict[str, Any]]:
    if job in WITHOUT_PLAIN:
        yield run(job, "1B")
        return
    plain = run(job, "plain")
    for memory in ("90%", f"{plain['peak'] // 2}B"):
        yield run(job, memory) | {"plain": plain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--out", type=Path, help="also write the table to this file")
    args = parser.parse_args()
    faults = []
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "cuda"]
    if not args.no_tests and subprocess.run(tests, cwd=ROOT).returncode:
        faults.append("Some cuda tests failed.")
    table = ["| Job | Budget MiB | Peak MiB | Plain's peak | Tokens/s | Against plain |"]
    print(*table, separator := "|---" * 6 + "|", sep="\n")
    table.append(separator)
    for job in args.jobs:
        for row in rows(job):
            budget = int(row["memory"][:-1]) if row["memory"].endswith("B") else None
            plain = row.get("plain")
            cells = [JOBS[job], f"{budget / MIB:,.0f}" if budget else "no limit"]
            cells += [f"{row['peak'] / MIB:,.0f}", f"{plain['peak'] / MIB:,.0f}" if plain else ""]
            cells += [f"{row['rate']:,.0f}", f"{row['rate'] / plain['rate']:.2f}×" if plain else ""]
            table.append(f"| {' | '.join(cells)} |")
            print(table[-1], flush=True)
            if budget and row["peak"] > budget:
                faults.append(f"{job} went over its budget.")
    print(footer := f"\nOn {row['card']}, with torch {torch.__version__}.")
    if args.out:
        args.out.write_text("\n".join([*table, footer, ""]), encoding="utf-8")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
