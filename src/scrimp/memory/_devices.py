"""One interface to the CPU and to CUDA cards. No other module calls `torch.cuda`."""

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property

import torch

from scrimp.errors import InputError
from scrimp.memory import _host
from scrimp.memory._allocator import trim_heap, tune_allocator
from scrimp.memory._profiles import PROFILES
from scrimp.memory._sizes import GIB, MIB

DeviceName = str | torch.device
Upload = Callable[[torch.Tensor], torch.Tensor]


class Device(ABC):
    """A place where tensors live, and the account of what this process holds there."""

    def __init__(self, where: torch.device) -> None:
        self.torch = where
        self.is_host = where.type == "cpu"
        self.profile = PROFILES[where.type]

    @abstractmethod
    def held_bytes(self) -> int:
        """What a budget counts, right now."""

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most that `held_bytes` has ever been."""

    @abstractmethod
    def available_bytes(self) -> int:
        """The most that `held_bytes` could be."""

    @abstractmethod
    def release_cached(self) -> None:
        """Give back what the allocator keeps for reuse."""

    @abstractmethod
    def has_fast_bf16(self) -> bool: ...

    @abstractmethod
    def bind(self) -> None:
        """Make this the calling thread's device. A new thread does this before anything else."""

    @abstractmethod
    def fence(self, used: torch.Tensor) -> Callable[[], None]:
        """Mark the work queued so far on `used`. The result makes its caller's work follow it."""

    @abstractmethod
    def uploading(self) -> AbstractContextManager[Upload]:
        """Copy tensors here without holding up other work. They have arrived when it ends."""

    @abstractmethod
    def adopt(self, uploaded: list[torch.Tensor]) -> None:
        """Take over what another thread uploaded, for the calling thread's work."""

    def random_state(self) -> list[torch.Tensor]:
        """Of each global generator that work on this device may draw from."""
        return [torch.get_rng_state()]

    def set_random_state(self, state: list[torch.Tensor]) -> None:
        torch.set_rng_state(state[0])


class Cpu(Device):
    def held_bytes(self) -> int:
        return _host.resident_bytes()

    def peak_bytes(self) -> int:
        return _host.peak_resident_bytes()

    def available_bytes(self) -> int:
        return _host.available_bytes()

    def release_cached(self) -> None:
        trim_heap()

    def has_fast_bf16(self) -> bool:
        features = torch.cpu.get_capabilities()
        native = features.get("avx512_bf16") or features.get("amx_bf16")
        return bool(native) and bool(torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]

    def bind(self) -> None:
        """The CPU needs no binding."""

    def fence(self, used: torch.Tensor) -> Callable[[], None]:
        """CPU work is done when its call returns."""
        return lambda: None

    def uploading(self) -> AbstractContextManager[Upload]:
        return nullcontext(torch.Tensor.cpu)

    def adopt(self, uploaded: list[torch.Tensor]) -> None:
        """Any thread may use the CPU's tensors."""


class Cuda(Device):
    """Every call names the card, because an unnamed one opens a context on card 0."""

    _LARGEST_CONTEXT = GIB

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._context_bytes: int | None = None

    def held_bytes(self) -> int:
        return self._context() + torch.cuda.memory_reserved(self.torch)

    def peak_bytes(self) -> int:
        return self._context() + torch.cuda.max_memory_reserved(self.torch)

    def available_bytes(self) -> int:
        return self.held_bytes() + torch.cuda.mem_get_info(self.torch)[0]

    def release_cached(self) -> None:
        with torch.cuda.device(self.torch):
            torch.cuda.empty_cache()
        self._context_bytes = None  # kernels load on first use, so the context may have grown

    def has_fast_bf16(self) -> bool:
        return torch.cuda.get_device_capability(self.torch)[0] >= 8

    def bind(self) -> None:
        torch.cuda.set_device(self.torch)

    def fence(self, used: torch.Tensor) -> Callable[[], None]:
        stream = torch.cuda.current_stream(self.torch)
        used.record_stream(stream)
        event = stream.record_event()
        return lambda: torch.cuda.current_stream(self.torch).wait_event(event)

    @contextmanager
    def uploading(self) -> Iterator[Upload]:
        stream, origin = self._side_stream, torch.cuda.current_stream(self.torch)

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:  # made on a card by the source, perhaps not yet finished
                stream.wait_stream(origin)
            elif not tensor.is_sparse:
                tensor = tensor.pin_memory()
            return tensor.to(self.torch, non_blocking=True)

        with torch.cuda.stream(stream):
            yield upload
        stream.synchronize()

    def adopt(self, uploaded: list[torch.Tensor]) -> None:
        # Or the side stream could reuse their memory while this one still reads it.
        for tensor in uploaded:
            tensor.record_stream(torch.cuda.current_stream(self.torch))

    def random_state(self) -> list[torch.Tensor]:
        return [*super().random_state(), torch.cuda.get_rng_state(self.torch)]

    def set_random_state(self, state: list[torch.Tensor]) -> None:
        super().set_random_state(state)
        torch.cuda.set_rng_state(state[1], self.torch)

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch)  # type: ignore[no-untyped-call]

    def _context(self) -> int:
        """What the process holds on the card outside torch's allocator."""
        if self._context_bytes is None:
            free, total = torch.cuda.mem_get_info(self.torch)
            reserved = torch.cuda.memory_reserved(self.torch)
            if (reported := self._reported_bytes()) is not None:
                self._context_bytes = max(0, reported - reserved)
            else:  # exact on a card of our own, and too high on a shared one
                self._context_bytes = min(total - free - reserved, self._LARGEST_CONTEXT)
        return self._context_bytes

    def _reported_bytes(self) -> int | None:
        """The driver's figure for this process. Most containers hide it."""
        query = "--query-compute-apps=pid,gpu_uuid,used_memory"
        command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
        try:
            listing = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
        except (OSError, subprocess.TimeoutExpired):
            return None
        ours = [str(os.getpid()), f"GPU-{torch.cuda.get_device_properties(self.torch).uuid}"]
        for *owner, used in (line.split(", ") for line in listing.splitlines()):
            if owner == ours and used.isdigit():
                return int(used) * MIB
        return None


def get_device(name: DeviceName = "auto") -> Device:
    """The device called `name`. A bare `cuda` is this rank's card, or else the thread's."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        where = torch.device(name)
    except RuntimeError:
        where = None
    if where is None or where.type not in ("cpu", "cuda"):
        raise InputError(f"{name!r} is not a device. Use auto, cpu, cuda or cuda:N.")
    if where.type == "cpu":
        return _device(torch.device("cpu"))
    cards = torch.cuda.device_count()
    index: int | None = where.index
    if index is None and cards:
        rank = os.environ.get("LOCAL_RANK")
        index = int(rank) if rank else torch.cuda.current_device()
    if index is None or index >= cards:
        raise InputError(f"There is no {where}: PyTorch sees {cards} CUDA cards. Use --device cpu.")
    return _device(torch.device("cuda", index))


@cache
def _device(where: torch.device) -> Device:
    return Cpu(where) if where.type == "cpu" else Cuda(where)


@contextmanager
def working_on(device: Device, threads: int | None) -> Iterator[None]:
    """Set the process up for budgeted work, and put the thread count back afterwards."""
    before = torch.get_num_threads()
    device.bind()
    tune_allocator(threads or before)
    torch.set_num_threads(threads or before)
    try:
        with torch.no_grad(), torch.autocast(device.torch.type, enabled=False):
            yield
    finally:
        torch.set_num_threads(before)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
