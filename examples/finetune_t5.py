"""Fine-tune t5-small to translate, in 1.75 GiB for the whole process.

    pip install '.[hf]'
    python examples/finetune_t5.py train.en train.de --task "English to German" --out t5-en-de

The two files are UTF-8, and line n of one translates line n of the other.
"""

import argparse
import random
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import scrimp


def lines_of(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", newline="\n") as file:
        return [line.strip() for line in file]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    defaults = {"model": "google-t5/t5-small", "task": "English to German", "memory": "1.75GiB"}
    for name, default in (defaults | {"steps": 200, "batch": 32, "lr": 3e-4}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    sources, targets = lines_of(args.source), lines_of(args.target)
    if len(sources) != len(targets):
        parser.error(f"{args.source} has {len(sources)} lines, and {args.target} {len(targets)}")
    pairs = [(f"translate {args.task}: {a}", b) for a, b in zip(sources, targets, strict=True)]

    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)

    step = scrimp.TrainStep(model, optimizer, memory=args.memory, clip_norm=1.0)
    for number in range(1, args.steps + 1):
        inputs, outputs = map(list, zip(*random.choices(pairs, k=args.batch), strict=True))
        cutting = {"padding": True, "truncation": True, "max_length": 128}
        batch = tokenizer(inputs, text_target=outputs, return_tensors="pt", **cutting)
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        print(f"update {number}  loss {step(batch):.3f}  {step.plan}", flush=True)
        scheduler.step()

    optimizer.zero_grad()  # saving and generating are outside the step, so make room for them
    model.eval().save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    found = model.generate(**tokenizer(pairs[0][0], return_tensors="pt"), max_new_tokens=128)
    print(pairs[0][0], tokenizer.decode(found[0], skip_special_tokens=True), sep="\n")


if __name__ == "__main__":
    main()
