"""The state of torch's, NumPy's and Python's global generators, for each rank."""

import json
import random

import numpy as np
import torch

from scrimp.memory._devices import Device


def random_state(device: Device) -> str:
    torchs = [state.numpy().tobytes().hex() for state in device.random_state()]
    states = torchs, np.random.get_state(legacy=False), random.getstate()
    return json.dumps(states, default=np.ndarray.tolist)


def set_random_state(device: Device, text: str) -> None:
    """Restore what `random_state` returned. A GPU's generator stays as it is if none was saved."""
    torchs, numpys, (version, words, gaussian) = json.loads(text)
    states = [torch.frombuffer(bytearray.fromhex(each), dtype=torch.uint8) for each in torchs]
    device.set_random_state(states + device.random_state()[len(states) :])
    np.random.set_state(numpys)
    random.setstate((version, tuple(words), gaussian))
