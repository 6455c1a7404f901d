"""Running torch's stacked RNNs a layer at a time, so that the dropout between layers is ours.

Their own masks depend on a row's place in the batch. cuDNN's also come from a state of its own,
which activation checkpointing does not restore.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

RNNS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class RnnCall(NamedTuple):
    """The arguments of one of `RNNS`, as `nn.RNNBase` passes them."""

    x: Tensor
    batch_sizes: Tensor | None  # of a packed sequence
    state: Any  # a tensor, or two for an LSTM
    weights: list[Tensor]
    has_biases: bool
    layers: int
    rate: float
    is_training: bool
    is_bidirectional: bool
    is_batch_first: bool = False

    @staticmethod
    def of(args: tuple[Any, ...]) -> "RnnCall":
        is_packed = not isinstance(args[3], bool)  # `batch_sizes` moves the weights to that place
        if is_packed:
            return RnnCall(*args)
        x, *others = args
        return RnnCall(x, None, *others)

    @property
    def has_dropout(self) -> bool:
        return self.is_training and self.rate > 0 and self.layers > 1

    @property
    def states(self) -> list[Tensor]:
        if isinstance(self.state, Tensor):
            return [self.state]
        return list(self.state)

    def arguments(self) -> tuple[Any, ...]:
        x, batch_sizes, *common, is_batch_first = self
        if batch_sizes is None:
            return x, *common, is_batch_first
        return x, batch_sizes, *common


def by_layers(func: Any, call: RnnCall, drop: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """Return what `func` does, with `drop` applied to the input of every layer but the first."""
    each = len(call.weights) // call.layers
    x = call.x
    finals = []
    for layer in range(call.layers):
        states = [state.chunk(call.layers)[layer] for state in call.states]
        one_layer = call._replace(
            x=drop(x) if layer else x,
            state=states if func is torch.lstm else states[0],
            weights=call.weights[layer * each : (layer + 1) * each],
            layers=1,
            rate=0.0,
        )
        with warnings.catch_warnings():  # cuDNN copies a layer out of the stack's weights
            warnings.filterwarnings("ignore", "RNN module weights are not part")
            x, *final = func(*one_layer.arguments())
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))
