"""What a tight budget costs: `TrainStep(offload=)` in turn with a plain loop that has no limit.

    python bench/offload_speed.py FOLDER [flan] [lora]

FOLDER must be on a disk. The models must have been downloaded. All sides compute in fp32, with
AdamW, clipping and no dropout. A time is the median of the updates after the first.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from peers.results import spread
from watching import watch


class Job(NamedTuple):
    model: str
    rows: int
    tokens: int
    targets: int  # 0 for a language model
    lora: int
    memory: str


JOBS = {
    "flan": Job("google/flan-t5-base", 16, 192, 128, 0, "900MiB"),
    "lora": Job("HuggingFaceTB/SmolLM2-1.7B", 4, 128, 0, 16, "1.5GiB"),
}
SIDES = "plain", "recomputing", "scrimp"
PLAIN_ROWS = 4  # in each of the plain loop's micro-batches


def train(job: Job, side: str, folder: Path, updates: int) -> dict[str, Any]:
    import torch
    import transformers as hf

    import scrimp

    config = hf.AutoConfig.from_pretrained(job.model)
    config.update({k: 0.0 for k, v in config.to_dict().items() if "drop" in k and type(v) is float})
    kind = hf.AutoModelForSeq2SeqLM if job.targets else hf.AutoModelForCausalLM
    offload = folder if side == "scrimp" else None
    model = scrimp.from_pretrained(
        kind, job.model, offload=offload, config=config, dtype=torch.float32
    )
    if side == "recomputing":
        model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    if job.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules="all-linear"))
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def plain(batch: dict[str, Any]) -> float:
        optimizer.zero_grad()
        total = 0.0
        for ids, labels in zip(*(each.split(PLAIN_ROWS) for each in batch.values()), strict=True):
            loss = model(input_ids=ids, labels=labels, use_cache=False).loss * len(ids) / job.rows
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return total

    step: Any = plain
    if offload:
        step = scrimp.TrainStep(model, optimizer, job.memory, clip_norm=1.0, offload=offload)
    losses = []
    seconds = []
    for update in range(updates):
        generator = torch.Generator().manual_seed(update)
        ids = torch.randint(1000, 30_000, (job.rows, job.tokens), generator=generator)
        labels = ids[:, : job.targets].clone() if job.targets else ids
        start = time.perf_counter()
        losses.append(step({"input_ids": ids, "labels": labels}))
        seconds.append(time.perf_counter() - start)
    return {"losses": losses, "seconds": seconds, "plan": str(getattr(step, "plan", ""))}


def compare(name: str, args: argparse.Namespace) -> None:
    times: dict[str, list[float]] = {side: [] for side in args.sides}
    peaks = dict.fromkeys(args.sides, 0)
    found = {}
    for _ in range(args.rounds):
        for side in args.sides:
            flags = "--side", side, "--updates", args.updates
            done = watch([sys.executable, __file__, args.folder, name, *flags])
            found[side] = json.loads(done.lines[-1][1])
            times[side].append(median(found[side]["seconds"][1:]))
            peaks[side] = max(peaks[side], done.peak_bytes)
    first = args.sides[0]
    print(f"\n{JOBS[name].model}: {found[args.sides[-1]]['plan']}\n")
    print(f"| | Seconds an update | Against {first} (range) | Peak MiB | Losses differ by |")
    print("|---|---|---|---|---|")
    for side, own in times.items():
        pairs = zip(found[side]["losses"], found[first]["losses"], strict=True)
        gap = max(abs(ours / theirs - 1) for ours, theirs in pairs)
        ratio = spread(own, times[first], "{:.2f}×")
        print(f"| {side} | {median(own):.1f} | {ratio} | {peaks[side] >> 20:,} | {gap:.1e} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--side", choices=SIDES, help="run one side, in this process")
    args = parser.parse_args()
    for name in args.jobs:
        if args.side:
            print(json.dumps(train(JOBS[name], args.side, args.folder, args.updates)))
        else:
            compare(name, args)


if __name__ == "__main__":
    main()
