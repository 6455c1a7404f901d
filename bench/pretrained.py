"""The commands on pretrained translation models, beside transformers, each in its own process.

    python bench/pretrained.py MULTI30K_FOLDER FOLDER [greedy] [beam] [gain] [opus] [nllb]
        [opus-speed] [nllb-speed]

FOLDER must be on a disk with 40 GiB free. The jobs named after models use random weights and
made-up subwords, in those models' shapes and files. The others download t5-small.
"""

import argparse
import gzip
import json
import random
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from watching import Watched, watch

T5, PREFIX = "google-t5/t5-small", "translate English to French: "
SHAPES = {
    "opus": ("marian", "900MiB", 29_800, {"dim": 512, "ffn": 2048, "layers": 6, "heads": 8}),
    "nllb": ("nllb", "2GiB", 256_000, {"dim": 1024, "ffn": 4096, "layers": 12, "heads": 16}),
}
TABLES = {"opus": (59_514, 512), "nllb": (256_206, 1024)}  # rows and positions
SPEED_FLAGS = {
    "opus": "--lines 100 --precisions fp32 int8 --memory 512MiB",
    "nllb": "--lines 24 --precisions int8 --memory 1GiB --codes eng_Latn fra_Latn",
}


def scrimp(*args: Any) -> Watched:
    return watch([sys.executable, "-m", "scrimp", *args, "--device", "cpu"])


def aside(folder: Path, function: str, *args: Any) -> Watched:
    """Call a function of this file in a child, so that this process stays small."""
    return watch(
        [sys.executable, __file__, folder, folder, "--call", json.dumps([function, *args])]
    )


def figures(done: Watched) -> str:
    return f"{done.seconds:.0f} s, {done.peak_bytes >> 20:,} MiB"


def generate(folder: Path, name: str, beam: int, batch_size: int, every: int = 1) -> None:
    """Translate in batches of similar lengths, which is the fastest way to use `generate`."""
    import transformers as hf

    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    lines = [PREFIX + line for line in (folder / "test.en").read_text().splitlines()[::every]]
    ordered, found = sorted(lines, key=lambda line: len(tokenizer(line).input_ids)), {}
    start = time.perf_counter()
    for at in range(0, len(lines), batch_size):
        batch = tokenizer(texts := ordered[at : at + batch_size], padding=True, return_tensors="pt")
        ids = model.generate(**batch, num_beams=beam, max_new_tokens=256)
        found |= zip(texts, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
    print(f"searched in {time.perf_counter() - start}")
    (folder / "theirs.txt").write_text(
        "".join(f"{' '.join(found[line].split())}\n" for line in lines)
    )


def download(folder: Path, name: str) -> None:
    from scrimp.backends.huggingface._pretrained import Pretrained

    Pretrained.find(name).weight_files()


def translate(folder: Path, name: str, beam: int) -> Watched:
    files = "--input", folder / "test.en", "--output", folder / "ours.txt"
    return scrimp(
        "translate", name, "--raw", "--prefix", PREFIX, "--beam", beam, "--memory", "900MiB", *files
    )


def equal_lines(folder: Path) -> str:
    ours, theirs = ((folder / name).read_text().splitlines() for name in ("ours.txt", "theirs.txt"))
    return (
        f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} lines are equal"
    )


def greedy(folder: Path) -> None:
    download(folder, T5)
    ours, theirs = translate(folder, T5, 1), aside(folder, "generate", T5, 1, 64)
    print(f"Greedy: {equal_lines(folder)}. Ours {figures(ours)}; theirs {figures(theirs)}.")


def beam(folder: Path) -> None:
    download(folder, T5)
    tries = {size: aside(folder, "generate", T5, 5, size, 8) for size in (8, 16, 32, 64)}
    best = min(tries, key=lambda size: float(tries[size].matches(r"searched in (.*)")[0][1][1]))
    ours, theirs = translate(folder, T5, 5), aside(folder, "generate", T5, 5, best)
    print(f"Beam 5: ours {figures(ours)}; generate with {best} lines {figures(theirs)}.")
    print(f"{theirs.seconds / ours.seconds:.2f}× as fast; {equal_lines(folder)}.")


