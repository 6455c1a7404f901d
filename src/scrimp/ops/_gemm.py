"""The fastest full-precision matmul for the hardware, chosen by CPU type, never by timing."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from scrimp.memory._devices import get_device
from scrimp.memory._sizes import KIB
from scrimp.ops._geometry import Tiling, spans

_SCRATCH_PER_THREAD = 640 * KIB  # the most that oneDNN was seen to allocate for one matmul
_BLOCK = 256  # the side of the blocks in which bf16 is converted to fp32
_switch_lock = threading.Lock()


@contextmanager
def _onednn_fp32() -> Iterator[None]:
    """Send fp32 matmuls to oneDNN instead of MKL.

    torch uses oneDNN when it is allowed to lower the precision to bf16. oneDNN lowers it only on
    AMX hardware, and computes in full fp32 elsewhere.
    """
    switch = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _switch_lock:
        before = switch.fp32_precision
        switch.fp32_precision = "bf16"
        try:
            yield
        finally:
            switch.fp32_precision = before


@cache
def _onednn_is_better_for_fp32() -> bool:
    """Return whether oneDNN is exact here and faster: on AMD's AVX-512 cores, twice MKL's rate."""
    cpu = torch.cpu.get_capabilities()
    is_amd_avx512 = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_bf16")
    if not is_amd_avx512 or cpu.get("amx_bf16"):
        return False
    # Rounding these entries to anything below fp32 would lose their last bit.
    probe = torch.full((64, 64), 1 + 2**-23, dtype=torch.float32, device="cpu")
    identity = torch.eye(64, dtype=torch.float32, device="cpu")
    with _onednn_fp32():
        return torch.equal(torch.mm(probe, identity, out=torch.empty_like(probe)), probe)


@cache
def _cpu_has_bf16() -> bool:
    return get_device("cpu").has_fast_bf16()


def _upcast_gemm(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """Multiply bf16 in fp32 and round once, as the hardware would.

    On a CPU without bf16 instructions, torch's own product can be many times slower. One
    block of each matrix is in fp32 at a time, and the three fit in `_SCRATCH_PER_THREAD`.
    """
    rows_at_once = _BLOCK // 2 * torch.get_num_threads()
    for rows in spans(out.shape[0], rows_at_once):
        for columns in spans(out.shape[1], _BLOCK):
            block = out[rows, columns]
            total = block.float() if add else block.new_zeros(block.shape, dtype=torch.float32)
            for inner in spans(a.shape[1], _BLOCK):
                total.addmm_(a[rows, inner].float(), b[inner, columns].float())
            block.copy_(total)


def compiles_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the fast matmul compiles and caches a kernel for every shape.

    `_upcast_gemm` compiles none, but counts too: its blocks and MKL's buffers use that memory.
    """
    if device.type != "cpu" or dtype == torch.float64:
        return False
    return dtype != torch.float32 or _onednn_is_better_for_fp32()


def choose_tiling(fast: Tiling, like: Tensor, spare: int) -> tuple[Tiling, int]:
    """Return the tiling for an operation with `spare` bytes, and its matmuls' scratch bytes.

    In fp32 the fast path is optional, so it is skipped if its scratch would take more than a
    quarter of `spare`.
    """
    scratch = _SCRATCH_PER_THREAD * torch.get_num_threads()
    crowded = like.dtype == torch.float32 and 4 * scratch > spare
    if compiles_kernels(like.device, like.dtype) and not crowded:
        return fast, scratch
    return Tiling(), 0


def gemm(out: Tensor, a: Tensor, b: Tensor, *, add: bool, tiled: bool) -> None:
    """Write or add `a @ b` to `out`. Only `tiled` shapes may take a path that caches kernels."""
    if out.is_cpu and out.dtype == torch.bfloat16 and not _cpu_has_bf16():
        _upcast_gemm(out, a, b, add)
    elif out.is_cpu and out.dtype == torch.float32 and _onednn_is_better_for_fp32():
        # The switch is global, so another thread must not flip it during an untiled matmul.
        with _onednn_fp32() if tiled else _switch_lock:
            out.addmm_(a, b, beta=int(add))
    else:
        out.addmm_(a, b, beta=int(add))
