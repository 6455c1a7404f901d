"""The attention LSTM of 56 million parameters, in 1,250 MiB, beside plain PyTorch with no limit.

    python bench/attention_lstm.py [--rounds 3] [--updates 4]

The text is made up: 30,000 words, and 16 sentences of 80 in each update. "Above the floor" is the
peak less the runtime, the weights, their gradients and Adam's moments.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from watching import measured

WARM_UP = 1
FLAGS = (
    "--arch lstm --dim 512 --n-enc-layers 1 --n-dec-layers 1 --no-share-encdec-emb "
    "--no-share-decpro-emb --tokens word --vocab-size 30000 --max-len 80 --batch-sentences 16 "
    "--device cpu --memory 1250MiB"
)
PLAIN = "plain PyTorch, fp32"


def one_round(folder: Path, updates: int) -> dict[str, tuple[float, int, int]]:
    """Each contender's tokens a second, peak and floor."""
    text, rng, steps = folder / "text", random.Random(0), str(WARM_UP + updates)
    lines = (" ".join(f"w{rng.randrange(33_000)}" for _ in range(80)) for _ in range(3200))
    text.write_text("\n".join(lines))
    log, plain = folder / "plain.jsonl", Path(__file__).with_name("plain_attention_lstm.py")
    speed, peak, floor = measured([str(plain), steps, str(log)], log, WARM_UP)
    results = {PLAIN: (speed, peak, int(floor))}
    for precision in ("fp32", "auto"):
        run = folder / precision
        flags = [*FLAGS.split(), "--train", str(text), str(text), "--precision", precision]
        train = ["-m", "scrimp", "train", *flags, "--steps", steps, "--out", str(run)]
        speed, peak, _ = measured(train, run / "log.jsonl", WARM_UP)
        planning = [sys.executable, "-m", "scrimp", "plan", "--json", *flags]
        plan = json.loads(subprocess.check_output(planning))
        floor = bare_runtime() + 16 * plan["parameters"]
        results[f"scrimp, {precision}"] = speed, peak, floor
    return results


def bare_runtime() -> int:
    """Python with torch imported. All else that scrimp loads counts as above the floor."""
    script = "import psutil, torch; print(psutil.Process().memory_info().rss)"
    return int(subprocess.check_output([sys.executable, "-c", script]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=4)
    args = parser.parse_args()
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(Path(folder), args.updates))
    print("| | Tokens/s | Against plain | Peak MiB | Above the floor |\n|---|---|---|---|---|")
    for name in rounds[0]:
        speed, peak, floor = (statistics.median(r[name][i] for r in rounds) for i in range(3))
        ratio = statistics.median(r[name][0] / r[PLAIN][0] for r in rounds)
        sizes = f"{peak / 2**20:,.0f} | {(peak - floor) / 2**20:,.0f}"
        print(f"| {name} | {speed:,.0f} | {ratio:.2f}× | {sizes} |")


if __name__ == "__main__":
    main()
