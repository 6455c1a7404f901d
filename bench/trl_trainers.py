"""scrimp's TRL trainers beside the stock ones, on SmolLM2-135M, each in its own process.

    python bench/trl_trainers.py MULTI30K_FOLDER [sft] [dpo] [sft-packed] [dpo-lora] [--updates 10]

Both sides train in fp32, on batches of 4 translations, and then save. A peak covers the whole
process. Run it in a folder on a disk with 5 GiB free.
"""

import argparse
import gzip
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from watching import watch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGETS = {"sft": "1GiB", "dpo": "1.25GiB", "sft-packed": "1GiB", "dpo-lora": "1.25GiB"}
WITH_LORA = "sft-packed", "dpo-lora"
LORA_RATE = 1e-4  # at DPO's default, the margins are so small that rounding picks the winners
ROWS = 4
PACK = 128  # tokens
EXAMPLES = 256


def examples(data: Path, *, are_preferences: bool) -> list[dict[str, str]]:
    """The rejected answer is another sentence's translation."""

    def lines(language: str) -> list[str]:
        with gzip.open(data / f"train.{language}.gz", "rt", encoding="utf-8") as file:
            return [next(file).strip() for _ in range(EXAMPLES)]

    french = [f" {line}" for line in lines("fr")]
    prompts = [f"{line} In French:" for line in lines("en")]
    if are_preferences:
        columns = {"prompt": prompts, "chosen": french, "rejected": french[1:] + french[:1]}
    else:
        columns = {"prompt": prompts, "completion": french}
    return [{name: column[row] for name, column in columns.items()} for row in range(EXAMPLES)]


def side(data: Path, job: str, updates: int, out: Path) -> None:
    import datasets
    import trl

    from scrimp.integrations import trl as ours

    is_dpo = job.startswith("dpo")
    settings: dict[str, Any] = {"max_steps": updates, "per_device_train_batch_size": ROWS}
    if job in WITH_LORA:
        settings["learning_rate"] = LORA_RATE
    if job == "sft-packed":
        settings |= {"packing": True, "max_length": PACK, "per_device_train_batch_size": 1}
    config = (trl.DPOConfig if is_dpo else trl.SFTConfig)(
        str(out),
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    options: dict[str, Any] = {}
    if job in WITH_LORA:
        import peft
        import torch

        torch.manual_seed(0)
        options["peft_config"] = peft.LoraConfig(r=16, task_type="CAUSAL_LM")
    module: Any = trl
    if out.name == "scrimp":
        module = ours
        options |= {"memory": BUDGETS[job], "offload": out.parent / "scratch"}
    rows = datasets.Dataset.from_list(examples(data, are_preferences=is_dpo))
    kind = module.DPOTrainer if is_dpo else module.SFTTrainer
    trainer = kind(MODEL, args=config, train_dataset=rows, **options)
    trainer.train()
    trainer.save_model()
    (out / "log.json").write_text(json.dumps(trainer.state.log_history))


def largest_difference(ours: list[Any], theirs: list[Any]) -> tuple[float, str]:
    """Compare all that each update logged. A value over 1 is compared in proportion."""
    return max(
        (abs(own[name] - value) / max(1, abs(value)), name)
        for own, stock in zip(ours[:-1], theirs[:-1], strict=True)
        for name, value in stock.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(BUDGETS))
    parser.add_argument("--updates", type=int, default=10)
    parser.add_argument("--side", type=Path, help="run one side in this process, and save it there")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if args.side:
        side(args.data, args.jobs[0], args.updates, args.side)
        return

    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    for job in args.jobs:
        logs = []
        with TemporaryDirectory(dir=".") as name:
            for who in "scrimp", "stock":
                flags = [f"--updates={args.updates}", f"--side={Path(name, who)}"]
                peak = watch([sys.executable, __file__, args.data, job, *flags]).peak_bytes
                logs.append(json.loads(Path(name, who, "log.json").read_text()))
                seconds = logs[-1][-1]["train_runtime"]
                print(f"{job}, {who}: {peak >> 20:,} MiB, {seconds:.0f} s", flush=True)
        print("The largest difference is {:.1e}, in {}.".format(*largest_difference(*logs)))


if __name__ == "__main__":
    main()
