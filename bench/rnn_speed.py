"""Time and memory of `scrimp.nn` recurrent layers beside torch's and `torch.utils.checkpoint`.

    python bench/rnn_speed.py [--rounds 3] [--plot docs/rnn-budget.svg]

One forward and backward pass at width 256, batch 64 and 1,000 steps. Times are medians, with the
contenders in turn. Memory is the peak of live tensor bytes beyond the input, the output and the
gradients. `--plot` needs matplotlib. Run it on an otherwise idle machine.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import scrimp

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.tensor_meter import tensor_peak

STEPS, BATCH, WIDTH = 1000, 64, 256
MIB = 2**20
BUDGETS = {"LSTM": (8, 16, 32), "GRU": (32,)}
SEGMENTS = {"LSTM": (32, 200), "GRU": (32,)}
Row = tuple[str, str, float, float]  # family, setting, MiB, time against torch's


def checkpointed(layer: nn.Module, segment: int, x: Tensor) -> tuple[Tensor, object]:
    outputs, state = [], None
    for part in x.split(segment):
        out, state = checkpoint(layer, part, state, use_reentrant=False)
        outputs.append(out)
    return torch.cat(outputs), state


def compare(name: str, rounds: int) -> list[Row]:
    plain = getattr(nn, name)(WIDTH, WIDTH)
    x, seed = torch.randn(STEPS, BATCH, WIDTH, requires_grad=True), torch.randn(STEPS, BATCH, WIDTH)
    contenders: dict[tuple[str, str], Callable] = {(f"nn.{name}", ""): plain}
    for segment in SEGMENTS[name]:
        contenders["torch.utils.checkpoint", f"{segment} steps"] = partial(
            checkpointed, plain, segment
        )
    for budget in BUDGETS[name]:
        layer = getattr(scrimp.nn, name)(WIDTH, WIDTH, memory=budget * MIB)
        layer.load_state_dict(plain.state_dict())
        contenders[f"scrimp.nn.{name}", f"{budget}MiB"] = layer

    def run(contender: Callable) -> float:
        x.grad, started = None, time.perf_counter()
        out = contender(x)[0]
        out.backward(seed)
        return time.perf_counter() - started

    held, want = {}, None
    for key, contender in contenders.items():  # which also warms them up
        x.grad = None
        scrimp.workspace("cpu").release()
        with tensor_peak() as peak:
            run(contender)
        held[key] = (peak() - 2 * x.nbytes - sum(p.nbytes for p in plain.parameters())) / MIB
        want = x.grad if want is None else want
        torch.testing.assert_close(x.grad, want, rtol=1e-4, atol=1e-4)
    # The better of two in a row, since torch's gigabyte is slow to fault in after a pause.
    times = [[min(run(c), run(c)) for c in contenders.values()] for _ in range(rounds)]
    print(f"nn.{name} takes {statistics.median(t[0] for t in times):.2f} s", file=sys.stderr)
    ratios = [statistics.median(t[i] / t[0] for t in times) for i in range(len(contenders))]
    return [(*key, held[key], ratio) for key, ratio in zip(contenders, ratios, strict=True)]


def plot(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for family in dict.fromkeys(row[0] for row in rows):
        points = [row[2:] for row in rows if row[0] == family]
        axes.plot(*zip(*points, strict=True), marker="o", label=family)
    axes.set(xscale="log", ylim=(0, None), ylabel="Time against nn.LSTM")
    axes.set(xlabel="MiB held beyond inputs and outputs", title="1,000 steps, batch 64, width 256")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    results = {name: compare(name, args.rounds) for name in BUDGETS}
    print("| | Setting | MiB held | Time against torch's |\n|---|---|---|---|")
    for family, setting, held, ratio in (row for rows in results.values() for row in rows):
        print(f"| `{family}` | {setting} | {held:,.1f} | {ratio:.2f}× |")
    if args.plot:
        plot(results["LSTM"], args.plot)


if __name__ == "__main__":
    main()
