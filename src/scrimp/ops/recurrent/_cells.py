"""Recurrent cells over a run of time steps, with their backward passes.

Only what depends on the previous step runs step by step. The input matmul, the weight gradients and
the derivatives of the activations are each computed once, for all the rows of the run.

Shapes: R rows in the run, one for each sequence at each step; H hidden size. A state is a list, [h]
or [h, c], that has a row for each running sequence and is updated in place.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp.ops._compute import Compute
from scrimp.ops._weights import Weight

State = list[Tensor]


@dataclass(frozen=True)
class CellWeights:
    """The weights of one cell, in torch's layout and gate order."""

    input: Weight
    hidden: Weight
    input_bias: Weight | None = None
    hidden_bias: Weight | None = None
    projection: Weight | None = None


class Cell(ABC):
    """A recurrent cell with its saved activations for one run of time steps.

    Keeps: `_geometry.saved_per_row` values for each row. The backward pass overwrites them, and
    takes H more for each row.
    """

    def __init__(self, weights: CellWeights, x: Tensor, compute: Compute) -> None:
        self._weights = weights
        self._x = x
        self._compute = compute
        # This holds the gates' pre-activations, then their values, and finally their gradients.
        self.gates = compute.linear(x, weights.input)
        self.previous = compute.take(len(x), weights.hidden.value.shape[1])
        self._hidden_gates = self._take_saved()
        for gates, biases in self._biases():
            gates += sum(bias.value for bias in biases)

    def step(self, rows: slice, state: State, out: Tensor) -> None:
        """Advance the state by one step, and copy the new h to `out`."""
        previous = self.previous[rows].copy_(state[0])
        self._compute.linear(previous, self._weights.hidden, self._hidden_gates[rows], add=True)
        self._activate(rows, state)
        out.copy_(state[0])

    def replay(self, steps: Sequence[tuple[slice, State]], out: Tensor) -> None:
        """Recompute the saved activations of earlier steps, whose outputs are still in `out`."""
        for rows, state in steps:
            self.step(rows, state, out[rows])

    @abstractmethod
    def begin_backward(self) -> None:
        """Turn the saved activations into the factors that `step_backward` multiplies by."""

    @abstractmethod
    def step_backward(self, rows: slice, grads: State) -> None:
        """Turn the gradient of the state after this step into that of the state before it."""

    def add_weight_grads(self) -> None:
        weights = self._weights
        compute = self._compute
        compute.add_weight_grad(self.gates, self._x, weights.input)
        compute.add_weight_grad(self._hidden_gates, self.previous, weights.hidden)
        for gates, biases in self._biases():
            total = gates.sum(0)
            for bias in biases:
                if bias.grad.numel():
                    bias.grad.add_(total)

    def add_input_grad(self, total: Tensor) -> None:
        self._compute.input_grad(self.gates, self._weights.input, add_to=total)

    def _biases(self) -> list[tuple[Tensor, list[Weight]]]:
        """Pair each tensor of gates with all its biases, so that one pass over it handles them."""
        biases = self._weights.input_bias, self._weights.hidden_bias
        first, second = ([bias] if bias else [] for bias in biases)
        groups = [(self.gates, first), (self._hidden_gates, second)]
        if self._hidden_gates is self.gates:
            groups = [(self.gates, first + second)]
        return [group for group in groups if group[1]]

    def _take_saved(self) -> Tensor:
        """Allocate the other saved activations, and return the tensor the hidden matmul adds to."""
        return self.gates

    @abstractmethod
    def _activate(self, rows: slice, state: State) -> None: ...

    def _back_through_hidden(self, rows: slice, h_grad: Tensor) -> None:
        self._compute.input_grad(self._hidden_gates[rows], self._weights.hidden, add_to=h_grad)


class TanhCell(Cell):
    def _activate(self, rows: slice, state: State) -> None:
        state[0].copy_(self.gates[rows].tanh_())

    def begin_backward(self) -> None:
        self.gates.square_().neg_().add_(1)

    def step_backward(self, rows: slice, grads: State) -> None:
        self.gates[rows].mul_(grads[0])
        self._back_through_hidden(rows, grads[0].zero_())


class ReluCell(TanhCell):
    def _activate(self, rows: slice, state: State) -> None:
        state[0].copy_(self.gates[rows].relu_())

    def begin_backward(self) -> None:
        self.gates.sign_()


