"""`TrainStep` beside a plain PyTorch loop, each in its own process, in turns.

    python bench/train_step.py [JOB ...] [--rounds 3] [--updates 3] [--no-dropout]

The pretrained models are downloaded from the Hugging Face hub. Both sides use AdamW. Every token
has a label, but with --no-dropout rows have from 2 labels to all, and the losses are compared.
The first update, which `TrainStep` also spends on measuring, is timed apart.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import nn

import scrimp
from scrimp.memory._host import peak_resident_bytes

# The kind of model, its name, the rows of a batch, their length or side, and the budget.
JOBS = {
    "t5": (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small", 32, 128, "1.75GiB"),
    "gpt2": (hf.AutoModelForCausalLM, "distilbert/distilgpt2", 8, 512, "2GiB"),
    "llama": (hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 256, "3GiB"),
    "bert": (hf.AutoModelForMaskedLM, "distilbert/distilbert-base-uncased", 16, 256, "1.75GiB"),
    "resnet": (None, "ResNet-50, untrained", 32, 224, "2GiB"),
}


def prepared(job: str, dropout: bool) -> tuple[nn.Module, Callable[[], dict[str, Any]]]:
    kind, name, rows, size, _ = JOBS[job]
    torch.manual_seed(0)
    if kind is None:
        model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    else:
        config = hf.AutoConfig.from_pretrained(name)
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float) and not dropout:
                setattr(config, key, 0.0)
        model = kind.from_pretrained(name, config=config, dtype=torch.float32)
    random = torch.Generator().manual_seed(1)

    def batch() -> dict[str, Any]:
        if kind is None:
            pixels = torch.randn(rows, 3, size, size, generator=random)
            return {"pixel_values": pixels, "labels": torch.arange(rows)}
        ids = torch.randint(1000, 30_000, (rows, size), generator=random)
        lengths = torch.linspace(2, size, rows)[torch.randperm(rows, generator=random)]
        unlabelled = torch.arange(size) >= lengths[:, None] if not dropout else ids < 0
        return {"input_ids": ids, "labels": ids.masked_fill(unlabelled, -100)}

    return model.train(), batch


def work(job: str, side: str, updates: int, dropout: bool) -> None:
    model, batch = prepared(job, dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def plain(inputs: dict[str, Any]) -> float:
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    step = scrimp.TrainStep(model, optimizer, memory=JOBS[job][-1]) if side == "ours" else plain
    losses, seconds = [], []
    for _ in range(updates):
        inputs, started = batch(), time.perf_counter()
        losses.append(step(inputs))
        seconds.append(time.perf_counter() - started)
    plan = str(getattr(step, "plan", ""))
    print(
        json.dumps(
            {"losses": losses, "seconds": seconds, "peak": peak_resident_bytes(), "plan": plan}
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--side", choices=["plain", "ours"], help="run only this, in this process")
    args = parser.parse_args()
    if args.side:
        work(args.jobs[0], args.side, args.updates, not args.no_dropout)
        return
    print("| Model | Budget | Peak MiB | Plain MiB | Time ratio | First update | Loss gap | Plan |")
    print("|---" * 8 + "|")
    for job in args.jobs:
        runs: dict[str, list[Any]] = {"plain": [], "ours": []}
        for side in [*runs] * args.rounds:
            command = [sys.executable, __file__, job, "--side", side, f"--updates={args.updates}"]
            command += ["--no-dropout"] * args.no_dropout
            runs[side].append(json.loads(subprocess.check_output(command)))
            print(job, side, runs[side][-1], file=sys.stderr)
        pairs = list(zip(runs["ours"], runs["plain"], strict=True))
        later, first = (
            statistics.median(sum(a["seconds"][part]) / sum(b["seconds"][part]) for a, b in pairs)
            for part in (slice(1, None), slice(1))
        )
        ours, plain = pairs[0]
        gap = max(abs(a / b - 1) for a, b in zip(ours["losses"], plain["losses"], strict=True))
        peaks = (max(run["peak"] for run in runs[side]) / 2**20 for side in ("ours", "plain"))
        cells = [JOBS[job][1], JOBS[job][-1], *(f"{peak:,.0f}" for peak in peaks), f"{later:.2f}×"]
        cells += [f"{first:.2f}×", f"{gap:.0e}" if args.no_dropout else "", ours["plan"]]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
