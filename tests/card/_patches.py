"""Making torch's Python interface, `torch.cuda` and NVML answer for the stand-in."""

import os
import threading
from contextlib import contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch import Tensor

from scrimp.memory import _devices, _workspace
from tests.card._dispatch import CardMode
from tests.card._state import CARD, HOST, PINNED, Card, Label, Stream, place_of

_CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")
_FACTORIES = ["arange", "empty", "empty_strided", "eye", "full", "linspace", "ones", "rand"]
_FACTORIES += ["randint", "randn", "randperm", "zeros"]
_LIKE = [f"{name}_like" for name in ("empty", "full", "ones", "rand", "randn", "zeros")]
_NEW = [f"new_{name}" for name in ("empty", "full", "ones", "zeros")]


@contextmanager
def stand_in(capacity=16 * 2**30):
    """Yield a `Card`, which is `cuda:0` for the length of the block."""
    card = Card(capacity)
    with torch.device("meta"):  # its first use remembers the factories, which must be torch's own
        torch.empty(0)
    with pytest.MonkeyPatch.context() as patch, CardMode(card):
        for install in (_tensors, _factories, _cuda, _autocast, _nvml):
            install(patch, card)
        run = threading.Thread.run
        patch.setattr(threading.Thread, "run", lambda thread: _in_mode(card, run, thread))
        try:
            yield card
        finally:
            _workspace._workspaces.clear()
            _devices._device.cache_clear()


def _in_mode(card, function, *args):
    with CardMode(card):
        return function(*args)


def _place(device):
    return {"cuda": CARD, "cpu": HOST}.get(torch.device(device).type)


def _tensors(patch, card):
    base = torch._C.TensorBase

    def moved(tensor, place, dtype=None, non_blocking=False):
        with card.setting("place", place):
            if tensor.layout != torch.strided:
                return tensor.clone()
            out = base.new_empty(tensor, tensor.shape, dtype=dtype)
        return out.copy_(tensor, non_blocking)

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = args[0].device, args[0].dtype, *args[1:]
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or _place(device) is None:
            return base.to(tensor, *args, copy=copy, **kwargs)
        if (device.type == "cuda") == tensor.is_cuda:
            return base.to(tensor, dtype or tensor.dtype, copy=copy)
        return moved(tensor, _place(device), dtype, non_blocking)

    def numpy(tensor, **options):
        if tensor.is_cuda:
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if place_of(tensor) == PINNED:
            card.host.run([tensor.untyped_storage().label], [])
        return base.numpy(tensor, **options)

    def deep_copy(tensor, memo, real=Tensor.__deepcopy__):
        return tensor.detach().clone() if tensor.is_cuda else real(tensor, memo)

    def sliced(storage, index):
        part = torch._C.StorageBase.__getitem__(storage, index)
        if isinstance(index, slice) and hasattr(storage, "label"):
            part.label = storage.label
        return part

    def without_memory(kind, *args, device, real=Tensor._make_wrapper_subclass, **options):
        tensor = real(kind, *args, device=_CPU, **options)
        place = getattr(card.local, "place", None) or CARD
        tensor.untyped_storage().label = Label(place)
        return tensor

    patch.setattr(torch.UntypedStorage, "__getitem__", sliced)
    patch.setattr(Tensor, "_make_wrapper_subclass", without_memory, raising=False)
    for name, member in {
        "is_cuda": property(lambda t: place_of(t) == CARD),
        "is_cpu": property(lambda t: not t.is_cuda and base.is_cpu.__get__(t)),
        "device": property(lambda t: _CUDA if t.is_cuda else base.device.__get__(t)),
        "get_device": lambda t: 0 if t.is_cuda else -1,
        "to": to,
        "__deepcopy__": deep_copy,
        "cpu": lambda t: to(t, _CPU),
        "cuda": lambda t, device=None, non_blocking=False: to(t, _CUDA, non_blocking=non_blocking),
        "pin_memory": lambda t: t if t.is_pinned() else moved(t, PINNED),
        "is_pinned": lambda t: place_of(t) == PINNED,
        "numpy": numpy,
        "tolist": lambda t: base.tolist(t.detach().cpu()),
        "record_stream": lambda t, stream: None,
        "new_tensor": lambda t, data, **options: torch.tensor(
            data, **{"dtype": t.dtype, "device": t.device} | options
        ),
    }.items():
        if isinstance(member, property):
            member.fget.__name__ = name  # a torch function mode knows a property by its name
        patch.setattr(Tensor, name, member, raising=False)


