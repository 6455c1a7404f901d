"""Time and memory to the first update as a corpus grows, and `plan` with 100 languages.

    python bench/scale.py SOURCE TARGET [--pairs 300000 3000000]

The text is repeated with a number on each line, so that no two pairs are the same.
"""

import argparse
import sys
from itertools import cycle, islice, product
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory

from scrimp.text._reading import read_lines

from watching import watch

SCRIMP = [sys.executable, "-m", "scrimp"]
TRAIN = ["train", "--train", "a.en", "a.fr", "--out", "run", "--device", "cpu"]
TRAIN += ["--memory", "512MiB", "--steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs=2)
    parser.add_argument("--pairs", type=int, nargs="*", default=[300_000, 3_000_000])
    args = parser.parse_args()
    print("| Pairs | To the first update, s | On a resume, s | Peak MiB |\n|---|---|---|---|")
    for count in args.pairs:
        with TemporaryDirectory(dir=".") as name:
            for path, copy in zip(args.files, ("a.en", "a.fr"), strict=True):
                lines = islice(cycle(read_lines(path, "utf-8")), count)
                with Path(name, copy).open("w") as file:
                    file.writelines(f"{line} {n}\n" for n, line in enumerate(lines))
            first = watch([*SCRIMP, *TRAIN, 1], Path(name))
            written = (ids := Path(name, "run/corpus/train.ids")).stat().st_mtime_ns
            again = watch([*SCRIMP, *TRAIN, 2], Path(name))
            assert ids.stat().st_mtime_ns == written, "the resume encoded the text again"
        seconds = (f"{done.matches('^Update ')[0][0]:.0f}" for done in (first, again))
        peak = max(first.peak_bytes, again.peak_bytes) / 2**20
        print(f"| {count:,} | {' | '.join(seconds)} | {peak:.0f} |", flush=True)

    languages = ["".join(letters) for letters in product(ascii_lowercase[:10], repeat=2)]
    for name, flags in {
        "to and from one": ["--para-directions", ",".join(f"{x}-en,en-{x}" for x in languages[1:])],
        "denoised, with every back-translation": ["--mono-directions", ",".join(languages)],
    }.items():
        sharing = "--share-enc", 2, "--share-dec", 2
        seconds = watch([*SCRIMP, "plan", "--device", "cpu", *flags, *sharing]).seconds
        print(f"`plan` with 100 languages, {name}: {seconds:.1f} s")


if __name__ == "__main__":
    main()
