"""An LSTM over thousands of steps, in 640 MiB for the whole process.

    python examples/long_lstm.py [--length 2000] [--steps 30]

At each step it names the symbol that it read three steps before. `scrimp.nn.LSTM` bounds what the
recurrence keeps, and `TrainStep` cuts the batch so that everything else fits too.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import scrimp

SYMBOLS, WIDTH, DELAY = 8, 128, 3


class Echo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(SYMBOLS, WIDTH)
        self.lstm = scrimp.nn.LSTM(WIDTH, WIDTH, batch_first=True, memory="32MiB")
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, symbols: Tensor) -> Tensor:
        return self.head(self.lstm(self.table(symbols))[0])


def loss(model: Echo, symbols: Tensor) -> tuple[Tensor, int]:
    logits, labels = model(symbols)[:, DELAY:], symbols[:, :-DELAY]
    return F.cross_entropy(logits.mT, labels, reduction="sum"), labels.numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"length": 2000, "batch": 64, "steps": 30, "memory": "640MiB"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = Echo()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    step = scrimp.TrainStep(model, optimizer, memory=args.memory, loss=loss, clip_norm=1.0)
    with scrimp.measure() as usage:
        for number in range(1, args.steps + 1):
            batch = torch.randint(SYMBOLS, (args.batch, args.length))
            print(f"update {number}  loss {step(batch):.3f}", flush=True)
    print(f"{step.plan}. The peak was {usage.peak_bytes / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
