"""Run a toolkit so that it prints `update N` after each update of N real target tokens.

    python metered.py TOOLKIT UPDATES ARGUMENTS...

Their own meters count different things, padding among them. This runs in the toolkit's environment.
"""

import os
import runpy
import sys
from collections.abc import Callable
from typing import Any


def meter(owner: type, method: str, tokens: Callable[..., Any], updates: int) -> None:
    """Count the tokens that pass through a method, and leave after so many optimizer steps."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    original, counts = getattr(owner, method), [0]

    def counting(self: object, *args: Any, **options: Any) -> Any:
        counts[-1] += int(tokens(*args, **options))
        return original(self, *args, **options)

    def stepped(*_: object) -> None:
        print(f"update {counts[-1]}", flush=True)
        if len(counts) == updates:
            os._exit(0)  # before its validation and its save, which could only raise its peak
        counts.append(0)

    setattr(owner, method, counting)
    register_optimizer_step_post_hook(stepped)


def sockeye(updates: int) -> None:
    from sockeye.training import EarlyStoppingTrainer

    meter(EarlyStoppingTrainer, "_step", lambda batch: batch.target_length.sum(), updates)
    runpy.run_module("sockeye.train", run_name="__main__")


def joeynmt(updates: int) -> None:
    from joeynmt.training import TrainManager

    meter(TrainManager, "_train_step", lambda batch: batch.ntokens, updates)
    runpy.run_module("joeynmt", run_name="__main__")


def eole(updates: int) -> None:
    from eole.bin.main import main
    from eole.trainer import BatchProcessor

    def tokens(batch: dict[str, Any], *_: object) -> Any:
        return (batch["tgtlen"] - 1).sum()  # without the begin token

    meter(BatchProcessor, "process_batch", tokens, updates)
    main()


def scrimp(updates: int) -> None:
    """Unlike the others, it goes on to the end of the run."""
    from scrimp import train
    from scrimp.settings._config_file import config_from

    def tell(event: dict[str, Any]) -> None:
        if event["event"] == "update":
            print(f"update {event['target_tokens']}", flush=True)

    settings = dict(word.split("=", 1) for word in sys.argv[3:])
    train(config_from(None, {"train": sys.argv[1:3], "steps": updates, **settings}), on_event=tell)


if __name__ == "__main__":
    del sys.path[0]  # or the modules beside this one could hide a toolkit's
    toolkit, count = sys.argv.pop(1), int(sys.argv.pop(1))
    {"sockeye": sockeye, "joeynmt": joeynmt, "eole": eole, "scrimp": scrimp}[toolkit](count)
