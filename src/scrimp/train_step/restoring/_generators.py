"""Saving and restoring random generators: torch's, NumPy's and Python's, global or not."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from scrimp.memory._devices import Device

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Generators:
    """The global generators, and those among `values`."""

    def __init__(self, values: Iterable[object], device: Device) -> None:
        own = filter(_has_state, values)
        self._generators: list[Any] = [random, np.random, *own]
        self._device = device

    def state(self) -> list[Any]:
        return [self._device.random_state(), self.own_state()]

    def restore(self, state: list[Any], *, only_torchs: bool = False) -> None:
        torchs, own = state
        self._device.set_random_state(torchs)
        if not only_torchs:
            self.restore_own(own)

    def own_state(self) -> list[Any]:
        """Return the state of all but torch's global generators."""
        return list(map(_state_of, self._generators))

    def restore_own(self, state: list[Any]) -> None:
        for generator, saved in zip(self._generators, state, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = saved
            elif hasattr(generator, "setstate"):
                generator.setstate(saved)
            else:
                generator.set_state(saved)


def same_state(first: Any, second: Any) -> bool:
    """Compare two results of `Generators.state`."""
    if isinstance(first, dict):
        return all(same_state(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple):
        return all(map(same_state, first, second))
    return bool(np.array_equal(first, second))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state()


def _has_state(value: object) -> bool:
    """Return whether this is a generator that can be rewound. The system's cannot."""
    return isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)
