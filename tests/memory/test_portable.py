"""Linux's calls are hints: offloading gives the same weights without them."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import scrimp
from scrimp.backends.native import _planning
from scrimp.memory.storage import _file_access
from scrimp.memory.storage._scratch_file import ScratchFile
from tests.support import toy_config
from tests.train_step.placements import adamw, offload_as, values_of
from tests.train_step.plain import Tagger, tagged, tagging_loss
from tests.without_linux import turn_off

SYSTEMS = ["posix", "other"]


def become(system, patch):
    turn_off(patch)
    if system == "other":
        patch.setattr(_file_access, "is_posix", lambda: False)


@pytest.mark.parametrize("system", SYSTEMS)
def test_train_step_offloads_saves_and_loads(monkeypatch, tmp_path, scratch, system):
    def step_of(model):
        optimizer = adamw(model.parameters())
        return scrimp.TrainStep(model, optimizer, "90%", tagging_loss, 1.0, offload=scratch)

    def trained():
        torch.manual_seed(0)
        first = step_of(Tagger())
        for _ in range(2):
            first(tagged())
        first.save(tmp_path / "saved")
        model = Tagger()
        second = step_of(model)
        second.load(tmp_path / "saved")
        for _ in range(2):
            second(tagged())
        assert set(second.plan.offloaded) == {"weights", "gradients", "optimizer", "activations"}
        assert second.plan.written_bytes
        return values_of(model)

    offload_as(monkeypatch, chunks=2)
    expected = trained()
    become(system, monkeypatch)
    assert_close(trained(), expected, rtol=0, atol=0)
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_run_offloads_its_optimizer_state_and_resumes(monkeypatch, scratch, system):
    def offloading(*args, real=_planning.plan_training, **options):
        return replace(real(*args, **options), offloads=True)

    def write(file, offset, source, real=ScratchFile.write):
        written.append(len(source))
        real(file, offset, source)

    def trained(name):
        for steps in 3, 6:
            config = toy_config(scratch, out=scratch / name, steps=steps, valid=(), average=3)
            scrimp.train(config)
        return load_file(scratch / name / "model.safetensors")

    scratch.mkdir()
    written = []
    monkeypatch.setattr(ScratchFile, "write", write)
    expected = trained("in-memory")
    assert not written
    monkeypatch.setattr(_planning, "plan_training", offloading)
    become(system, monkeypatch)
    assert_close(trained("offloaded"), expected, rtol=0, atol=0)
    assert written
