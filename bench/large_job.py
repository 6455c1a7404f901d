"""The job of docs/unsupervisedmt.md, 129 million parameters, on made-up sentences of 175 tokens.

    python bench/large_job.py FOLDER [--budgets 1.5GiB 3GiB] [--updates 2]

Each budget trains, validates and saves after one update, and then resumes for the others.
FOLDER must be on a disk with 8 GB free. With no budget, only the text is written.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

FLAGS = """
--mono en:all.en fr:all.fr --valid valid.en valid.fr --out run
--n-enc-layers 4 --n-dec-layers 4 --dim 512 --ffn 2048 --heads 8 --vocab-size 60000 --max-len 175
--share-enc 3 --share-dec 3 --no-share-encdec-emb --no-share-decpro-emb --batch-sentences 32
--word-shuffle 3 --word-dropout 0.1 --word-blank 0.2 --pivo-directions fr-en-fr,en-fr-en
--pretrained-emb all.en-fr.60000.vec --pretrained-out --lr 0.0001 --patience 10
--lambda-xe-mono 0:1,100000:0.1,300000:0 --lambda-xe-otfd 1
"""


def write_text(folder: Path) -> None:
    """Words of two Hangul syllables, nearly all of which become one piece."""
    rng, letters = random.Random(0), [chr(0xAC00 + n) for n in range(244)]
    words = [first + second for first in letters for second in letters]
    for language, own in (("en", words[::2]), ("fr", words[1::2])):
        for name, lines in (("all", 2000), ("valid", 4)):
            text = "".join(" ".join(rng.choices(own, k=175)) + "\n" for _ in range(lines))
            (folder / f"{name}.{language}").write_text(text, encoding="utf-8")
    numbers = [f"{rng.gauss():.2f}" for _ in range(len(words) + 512)]
    with (folder / "all.en-fr.60000.vec").open("w", encoding="utf-8") as file:
        print(len(words), 512, file=file)
        for index, word in enumerate(words):
            print(word, " ".join(numbers[index : index + 512]), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new or empty one")
    parser.add_argument("--budgets", nargs="*", default=["1.5GiB", "3GiB"])
    parser.add_argument("--updates", type=int, default=2)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if any(args.folder.iterdir()):
        parser.error(f"{args.folder} is not empty")
    write_text(args.folder)
    print("| Budget | Peak MiB | Seconds an update | Target tokens/s |\n|---|---|---|---|")
    for budget in args.budgets:
        for steps in sorted({1, args.updates}):
            command = [sys.executable, "-m", "scrimp", "train", *FLAGS.split(), "--memory", budget]
            subprocess.run([*command, f"--steps={steps}"], cwd=args.folder, check=True)
        log = list(map(json.loads, (args.folder / "run/log.jsonl").read_text().splitlines()))
        shutil.rmtree(args.folder / "run")
        updates = [event for event in log if event["event"] == "update"]
        tokens, seconds = (sum(u[key] for u in updates) for key in ("target_tokens", "seconds"))
        peak = max(event["peak_bytes"] for event in log) / 2**20
        print(f"| {budget} | {peak:,.0f} | {seconds / len(updates):.0f} | {tokens / seconds:.0f} |")


if __name__ == "__main__":
    main()
