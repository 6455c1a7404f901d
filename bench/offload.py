"""`TrainStep(offload=)` beside a plain PyTorch loop, each in its own process.

    python bench/offload.py FOLDER [smol] [small] [large] [resume] [curve]

FOLDER must be on a disk with 50 GiB free. The pretrained models are downloaded from the Hugging
Face hub. Both sides train all the weights in fp32, with AdamW, clipping and no dropout. A peak
covers the whole process, from its first import to the end of its save. A time is the median of the
updates after the first.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors import safe_open

import scrimp
from scrimp.memory._host import peak_resident_bytes

from watching import watch

SMOL, T5, GPT2 = (
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "google-t5/t5-small",
    "distilbert/distilgpt2",
)
PLAIN_ROWS = 4  # in each of the plain loop's micro-batches


def side(
    name: str,
    folder: str,
    out: str,
    shape: list[int],
    updates: int,
    memory: str | None = None,
    offloads: bool = True,
    uncached: bool = False,
    resumes: str | None = None,
) -> dict[str, Any]:
    """Train and save in this process. Without `memory`, use a plain loop."""
    config, scratch = hf.AutoConfig.from_pretrained(name), Path(folder, "scratch").resolve()
    config.update({k: 0.0 for k, v in config.to_dict().items() if "drop" in k and type(v) is float})
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    offload = scratch if memory and offloads else None
    if uncached:
        threading.Thread(target=evict, args=[scratch], daemon=True).start()
    model = scrimp.from_pretrained(kind, name, offload=offload, config=config, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
    step = scrimp.TrainStep(model, optimizer, memory, clip_norm=1.0, offload=offload)
    if resumes:
        step.load(Path(folder, resumes))

    def plain(batch: dict[str, Any]) -> float:
        optimizer.zero_grad()
        parts, total = batch["labels"].split(PLAIN_ROWS), 0.0
        for part in parts:
            loss = model(input_ids=part, labels=part, use_cache=False).loss / len(parts)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return total

    losses, seconds = [], []
    for update in range(step.updates, step.updates + updates):
        ids = torch.randint(1000, 30_000, shape, generator=torch.Generator().manual_seed(update))
        start = time.perf_counter()
        losses.append((step if memory else plain)({"input_ids": ids, "labels": ids}))
        seconds.append(time.perf_counter() - start)
    (step.save if memory else model.save_pretrained)(Path(folder, out))
    peak = peak_resident_bytes()  # a child's `ru_maxrss` would start at its parent's size
    return {"losses": losses, "seconds": seconds, "plan": str(step.plan), "peak": peak}


def evict(scratch: Path) -> None:
    """Keep the offload files out of the page cache, as a machine with no spare memory would."""
    while True:
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if link.readlink().parent == scratch:
                    os.fdatasync(int(link.name))
                    os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(0.5)


def run(folder: Path, name: str, out: str = "ours", **options: Any) -> dict[str, Any]:
    if not Path(name).exists():  # the sides run offline
        hf.utils.cached_file(name, "model.safetensors")
        hf.AutoConfig.from_pretrained(name)
    settings = json.dumps({"name": name, "out": out, **options})
    watch([sys.executable, __file__, str(folder), "--side", settings])
    found = json.loads((folder / "result.json").read_text())
    found["time"] = statistics.median(found["seconds"][1:] or found["seconds"])
    print(
        f"| {Path(name).name} | {options.get('memory', 'Plain')} | {found['peak'] >> 20:,} MiB | "
        f"{found['time']:.1f} s | first {found['seconds'][0]:.1f} s | {found['plan']} |",
        flush=True,
    )
    return found  # type: ignore[no-any-return]


def compare(folder: Path, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    losses = max(abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
    first, second = (safe_open(folder / out / "model.safetensors", "pt") for out in ("ours", "ref"))
    gaps = [(first.get_tensor(k) - second.get_tensor(k)).abs().max() for k in second.offset_keys()]
    ratio = ours["time"] / theirs["time"]
    print(f"{ratio:.2f}× the time. Losses differ by {losses:.1e}, weights by {max(gaps):.1e}.")


def disk_rates(folder: Path) -> None:
    block, count = os.urandom(2**23), 512
    with (folder / "rate").open("w+b", buffering=0) as file:
        start = time.perf_counter()
        for _ in range(count):
            file.write(block)
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        middle = time.perf_counter()
        while file.read(len(block)):
            pass
    writes, reads = (8 * count / each for each in (middle - start, time.perf_counter() - middle))
    (folder / "rate").unlink()
    print(f"The disk writes {writes:,.0f} MiB/s, and reads {reads:,.0f}.")


def smol(folder: Path) -> None:
    job = {"shape": [16, 256], "updates": 3}
    theirs = run(folder, SMOL, "ref", **job)
    for uncached in False, True:
        print(f"With the files {'out of' if uncached else 'in'} the page cache:")
        compare(folder, run(folder, SMOL, memory="1GiB", uncached=uncached, **job), theirs)
    disk_rates(folder)


def small(folder: Path) -> None:
    job = {"shape": [8, 128], "updates": 3}
    for name in T5, GPT2:
        theirs = run(folder, name, "ref", **job)
        compare(folder, run(folder, name, memory="768MiB", **job), theirs)


def large(folder: Path) -> None:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    config = hf.LlamaConfig(vocab_size=49_152, tie_word_embeddings=True, **sizes)
    source = folder / "llama-1.7B"
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    run(folder, str(source), memory="1.5GiB", shape=[4, 128], updates=1)
    shutil.rmtree(source)


def resume(folder: Path) -> None:
    job = {"shape": [4, 32]}
    theirs = run(folder, GPT2, "ref", memory="768MiB", updates=20, **job)
    first = run(folder, GPT2, memory="768MiB", updates=7, **job)
    second = run(folder, GPT2, memory="1.5GiB", updates=13, resumes="ours", **job)
    compare(folder, second | {"losses": first["losses"] + second["losses"]}, theirs)
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "ours")
    print(f"Tied in transformers: {model.lm_head.weight is model.get_input_embeddings().weight}")


def curve(folder: Path) -> None:
    job = {"shape": [8, 128], "updates": 4}
    run(folder, GPT2, "ref", **job)
    for memory in "768MiB", "1GiB", "1.25GiB", "1.5GiB", "2GiB", "2.5GiB", "4GiB":
        run(folder, GPT2, memory=memory, **job)
    print("Without offload=:")
    run(folder, GPT2, memory="4GiB", offloads=False, **job)


def main() -> None:
    jobs = {job.__name__: job for job in (smol, small, large, resume, curve)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--side", type=json.loads, help="run one side, in this process")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.side:
        result = side(folder=args.folder, **args.side)
        (args.folder / "result.json").write_text(json.dumps(result))
        return
    for name in args.jobs:
        jobs[name](args.folder)
        for out in "ours", "ref":
            shutil.rmtree(args.folder / out, ignore_errors=True)


if __name__ == "__main__":
    main()
