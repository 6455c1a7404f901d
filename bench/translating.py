"""Translating beside CTranslate2 with the same weights, timed over the whole process.

    python bench/translating.py RUN SOURCE REFERENCE

RUN may also be a pretrained model that has been downloaded, with `--packed`, which times its packed
export. It takes the first distinct lines of SOURCE. Use an idle machine.
"""

import argparse
import sys
from collections import defaultdict
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from scrimp.text._reading import read_lines

from peers.results import spread
from watching import watch

SCRIMP = [sys.executable, "-m", "scrimp"]
PEER = [sys.executable, Path(__file__).with_name("peers").absolute() / "ctranslate2_search.py"]
PEERS_TYPE = {"fp32": "float32", "bf16": None, "int8": "int8"}  # it has no bf16 on a CPU


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "run", type=lambda text: Path(text).absolute() if Path(text).exists() else text
    )
    parser.add_argument("--prefix", default="")
    parser.add_argument("--codes", nargs=2, help="a multilingual model's, of source and target")
    parser.add_argument("--raw", action="store_true", help="for a model with random weights")
    parser.add_argument("--packed", action="store_true", help="translate with a packed export")
    for name in ("source", "reference"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--lines", type=int, default=10_000)
    parser.add_argument("--beam", type=int, default=5)
    parser.add_argument("--precisions", nargs="+", default=list(PEERS_TYPE), choices=PEERS_TYPE)
    parser.add_argument("--memory", default="400MiB")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sides = (read_lines(path, "utf-8") for path in (args.source, args.reference))
    pairs = dict(islice(dict(zip(*sides, strict=True)).items(), args.lines))

    languages = ("--from", args.codes[0], "--to", args.codes[1]) if args.codes else ()
    export = [*SCRIMP, "export", args.run, *languages]
    commands = {}
    for precision in args.precisions:
        flags = (
            "--beam",
            args.beam,
            "--memory",
            args.memory,
            "--precision",
            precision,
            "--prefix",
            args.prefix,
        )
        kind = PEERS_TYPE[precision]
        model = f"packed-{kind or 'float32'}" if args.packed else args.run
        files = "--device", "cpu", "--input", "in", "--output", "out"
        commands["scrimp", precision] = [*SCRIMP, "translate", model, *files, *flags]
        commands["scrimp", precision] += ["--raw"] if args.raw else []
        if kind:
            settings = args.threads, args.beam, kind, args.prefix, *(args.codes or [])[1:]
            commands["CTranslate2", precision] = [*PEER, kind, "in", "out", *settings]
    rates, peaks, outputs = defaultdict(list), defaultdict(int), {}
    with TemporaryDirectory() as name:
        folder = Path(name)
        for kind in filter(None, map(PEERS_TYPE.get, args.precisions)):
            watch([*export, "--out", kind, "--quantization", kind], folder)
        for kind in {PEERS_TYPE[each] or "float32" for each in args.precisions if args.packed}:
            flags = "--format", "packed", "--quantization", kind, "--prefix", args.prefix
            watch([*export, "--out", f"packed-{kind}", *flags], folder)
        (folder / "in").write_text("".join(f"{line}\n" for line in pairs))
        for _ in range(args.rounds):
            for key, command in commands.items():
                done = watch(command, folder, args.threads)
                rates[key].append(len(pairs) / done.seconds)
                peaks[key] = max(peaks[key], done.peak_bytes)
                outputs[key] = (folder / "out").read_text().splitlines()
        (folder / "in").write_text(f"{next(iter(pairs))}\n")
        firsts = defaultdict(list)
        for _ in range(3 * args.rounds):
            for key, command in commands.items():
                firsts[key].append(watch(command, folder, args.threads).seconds)

    # A child's peak starts from its parent's size, so these wait until all is measured.
    import sacrebleu
    import torch

    cpu = torch.cpu.get_capabilities().get("cpu_name")
    print(f"{len(pairs):,} lines, beam {args.beam}, {args.threads} threads of {cpu}\n")
    print("| | Lines/s | Against CTranslate2 (range) | BLEU | Peak MiB | One line, s |")
    print("|---|---|---|---|---|---|")
    for key, own in rates.items():
        theirs = key[0] == "scrimp" and rates.get(("CTranslate2", key[1]))
        ratio = spread(own, theirs, "{:.2f}×") if theirs else ""
        bleu = sacrebleu.corpus_bleu(outputs[key], [list(pairs.values())]).score
        figures = f"{bleu:.2f} | {peaks[key] / 2**20:.0f} | {median(firsts[key]):.2f}"
        print(f"| {', '.join(key)} | {median(own):.0f} | {ratio} | {figures} |")


if __name__ == "__main__":
    main()
