"""One interface to the CPU and to CUDA GPUs. No other module calls `torch.cuda`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scrimp.errors import InputError
from scrimp.memory._allocator import tune_allocator
from scrimp.memory._device_memory import DeviceMemory
from scrimp.memory._sizes import ALIGNMENT, GIB, round_up

DeviceName = str | torch.device
Upload = Callable[[torch.Tensor], torch.Tensor]


class Device(DeviceMemory):
    """The CPU. `Cuda` overrides what differs on a GPU."""

    def __init__(self, where: torch.device) -> None:
        super().__init__(where.type)
        self.torch = where

    def has_fast_bf16(self) -> bool:
        features = torch.cpu.get_capabilities()
        native = features.get("avx512_bf16") or features.get("amx_bf16")
        return bool(native) and bool(torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]

    def identity(self) -> str | None:
        """Return what tells a GPU from all others, whatever number a process gives it."""
        return None

    def bind(self) -> None:
        """Make this the calling thread's current device. A new thread must call this first."""

    def fence(self, used: torch.Tensor) -> Callable[[], None]:
        """Mark the work queued so far on the tensor `used`.

        Calling the returned function makes the caller's later work wait for the marked work.
        """
        return lambda: None  # CPU work is complete when its call returns

    def uploading(self) -> AbstractContextManager[Upload]:
        """Return a context that yields a function which copies a tensor to this device.

        The copies do not block other work, and are complete when the context exits.
        """
        return nullcontext(torch.Tensor.cpu)

    def adopt(self, uploaded: list[torch.Tensor]) -> None:
        """Make tensors that another thread uploaded safe for the calling thread to use."""

    def random_state(self) -> list[torch.Tensor]:
        """Return the state of each global generator that work on this device may draw from."""
        return [torch.get_rng_state()]

    def set_random_state(self, state: list[torch.Tensor]) -> None:
        torch.set_rng_state(state[0])

    def seed(self, seed: int) -> None:
        """Seed each generator in `random_state`."""
        torch.default_generator.manual_seed(seed)

    def multiplies_in_tf32(self) -> bool:
        return False


