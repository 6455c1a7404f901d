"""Gradient caching beside sentence-transformers' own cached loss, each in its own process.

    python bench/coupled_losses.py [--rows 512] [--updates 2] [--memory 1GiB]

all-MiniLM-L6-v2 trains on triplets of 64 tokens with in-batch negatives, with AdamW and no dropout.
scrimp is given the ordinary loss, unchanged. A time is the median of the updates after the first.
sentence-transformers must be installed. Use an idle machine.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from watching import watch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 64


def side(out: Path, rows: int, updates: int, memory: str | None) -> None:
    """Train, and save the first update's gradient. Without `memory`, use the cached loss."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    import scrimp

    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = SentenceTransformer(MODEL, device="cpu", config_kwargs=rates).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    ordinary = losses.MultipleNegativesRankingLoss(model)
    cached = losses.CachedMultipleNegativesRankingLoss(model)

    def theirs(batch: list[dict[str, Any]]) -> float:
        optimizer.zero_grad()
        loss = cached(batch, None)
        loss.backward()
        optimizer.step()
        return loss.item()

    step: Any = theirs
    if memory:
        step = scrimp.TrainStep(model, optimizer, memory, lambda _, x: (ordinary(x, None), 1))
    found: dict[str, Any] = {"losses": [], "seconds": []}
    torch.manual_seed(0)
    for update, texts in enumerate(torch.randint(1000, 30_000, (updates, 3, rows, TOKENS))):
        batch = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in texts]
        start = time.perf_counter()
        found["losses"].append(step(batch))
        found["seconds"].append(time.perf_counter() - start)
        if update == 0:  # Adam's first moment is then a tenth of the gradient
            states = (optimizer.state[weight] for weight in model.parameters())
            torch.save([state["exp_avg"] for state in states if state], out.with_suffix(".pt"))
    found["plan"] = str(step.plan) if memory else ""
    out.write_text(json.dumps(found))


def gradient_error(first: Path, second: Path) -> float:
    """Return the norm of the difference between two saved gradients, over that of the second."""
    import torch

    def flat(path: Path) -> torch.Tensor:
        return torch.cat([each.flatten() for each in torch.load(path, weights_only=True)])

    return float((flat(first) - flat(second)).norm() / flat(second).norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--updates", type=int, default=2)
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--side", type=Path, help="run one side in this process, and save it there")
    args = parser.parse_args()
    if args.side:
        side(args.side, args.rows, args.updates, args.memory or None)
        return

    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with TemporaryDirectory(dir=".") as name:
        times = {}
        for who, memory in ("scrimp", args.memory), ("cached", ""):
            out = Path(name, who)
            flags = [f"--rows={args.rows}", f"--updates={args.updates}", f"--memory={memory}"]
            peak = watch([sys.executable, __file__, "--side", out, *flags]).peak_bytes
            found = json.loads(out.read_text())
            times[who] = statistics.median(found["seconds"][1:] or found["seconds"])
            print(f"{who}: {peak >> 20:,} MiB, {found}", flush=True)
        error = gradient_error(Path(name, "scrimp.pt"), Path(name, "cached.pt"))
    print(f"{times['scrimp'] / times['cached']:.2f}× the time. Gradients differ by {error:.1e}.")


if __name__ == "__main__":
    main()
