import sys
import threading
from types import SimpleNamespace

import filelock
import pynvml
import pytest
import torch

import scrimp
from scrimp.distributed._joining import require_own_cards
from scrimp.memory import _allocator, _host
from scrimp.memory._devices import Device, get_device
from scrimp.memory._foreach import foreach_
from tests.support import MIB, run_python, toy_config
from tests.without_linux import turn_off


def test_the_meter_sees_a_new_peak_and_a_lower_one_after_it():
    script = """
import time, torch, scrimp
for mib in (200, 80):
    with scrimp.measure("cpu") as usage:
        held = torch.ones(mib * 2**20, dtype=torch.uint8)
        time.sleep(0.1)
        del held
    print(usage.added_bytes, usage.peak_bytes)
"""
    done = run_python("-c", script)
    first, peak, second, _ = map(int, done.out.split())
    assert (first / MIB, second / MIB) == pytest.approx((200, 80), abs=8)
    assert peak <= done.peak_bytes + MIB  # the system's high-water mark was not reset


def test_the_meters_thread_binds_its_device_and_ends(monkeypatch):
    bound = []
    monkeypatch.setattr(Device, "bind", lambda self: bound.append(threading.current_thread()))
    with scrimp.measure("cpu"):
        pass
    assert [thread.is_alive() for thread in bound] == [False]


def test_training_on_the_cpu_makes_no_cuda_call(tmp_path, monkeypatch):
    for name in ("is_available", "device_count", "current_device", "mem_get_info", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(name))
    assert scrimp.train(toy_config(tmp_path, steps=2)).steps == 2


def test_a_bare_cuda_is_the_ranks_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert get_device("cuda").torch == torch.device("cuda", 3)


def test_a_rank_that_sees_one_card_takes_it_but_two_ranks_cannot_share_one(card, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert get_device("cuda").torch == torch.device("cuda", 0)
    require_own_cards([get_device("cuda").identity(), "GPU-1"])
    with pytest.raises(scrimp.InputError, match="2 ranks have only 1 GPU"):
        require_own_cards([get_device("cuda").identity()] * 2)


@pytest.mark.parametrize("name", ["gpu", "meta", "cuda:63"])
def test_unknown_devices_are_refused(name):
    with pytest.raises(scrimp.InputError, match=name):
        get_device(name)


@pytest.mark.parametrize("missing", [(), ("fcntl", "resource")], ids=["posix", "other"])
def test_a_run_needs_none_of_linuxs_special_calls(tmp_path, monkeypatch, caplog, missing):
    turn_off(monkeypatch)
    monkeypatch.setattr(_allocator, "_glibc", lambda: None)
    monkeypatch.setattr(filelock, "has_fcntl", "fcntl" not in missing)
    for name in missing:
        monkeypatch.setitem(sys.modules, name, None)
    result = scrimp.train(toy_config(tmp_path, steps=2))
    assert result.peak_bytes > 0.9 * _host.resident_bytes()
    assert ("Cannot lock" in caplog.text) == bool(missing)
    assert len(scrimp.Translator.load(result.folder).translate(["a"])) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("nvml", ["ours", "hidden", "missing"])
def test_a_cards_context_comes_from_nvml_or_else_from_its_free_memory(card, monkeypatch, nvml):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    others = 200 * 2**20
    free = card.capacity - card.CONTEXT_BYTES - others
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, card.capacity))
    if nvml == "hidden":
        monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: [])
    elif nvml == "missing":
        monkeypatch.setattr(pynvml, "nvmlInit", missing)
    assert get_device("cuda").held_bytes() == card.CONTEXT_BYTES + others * (nvml != "ours")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("listed", "has_group", "counted_mib"), [(0, False, 1024), (0, True, 1500), (1, False, 1500)]
)
def test_a_large_context_counts_whole_with_nccl_or_when_alone_on_the_card(
    card, monkeypatch, listed, has_group, counted_mib
):
    card.CONTEXT_BYTES = 1500 * MIB
    under_another_id = [SimpleNamespace(pid=-1, usedGpuMemory=None)] * listed
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: under_another_id)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: has_group)
    assert get_device("cuda").held_bytes() == counted_mib * MIB


@pytest.mark.cuda
def test_the_allocators_limit_follows_a_context_that_grows_during_a_run(card, tmp_path):
    def load_kernels(event):
        if event["event"] == "update":
            limits.append(card.fraction * card.capacity + card.CONTEXT_BYTES)
        if len(limits) in (0, 2):
            card.CONTEXT_BYTES += 20 * MIB

    limits = []
    config = toy_config(tmp_path, device="cuda", memory="1GiB", steps=4, valid=())
    scrimp.train(config, on_event=load_kernels)
    assert [limits[0], limits[3]] == pytest.approx([1024 * MIB] * 2)
    assert card.fraction == 1


@pytest.mark.parametrize("name", ["add_", "copy_", "mul_"])
def test_foreach_gives_the_same_without_torchs_private_functions(monkeypatch, name):
    targets, operands = (
        [list(torch.arange(6.0).split([2, 4])) for _ in range(2)],
        [torch.ones(n) * 3 for n in (2, 4)],
    )
    foreach_(name, targets[0], operands)
    monkeypatch.delattr(torch, f"_foreach_{name}")
    foreach_(name, targets[1], operands)
    assert torch.equal(*map(torch.cat, targets))
    assert not torch.equal(torch.cat(targets[0]), torch.arange(6.0))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_evicted_code_still_counts_in_a_plan_but_a_closed_file_does_not(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(64 * MIB))
    script = """
import ctypes, mmap, sys
from scrimp.memory._devices import get_device
cpu, libc = get_device("cpu"), ctypes.CDLL(None)
with open(sys.argv[1]) as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
    mapped.find(b"x")
    cpu.held_bytes()
print(cpu.resident_bytes(), cpu.held_bytes())
for line in open("/proc/self/maps").readlines():
    if " r-xp " in line and "libtorch" in line:
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
print(cpu.resident_bytes(), cpu.held_bytes())
"""
    printed = run_python("-c", script, str(tmp_path / "weights")).out
    resident, held, resident_after, held_after = map(int, printed.split())
    assert held - resident < 2 * MIB
    assert resident_after < resident - 16 * MIB
    assert held_after > held - 4 * MIB
