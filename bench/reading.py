"""Time and memory from raw text to the end of one update, on Multi30k and on ten times as much.

python bench/reading.py MULTI30K_FOLDER
"""

import csv
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO
from xml.sax.saxutils import escape

from scrimp.text._reading import read_lines

from watching import watch

Pairs = Iterable[tuple[str, str]]
SETTINGS = ["--preset", "tiny", "--steps", 1, "--memory", "400MiB", "--device", "cpu"]


def write_csv(file: TextIO, pairs: Pairs) -> None:
    file.write("en,fr\n")
    csv.writer(file).writerows(pairs)


def write_jsonl(file: TextIO, pairs: Pairs) -> None:
    file.writelines(json.dumps({"translation": {"en": a, "fr": b}}) + "\n" for a, b in pairs)


def write_tmx(file: TextIO, pairs: Pairs) -> None:
    side = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'.format
    file.write("<tmx><body>\n")
    file.writelines(f"<tu>{side('en', escape(a))}{side('fr', escape(b))}</tu>\n" for a, b in pairs)
    file.write("</body></tmx>\n")


FORMS = {
    "Two files": {
        "a.en": lambda file, pairs: file.writelines(f"{a}\n" for a, _ in pairs),
        "a.fr": lambda file, pairs: file.writelines(f"{b}\n" for _, b in pairs),
    },
    "CSV": {"a.csv": write_csv},
    "JSON Lines": {"a.jsonl": write_jsonl},
    "TMX": {"a.tmx": write_tmx},
}


def main(data: Path) -> None:
    sides = (read_lines(next(data.glob(f"train.{name}*")), "utf-8") for name in ("en", "fr"))
    pairs = list(zip(*sides, strict=True))
    print(f"| | {len(pairs):,} pairs | {10 * len(pairs):,} pairs |\n|---|---|---|")
    for form, writers in FORMS.items():
        cells = []
        for times in (1, 10):
            with TemporaryDirectory() as folder:
                for name, write in writers.items():
                    with Path(folder, name).open("w", encoding="utf-8", newline="") as file:
                        write(file, pairs * times)
                train = [sys.executable, "-m", "scrimp", "train", "--train", *writers]
                done = watch([*train, "--out", "run", *SETTINGS], Path(folder))
            cells.append(f"{done.seconds:.1f} s, {done.peak_bytes / 2**20:.0f} MiB")
        print(f"| {form} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
