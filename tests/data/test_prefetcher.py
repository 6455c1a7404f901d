import threading
import time
from collections import OrderedDict, UserDict, namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import scrimp
from scrimp.memory import _devices
from scrimp.utils._pytree import batch_bytes, map_tensors
from tests.support import run_python

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Example:
    ids: object
    name: str = "x"


def loaders():
    return [thread for thread in threading.enumerate() if thread.name == "scrimp-prefetcher"]


def test_nested_batches_keep_their_types():
    def build(t):
        packed = pack_sequence([t]) if t.dim() else t
        return OrderedDict(a=[t, (t, None)], b=Pair(t, 7), c=UserDict(d=Example(t)), e={}), packed

    original = build(torch.ones(1))
    (nested, packed), (expected, _) = map_tensors(original, torch.neg), build(-torch.ones(1))
    assert repr(nested) == repr(expected)
    assert (packed.data.item(), packed.batch_sizes.item()) == (-1, 1)
    assert original[0]["c"]["d"].ids == 1
    assert 4 * 5 + 8 <= batch_bytes(original) < 200


def test_batches_arrive_in_order_on_the_device(device):
    source = ({"x": torch.full((1000,), n)} for n in range(50))
    found = [batch["x"] for batch in scrimp.Prefetcher(source, device, "20KiB")]
    assert [(x.device.type, int(x.sum())) for x in found] == [
        (device.type, 1000 * n) for n in range(50)
    ]
    assert not loaders()


@pytest.mark.parametrize(("memory", "ahead"), [(10_500, 10), (999, 0)])
def test_it_runs_ahead_as_far_as_its_bytes_allow(memory, ahead):
    made = []
    source = (made.append(n) or torch.empty(1000, dtype=torch.uint8) for n in count())
    with scrimp.Prefetcher(source, memory=memory) as batches:
        for taken in range(1, 4):
            next(batches)
            deadline = time.monotonic() + 20
            while len(made) < taken + ahead and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(0.02)
            assert len(made) == taken + ahead
    assert not loaders()


def test_an_exception_is_raised_after_the_earlier_batches():
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(scrimp.Prefetcher(n + 0 // (7 - n) for n in count()))
    assert found == list(range(7))
    assert not loaders()


def test_a_consumer_that_breaks_early_leaves_no_thread():
    for item in scrimp.Prefetcher(count()):
        if item == 3:
            break
    assert not loaders()


def test_no_thread_of_rank_1_touches_gpu_0(monkeypatch):
    """Use a fake CUDA driver in which each thread starts on GPU 0, as real threads do."""
    local, touched = threading.local(), []

    def touch(what, where=None):
        card = getattr(local, "card", 0) if where is None else torch.device(where).index
        touched.append((what, card))

    def stream(where=None):
        touch("stream", where)
        return SimpleNamespace(synchronize=lambda: touch("synchronize", where))

    class Fake(torch.Tensor):
        def pin_memory(self):
            touch("pin")
            return self

        def to(self, where, non_blocking):
            touch("copy", where)
            return self

        def record_stream(self, stream):
            touch("adopt", "cuda:1")

    def source():
        touch("source")
        yield torch.ones(1).as_subclass(Fake)

    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(_devices, "_device", _devices.Cuda)
    for name, fake in {
        "device_count": lambda: 2,
        "set_device": lambda where: setattr(local, "card", where.index),
        "Stream": stream,
        "current_stream": stream,
        "stream": nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    assert len(list(scrimp.Prefetcher(source(), "cuda"))) == 1
    kinds = "source", "stream", "pin", "copy", "synchronize", "adopt"
    assert set(touched) == {(kind, 1) for kind in kinds}


@pytest.mark.cuda
@pytest.mark.hardware(cards=2)
def test_no_context_opens_on_a_real_gpu_0(tmp_path):
    script = """
import os, pathlib, sys, torch, scrimp
from tests.support import toy_config
os.environ["LOCAL_RANK"] = "1"
list(scrimp.Prefetcher([torch.ones(9)] * 3, "cuda"))
for steps in (4, 8):
    scrimp.train(toy_config(pathlib.Path(sys.argv[1]), device="cuda", steps=steps))
print([torch._C._cuda_hasPrimaryContext(card) for card in (0, 1)])
"""
    assert run_python("-c", script, tmp_path).out == "[False, True]\n"
