"""The baseline: scrimp's attention LSTM written in plain PyTorch, on 16 sentences of 80 tokens.

    python bench/plain_attention_lstm.py UPDATES LOG

It is given fair advantages: a fused encoder, fused AdamW, and one output projection for all steps.
It prints the bytes that it holds with its weights, gradients and moments but no activations.
"""

import json
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORDS, DIM, SENTENCES, LENGTH = 30_000, 512, 16, 81  # with the end token


class Plain(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.source, self.target = nn.Embedding(WORDS, DIM), nn.Embedding(WORDS, DIM)
        self.encoder = nn.LSTM(DIM, DIM, bidirectional=True, batch_first=True)
        self.cell = nn.LSTMCell(3 * DIM, DIM)
        shapes = (DIM, DIM), (2 * DIM, DIM), (DIM, DIM), (DIM, 1), (3 * DIM, DIM), (DIM, WORDS)
        layers = (nn.Linear(*shape, bias=False) for shape in shapes)
        self.start, self.keys, self.query, self.score, self.readout, self.output = layers
        self.dropout = nn.Dropout(0.1)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        memory = self.encoder(self.dropout(self.source(source)))[0]
        keys, h = self.keys(memory), self.start(memory[:, 0, DIM:]).tanh()
        c, features = torch.zeros_like(h), []
        for x in self.dropout(self.target(target.roll(1, 1))).unbind(1):
            weights = self.score((keys + self.query(h)[:, None]).tanh()).softmax(1)
            context = (weights.mT @ memory)[:, 0]
            h, c = self.cell(torch.cat([x, context], 1), (h, c))
            features.append(torch.cat([h, context], 1))
        hidden = self.dropout(self.readout(torch.stack(features, 1)).tanh()).flatten(0, 1)
        return F.cross_entropy(self.output(hidden), target.flatten(), label_smoothing=0.1)


def main(updates: str, log: str) -> None:
    nn.Linear(1, 1)(torch.ones(1)).backward()
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # imports what an optimizer does
    runtime, model = psutil.Process().memory_info().rss, Plain()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    with Path(log).open("w") as lines:
        for _ in range(int(updates)):
            started = time.perf_counter()
            optimizer.zero_grad()
            model(*torch.randint(WORDS, (2, SENTENCES, LENGTH))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            event = {"event": "update", "target_tokens": SENTENCES * LENGTH}
            print(json.dumps(event | {"seconds": time.perf_counter() - started}), file=lines)
    print(runtime + 4 * sum(parameter.nbytes for parameter in model.parameters()))


if __name__ == "__main__":
    main(*sys.argv[1:])
