"""Training speed and peak memory of scrimp beside plain `nn.Transformer`, on the same work.

    python bench/train_speed.py MULTI30K_FOLDER [--rounds 3] [--updates 30]

Every contender runs in a process of its own, in turn, several times over. They all train the
`small` shape on the same batches. Run it on an otherwise idle machine.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from timing import measured

WARM_UP = 5  # updates that are not timed
SETTINGS = ["--preset", "small", "--vocab-size", "8000", "--batch-tokens", "2048"]
CONTENDERS = {
    "scrimp, fp32, 512MiB": ["--precision", "fp32", "--memory", "512MiB"],
    "scrimp, fp32, no limit": ["--precision", "fp32"],
    "scrimp, auto, 512MiB": ["--precision", "auto", "--memory", "512MiB"],
}
PLAIN = "nn.Transformer, fp32, no limit"


def one_round(data: Path, updates: int, folder: Path) -> dict[str, tuple[float, int, str]]:
    files = [str(next(data.glob(f"train.{language}*"))) for language in ("en", "fr")]
    steps = str(WARM_UP + updates)
    results = {}
    for index, (name, flags) in enumerate(CONTENDERS.items()):
        run = folder / str(index)
        train = ["-m", "scrimp", "train", "--train", *files, "--out", str(run), "--device", "cpu"]
        results[name] = measured(
            [*train, *SETTINGS, *flags, "--steps", steps], run / "log.jsonl", WARM_UP
        )
    plain, log = Path(__file__).with_name("plain_transformer.py"), folder / "plain.jsonl"
    results[PLAIN] = measured([str(plain), str(folder / "0"), steps, str(log)], log, WARM_UP)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with train.en and train.fr")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=30)
    args = parser.parse_args()

    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(args.data, args.updates, Path(folder)))
    print("| | Tokens/s | Against plain (range) | Peak MiB |\n|---|---|---|---|")
    for name in (PLAIN, *CONTENDERS):
        speed = statistics.median(result[name][0] for result in rounds)
        ratios = [result[name][0] / result[PLAIN][0] for result in rounds]
        ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        peak = max(result[name][1] for result in rounds) / 2**20
        print(f"| {name} | {speed:,.0f} | {ratio} | {peak:,.0f} |")


if __name__ == "__main__":
    main()
