"""The settings that decide one update. This module does not import torch."""

from dataclasses import dataclass

from scrimp.optim._kinds import Kind
from scrimp.optim._schedule import Schedule


@dataclass(frozen=True)
class UpdateSettings:
    """The fields are named as their flags, and every default is filled in."""

    lr: float
    warmup: int
    cooldown: float
    optimizer: Kind
    weight_decay: float
    clip_norm: float
    average: int
    dropout: float
    label_smoothing: float
    seed: int

    def schedule(self, total_updates: int | None) -> Schedule:
        return Schedule(self.lr, self.warmup, self.cooldown, total_updates)
