"""A sweep through torch's own recurrent layer, which is cuDNN on CUDA and oneDNN on a CPU."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from scrimp.ops._compute import Compute
from scrimp.ops.recurrent._cells import CellWeights, State
from scrimp.recompute._seeded import gradients


class FusedSweep:
    """A `Sweep` that calls torch's fused recurrent layer.

    Keeps: the library's own copy of the weights and its saved activations, outside the arena.
    """

    def __init__(
        self, kind: str, weights: CellWeights, steps: Sequence[slice], compute: Compute
    ) -> None:
        self._weights = [weight for weight in vars(weights).values() if weight is not None]
        self._layer = _layer(kind, weights)
        names = [name for name, _ in self._layer.named_parameters()]
        for name, weight in zip(names, self._weights, strict=True):
            setattr(self._layer, name, nn.Parameter(weight.value.data))
        self._layer.flatten_parameters()  # for cuDNN; it moves these aliases, not the weights
        # Each run of steps with one batch size is a call, since in reverse the batch grows.
        runs = groupby(steps, key=lambda rows: rows.stop - rows.start)
        self._runs = [(batch, list(run)) for batch, run in runs]
        self._graphs: list[tuple[list[Tensor], list[Tensor]]] = []

    def forward(self, x: Tensor, state: State, out: Tensor, keep: bool) -> None:
        for batch, run in self._runs:
            parts = _in_order(x, run), *(part[None, :batch] for part in state)
            inputs = [part.clone().requires_grad_(keep) for part in parts]
            with torch.set_grad_enabled(keep):
                if len(state) > 1:  # an LSTM takes and returns (h, c)
                    y, last = self._layer(inputs[0], tuple(inputs[1:]))
                    outputs = [y, *last]
                else:
                    y, last = self._layer(inputs[0], inputs[1])
                    outputs = [y, last]
            _rows(out, run).copy_(_flipped(y, run))
            for part, new in zip(state, outputs[1:], strict=True):
                part[:batch] = new[0]
            if keep:
                self._graphs.append((inputs, outputs))

    def replay(self, x: Tensor, state: State, out: Tensor) -> None:
        self.forward(x, state, out, keep=True)

    def backward(self, out_grad: Tensor, state_grad: State, x_grad: Tensor, learn: bool) -> None:
        parameters = list(self._layer.parameters()) if learn else []
        for batch, run in reversed(self._runs):
            inputs, outputs = self._graphs.pop()
            seeds = [_in_order(out_grad, run), *(part[None, :batch] for part in state_grad)]
            grads: list[Any] = gradients(outputs, seeds, [*inputs, *parameters])
            _rows(x_grad, run).add_(_flipped(grads[0], run))
            for part, grad in zip(state_grad, grads[1:], strict=False):
                part[:batch] = grad[0]
            for weight, grad in zip(self._weights, grads[len(inputs) :], strict=False):
                if weight.grad.numel():
                    weight.grad.add_(grad)


def _layer(kind: str, weights: CellWeights) -> nn.RNNBase:
    """Build torch's layer on the meta device, so that it draws no random numbers."""
    like = weights.input.value
    size = weights.hidden.value.shape[1]
    options: dict[str, Any] = {"bias": bool(weights.input_bias), "dtype": like.dtype}
    if weights.projection is not None:
        options["proj_size"], size = weights.projection.value.shape
    if kind.startswith("rnn_"):
        options["nonlinearity"] = kind.removeprefix("rnn_")
    layer = {"lstm": nn.LSTM, "gru": nn.GRU}.get(kind, nn.RNN)
    return layer(like.shape[1], size, device="meta", **options)  # type: ignore[no-any-return]


def _rows(packed: Tensor, run: list[slice]) -> Tensor:
    """View a run's rows as (time, batch, width), earliest first."""
    start = min(run[0].start, run[-1].start)
    stop = max(run[0].stop, run[-1].stop)
    return packed[start:stop].view(len(run), -1, packed.shape[1])


def _flipped(by_time: Tensor, run: list[slice]) -> Tensor:
    """Reverse the time axis if the run goes backwards in time."""
    return by_time.flip(0) if run[0].start > run[-1].start else by_time


def _in_order(packed: Tensor, run: list[slice]) -> Tensor:
    """Return a run's rows as (time, batch, width), in the order in which its steps run."""
    return _flipped(_rows(packed, run), run)