def gain(folder: Path) -> None:
    download(folder, T5)
    run, text = folder / "run", [folder / "train.en", folder / "train.fr"]
    done = scrimp(
        "train",
        "--init",
        T5,
        "--prefix",
        PREFIX,
        "--train",
        *text,
        "--out",
        run,
        "--memory",
        "1GiB",
    )
    print(f"Training took {figures(done)}.")
    for model in T5, run:
        test = "--test", folder / "test.en", folder / "test.fr"
        print(
            model,
            scrimp("score", model, "--prefix", PREFIX, *test, "--memory", "1GiB").lines[-1][1],
            end="",
        )


def enlarged(size: int, model: bytes) -> bytes:
    """Add subwords to a SentencePiece model, each a letter longer than one that it has."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto, rng = ModelProto.FromString(model), random.Random(model)
    pieces = [each.piece for each in proto.pieces[3:]]
    known, letters = set(pieces), [piece for piece in pieces if piece.isalpha() and len(piece) == 1]
    while len(proto.pieces) < size:
        if (piece := rng.choice(pieces) + rng.choice(letters)) not in known:
            proto.pieces.add(piece=piece, score=-len(pieces))
            pieces.append(piece)
            known.add(piece)
    return proto.SerializeToString()


def build(folder: Path, name: str) -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from tests.pretrained import folders

    (family, _, subwords, sizes), (rows, positions) = SHAPES[name], TABLES[name]
    sizes |= {"vocab_size": rows, "max_position_embeddings": positions, "init_std": 0.02}
    folders.build(folder / name, family, subwords=partial(enlarged, subwords - 100), **sizes)
    folders.write_text(folder, 300, "toy")


def shape(name: str, folder: Path) -> None:
    aside(folder, "build", name)
    run, budget = folder / "run", ("--memory", SHAPES[name][1])
    text = folder / "toy.en", folder / "toy.fr"
    command = "train", "--init", folder / name, "--train", *text, "--out", run, *budget
    for steps, what in (3, "Validating, 3 updates and a save"), (5, "Resuming for 2 more"):
        print(f"{name}: {what}: {figures(scrimp(*command, '--steps', steps))}.", flush=True)
    events = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    print(*(f"{event['event']} {event['seconds']:.1f} s" for event in events), sep=", ")
    (folder / "few").write_text("".join(text[0].read_text().splitlines(keepends=True)[:8]))
    print(f"Translating: {figures(scrimp('translate', run, '--input', folder / 'few', *budget))}.")
    export = [sys.executable, "-m", "scrimp", "export", run, "--out", folder / "served", *budget]
    print(f"Exporting in int8: {figures(watch([*export, '--quantization', 'int8']))}.")
    for made in name, "served":
        shutil.rmtree(folder / made)


def speed(name: str, folder: Path) -> None:
    """Time a packed export beside CTranslate2. With random weights, few lines end early."""
    aside(folder, "build", name)
    command = [sys.executable, Path(__file__).with_name("translating.py"), folder / name]
    command += [folder / "toy.en", folder / "toy.fr", "--packed", "--raw", "--beam", "4"]
    subprocess.run([*command, *SPEED_FLAGS[name].split()], check=True)
    shutil.rmtree(folder / name)


def main() -> None:
    jobs: dict[str, Any] = {job.__name__: job for job in (greedy, beam, gain)}
    jobs |= {name: partial(shape, name) for name in SHAPES}
    jobs |= {f"{name}-speed": partial(speed, name) for name in SHAPES}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--call", type=json.loads, help="call one function, in this process")
    args = parser.parse_args()
    if args.call:
        {"generate": generate, "build": build}[args.call[0]](args.folder, *args.call[1:])
        return
    args.folder.mkdir(parents=True, exist_ok=True)
    for language in "en", "fr":
        for ours, theirs, count in ("train", "train", 3000), ("test", "test2016", 1000):
            lines = gzip.decompress((args.data / f"{theirs}.{language}.gz").read_bytes())
            (args.folder / f"{ours}.{language}").write_bytes(
                b"".join(lines.splitlines(True)[:count])
            )
    for name in args.jobs:
        jobs[name](args.folder)
        shutil.rmtree(args.folder / "run", ignore_errors=True)


if __name__ == "__main__":
    main()
