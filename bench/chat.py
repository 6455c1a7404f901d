"""Fine-tuning a chat model beside TRL's `SFTTrainer`, on the same batches of uneven conversations.

    python bench/chat.py MULTI30K_FOLDER [--updates 4] [--memory 8GiB 1GiB]

TRL must be installed. It trains in fp32 with no checkpointing. Each side runs in a process of its
own, and its first update is not timed. Use an idle machine.
"""

import argparse
import gzip
import json
import random
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from scrimp.data._shuffling import shuffled
from scrimp.utils._keys import Stream

from watching import watch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = 8  # in an update
RATE = 5e-5
SEED = 1


def conversations(data: Path, count: int) -> list[list[dict[str, str]]]:
    """Most have a turn or two, and a few have many, as in real chat data."""
    sides = [gzip.decompress((data / f"train.{x}.gz").read_bytes()).decode() for x in ("en", "fr")]
    pairs = list(zip(*map(str.splitlines, sides), strict=True))
    rng = random.Random(0)
    found = []
    for _ in range(count):
        turns = min(10, max(1, round(rng.lognormvariate(0.7, 0.7))))
        messages = []
        for english, french in rng.sample(pairs, turns):
            messages.append({"role": "user", "content": f"In French, please: {english}"})
            messages.append({"role": "assistant", "content": french})
        found.append(messages)
    return found


def masked(tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """SmolLM2's template has no marks for TRL to find the answers by."""

    def ids(turns: list[dict[str, str]], **options: bool) -> list[int]:
        return tokenizer.apply_chat_template(turns, **options)["input_ids"]

    mask: list[int] = []
    for place in range(1, len(messages), 2):
        mask += [0] * (len(ids(messages[:place], add_generation_prompt=True)) - len(mask))
        mask += [1] * (len(ids(messages[: place + 1])) - 1 - len(mask))  # but for a line end
    tokens = ids(messages)[: len(mask)]
    labels = [token if is_answer else -100 for token, is_answer in zip(tokens, mask, strict=True)]
    return {"input_ids": tokens, "labels": labels}


def trl_side(folder: Path) -> None:
    import datasets
    import pyarrow
    import torch
    import transformers as hf
    import trl

    rows = [json.loads(line)["messages"] for line in (folder / "chat.jsonl").open()]
    order = shuffled(range(len(rows)), len(rows), SEED, 0, Stream.EXAMPLE_ORDER)
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    ends = []

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    settings = trl.SFTConfig(
        str(folder / "trl"),
        per_device_train_batch_size=EXAMPLES,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        adam_beta2=0.98,
        weight_decay=0.01,
        dataset_kwargs={"skip_prepare_dataset": True},
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    table = pyarrow.Table.from_pylist([masked(tokenizer, rows[index]) for index in order])
    data = datasets.Dataset(table, fingerprint="chat")
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()]
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    seconds = sum(later - earlier for earlier, later in pairwise(ends))
    (folder / "trl.json").write_text(json.dumps({"seconds": seconds, "losses": losses}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--memory", nargs="+", default=["8GiB", "1GiB"])
    parser.add_argument("--trl-side", action="store_true", help="run only that, in the folder")
    args = parser.parse_args()
    if args.trl_side:
        trl_side(args.data)
        return

    with TemporaryDirectory(dir=".") as name:
        folder = Path(name).absolute()
        rows = conversations(args.data, EXAMPLES * args.updates)
        text = "".join(json.dumps({"messages": row}) + "\n" for row in rows)
        (folder / "chat.jsonl").write_text(text)
        peak = watch([sys.executable, __file__, folder, "--trl-side"]).peak_bytes / 2**20
        theirs = json.loads((folder / "trl.json").read_text())
        print(f"TRL: {peak:,.0f} MiB, {theirs['seconds']:.1f} s, losses {theirs['losses']}")
        for memory in args.memory:
            flags = {"init": MODEL, "train": folder / "chat.jsonl", "out": folder / memory}
            flags |= {"memory": memory, "epochs": 1, "holdout": 0, "device": "cpu"}
            flags |= {"lr": RATE, "warmup": 0, "cooldown": 0, "seed": SEED}
            words = [f"--{flag}={value}" for flag, value in flags.items()]
            peak = watch([sys.executable, "-m", "scrimp", "train", *words]).peak_bytes / 2**20
            updates = list(map(json.loads, (folder / memory / "log.jsonl").open()))
            seconds = sum(update["seconds"] for update in updates[1:])
            rate = sum(update["target_tokens"] for update in updates[1:]) / seconds
            print(
                f"scrimp in {memory}: {peak:,.0f} MiB, {rate:.1f} answer tokens a second, "
                f"{theirs['seconds'] / seconds:.2f}× TRL's, losses {[u['loss'] for u in updates]}"
            )


if __name__ == "__main__":
    main()
