"""One long row in `TrainStep`, beside a plain PyTorch loop, each in its own process.

    python bench/long_rows.py FOLDER [smol] [longest] [curve] [--plot docs/long-rows.svg]

FOLDER must be on a disk with 10 GiB free. Both sides train all the weights in fp32, with AdamW. The
plain loop uses gradient checkpointing, and for `smol` it takes 8 GiB. A peak covers the whole
process, up to the end of its update. The plot needs matplotlib.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from watching import watch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET = "768MiB"
LENGTHS = [2**power for power in range(11, 17)]
SMALL_LLAMA = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": LENGTHS[-1],
}
MIB = 2**20


def side(
    folder: Path, name: str | None, length: int, memory: str | int | None, out: str | None = None
) -> dict[str, Any]:
    """Make one update. No `name` means a small Llama, and no `memory` a plain loop."""
    import torch
    import transformers as hf

    import scrimp
    from scrimp.memory._host import peak_resident_bytes

    offload = folder / "scratch" if memory else None
    torch.manual_seed(0)
    if name:
        kind = hf.AutoModelForCausalLM
        model = scrimp.from_pretrained(kind, name, offload=offload, dtype=torch.float32)
    else:
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL_LLAMA))
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
    ids = torch.randint(1024, (1, length), generator=torch.Generator().manual_seed(0))
    start = time.perf_counter()
    if memory:
        step = scrimp.TrainStep(model, optimizer, memory, offload=offload)
        try:
            loss = step({"input_ids": ids, "labels": ids})
        except scrimp.BudgetTooSmall as refusal:
            return {"minimum": refusal.minimum_bytes}
        found = {"loss": loss, "plan": str(step.plan)}
    else:
        model.gradient_checkpointing_enable()
        mean = model(input_ids=ids, labels=ids, use_cache=False).loss
        mean.backward()
        optimizer.step()
        found = {"loss": mean.item(), "plan": ""}
    found["seconds"] = time.perf_counter() - start
    found["peak"] = peak_resident_bytes()  # before the offloaded moments are read
    if out:  # after one update, Adam's first moment is a tenth of the gradient
        with (folder / out).open("wb") as file:
            for weight in model.parameters():
                for part in optimizer.state[weight]["exp_avg"].flatten().split(MIB):
                    file.write(part.numpy().tobytes())
    return found


def run(folder: Path, **options: Any) -> dict[str, Any]:
    watch([sys.executable, __file__, folder, "--side", json.dumps(options)])
    found: dict[str, Any] = json.loads((folder / "result.json").read_text())
    if "minimum" not in found:
        print(
            f"| {options['length']:,} | {options['memory'] or 'Plain'} | "
            f"{found['peak'] // MIB:,} MiB | {found['seconds']:.1f} s | {found['plan']} |",
            flush=True,
        )
    return found


def gradient_error(folder: Path) -> float:
    """Return the norm of the difference between the two gradients, over that of the plain one."""
    import numpy as np

    ours, plain = (np.fromfile(folder / name, np.float32) for name in ("ours", "plain"))
    return float(np.linalg.norm(ours - plain) / np.linalg.norm(plain))


def smol(folder: Path) -> None:
    ours = run(folder, name=SMOL, length=8192, memory=BUDGET, out="ours")
    plain = run(folder, name=SMOL, length=8192, memory=None, out="plain")
    print(f"{ours['seconds'] / plain['seconds']:.2f}× the time.")
    print(f"The losses differ by {abs(ours['loss'] / plain['loss'] - 1):.1e}.")
    print(f"The gradients differ by {gradient_error(folder):.1e}.")


def longest(folder: Path) -> None:
    print(f"Loss {run(folder, name=SMOL, length=32_768, memory=BUDGET)['loss']:.4f}")


def curve(folder: Path) -> dict[str, list[float]]:
    """Ask for each length's minimum, and then train in it. Return the figures in MiB."""
    lines: dict[str, list[float]] = {"plain": [], "minimum": [], "peak": []}
    for length in LENGTHS:
        job = {"name": None, "length": length}
        minimum = run(folder, memory="64MiB", **job)["minimum"]
        lines["minimum"].append(minimum / MIB)
        lines["peak"].append(run(folder, memory=f"{minimum // MIB}MiB", **job)["peak"] / MIB)
        lines["plain"].append(run(folder, memory=None, **job)["peak"] / MIB)
    return lines


def plot(lines: dict[str, list[float]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(LENGTHS, lines["plain"], "o-", label="Plain loop with checkpointing: peak")
    axes.plot(LENGTHS, lines["minimum"], "o--", label="scrimp: stated minimum")
    axes.plot(LENGTHS, lines["peak"], "o-", label="scrimp: peak in that budget")
    axes.set_xscale("log", base=2)
    axes.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
    axes.set(xlabel="Tokens in the row", ylabel="MiB", ylim=(0, None))
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=["smol", "longest", "curve"])
    parser.add_argument("--plot", type=Path, help="where to draw the curve")
    parser.add_argument("--side", type=json.loads, help="run one side, in this process")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.side:
        (args.folder / "result.json").write_text(json.dumps(side(args.folder, **args.side)))
        return
    if args.jobs != ["curve"]:  # the sides run offline
        from huggingface_hub import snapshot_download

        snapshot_download(SMOL, allow_patterns=["config.json", "model.safetensors"])
    if "smol" in args.jobs:
        smol(args.folder)
    if "longest" in args.jobs:
        longest(args.folder)
    if "curve" in args.jobs:
        lines = curve(args.folder)
        if args.plot:
            plot(lines, args.plot)


if __name__ == "__main__":
    main()
