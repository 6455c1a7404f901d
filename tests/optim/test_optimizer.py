import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import psutil
import pytest
import torch
from torch.testing import assert_close

from scrimp.distributed._group import ALONE
from scrimp.memory._devices import Cuda, get_device
from scrimp.memory._profiles import PROFILES
from scrimp.memory._windows import windows
from scrimp.memory.storage._places import is_in_ram
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.memory.storage._store import Store
from scrimp.optim import _adamw
from scrimp.optim._kinds import Kind, state_bytes
from scrimp.optim._optimizer import Optimizer
from scrimp.optim._rule import FlatParameters

SHAPES = {"tall": (3001, 97), "vector": (50,), "row": (1, 33)}  # more than one window
SIZES = [math.prod(shape) for shape in SHAPES.values()]


def make(kind="adamw", device="cpu", clip_norm=0, **options):
    values = torch.randn(sum(SIZES), generator=torch.Generator().manual_seed(0)).to(device)
    dense = FlatParameters(SHAPES, values, torch.empty_like(values), ALONE)
    optimizer = Optimizer(dense, {}, kind, weight_decay=0.1, clip_norm=clip_norm, **options)
    return optimizer, values, dense.grads


def as_parameters(flat):
    parts = zip(flat.double().split(SIZES), SHAPES.values(), strict=True)
    return [part.view(shape).clone() for part, shape in parts]


def state_of(optimizer):
    return [torch.cat([w.clone() for w in windows(part.local)]) for part in optimizer.saved()]


def assert_equals_torchs(ours, values, grads, make_theirs, clip_norm=0):
    plain = as_parameters(values)
    theirs = make_theirs(plain)
    for step in range(1, 5):
        for weight, grad in zip(plain, as_parameters(grads.normal_(std=step)), strict=True):
            weight.grad = grad
        norm = torch.nn.utils.clip_grad_norm_(plain, clip_norm or math.inf)
        theirs.step()
        assert ours.step(0.01) == pytest.approx(norm.item(), rel=1e-5)
    assert_close(values, torch.cat([weight.flatten() for weight in plain]).float())


def torch_adamw(weights):
    return torch.optim.AdamW(weights, lr=0.01, betas=(0.9, 0.98), weight_decay=0.1)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("clip_norm", [0, 1.0, 1e4])
def test_it_equals_torchs_adamw_after_clipping(device, monkeypatch, fused, clip_norm):
    assert _adamw._fused_adamw is not None
    if not fused:
        monkeypatch.setattr(_adamw, "_fused_adamw", None)
    assert_equals_torchs(*make("adamw", device, clip_norm), torch_adamw, clip_norm)


def test_adafactor_equals_torchs(device):
    def theirs(weights):  # a floor far above any weight turns the relative step off
        return torch.optim.Adafactor(weights, lr=1e-5, eps=(1e-15, 1e3), weight_decay=100)

    assert_equals_torchs(*make("adafactor", device), theirs)


def test_eight_bits_follow_adamw_over_gradients_of_very_different_sizes(device):
    (exact, goal, grads), (rounded, found, its_grads) = (
        make(k, device) for k in ("adamw", "adamw8bit")
    )
    start, sizes = goal.clone(), (2 * torch.randn_like(goal)).exp()
    for _ in range(40):
        its_grads.copy_(grads.normal_(0.3).mul_(sizes))
        exact.step(0.001)
        rounded.step(0.001)
    assert 0 < (found - goal).norm() < 0.1 * (goal - start).norm()


def test_in_eight_bits_a_small_momentum_dies_out_beside_a_large_one():
    optimizer, _, grads = make("adamw8bit")
    for step in range(80):
        grads.fill_(0.003 if step == 0 else 0)[::256] = 1
        optimizer.step(0.001)
    assert state_of(optimizer)[0].view(-1, 256)[:, 1:].max() <= 4  # plain rounding stalls at 19


@pytest.mark.parametrize("kind", ["adamw", "adamw8bit"])
def test_offloaded_state_gives_the_same_bits_and_leaves_no_file(device, scratch, kind):
    offload = Store(get_device(device), ScratchFile(scratch))
    runs = make(kind, device), make(kind, device, offloaded=offload.zeros)
    for _ in range(3):
        runs[1][2].copy_(runs[0][2].normal_())
        for optimizer, _, _ in runs:
            optimizer.step(0.01)
    assert_close(*([values, *state_of(optimizer)] for optimizer, values, _ in runs), rtol=0, atol=0)
    assert not list(scratch.glob("*"))


@pytest.mark.cuda
def test_state_offloaded_in_many_windows_equals_torchs_adamw(monkeypatch):
    monkeypatch.setitem(PROFILES, "cuda", replace(PROFILES["cuda"], window_elements=2**16))
    offload = Store(Cuda(torch.device("cuda", 0)), None)
    assert_equals_torchs(*make(device="cuda", offloaded=offload.zeros), torch_adamw)


@pytest.mark.parametrize(
    ("mounts", "in_ram"),
    [
        ("/ ext4 /dev/a, /x tmpfs none", True),
        ("/ tmpfs none, /x ext4 /dev/a", False),
        ("/ ext4 /dev/a, /x/y/z tmpfs none, /xy tmpfs none", False),
        ("/x ext4 /dev/a, /x ramfs none", True),
        ("/ ext4 /dev/zram0", True),
    ],
)
def test_a_folder_in_ram_is_known_by_its_mount(monkeypatch, mounts, in_ram):
    rows = map(str.split, mounts.split(","))
    table = [SimpleNamespace(mountpoint=at, fstype=kind, device=name) for at, kind, name in rows]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    assert is_in_ram(Path("/x/y")) == in_ram


@pytest.mark.parametrize("kind", get_args(Kind))
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_gradient_changes_nothing(kind, bad):
    optimizer, values, grads = make(kind, clip_norm=1)
    before = values.clone()
    grads.fill_(1)[1] = bad
    assert not math.isfinite(optimizer.step(0.1))
    assert torch.equal(values, before)
    assert optimizer.steps == 0
    assert not any(part.any() for part in state_of(optimizer))


@pytest.mark.parametrize("kind", get_args(Kind))
def test_zero_gradients_are_harmless_and_the_state_has_its_planned_size(kind):
    optimizer, values, grads = make(kind)
    before = values.clone()
    grads.zero_()
    optimizer.step(0.1)
    assert_close(values, 0.99 * before)
    held = sum(part.nbytes for part in state_of(optimizer))
    assert held == sum(state_bytes(kind, SHAPES.values(), ranks=1))
