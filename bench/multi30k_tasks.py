"""Cut Multi30k into the tasks that have few pairs or none.

    python bench/multi30k_tasks.py MULTI30K_FOLDER OUT_FOLDER

| Files | Hold |
|---|---|
| `half.en`, `half.xx` | Halves of the English with no sentence in common; the second is respelled |
| `val.xx`, `test2016.xx` | The held-out English, respelled in the same way |
| `half.fr` | The French of the second half |
| `few.en`, `few.fr` | 3,000 pairs |
| `rest.en`, `rest.fr` | The other lines: the English of one half, and the French of the other |
"""

import argparse
import random
import re
import string
from functools import cache
from pathlib import Path

from scrimp.text._reading import read_lines

RESPELLED_SHARE = 0.4
FEW = 3000


@cache
def respelled(word: str) -> str:
    """Random letters, so that the new spelling says nothing of the old."""
    rng = random.Random(word)
    if rng.random() >= RESPELLED_SHARE:
        return word
    return "".join(rng.choices(string.ascii_lowercase, k=len(word) + 1))


def respell(line: str) -> str:
    def one(match: re.Match[str]) -> str:
        new = respelled(word := match[0].lower())
        return match[0] if new == word else new.capitalize() if match[0][0].isupper() else new

    return re.sub(r"[A-Za-z]+", one, line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()

    def read(name: str) -> list[str]:
        return list(read_lines(next(args.data.glob(f"{name}*")), "utf-8"))

    pairs = list(dict(zip(read("train.en"), read("train.fr"), strict=True)).items())
    random.Random(0).shuffle(pairs)
    english, french = zip(*pairs, strict=True)
    files = {
        "half.en": english[::2],
        "half.xx": map(respell, english[1::2]),
        "half.fr": french[1::2],
        "few.en": english[:FEW],
        "few.fr": french[:FEW],
        "rest.en": english[FEW::2],
        "rest.fr": french[FEW + 1 :: 2],
        **{f"{name}.xx": map(respell, read(f"{name}.en")) for name in ("val", "test2016")},
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (args.out / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main()