def _factories(patch, card):
    def placing(real, default):
        @wraps(real)
        def make(*args, device=None, pin_memory=False, **kwargs):
            place = PINNED if pin_memory else default if device is None else _place(device)
            # A torch function mode may call this again, inside a call that has a place already.
            with card.setting("place", place or getattr(card.local, "place", None)):
                return real(*args, device=_CPU if place == CARD else device, **kwargs)

        return make

    def from_data(real):
        @wraps(real)
        def make(data, *args, device=None, requires_grad=False, **kwargs):
            with card.setting("place", None if isinstance(data, Tensor) else HOST):
                tensor = real(data, *args, **kwargs)
            tensor = tensor if device is None else tensor.to(device)
            return tensor.requires_grad_() if requires_grad else tensor

        return make

    for owner, names, default in (
        (torch, _FACTORIES, HOST),
        (torch, _LIKE, None),
        (Tensor, _NEW, None),
    ):
        for name in names:
            patch.setattr(owner, name, placing(getattr(owner, name), default))
    for name in ("tensor", "as_tensor"):
        patch.setattr(torch, name, from_data(getattr(torch, name)))


def _cuda(patch, card):
    def statistic(name):
        def read(device=None):
            card.counts["memory_stats"] += 1
            return getattr(card, name)

        return read

    def free_and_total(device=None):
        card.counts["driver queries"] += 1
        return card.capacity - card.CONTEXT_BYTES - card.reserved, card.capacity

    class SideStream(Stream):
        def __init__(self, device=None):
            super().__init__(card)
            card.streams.append(self)

    properties = SimpleNamespace(name="stand-in", uuid="0", total_memory=card.capacity)
    properties.memory_clock_rate = properties.memory_bus_width = 0
    for name, member in {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: nullcontext(),
        "device_of": lambda tensor: nullcontext(),
        "get_device_capability": lambda device=None: (8, 0),
        "get_device_properties": lambda device=None: properties,
        "get_device_name": lambda device=None: properties.name,
        "memory_allocated": statistic("allocated"),
        "memory_reserved": statistic("reserved"),
        "max_memory_reserved": statistic("peak_reserved"),
        "mem_get_info": free_and_total,
        "empty_cache": card.empty_cache,
        "get_per_process_memory_fraction": lambda device=None: card.fraction,
        "set_per_process_memory_fraction": lambda share, device=None: setattr(
            card, "fraction", share
        ),
        "synchronize": card.synchronize,
        "Stream": SideStream,
        "current_stream": lambda device=None: card.stream,
        "stream": lambda stream: card.setting("stream", stream),
        # The card's operations draw from the CPU's generator.
        "manual_seed": lambda seed: None,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }.items():
        patch.setattr(torch.cuda, name, member)
    patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)


def _autocast(patch, card):
    """The card's tensors really are the CPU's, so its autocast has to be too."""
    start = torch.autocast.__init__
    patch.setattr(
        torch.autocast, "__init__", lambda self, device_type, *a, **k: start(self, "cpu", *a, **k)
    )
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        real = getattr(torch, name)
        patch.setattr(torch, name, lambda device_type=None, real=real: real("cpu"))


def _nvml(patch, card):
    def processes(handle):
        card.counts["driver queries"] += 1
        return [SimpleNamespace(pid=os.getpid(), usedGpuMemory=card.CONTEXT_BYTES + card.reserved)]

    patch.setattr(pynvml, "nvmlInit", lambda: None)
    patch.setattr(pynvml, "nvmlShutdown", lambda: None)
    patch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-0": object()}.__getitem__)
    patch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", processes)
