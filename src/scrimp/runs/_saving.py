"""Writing a run's checkpoints and its best weights, and reading them back."""

import logging
from dataclasses import asdict
from typing import Any

from scrimp.checkpoint._saving import load, save
from scrimp.errors import InputError
from scrimp.runs._folder import FOREIGN_FILE, RunFolder
from scrimp.runs._progress import Progress
from scrimp.runs._protocols import Learner

_log = logging.getLogger("scrimp")


class Saver:
    """Moves one learner's tensors to and from its run folder. `metadata` goes with the model."""

    def __init__(self, learner: Learner[Any], folder: RunFolder, metadata: dict[str, Any]) -> None:
        self._learner = learner
        self._ranks = learner.ranks
        self._folder = folder
        self._metadata = metadata

    def save_checkpoint(self, progress: Progress) -> None:
        path = self._folder.checkpoint(progress.step)
        save(path, self._learner.state(), {"progress": asdict(progress)}, self._ranks)
        if self._ranks.is_rank_zero:
            self._folder.drop_checkpoints_before(path)

    def load_checkpoint(self, progress: Progress) -> None:
        # Only rank 0 reads, so only it needs to know the file.
        path = self._folder.last_checkpoint or self._folder.path
        load(path, self._learner.state(), self._ranks, FOREIGN_FILE)
        self._learner.after_load(progress.optimizer_steps)

    def publish(self, progress: Progress) -> None:
        """Save these weights as the run's model, unless earlier ones validated better."""
        if progress.best is None or progress.best["step"] == progress.step:
            self._save_model(progress.step, progress)

    def recover_best(self, step: int, progress: Progress, limit: str | None) -> bool:
        """Make sure that the model file has the weights of `step`. Return False if they are lost.

        Raise `InputError` if they are lost and the run has reached `limit`, so none would follow.
        """
        folder = self._folder
        ranks = self._ranks
        if ranks.broadcast(ranks.is_rank_zero and folder.has_model_of(progress)):
            return True
        left = ranks.broadcast(ranks.is_rank_zero and sorted(folder.whole_checkpoints()))
        lost = f"{folder.model}, the best weights, from update {step}, is missing or damaged"
        if step in left:
            load(folder.checkpoint(step), self._learner.state(), ranks, FOREIGN_FILE)
            self._save_model(step, progress)
            outcome = "It is restored from that update's checkpoint."
        elif limit:
            raise InputError(
                f"{lost}, and no checkpoint has them. What is left is in {folder.checkpoints}: "
                f"update {' and '.join(map(str, left))}. Restore the file from a backup, or raise "
                f"--{limit} to train on from there and keep the best of what follows."
            )
        else:
            outcome = "No checkpoint has them, so the run keeps the best from here on."
        if ranks.is_rank_zero:
            _log.warning(f"{lost}. {outcome}")
        return step in left

    def _save_model(self, step: int, progress: Progress) -> None:
        metadata = {"step": step, **self._metadata, "made_with": progress.made_with}
        with self._learner.ema_weights():
            save(self._folder.model, self._learner.weights(), metadata, self._ranks)
