"""Interrupting a run, and comparing how two runs ended."""

import pytest
from safetensors.torch import load_file

import scrimp
from tests.support import last_checkpoint, losses


class Killed(BaseException):
    pass


def train_until(config, step, kind="update"):
    def on_event(event):
        if (event["event"], event["step"]) == (kind, step):
            raise Killed

    with pytest.raises(Killed):
        scrimp.train(config, on_event=on_event)


def outcome(run):
    state = {name: t.numpy().tobytes() for name, t in load_file(last_checkpoint(run)).items()}
    return losses(run), losses(run, "validation"), (run / "model.safetensors").read_bytes(), state
