"""The Trainer and Lightning plug-ins beside the stock frameworks, on t5-small with 32 × 128 tokens.

    python bench/plug_ins.py [trainer] [lightning]

Each side trains for three updates, evaluates and saves, in a process of its own. The Trainer then
resumes for one more. The model is downloaded from the Hugging Face hub.
"""

import argparse
import sys
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers as hf

import scrimp

from watching import watch

MEMORY, UPDATES, ROWS = "2.5GiB", 3, 32


def prepared() -> tuple[Any, list[dict[str, torch.Tensor]]]:
    torch.manual_seed(0)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").train()
    rows = torch.randint(1000, 30_000, (UPDATES * ROWS, 128))
    return model, [{"input_ids": row, "labels": row} for row in rows]


def trainer(ours: bool, folder: str) -> None:
    model, data = prepared()
    kind = scrimp.integrations.transformers.Trainer if ours else hf.Trainer
    sizes = {"per_device_train_batch_size": ROWS, "per_device_eval_batch_size": ROWS}
    settings = hf.TrainingArguments(folder, max_steps=UPDATES, use_cpu=True, report_to=[], **sizes)
    run = kind(model, settings, train_dataset=data, **{"memory": MEMORY} if ours else {})
    run.train()
    run.evaluate(data[:ROWS])
    settings.max_steps += 1
    run.train(resume_from_checkpoint=True)


def lightning(ours: bool, folder: str) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch).loss

        def validation_step(self, batch: Any) -> None:
            self.log("loss", self.model(**batch).loss)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), lr=1e-4)

    model, data = prepared()
    callbacks = [scrimp.integrations.lightning.MemoryBudget(MEMORY)] if ours else []
    run = Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, default_root_dir=folder)
    loaders = (torch.utils.data.DataLoader(rows, ROWS) for rows in (data, data[:ROWS]))
    run.fit(Module(model), *loaders)


def main() -> None:
    frameworks = {"trainer": trainer, "lightning": lightning}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("frameworks", nargs="*", default=list(frameworks))
    parser.add_argument("--side", choices=["stock", "ours"], help="run only this, in this process")
    args = parser.parse_args()
    if args.side:
        with TemporaryDirectory() as folder:
            frameworks[args.frameworks[0]](args.side == "ours", folder)
        return
    hf.utils.cached_file("google-t5/t5-small", "model.safetensors")  # the sides run offline
    hf.AutoConfig.from_pretrained("google-t5/t5-small")
    print("| Framework | Budget | Peak MiB | Stock MiB | Time ratio |\n|---|---|---|---|---|")
    for name in args.frameworks:
        ours, stock = (
            watch([sys.executable, __file__, name, "--side", s]) for s in ("ours", "stock")
        )
        peaks = " | ".join(f"{side.peak_bytes / 2**20:,.0f}" for side in (ours, stock))
        print(f"| {name} | {MEMORY} | {peaks} | {ours.seconds / stock.seconds:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