class Cuda(Device):
    """One CUDA GPU. A budget counts the CUDA context and the memory that torch has reserved.

    Every `torch.cuda` call names the GPU, because a call that does not opens a context on GPU 0.
    """

    _LARGEST_CONTEXT = GIB  # of one process without NCCL, whose kernels load on first use
    _FIRST_CHECKS = 1, 4, 16  # the updates after which the context is measured again
    _CHECK_INTERVAL = 64  # and then so many apart

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._context_bytes: int | None = None
        self._budgets: list[int] = []  # of the `limited_to` blocks that are open
        self._callers_fraction = 1.0  # the allocator's limit outside them
        self._updates = 0

    def resident_bytes(self) -> int:
        return self._context() + torch.cuda.memory_reserved(self.torch)

    def peak_bytes(self) -> int:
        return self._context() + torch.cuda.max_memory_reserved(self.torch)

    def available_bytes(self) -> int:
        return self.resident_bytes() + torch.cuda.mem_get_info(self.torch)[0]

    def release_cached(self) -> None:
        with torch.cuda.device(self.torch):
            torch.cuda.empty_cache()
        self._measure_again()

    def follow_growth(self) -> None:
        # Asking the driver is slow. Most kernels load in the first updates, so ask less and less.
        self._updates += 1
        if self._updates in self._FIRST_CHECKS or self._updates % self._CHECK_INTERVAL == 0:
            self._measure_again()

    @contextmanager
    def limited_to(self, budget: int) -> Iterator[None]:
        """At the limit, torch frees its cached blocks, and only then raises `OutOfMemoryError`."""
        if not self._budgets:
            self._callers_fraction = torch.cuda.get_per_process_memory_fraction(self.torch)
        self._budgets.append(budget)
        try:
            self._limit_allocator()
            yield
        finally:
            self._budgets.remove(budget)
            self._limit_allocator()

    def has_fast_bf16(self) -> bool:
        return torch.cuda.get_device_capability(self.torch)[0] >= 8  # Ampere or later

    def identity(self) -> str:
        return f"GPU-{torch.cuda.get_device_properties(self.torch).uuid}"

    def bind(self) -> None:
        torch.cuda.set_device(self.torch)

    def fence(self, used: torch.Tensor) -> Callable[[], None]:
        stream = torch.cuda.current_stream(self.torch)
        used.record_stream(stream)
        event = stream.record_event()
        return lambda: torch.cuda.current_stream(self.torch).wait_event(event)

    @contextmanager
    def uploading(self) -> Iterator[Upload]:
        stream = self._side_stream
        origin = torch.cuda.current_stream(self.torch)

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:  # the kernels that produce it may still be running
                stream.wait_stream(origin)
            elif not tensor.is_sparse:
                tensor = tensor.pin_memory()
            return tensor.to(self.torch, non_blocking=True)

        with torch.cuda.stream(stream):
            yield upload
        stream.synchronize()

    def adopt(self, uploaded: list[torch.Tensor]) -> None:
        # Otherwise the side stream could reuse their memory while the current stream reads it.
        for tensor in uploaded:
            tensor.record_stream(torch.cuda.current_stream(self.torch))

    def copy_aside(self, target: torch.Tensor, source: torch.Tensor) -> Callable[[], None]:
        """Copy to or from pinned memory on the side stream, after the work queued so far.

        Calling the returned function makes the caller's later work wait for the copy.
        """
        self._side_stream.wait_stream(torch.cuda.current_stream(self.torch))
        with torch.cuda.stream(self._side_stream):
            target.copy_(source, non_blocking=True)
        # The caller may free the GPU's tensor before the copy has run.
        (target if target.is_cuda else source).record_stream(self._side_stream)
        event = self._side_stream.record_event()
        return lambda: torch.cuda.current_stream(self.torch).wait_event(event)

    def finish_copies(self) -> None:
        """Make the host wait for every `copy_aside` so far."""
        self._side_stream.synchronize()

    def random_state(self) -> list[torch.Tensor]:
        return [*super().random_state(), torch.cuda.get_rng_state(self.torch)]

    def set_random_state(self, state: list[torch.Tensor]) -> None:
        super().set_random_state(state)
        torch.cuda.set_rng_state(state[1], self.torch)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        with torch.cuda.device(self.torch):
            torch.cuda.manual_seed(seed)

    def multiplies_in_tf32(self) -> bool:
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch)  # type: ignore[no-untyped-call]

    def _measure_again(self) -> None:
        """Kernels and NCCL's buffers load on first use, and leave less for the allocator."""
        self._context_bytes = None
        if self._budgets:
            self._limit_allocator()

    def _limit_allocator(self) -> None:
        fraction = self._callers_fraction
        if self._budgets:
            total = torch.cuda.get_device_properties(self.torch).total_memory
            room = max(0, min(self._budgets) - self._context())
            fraction = min(fraction, room / total)
        torch.cuda.set_per_process_memory_fraction(fraction, self.torch)

    def _context(self) -> int:
        """Return the bytes that the process holds on the GPU outside torch's allocator."""
        if self._context_bytes is None:
            self._context_bytes = self._measured_context()
        return self._context_bytes

    def _measured_context(self) -> int:
        free, total = torch.cuda.mem_get_info(self.torch)  # this also opens the context
        reserved = torch.cuda.memory_reserved(self.torch)
        processes = self._processes()
        own = processes.get(os.getpid())
        if own:
            return max(0, own - reserved)
        outside = total - free - reserved
        if len(processes) == 1:  # in a container, NVML gives this process the host's id
            return outside
        # The rest may be another program's, so count only as much as this one could hold.
        most = self._LARGEST_CONTEXT
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            most += self.profile.process_group_bytes
        return min(outside, most)

    def _processes(self) -> dict[int, int | None]:
        """Return the bytes of each process on the GPU by its id, as far as NVML shows them."""
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            try:
                card = pynvml.nvmlDeviceGetHandleByUUID(self.identity())
                processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
            finally:
                pynvml.nvmlShutdown()
            return {process.pid: process.usedGpuMemory for process in processes}
        return {}


def get_device(name: DeviceName = "auto") -> Device:
    """Return the device called `name`.

    A bare `cuda` means the GPU of `LOCAL_RANK`, or else the calling thread's current GPU.
    """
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
        index = _own_card(cards)
    if index is None or index >= cards:
        raise InputError(f"There is no {where}: PyTorch sees {cards} CUDA cards. Use --device cpu.")
    return _device(torch.device("cuda", index))


def _own_card(cards: int) -> int:
    rank = os.environ.get("LOCAL_RANK")
    if not rank:
        return torch.cuda.current_device()
    # A launcher such as Slurm may show each rank only its own GPU, which is then number 0.
    return 0 if cards == 1 else int(rank)


@cache
def _device(where: torch.device) -> Device:
    return Device(where) if where.type == "cpu" else Cuda(where)


@contextmanager
def working_on(device: Device, threads: int | None) -> Iterator[None]:
    """Set the process up for budgeted work, and restore the thread count on exit.

    Autograd and autocast are off inside the block.
    """
    before = torch.get_num_threads()
    device.bind()
    tune_allocator(threads or before)
    torch.set_num_threads(threads or before)
    try:
        with torch.no_grad(), torch.autocast(device.torch.type, enabled=False):
            yield
    finally:
        torch.set_num_threads(before)


def upload(arrays: Sequence[NDArray[Any]], where: torch.device) -> list[torch.Tensor]:
    """Return the arrays as tensors on a device.

    A GPU gets them all in one copy from pinned memory, for which the host does not wait.
    """
    tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
    if where.type == "cpu":
        return tensors
    *starts, size = accumulate((round_up(t.nbytes, ALIGNMENT) for t in tensors), initial=0)

    def views(buffer: torch.Tensor) -> list[torch.Tensor]:
        places = zip(starts, tensors, strict=True)
        return [buffer[at : at + t.nbytes].view(t.dtype).view(t.shape) for at, t in places]

    pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    for view, tensor in zip(views(pinned), tensors, strict=True):
        view.copy_(tensor)
    return views(pinned.to(where, non_blocking=True))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
