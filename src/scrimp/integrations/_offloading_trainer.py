"""The places where `transformers.Trainer` would take memory of its own: for an offloaded model, and
to save or load any.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from scrimp.errors import InputError
from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store
from scrimp.train_step import (
    BatchRunner,
    Folder,
    GradientAccumulator,
    Integrity,
    WeightsFile,
    check_optimizer_state,
    copying_in_slices,
    load_optimizer_state,
    make_room_to_load,
    make_room_to_save,
    move_resident,
    read_state,
    write_state,
)
from scrimp.utils._patching import replaced

_CLIP_EPSILON = 1e-6  # as in torch's own `clip_grad_norm_`


class OffloadingTrainer(transformers.Trainer):
    """The stock trainer, whose checkpoints are written and read inside the budget.

    All the overrides of the trainer's private methods are here.
    """

    def __init__(self, *args: Any, offload: Folder | None, **kwargs: Any) -> None:
        self._offload = offload
        self._patches = ExitStack()
        self._integrity = Integrity()
        next_save = super()._save.__func__  # type: ignore[attr-defined]
        if offload is not None and next_save is not transformers.Trainer._save:
            raise InputError(
                f"{next_save.__qualname__.partition('.')[0]} saves its model in a way of its own, "
                "which would bring all of it into memory. Leave out offload=."
            )
        super().__init__(*args, **kwargs)
        if self._streams():
            self.accelerator.device_placement = False

    def _runner(self) -> BatchRunner:
        """Return a runner that shares the trainer's budget, and with it the offloaded tensors."""
        raise NotImplementedError

    def _own_optimizer(self) -> Optimizer:
        found: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        return found  # type: ignore[no-any-return]

    def _follow(self, accumulate: GradientAccumulator) -> None:
        """Make clipping and the optimizer's step cover offloaded and half-precision weights."""

        def clip(_: object, largest: float) -> Tensor:
            norm = accumulate.norm()
            if largest < math.inf:
                accumulate.scale((largest / (norm + _CLIP_EPSILON)).clamp(max=1))
            return norm

        self._patches.close()
        if self._offload is not None:
            self._patches.enter_context(replaced(self.accelerator, "clip_grad_norm_", clip))
        self._patches.enter_context(self._integrity.guarding(self._own_optimizer()))
        self._patches.enter_context(accumulate.stepping())

    def _streams(self) -> bool:
        return self._offload is not None and self.args.world_size == 1

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if self._streams():
            move_resident(model, device)
        else:
            super()._move_model_to_device(model, device)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        self._integrity.require_whole()
        if self._offload is None or not self.args.should_save:
            with self._saving_without_copies():
                return super()._save(output_dir, state_dict)
        folder = Path(output_dir or self.args.output_dir or "")
        runner = self._runner()
        make_room_to_save(folder, runner)
        with replaced(self.model, "save_pretrained", lambda *_, **__: None):
            super()._save(output_dir, {})  # the tokenizer and the arguments
        return WeightsFile(runner.module, folder, runner.store).write({})

    def _saving_without_copies(self) -> AbstractContextManager[object]:
        """To give a mixture's experts their original names, transformers copies them all."""
        model: Any = self.model
        budget = self._runner().budget
        weights = sum(weight.nbytes for weight in model.parameters())
        has_room = budget.device.held_bytes() + weights <= budget.ceiling
        if has_room or not isinstance(model, transformers.PreTrainedModel):
            return nullcontext()
        save = partial(model.save_pretrained, save_original_format=False)
        return replaced(model, "save_pretrained", save)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._offload is None or not self.args.should_save:
            return super()._save_optimizer_and_scheduler(output_dir)
        scheduler: Any = self.lr_scheduler
        torch.save(scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        state = self._own_optimizer().state_dict()
        return write_state(Path(output_dir, OPTIMIZER_NAME), state, self._runner().store)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *others: Any) -> None:
        if self._offload is None:
            with self._loading_weights():
                return super()._load_from_checkpoint(resume_from_checkpoint, *others)
        return self._load_weights(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        if self._offload is None:
            with self._loading_weights():
                return super()._load_best_model()
        return self._load_weights(Path(self.state.best_model_checkpoint or ""))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        path = Path(checkpoint or "", OPTIMIZER_NAME)
        if checkpoint is None or not path.is_file():
            return super()._load_optimizer_and_scheduler(checkpoint)
        optimizer = self._own_optimizer()
        runner = self._runner()
        saved = read_state(path)
        check_optimizer_state(saved, optimizer, runner, path)
        with self._integrity.changing():
            make_room_to_load(runner, optimizer, saved)
            load_optimizer_state(saved, optimizer, runner)
        scheduler: Any = self.lr_scheduler
        scheduler.load_state_dict(torch.load(path.with_name(SCHEDULER_NAME), weights_only=True))
        return None

    @contextmanager
    def _loading_weights(self) -> Iterator[None]:
        """The stock trainer maps a checkpoint, and all of it would then be resident."""
        with copying_in_slices(Store(get_device("cpu"), None)):
            yield
        self._integrity = Integrity()

    def _load_weights(self, folder: Path) -> None:
        runner = self._runner()
        WeightsFile(runner.module, folder, runner.store).verify()
        with self._integrity.changing():
            make_room_to_load(runner)
            WeightsFile(runner.module, folder, runner.store).read()
