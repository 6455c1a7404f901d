"""How many steps `scrimp.scan` recomputes, beside the optimum for the states that fit.

    python bench/scan_steps.py

An RNN cell of width 64 at batch 32 keeps only its last state, in 2 MiB. The optimum is Revolve's,
as if all of the budget could go to states.
"""

from itertools import count
from math import comb

import torch

import scrimp

BUDGET, BATCH, WIDTH = 2 * 2**20, 32, 64


def main() -> None:
    cell, first = torch.nn.RNNCell(WIDTH, WIDTH), torch.zeros(BATCH, WIDTH)
    states = BUDGET // first.nbytes
    calls = count()

    def step(h: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        next(calls)
        return cell(x, h), None

    scrimp.scan(step, first, torch.zeros(9, BATCH, WIDTH), BUDGET)[0].sum().backward()  # warm up
    print("| Steps | Recomputed | Optimum | Ratio | Resident MiB added |\n|---|---|---|---|---|")
    for steps in (10_000, 100_000):
        xs, before = torch.randn(steps, 1, WIDTH).expand(-1, BATCH, -1), next(calls)
        with scrimp.measure() as usage:
            scrimp.scan(step, first, xs, BUDGET)[0].sum().backward()
        again = next(calls) - before - 1 - steps
        repeats = next(r for r in count() if comb(states + r, states) >= steps)
        best = repeats * steps - comb(states + repeats, states + 1)
        added = usage.added_bytes / 2**20
        print(f"| {steps:,} | {again:,} | {best:,} | {again / best:.3f} | {added:.1f} |")


if __name__ == "__main__":
    main()
