"""Print the best fp32 rate, in FLOP/s, that large matrix products keep up for a second."""

import time

import torch

from scrimp.ops._gemm import gemm


def rate(size: int, *, tiled: bool) -> float:
    a, b, out = torch.randn(3, size, size)
    gemm(out, a, b, add=False, tiled=tiled)
    count, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < 1:
        gemm(out, a, b, add=False, tiled=tiled)
        count += 1
    return 2 * size**3 * count / seconds


if __name__ == "__main__":
    # Tiled products go to oneDNN on the cores where it is faster than MKL.
    print(max(rate(size, tiled=tiled) for size in (1024, 2048) for tiled in (False, True)))
