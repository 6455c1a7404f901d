"""A bidirectional encoder, and a decoder whose first layer is fed by attention at every step.

Like the Transformer, it has its backward pass beside its forward pass and takes every tensor from
one arena. Recurrences always run in fp32; bf16 applies to the output projection.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scrimp.data._corpus import Batch
from scrimp.models._model import IGNORE_INDEX, Head, Model
from scrimp.models.recurrent._attention import Attention, Pair
from scrimp.models.recurrent._layout import TimeMajor
from scrimp.models.recurrent._spec import DIRECTIONS, RecurrentSpec
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._geometry import padded_width
from scrimp.ops.recurrent._cells import CELLS, CellWeights, State
from scrimp.ops.recurrent._sweep import ArenaSweep, running
from scrimp.text._tokenizer import Ids

# Maps the gradient of a result to the gradient of its input.
Backward = Callable[[Tensor], Tensor]


class Recurrent(Model):
    spec: RecurrentSpec

    def _bind(self) -> None:
        super()._bind()
        spec = self.spec
        self._encoder = [
            [self._cell(f"encoder.{layer}.{direction}") for direction in DIRECTIONS]
            for layer in range(spec.encoder_layers)
        ]
        self.decoder = [self._cell(f"decoder.{layer}") for layer in range(spec.decoder_layers)]

    def _infer(self, batch: Batch, compute: Compute) -> tuple[Tensor, Tensor]:
        return self._forward(batch, compute, None, training=False)[:2]

    def _train(
        self, batch: Batch, compute: Compute, dropout: KeyedDropout | None, blocks: int, head: Head
    ) -> Tensor:
        hidden, labels, backward = self._forward(batch, compute, dropout, training=True)
        losses = head(hidden, labels)
        backward(hidden)
        return losses

    def encode(
        self,
        sources: list[Ids],
        layout: TimeMajor,
        order: NDArray[np.intp],
        compute: Compute,
        *,
        training: bool,
    ) -> tuple[Attention, Tensor, Callable[[Tensor, Tensor, Tensor], None]]:
        """Return the attention over `sources`, the decoder's initial h, and the backward pass.

        The results list the sentences in `order`.
        """
        arena = compute.arena
        dim = self.spec.dim
        weights = self.layers
        rows = layout.padded_rows(order, padded_width(int(layout.lengths.max())))
        filled = np.flatnonzero(rows >= 0)
        ids, row_of_slot, slot_of_row, bias = layout.upload(
            layout.column(np.concatenate(sources)),
            rows.clip(min=0).ravel(),
            filled[np.argsort(rows.ravel()[filled])],
            np.where(rows < 0, -np.inf, 0).astype(np.float32)[:, None],
        )
        values = arena.take(rows.size, 2 * dim)
        keys = arena.take(rows.size, dim)
        with arena.frame(keep=training):
            x = self.source_embedding.embed(ids, arena)
            steps = []
            for layer, cells in enumerate(self._encoder):
                x, step = self._layer(cells, layout.drop_(x, 2 * layer), layout, compute, training)
                steps.append(step)
            torch.index_select(x, 0, row_of_slot, out=values)
        compute.linear(values, weights["attention.keys"], keys)
        keys_values = keys.view(*rows.shape, dim), values.view(*rows.shape, 2 * dim)
        # The backward direction has read the whole sentence when it reaches the first token.
        summary = arena.take(len(rows), dim).copy_(keys_values[1][:, 0, dim:])
        start = compute.linear(summary, weights["decoder.start"]).tanh_()

        def backward(keys_grad: Tensor, values_grad: Tensor, start_grad: Tensor) -> None:
            start_grad *= start.square_().neg_().add_(1)
            summary_grad = compute.linear_backward(start_grad, summary, weights["decoder.start"])
            values_grad[:, 0, dim:] += summary_grad
            keys_grad = keys_grad.flatten(0, 1)
            values_grad = values_grad.flatten(0, 1)
            compute.add_weight_grad(keys_grad, values, weights["attention.keys"])
            compute.input_grad(keys_grad, weights["attention.keys"], add_to=values_grad)
            grad = torch.index_select(values_grad, 0, slot_of_row, out=x)
            for layer, step in reversed(list(enumerate(steps))):
                grad = layout.drop_(step(grad), 2 * layer)
            self.source_embedding.backward(ids, grad)

        return Attention(*keys_values, bias, weights["attention.score"], arena), start, backward

    def zero_state(self, count: int, compute: Compute) -> State:
        parts = 2 if self.spec.cell == "lstm" else 1
        return list(compute.take(parts, count, self.spec.dim).zero_())

    def _forward(
        self, batch: Batch, compute: Compute, dropout: KeyedDropout | None, *, training: bool
    ) -> tuple[Tensor, Tensor, Callable[[Tensor], None]]:
        """Return the input of the output projection, its rows' labels, and the backward pass."""
        compute = replace(compute, dtype=torch.float32)
        arena = compute.arena
        dim = self.spec.dim
        readout = self.layers["decoder.readout"]
        source = TimeMajor(batch.sources, arena)
        target = TimeMajor(batch.targets, arena)
        for layout in (source, target):
            layout.use_dropout(dropout, batch.numbers)
        attention, start, encoder_backward = self.encode(
            batch.sources, source, target.order, compute, training=training
        )

        # Dropout sites are even in the encoder and odd in the decoder.
        output_site = 2 * len(self.decoder) + 1
        tokens = np.concatenate(batch.targets)
        embedding = self.target_embedding
        # Each sentence starts from the end token before it.
        ids, targets = target.upload(target.column(np.roll(tokens, 1)), target.column(tokens))
        features = arena.take(target.rows, 3 * dim)  # the top layer's output, and the context
        x = target.drop_(embedding.embed(ids, arena), 1)
        x, attending_backward = self._attending(
            x, target, attention, start, features[:, dim:], compute, training
        )
        steps = []
        for layer, cell in enumerate(self.decoder[1:], start=1):
            x, step = self._layer([cell], target.drop_(x, 2 * layer + 1), target, compute, training)
            steps.append((layer, step))
        features[:, :dim] = x
        output = compute.linear(features, readout).tanh_()
        hidden = arena.take(compute.tiling.pad(target.rows), dim).zero_()
        target.drop_(hidden[: target.rows].copy_(output), output_site)
        labels = torch.full((len(hidden),), IGNORE_INDEX, device=arena.device)
        labels[: target.rows] = targets

        def backward(hidden_grad: Tensor) -> None:
            keys_values = arena.take(*attention.keys.shape), arena.take(*attention.values.shape)
            start_grad = arena.take(*start.shape)
            with arena.frame():
                grad = target.drop_(hidden_grad[: target.rows], output_site)
                grad *= output.square_().neg_().add_(1)
                features_grad = compute.linear_backward(grad, features, readout)
                grad = features_grad[:, :dim]
                for layer, step in reversed(steps):
                    grad = target.drop_(step(grad), 2 * layer + 1)
                grad = attending_backward(grad, features_grad[:, dim:], keys_values, start_grad)
                embedding.backward(ids, target.drop_(grad, 1))
            encoder_backward(*keys_values, start_grad)

        return hidden, labels, backward

    def _layer(
        self, cells: list[CellWeights], x: Tensor, layout: TimeMajor, compute: Compute, keep: bool
    ) -> tuple[Tensor, Backward]:
        """Run a layer of one or two directions, and return its output and backward pass.

        The layer has a residual connection if its input and output have the same width.
        """
        count = len(layout.order)
        out = compute.take(len(x), len(cells) * self.spec.dim)
        sweeps = []
        orders = layout.steps, layout.steps[::-1]
        for cell, steps, columns in zip(cells, orders, out.chunk(len(cells), 1), strict=False):
            with compute.arena.frame(keep):
                sweeps.append(ArenaSweep(self.spec.cell, cell, steps, compute))
                sweeps[-1].forward(x, self.zero_state(count, compute), columns, keep)
        is_residual = out.shape == x.shape
        if is_residual:
            out += x

        def backward(grad: Tensor) -> Tensor:
            x_grad = compute.take(*x.shape)
            x_grad[:] = grad if is_residual else 0
            for sweep, columns in zip(sweeps, grad.chunk(len(cells), 1), strict=True):
                with compute.arena.frame():
                    sweep.backward(columns, self.zero_state(count, compute), x_grad, learn=True)
            return x_grad

        return out, backward

    def _attending(
        self,
        x: Tensor,
        layout: TimeMajor,
        attention: Attention,
        start: Tensor,
        context_out: Tensor,
        compute: Compute,
        keep: bool,
    ) -> tuple[Tensor, Callable[[Tensor, Tensor, Pair, Tensor], Tensor]]:
        """Run the first decoder layer, and return its output and backward pass.

        At each step, the previous h queries attention for a context, which joins the step's input.
        """
        arena = compute.arena
        dim = self.spec.dim
        slots = attention.keys.shape[1]
        to_query = self.layers["attention.query"]
        from_context = self.layers["decoder.context"]
        out = arena.take(len(x), dim)
        with arena.frame(keep):
            queries = arena.take(len(x), 1, dim)
            contexts = arena.take(len(x), 1, 2 * dim)
            # Without a backward pass, every step can reuse the same rows of attention weights.
            weights = arena.take(len(x) if keep else len(start), 1, slots)
            cell = CELLS[self.spec.cell](self.decoder[0], x, compute)
            state = self.zero_state(len(start), compute)
            state[0].copy_(start)
            for rows, part in running(layout.steps, state):
                compute.linear(part[0], to_query, queries[rows, 0])
                kept = rows if keep else slice(len(part[0]))
                attention.forward(queries[rows], weights[kept], contexts[rows])
                compute.linear(contexts[rows, 0], from_context, cell.gates[rows], add=True)
                cell.step(rows, part, out[rows])
            context_out.copy_(contexts[:, 0])

        def backward(grad: Tensor, context_grad: Tensor, grads: Pair, start_grad: Tensor) -> Tensor:
            context_grad = arena.take(*context_grad.shape).copy_(context_grad)
            state_grad = self.zero_state(len(start), compute)
            for padded in grads:
                padded.zero_()
            with arena.frame():
                cell.begin_backward()
                for rows, part in running(layout.steps[::-1], state_grad):
                    part[0].add_(grad[rows])
                    cell.step_backward(rows, part)
                    compute.input_grad(cell.gates[rows], from_context, add_to=context_grad[rows])
                    attention.backward_(
                        queries[rows], weights[rows], context_grad[rows, None], grads
                    )
                    compute.input_grad(queries[rows, 0], to_query, add_to=part[0])
            start_grad.copy_(state_grad[0])
            compute.add_weight_grad(queries[:, 0], cell.previous, to_query)
            compute.add_weight_grad(cell.gates, contexts[:, 0], from_context)
            cell.add_weight_grads()
            cell.add_input_grad(x.zero_())
            return x

        return out, backward

    def _cell(self, name: str) -> CellWeights:
        return CellWeights(*(self.layers[f"{name}.{part}"] for part in ("input", "hidden", "bias")))
