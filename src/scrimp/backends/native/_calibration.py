"""Calibration: measuring the memory that this process needs besides the model."""

import gc
from dataclasses import replace
from typing import get_args

import numpy as np
import torch

from scrimp.data._corpus import Batch
from scrimp.distributed._group import ALONE, Ranks
from scrimp.memory._arena import Arena
from scrimp.memory._devices import Device
from scrimp.memory._estimates import stable_estimate
from scrimp.memory._host import heap_bytes
from scrimp.memory._sizes import KIB, MIB
from scrimp.memory._torch_build import exit_bytes
from scrimp.memory._workspace import workspace
from scrimp.models._architectures import build_model, start_decoding
from scrimp.models._spec import Spec
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._gemm import compiles_kernels, gemm
from scrimp.ops._geometry import Tiling
from scrimp.ops._top_k import largest
from scrimp.ops.compiled._fused import FusedKernels
from scrimp.optim._kinds import Kind
from scrimp.optim._optimizer import Optimizer
from scrimp.optim._rule import FlatParameters
from scrimp.planner._plan import MicroBatch
from scrimp.planner._planner import Machine
from scrimp.search._beam_search import beam_search
from scrimp.search._settings import SearchSettings
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import resolve
from scrimp.text._metrics import Metrics

_MINIATURE = TrainConfig(n_enc_layers=1, n_dec_layers=1, dim=64, ffn=64, heads=2)
_KERNEL_BYTES = 700 * KIB  # covers oneDNN's kernels for AVX-512; larger ones are measured
_KERNEL_STEP = 128 * KIB  # a measured kernel is rounded up to a multiple of this


def operand_dtype(precision: str, device: Device, ranks: Ranks) -> torch.dtype:
    """Return the dtype of matmul operands. `auto` depends on the hardware, never on the budget."""
    fast = precision == "auto" and all(ranks.gather(device.has_fast_bf16()))
    return torch.bfloat16 if precision == "bf16" or fast else torch.float32


def precision_name(dtype: torch.dtype) -> str:
    return "fp32" if dtype == torch.float32 else "bf16"


def calibrate(
    config: TrainConfig,
    device: Device,
    dtype: torch.dtype,
    ranks: Ranks = ALONE,
    earlier_runtime: int | None = None,
    *,
    training: bool,
    for_later: bool = False,
    kernels: FusedKernels | None = None,
) -> Machine:
    """Run the work on a miniature model, and measure the memory that the process then holds.

    Importing torch is not the whole cost: code pages, thread pools, library handles and CUDA
    modules are all loaded on first use, and their size depends on the build and the machine.
    """
    compiles = compiles_kernels(device.torch, dtype)
    miniature = resolve(replace(_MINIATURE, arch=config.arch)).spec(vocab_size=64)
    tiling = Tiling((64,) if compiles else ())
    _run_miniature(miniature, device, dtype, tiling, training, ranks, kernels)
    workspace(device.torch).release()
    gc.collect()
    name = f"{device.torch.type}-{dtype.itemsize * 8}"
    kernel = _kernel_estimate(name, device, dtype) if compiles else 0
    work = "train" if training else "search"
    name = f"{work}-{config.arch}-{name}"
    if kernels:
        name += "-fused"

    device.release_cached()  # the miniature's freed memory is no part of the runtime
    threads = torch.get_num_threads()
    name += f"-{threads}"
    if ranks.size > 1:
        name += "-ranks"
    held = int(ranks.max(device.held_bytes())[0])
    runtime = 0
    if ranks.is_rank_zero:
        step = device.profile.calibrated_runtime_step
        runtime = stable_estimate(name, held, step, earlier_runtime, for_later=for_later)
    at_exit = exit_bytes() if device.is_host else 0
    return Machine(ranks.broadcast(runtime), kernel, threads, device.is_host, held, at_exit)


def _run_miniature(
    spec: Spec,
    device: Device,
    dtype: torch.dtype,
    tiling: Tiling,
    training: bool,
    ranks: Ranks,
    kernels: FusedKernels | None,
) -> None:
    model = build_model(spec, device.torch, dtype, trainable=training)
    model.initialise(seed=0)
    sentences = [np.arange(length, dtype=np.int32) for length in (3, 17, 20)]
    arena = Arena(torch.empty(2 * MIB, dtype=torch.uint8, device=device.torch))
    compute = Compute(arena, dtype, tiling, kernels)
    if training:
        batch = Batch(np.arange(3), sentences, sentences)
        micro_batch = MicroBatch(slice(3), 0, 64)
        dropout = KeyedDropout(0.1, spec.dim, (0,), device.torch)
        model.add_gradients(batch, compute, micro_batch, dropout, smoothing=0.1, scale=1)
        weights = model.weights
        dense = FlatParameters(weights.dense_shapes, weights.values, weights.grads, ranks)
        for kind in get_args(Kind):  # all kinds, so that advice to switch optimizer is exact
            Optimizer(dense, {}, kind, weight_decay=0, clip_norm=1e-3).step(1e-3)
        ones = [1] * ranks.size  # NCCL makes its buffers for each peer on first use
        ranks.exchange(dense.grads[: ranks.size], ones, ones)
    decoder = start_decoding(model, sentences, 2, 4, compute)
    beam_search(decoder, arena, [2, 3, 4], SearchSettings(2), [2], end=2, banned=[0])
    largest(arena.take(2, 256).zero_(), 2)  # the miniature's vocabulary is too small
    Metrics("en", chrf=False).add("a b c d", "a b c d")


def _kernel_estimate(name: str, device: Device, dtype: torch.dtype) -> int:
    measured = _kernel_bytes(device, dtype)
    if measured <= _KERNEL_BYTES:
        return _KERNEL_BYTES
    return stable_estimate(name, measured, _KERNEL_STEP)


def _kernel_bytes(device: Device, dtype: torch.dtype) -> int:
    """Measure the memory that the process keeps for each new matmul shape."""
    shapes = (128, 192, 256)
    a, b, out = torch.zeros(3, 256, 256, dtype=dtype, device=device.torch)
    gemm(out[:64], a[:64], b, add=False, tiled=True)  # loads whatever all of them share
    device.release_cached()  # here and below, so that only what is kept is counted
    before = heap_bytes()
    for rows in shapes:
        gemm(out[:rows], a[:rows], b, add=False, tiled=True)
    device.release_cached()
    return (heap_bytes() - before) // len(shapes)
