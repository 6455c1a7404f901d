"""Gradient caching beside sentence-transformers' own cached loss, each in its own process.

    python bench/coupled_losses.py [--rows 512] [--updates 2] [--memory 1GiB] [--their-loss]

all-MiniLM-L6-v2 trains on triplets of 64 tokens with in-batch negatives, with AdamW and no dropout.
scrimp is given transformers' model and a plain loss. With --their-loss it is given the model and
the ordinary loss of sentence-transformers, whose imports leave less of the budget. A time is the
median of the updates after the first. Use an idle machine.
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
SCALE = 20  # of the cosines, as in sentence-transformers
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def plain_loss(model: Any, batch: list[dict[str, Any]]) -> tuple[Any, int]:
    import torch
    import torch.nn.functional as F

    def embedded(text: dict[str, Any]) -> torch.Tensor:
        hidden = model(**text).last_hidden_state
        mask = text["attention_mask"].unsqueeze(-1)
        return F.normalize((hidden * mask).sum(1) / mask.sum(1))

    anchors, *others = map(embedded, batch)
    scores = SCALE * anchors @ torch.cat(others).T
    return F.cross_entropy(scores, torch.arange(len(scores))), 1


def model_and_loss(kind: str) -> tuple[Any, Any]:
    """`kind` is plain, or else which of sentence-transformers' losses: ordinary or cached."""
    if kind == "plain":
        from transformers import AutoModel

        return AutoModel.from_pretrained(MODEL, **NO_DROPOUT), plain_loss
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses

    model = SentenceTransformer(MODEL, device="cpu", config_kwargs=NO_DROPOUT)
    loss: Any = losses.MultipleNegativesRankingLoss(model)
    if kind == "cached":
        loss = losses.CachedMultipleNegativesRankingLoss(model)
    return model, lambda _, batch: (loss(batch, None), 1)


def side(out: Path, rows: int, updates: int, memory: str) -> None:
    """Train in the way that `out` names, and save the first update's gradient."""
    import torch

    import scrimp

    model, loss = model_and_loss(out.name)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True)

    def theirs(batch: list[dict[str, Any]]) -> float:
        optimizer.zero_grad()
        mean, _ = loss(model, batch)
        mean.backward()
        optimizer.step()
        return mean.item()

    step: Any = theirs if out.name == "cached" else scrimp.TrainStep(model, optimizer, memory, loss)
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
    found["plan"] = str(getattr(step, "plan", ""))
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
    parser.add_argument("--their-loss", action="store_true")
    parser.add_argument("--side", type=Path, help="run one side in this process, and save it there")
    args = parser.parse_args()
    if args.side:
        side(args.side, args.rows, args.updates, args.memory)
        return

    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with TemporaryDirectory(dir=".") as name:
        times = {}
        ours = "ordinary" if args.their_loss else "plain"
        for who in ours, "cached":
            out = Path(name, who)
            flags = [f"--rows={args.rows}", f"--updates={args.updates}", f"--memory={args.memory}"]
            peak = watch([sys.executable, __file__, "--side", out, *flags]).peak_bytes
            found = json.loads(out.read_text())
            times[who] = statistics.median(found["seconds"][1:] or found["seconds"])
            print(f"{who}: {peak >> 20:,} MiB, {found}", flush=True)
        error = gradient_error(Path(name, f"{ours}.pt"), Path(name, "cached.pt"))
    print(f"{times[ours] / times['cached']:.2f}× the time. Gradients differ by {error:.1e}.")


if __name__ == "__main__":
    main()
