"""The baseline: `nn.Transformer` as people use it, on the batches of a scrimp run.

    python -m peers.plain_transformer RUN_FOLDER UPDATES stock|trimmed

It has batches sorted by length, fused AdamW, and logits only for real tokens. Trimmed, it also
loses the biases and the inner dropouts that scrimp's model lacks.
"""

import copy
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scrimp import TrainConfig
from scrimp.runs._folder import RunFolder
from scrimp.settings._resolve import resolve
from scrimp.settings._saved import read_run
from scrimp.text._tokenizer import Ids

from peers.text import batches_of

PAD = 1  # the begin token, which scrimp never uses


class Plain(nn.Module):
    def __init__(self, config: TrainConfig, *, trimmed: bool) -> None:
        super().__init__()
        spec = resolve(config).spec(config.vocab_size)
        self.table = nn.Embedding(spec.vocab_size, spec.dim)
        nn.init.normal_(self.table.weight, std=spec.dim**-0.5)
        self.source_table = self.table if spec.tie_source else copy.deepcopy(self.table)
        self.output_table = self.table if spec.tie_output else copy.deepcopy(self.table)
        self.positions = nn.Buffer(torch.randn(spec.positions, spec.dim))  # any values will do
        self.dropout = nn.Dropout(config.dropout)
        self.body = nn.Transformer(
            spec.dim,
            spec.heads,
            spec.encoder_layers,
            spec.decoder_layers,
            spec.ffn,
            config.dropout,
            batch_first=True,
            norm_first=True,
            bias=not trimmed,
        )
        for module in self.body.modules() if trimmed else ():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
            elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout.p = 0.0

    def embed(self, table: nn.Embedding, ids: Tensor) -> Tensor:
        scaled = table(ids) * math.sqrt(table.embedding_dim)
        return self.dropout(scaled + self.positions[: ids.shape[1]])

    def forward(self, source: Tensor, target: Tensor, smoothing: float) -> Tensor:
        hidden = self.body(
            self.embed(self.source_table, source),
            self.embed(self.table, F.pad(target[:, :-1], (1, 0), value=PAD)),
            tgt_mask=self.body.generate_square_subsequent_mask(target.shape[1], target.device),
            tgt_is_causal=True,
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )
        real = target != PAD
        logits = F.linear(hidden[real], self.output_table.weight)
        return F.cross_entropy(logits, target[real], label_smoothing=smoothing)


def padded(sentences: list[Ids]) -> Tensor:
    rows = [torch.tensor(sentence, dtype=torch.long) for sentence in sentences]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)


def main(run: str, updates: str, kind: str) -> None:
    config, batches = read_run(RunFolder(Path(run))).config, batches_of(Path(run))
    model = Plain(config, trimmed=kind == "trimmed")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.98), fused=True)
    for step in range(1, int(updates) + 1):
        batch = batches.for_update(step)
        optimizer.zero_grad()
        model(padded(batch.sources), padded(batch.targets), config.label_smoothing).backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm)
        optimizer.step()
        print(f"update {batch.target_tokens}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
