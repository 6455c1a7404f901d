"""Drop-in replacements for torch's recurrent layers that take a `memory=` budget."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from scrimp.errors import InputError
from scrimp.memory._devices import get_device
from scrimp.memory._sizes import Size, check_size, parse_size, require_bytes
from scrimp.nn._rnn_function import Recurrence, RnnJob
from scrimp.nn._rnn_network import Timeline
from scrimp.nn._rnn_plan import RnnPlan, RnnShape, least_rnn_bytes, plan_rnn
from scrimp.ops._dropout import KeyedDropout, SequenceRows, drawn_number
from scrimp.ops._gemm import choose_tiling
from scrimp.ops._geometry import Tiling
from scrimp.utils._context import IS_TRACING, PASS_ROWS

_TILING = Tiling((512, 256, 64, 16))
_States = list[Tensor]  # h, and then c for an LSTM


class _Budgeted(nn.RNNBase):
    """The base of `LSTM`, `GRU` and `RNN`, which adds the `memory` budget to torch's layer."""

    def __init__(self, *args: Any, memory: Size | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        if memory is not None:
            check_size(memory)
        self.memory = memory

    def extra_repr(self) -> str:
        """Describe the layer for `repr`.

        Returns:
            The description that torch's layer gives, followed by `memory`.
        """
        return f"{super().extra_repr()}, memory={self.memory!r}"

    def forward(self, input: Any, hx: Any = None) -> Any:
        """Run the layer over a batch of sequences, as torch's layer does.

        Args:
            input: A `PackedSequence`, or a tensor of shape (time, batch, features), (batch, time,
                features) with `batch_first`, or (time, features) for a single sequence.
            hx: The initial state: `(h, c)` for an LSTM, and `h` otherwise. None means zeros.

        Returns:
            The output and the final state, in the form that torch's layer gives them.

        Raises:
            InputError: If `memory` is set and is not a valid size, `input` has neither 2 nor 3
                dimensions, or the device is unsupported.
            BudgetTooSmall: If `memory` is too small for this input.
        """
        given = input.data if isinstance(input, PackedSequence) else input
        # A trace takes no memory, and knows how rows flow through torch's own layer.
        if self.memory is None or not given.numel() or IS_TRACING.get():
            return super().forward(input, hx)
        first = self._as_states(hx)
        if isinstance(input, PackedSequence):
            out, last = self._packed(input, first)
        elif input.dim() == 2:
            out, last = self._unbatched(input, first)
        elif input.dim() != 3:
            raise InputError(f"Expected an input of 2 or 3 dimensions, but got {input.dim()}.")
        elif self.batch_first:
            out, last = self._dense(input.transpose(0, 1), first)
            out = out.transpose(0, 1)
        else:
            out, last = self._dense(input, first)
        if self.mode == "LSTM":
            return out, tuple(last)
        return out, last[0]

    def _as_states(self, hx: Any) -> _States | None:
        if hx is None:
            return None
        if self.mode == "LSTM":
            return list(hx)
        return [hx]

    def _unbatched(self, x: Tensor, first: _States | None) -> tuple[Any, _States]:
        """Run a single sequence as a batch of one."""
        if first is not None:
            first = [part[:, None] for part in first]
        out, last = self._dense(x[:, None], first)
        return out[:, 0], [part[:, 0] for part in last]

    def _dense(self, x: Tensor, first: _States | None) -> tuple[Any, _States]:
        self.check_input(x, None)
        return self._run(x, [x.shape[1]] * len(x), first, None)

    def _packed(self, x: PackedSequence, first: _States | None) -> tuple[Any, _States]:
        self.check_input(x.data, x.batch_sizes)
        out, last = self._run(x.data, x.batch_sizes.tolist(), first, x.sorted_indices)
        if x.unsorted_indices is not None:
            last = [part[:, x.unsorted_indices] for part in last]
        return PackedSequence(out, *x[1:]), last

    def _run(
        self, x: Tensor, sizes: list[int], first: _States | None, order: Tensor | None
    ) -> tuple[Tensor, _States]:
        """Plan and run the layer. Return the output and the final states.

        `sizes` is the batch size at each time step. `order` sorts the initial states `first` into
        the batch order of a packed input.
        """
        parameters = [parameter for cell in self.all_weights for parameter in cell]
        like = parameters[0]
        shape = self._shape(sizes, parameters)
        plan, tiling = self._plan(shape, like)
        first = self._initial_states(first, order, shape, like)
        dropout = None
        rows = None
        if shape.dropout:  # one draw from torch's generator seeds every mask of this call
            key = (drawn_number(),)
            dropout = KeyedDropout(self.dropout, shape.output_size, key, like.device)
            rows = SequenceRows(sizes, order, _row_numbers(shape.batch))
        job = RnnJob(shape, plan, tiling, Timeline(sizes, rows), dropout, self._roles())
        out, *last = Recurrence.apply(job, x, *first, *parameters)  # type: ignore[no-untyped-call]
        return out, last

    def _shape(self, sizes: list[int], parameters: list[nn.Parameter]) -> RnnShape:
        return RnnShape(
            kind=self.mode.lower(),
            steps=len(sizes),
            batch=sizes[0],
            rows=sum(sizes),
            input_size=self.input_size,
            hidden_size=self.hidden_size,
            proj_size=self.proj_size,
            layers=self.num_layers,
            directions=2 if self.bidirectional else 1,
            parameters=sum(parameter.numel() for parameter in parameters),
            itemsize=parameters[0].element_size(),
            dropout=self.training and self.dropout > 0 and self.num_layers > 1,
        )

    def _plan(self, shape: RnnShape, like: Tensor) -> tuple[RnnPlan, Tiling]:
        """Divide the budget between the kernels and the layer, or raise `BudgetTooSmall`."""
        assert self.memory is not None
        budget = parse_size(self.memory, get_device(like.device).available_bytes)
        least = least_rnn_bytes(shape)
        tiling, kernel_bytes = choose_tiling(_TILING, like, budget - least)
        require_bytes(budget, least + kernel_bytes, f"This {type(self).__name__} on this input")
        return plan_rnn(shape, budget - kernel_bytes, like.device.type), tiling

    def _initial_states(
        self, given: _States | None, order: Tensor | None, shape: RnnShape, like: Tensor
    ) -> _States:
        """Return the given states, or zeros, in the input's batch order and the weights' type."""
        shapes = [(shape.cells, shape.batch, width) for width in shape.state_sizes]
        states = given or [like.new_zeros(expected) for expected in shapes]
        for part, expected in zip(states, shapes, strict=True):
            self.check_hidden_size(part, expected)
        if order is None:
            return [part.to(like.dtype) for part in states]
        return [part[:, order].to(like.dtype) for part in states]

    def _roles(self) -> list[str]:
        """Name the parameters of one cell, in torch's order."""
        roles = ["input", "hidden"]
        if self.bias:
            roles += ["input_bias", "hidden_bias"]
        if self.proj_size:
            roles.append("projection")
        return roles


def _row_numbers(sequences: int) -> NDArray[np.int64]:
    """Return the numbers that key dropout. In `TrainStep` they are those of the whole batch."""
    in_pass = PASS_ROWS.get()
    if in_pass is None or sequences % len(in_pass):
        return np.arange(sequences)
    return np.asarray(in_pass)


class LSTM(_Budgeted, nn.LSTM):
    """A drop-in `torch.nn.LSTM` that runs sequences of any length within a memory budget.

    It splits time into segments, and recomputes each segment's activations in the backward pass.

    Args:
        *args: The positional arguments of `torch.nn.LSTM`.
        memory: The most tensor memory to hold at once, forward and backward, beyond the inputs,
            the results and their gradients. Give bytes, or a size such as "64MiB" or "10%". With
            None there is no limit, and torch's own code runs.
        **options: The keyword arguments of `torch.nn.LSTM`.

    Attributes:
        memory: The memory budget. It may be changed between calls.

    Raises:
        InputError: If `memory` is not a valid size.
    """


class GRU(_Budgeted, nn.GRU):
    """A drop-in `torch.nn.GRU` that runs sequences of any length within a memory budget.

    It splits time into segments, and recomputes each segment's activations in the backward pass.

    Args:
        *args: The positional arguments of `torch.nn.GRU`.
        memory: The most tensor memory to hold at once, forward and backward, beyond the inputs,
            the results and their gradients. Give bytes, or a size such as "64MiB" or "10%". With
            None there is no limit, and torch's own code runs.
        **options: The keyword arguments of `torch.nn.GRU`.

    Attributes:
        memory: The memory budget. It may be changed between calls.

    Raises:
        InputError: If `memory` is not a valid size.
    """


class RNN(_Budgeted, nn.RNN):
    """A drop-in `torch.nn.RNN` that runs sequences of any length within a memory budget.

    It splits time into segments, and recomputes each segment's activations in the backward pass.

    Args:
        *args: The positional arguments of `torch.nn.RNN`.
        memory: The most tensor memory to hold at once, forward and backward, beyond the inputs,
            the results and their gradients. Give bytes, or a size such as "64MiB" or "10%". With
            None there is no limit, and torch's own code runs.
        **options: The keyword arguments of `torch.nn.RNN`.

    Attributes:
        memory: The memory budget. It may be changed between calls.

    Raises:
        InputError: If `memory` is not a valid size.
    """
