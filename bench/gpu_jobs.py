"""One side of one of gpu.py's jobs, in this process: python gpu_jobs.py JOB BUDGET|plain FOLDER

It prints one JSON object. With SMALL=1 in the environment, every job is a miniature.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import scrimp
from scrimp import TrainConfig
from scrimp.settings._config import USUAL, given_or_usual

from peers.plain_transformer import PAD, Plain

SMALL = bool(os.environ.get("SMALL"))
WARM_UP, UPDATES = (1, 3) if SMALL else (5, 25)
BASE = TrainConfig(preset="base", vocab_size=32_000, tokens="word", max_len=64)
LARGE = replace(BASE, n_enc_layers=4, n_dec_layers=4, share_enc=3, share_dec=3, vocab_size=60_000)
LARGE = replace(LARGE, share_encdec_emb=False, share_decpro_emb=False, max_len=175)
LARGE = replace(LARGE, batch_sentences=32)
# Each job's settings, and the lengths of its sentences.
TRANSLATION = {
    "base": (replace(BASE, batch_tokens=2048), range(10, 50)),
    "base-25k": (replace(BASE, batch_tokens=25_000), range(10, 50)),
    "129m": (replace(LARGE, para_directions="en-fr,fr-en"), range(175, 176)),
    "129m-mono": (replace(LARGE, lambda_xe_otfd=1, word_swap=0), range(175, 176)),
}
Timings = list[tuple[int, float]]  # each update's target tokens and seconds


def settings(job: str) -> tuple[TrainConfig, range]:
    config, lengths = TRANSLATION[job]
    if SMALL:
        tokens = config.batch_tokens and config.batch_tokens // 25
        config = replace(config, dim=32, ffn=64, vocab_size=200, batch_tokens=tokens)
    usual = {name: given_or_usual(config, name) for name in USUAL if name != "preset"}
    return replace(config, **usual), range(5, 9) if SMALL else lengths


def ours(job: str, memory: str, folder: Path) -> Timings:
    config, lengths = settings(job)
    rng, letters = random.Random(0), [chr(0xAC00 + n) for n in range(250)]
    words = [first + second for first in letters for second in letters][: config.vocab_size]
    sizes = rng.choices(lengths, k=30 * len(words) // lengths[0])
    files = [folder / "text.en", folder / "text.fr"]
    for file in files:
        lines = (" ".join(rng.choices(words, k=size)) + "\n" for size in sizes)
        file.write_text("".join(lines), encoding="utf-8")
    is_mono, events = job.endswith("mono"), []
    config = replace(config, **{"mono" if is_mono else "train": files}, out=folder / "run")
    steps = WARM_UP + 2 if is_mono else UPDATES
    scrimp.train(replace(config, memory=memory, device="cuda", steps=steps), on_event=events.append)
    return [(e["target_tokens"], e["seconds"]) for e in events if e["event"] == "update"]


def plain(job: str) -> Timings:
    """The same model from `nn.Transformer`, on batches of one length, which need no padding."""
    config, lengths = settings(job)
    models = nn.ModuleList([Plain(config, trimmed=False)])
    if config.para_directions:  # the other direction has two layers of its own
        first, second = models[0], Plain(config, trimmed=False)
        for name in ("table", "source_table", "output_table"):
            setattr(second, name, getattr(first, name))
        for index in range(3):
            second.body.encoder.layers[index + 1] = first.body.encoder.layers[index + 1]
            second.body.decoder.layers[index] = first.body.decoder.layers[index]
        models.append(second)
    optimizer = torch.optim.AdamW(models.cuda().parameters(), lr=1e-4, fused=True)

    def update() -> int:
        length = random.choice(lengths) + 1
        shape = 2, config.batch_sentences or config.batch_tokens // length, length
        optimizer.zero_grad()
        for model in models:
            source, target = torch.randint(PAD + 1, config.vocab_size, shape).cuda()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(source, target, config.label_smoothing)
            loss.backward()
        nn.utils.clip_grad_norm_(models.parameters(), 1.0)
        optimizer.step()
        return len(models) * target.numel()

    return list(timed(update))


def language_model(memory: str) -> Timings:
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2} if SMALL else {}
    model = GPT2LMHeadModel(GPT2Config(**shape)).cuda().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = torch.randint(50_000, (4, 16) if SMALL else (16, 512), device="cuda")
    step = None if memory == "plain" else scrimp.TrainStep(model, optimizer, memory, clip_norm=1.0)

    def update() -> int:
        with torch.autocast("cuda", torch.bfloat16):
            if step:
                step({"input_ids": ids, "labels": ids})
                return ids.numel()
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return ids.numel()

    return list(timed(update))


def timed(update: Callable[[], int]) -> Iterator[tuple[int, float]]:
    for _ in range(UPDATES):
        started, tokens = time.perf_counter(), update()
        torch.cuda.synchronize()
        yield tokens, time.perf_counter() - started


def measure(job: str, memory: str, folder: Path) -> dict[str, Any]:
    random.seed(0)
    try:
        if job not in TRANSLATION:
            timings = language_model(memory)
        else:
            timings = plain(job) if memory == "plain" else ours(job, memory, folder)
    except scrimp.BudgetTooSmall as refusal:
        return {"minimum": refusal.minimum_bytes}
    tokens, seconds = map(sum, zip(*timings[WARM_UP:], strict=True))
    # The driver's figure for the whole card, with torch's own share at its highest.
    free, total = torch.cuda.mem_get_info()
    peak = total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()
    return {"rate": tokens / seconds, "peak": peak, "card": torch.cuda.get_device_name()}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], Path(sys.argv[3]))))
