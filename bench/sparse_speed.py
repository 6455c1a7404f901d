"""A step of `ShardedEmbedding` beside `nn.Embedding(sparse=True)` under DistributedDataParallel.

    torchrun --nproc-per-node 2 bench/sparse_speed.py [--rounds 7] [--steps 50]

Each rank looks up 4,096 random rows of width 64, and both use Adam. The contenders take turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from scrimp.sparse import RowOptimizer, ShardedEmbedding

HEIGHT, WIDTH, LOOKUPS = 2_000_000, 64, 4096


def stepper(height: int, *, sharded: bool) -> Callable[[], None]:
    if sharded:
        table = ShardedEmbedding(height, WIDTH)
        optimizer = RowOptimizer(table, "adam")
    else:
        table = nn.parallel.DistributedDataParallel(nn.Embedding(height, WIDTH, sparse=True))
        optimizer = torch.optim.SparseAdam(table.parameters())

    def step() -> None:
        optimizer.zero_grad()
        table(torch.randint(height, (LOOKUPS,))).square().sum().backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    contenders = {
        "DDP and `SparseAdam`, 2,000,000 rows": stepper(HEIGHT, sharded=False),
        **{
            f"`ShardedEmbedding`, {height:,} rows": stepper(height, sharded=True)
            for height in (HEIGHT // 10, HEIGHT, HEIGHT * 10)
        },
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, step in contenders.items():
            step()
            dist.barrier()
            started = time.perf_counter()
            for _ in range(args.steps):
                step()
            times[name].append((time.perf_counter() - started) / args.steps)
    if dist.get_rank() == 0:
        print("| | ms a step | Against DDP (range) |\n|---|---|---|")
        plain = next(iter(times.values()))
        for name, own in times.items():
            ratios = [ours / theirs for ours, theirs in zip(own, plain, strict=True)]
            ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {1000 * statistics.median(own):.2f} | {ratio} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
