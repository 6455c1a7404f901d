"""Incremental decoding for the recurrent model."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.models.recurrent._layout import TimeMajor
from scrimp.models.recurrent._model import Recurrent
from scrimp.ops._compute import Compute
from scrimp.ops.recurrent._cells import CELLS
from scrimp.text._tokenizer import Ids


class RecurrentDecoding:
    """The decoder's state during a beam search. Its size does not grow with the steps."""

    def __init__(self, model: Recurrent, sources: list[Ids], beam: int, compute: Compute) -> None:
        fp32 = replace(compute, dtype=torch.float32)
        self._model = model
        self._beam = beam
        self._compute = compute
        self._fp32 = fp32
        layout = TimeMajor(sources, compute.arena)
        order = np.arange(len(sources))
        self._attention, start, _ = model.encode(sources, layout, order, fp32, training=False)
        self._states = [model.zero_state(len(sources) * beam, fp32) for _ in model.decoder]
        self._states[0][0].view(len(sources), beam, -1).copy_(start[:, None])

    def log_probabilities(self, tokens: Tensor) -> Tensor:
        """Decode the last `tokens`, (sentences, beam). Return a row for each hypothesis."""
        model = self._model
        compute = self._fp32
        arena = compute.arena
        weights = model.layers
        dim = model.spec.dim
        live = tokens.numel()
        shape = tokens.shape
        hidden = arena.take(compute.tiling.pad(live), dim).zero_()
        with arena.frame():
            x = model.target_embedding.embed(tokens.flatten(), arena)
            queries = compute.linear(self._states[0][0][:live], weights["attention.query"])
            context = arena.take(live, 2 * dim)
            scores = arena.take(*shape, self._attention.keys.shape[1])
            self._attention.forward(queries.view(*shape, -1), scores, context.view(*shape, -1))
            for cell_weights, state in zip(model.decoder, self._states, strict=True):
                with arena.frame():
                    cell = CELLS[model.spec.cell](cell_weights, x, compute)
                    running = [part[:live] for part in state]
                    if state is self._states[0]:
                        compute.linear(context, weights["decoder.context"], cell.gates, add=True)
                        cell.step(slice(live), running, x)
                    else:
                        out = queries  # reuses the spent queries' memory
                        cell.step(slice(live), running, out)
                        x += out
            features = torch.cat([x, context], 1, out=arena.take(live, 3 * dim))
            compute.linear(features, weights["decoder.readout"], hidden[:live]).tanh_()
        return model.log_probabilities(arena.cast(hidden, model.dtype), live, self._compute)

    def reorder(self, parents: Tensor) -> None:
        arena = self._compute.arena
        count, beam = parents.shape
        firsts = torch.arange(0, count * beam, beam, device=parents.device)
        rows = (parents + firsts[:, None]).flatten()
        with arena.frame():
            moved = arena.take(len(rows), self._model.spec.dim)
            for part in (part for state in self._states for part in state):
                part[: len(rows)] = torch.index_select(part, 0, rows, out=moved)

    def keep(self, survivors: NDArray[np.intp]) -> None:
        attention = self._attention
        states = (h.view(-1, self._beam, h.shape[1]) for state in self._states for h in state)
        by_sentence = attention.keys, attention.values, attention.bias, *states
        for place, sentence in enumerate(survivors.tolist()):
            if place != sentence:
                for tensor in by_sentence:
                    tensor[place] = tensor[sentence]