class GruCell(Cell):
    def _take_saved(self) -> Tensor:
        # The reset gate scales only the hidden part of the new gate, so the parts stay apart.
        return self._compute.take(*self.gates.shape).zero_()

    def _activate(self, rows: slice, state: State) -> None:
        gates = self.gates[rows]
        hidden = self._hidden_gates[rows]
        size = state[0].shape[1]
        reset, update, new = gates.chunk(3, 1)
        gates[:, : 2 * size].add_(hidden[:, : 2 * size]).sigmoid_()
        new.addcmul_(reset, hidden[:, 2 * size :]).tanh_()
        torch.lerp(new, state[0], update, out=state[0])

    def begin_backward(self) -> None:
        reset, update, new = self.gates.chunk(3, 1)
        by_reset, by_update, by_new = self._hidden_gates.chunk(3, 1)
        self._update = self._compute.take(*update.shape).copy_(update)
        keep = update.neg_().add_(1)
        torch.sub(self.previous, new, out=by_update).mul_(self._update).mul_(keep)
        torch.addcmul(keep, keep, new.square_(), value=-1, out=new)
        by_reset.copy_(by_new)
        torch.mul(new, reset, out=by_new)
        by_reset.mul_(by_new).addcmul_(by_reset, reset, value=-1)
        reset.copy_(by_reset)
        update.copy_(by_update)

    def step_backward(self, rows: slice, grads: State) -> None:
        (h_grad,) = grads
        for gates in (self.gates, self._hidden_gates):
            gates[rows].view(len(h_grad), 3, -1).mul_(h_grad[:, None])
        self._back_through_hidden(rows, h_grad.mul_(self._update[rows]))


class LstmCell(Cell):
    def _take_saved(self) -> Tensor:
        take = self._compute.take
        shape = len(self.gates), self.gates.shape[1] // 4
        self._c_before = take(*shape)
        self._tanh_c = take(*shape)
        if self._weights.projection is not None:
            self._unprojected = take(*shape)
            self._h_grad = take(*self.previous.shape)
        return self.gates

    def _activate(self, rows: slice, state: State) -> None:
        h, c = state
        i, f, g, o = self._activate_gates(rows)
        self._c_before[rows] = c
        tanh_c = torch.tanh(c.mul_(f).addcmul_(i, g), out=self._tanh_c[rows])
        projection = self._weights.projection
        if projection is None:
            torch.mul(o, tanh_c, out=h)
        else:
            self._compute.linear(torch.mul(o, tanh_c, out=self._unprojected[rows]), projection, h)

    def replay(self, steps: Sequence[tuple[slice, State]], out: Tensor) -> None:
        """Recompute the saved activations with one hidden matmul, since every h is known.

        Only c is computed step by step. A cell with a projection reruns every step in full.
        """
        if self._weights.projection is not None:
            super().replay(steps, out)
            return
        for rows, (h, _) in steps:
            self.previous[rows] = h
            h.copy_(out[rows])
        self._compute.linear(self.previous, self._weights.hidden, self.gates, add=True)
        i, f, g, _ = self._activate_gates(slice(None))
        written = torch.mul(i, g, out=self._tanh_c)
        for rows, (_, c) in steps:
            self._c_before[rows] = c
            torch.addcmul(written[rows], f[rows], c, out=c)
        written.addcmul_(f, self._c_before).tanh_()

    def _activate_gates(self, rows: slice) -> tuple[Tensor, ...]:
        """Apply the gates' activation functions in place, and return i, f, g and o."""
        gates = self.gates[rows]
        i, f, g, o = gates.chunk(4, 1)
        # tanh is fast only on contiguous rows. One sigmoid on four gates beats two calls on three.
        tanh_g = self._tanh_c[rows].copy_(g).tanh_()
        gates.sigmoid_()
        return i, f, g.copy_(tanh_g), o

    def begin_backward(self) -> None:
        i, f, g, o = self.gates.chunk(4, 1)
        with self._compute.arena.frame():
            product = self._compute.take(*i.shape)

            def rest(whole: Tensor, factor: Tensor, out: Tensor) -> None:
                torch.addcmul(whole, product, factor, value=-1, out=out)

            torch.mul(o, self._tanh_c, out=product)
            rest(o, self._tanh_c, out=self._tanh_c)  # ∂h/∂c = o (1 − tanh² c)
            rest(product, o, out=o)  # tanh c · o (1 − o)
            torch.mul(i, g, out=product)
            rest(i, g, out=g)  # i (1 − g²)
            rest(product, i, out=i)  # g · i (1 − i)
            torch.mul(f, self._c_before, out=product)
            self._c_before.copy_(f)  # ∂c/∂c_before
            rest(product, f, out=f)  # c_before · f (1 − f)

    def step_backward(self, rows: slice, grads: State) -> None:
        h_grad, c_grad = grads
        with self._compute.arena.frame():
            out_grad = h_grad
            projection = self._weights.projection
            if projection is not None:
                out_grad = self._compute.input_grad(self._h_grad[rows].copy_(h_grad), projection)
            c_grad.addcmul_(out_grad, self._tanh_c[rows])
            gates = self.gates[rows].view(len(h_grad), 4, -1)
            gates[:, :3].mul_(c_grad[:, None])
            gates[:, 3].mul_(out_grad)
        c_grad.mul_(self._c_before[rows])
        self._back_through_hidden(rows, h_grad.zero_())

    def add_weight_grads(self) -> None:
        super().add_weight_grads()
        projection = self._weights.projection
        if projection is not None:
            self._compute.add_weight_grad(self._h_grad, self._unprojected, projection)


CELLS: dict[str, type[Cell]] = {
    "lstm": LstmCell,
    "gru": GruCell,
    "rnn_tanh": TanhCell,
    "rnn_relu": ReluCell,
}
