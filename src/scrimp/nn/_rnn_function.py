"""A whole recurrent network as one autograd Function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scrimp.memory._allocator import trim_heap
from scrimp.memory._arena import Arena
from scrimp.memory._workspace import workspace
from scrimp.nn._rnn_network import Key, Network, States, Timeline
from scrimp.nn._rnn_passes import BothWays, Grads, OneWay, Part
from scrimp.nn._rnn_plan import RnnPlan, RnnShape
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.ops._geometry import Tiling, spans
from scrimp.ops._weights import Weight
from scrimp.ops.recurrent._cells import CellWeights
from scrimp.ops.recurrent._fused_sweep import FusedSweep
from scrimp.ops.recurrent._sweep import ArenaSweep, Sweep

Pass = OneWay | BothWays


@dataclass(frozen=True)
class RnnJob:
    """The shape, plan and settings of one call of a recurrent layer."""

    shape: RnnShape
    plan: RnnPlan
    tiling: Tiling
    timeline: Timeline
    dropout: KeyedDropout | None
    roles: Sequence[str]  # the `CellWeights` field for each parameter of a cell, in order

    @property
    def keys(self) -> list[Key]:
        """The (layer, direction) of each cell, in torch's order."""
        shape = self.shape
        return [(layer, way) for layer in range(shape.layers) for way in range(shape.directions)]

    @property
    def replays(self) -> bool:
        """Whether the backward pass reuses the output. Only an LSTM with no projection gains."""
        return self.shape.is_plain_lstm and not self.plan.both_ways

    def stages(self) -> list[list[list[Key]]]:
        """Return the cells of each pass, grouped into stages that run one after another.

        The passes of a stage write side by side into one full-length output.
        """
        if self.plan.both_ways or self.shape.directions == 1:
            return [[self.keys]]
        stages = []
        for layer in range(self.shape.layers):
            forward_pass = [(layer, 0)]
            backward_pass = [(layer, 1)]
            stages.append([forward_pass, backward_pass])
        return stages

    @contextmanager
    def compute(self, like: Tensor) -> Iterator[Compute]:
        """Borrow the plan's scratch memory as an arena, and turn autocast off."""
        with (
            workspace(like.device).borrow(self.plan.scratch_bytes) as scratch,
            torch.autocast(like.device.type, enabled=False),
        ):
            yield Compute(Arena(scratch), like.dtype, self.tiling)

    def split(self, stacked: Sequence[Tensor]) -> States:
        """Split torch's stacked state tensors into a state for each cell."""
        return {key: [part[place] for part in stacked] for place, key in enumerate(self.keys)}

    def join(self, states: States) -> list[Tensor]:
        """Stack the cells' states into torch's layout."""
        ordered = [states[key] for key in self.keys]
        return [torch.stack(parts) for parts in zip(*ordered, strict=True)]

    def cell_weights(
        self, parameters: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> dict[Key, CellWeights]:
        """Group the flat lists of parameters and gradient buffers by cell."""
        weights = (_weight(*pair) for pair in zip(parameters, grads, strict=True))
        cells = {}
        for key in self.keys:
            by_role = {role: next(weights) for role in self.roles}
            cells[key] = CellWeights(**by_role)
        return cells


def _weight(parameter: Tensor, grad: Tensor | None) -> Weight:
    if grad is None:
        grad = parameter.new_empty(0)  # the mark of a weight that needs no gradient
    return Weight(parameter.detach(), parameter.detach(), grad)


def _sweep(is_fused: bool) -> type[Sweep]:
    return FusedSweep if is_fused else ArenaSweep


class _Run:
    """One forward pass, with the states and the outputs between layers that backward needs."""

    def __init__(self, job: RnnJob, x: Tensor, tensors: Sequence[Tensor]) -> None:
        count = len(job.shape.state_sizes)
        self._job = job
        self._x = x.detach()
        self._first = job.split([tensor.detach() for tensor in tensors[:count]])
        self._parameters = tensors[count:]
        weights = job.cell_weights(self._parameters, [None] * len(self._parameters))
        plain, saving = map(_sweep, job.plan.fused)
        self._network = Network(job.shape.kind, weights, job.timeline, job.dropout, plain, saving)
        self._stages: list[tuple[Tensor, list[Pass]]] = []  # each with its input

    def forward(self) -> tuple[Tensor, ...]:
        """Return the output, followed by the final states."""
        job = self._job
        like = self._parameters[0]
        last = States()
        source = self._x
        with job.compute(like) as compute:
            for stage in job.stages():
                out = like.new_empty(*source.shape[:-1], job.shape.output_size)
                passes = []
                for keys, columns in zip(stage, out.detach().chunk(len(stage), -1), strict=True):
                    passes.append(self._pass(keys, source, columns))
                    last |= passes[-1].forward(columns, compute)
                self._stages.append((source, passes))
                source = out
        was_fused, _ = job.plan.fused
        was_segmented = job.plan.segment_steps < job.shape.steps
        if like.is_cpu and was_fused and was_segmented:
            trim_heap()  # the fused kernel has freed its scratch, but it would stay resident
        return source, *job.join(last)

    def backward(
        self, out_grad: Any, last_grads: Sequence[Tensor], wanted: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of x, the initial states and the parameters.

        `wanted` says whether each of them needs a gradient.
        """
        job = self._job
        parameters = self._parameters
        needs = zip(parameters, wanted[-len(parameters) :], strict=True)
        weight_grads = [torch.zeros_like(p) if needed else None for p, needed in needs]
        self._network.use_weights(job.cell_weights(parameters, weight_grads))
        first = States()
        last = job.split(last_grads)
        with job.compute(parameters[0]) as compute:
            while self._stages:
                source, passes = self._stages.pop()
                source_is_x = not self._stages
                is_needed = wanted[0] or not source_is_x
                source_grad = torch.zeros_like(source) if is_needed else None
                for way, columns in zip(passes, out_grad.chunk(len(passes), -1), strict=True):
                    first |= way.backward(Grads(columns, last, source_grad), compute)
                out_grad = source_grad
        return out_grad, *job.join(first), *weight_grads

    def _pass(self, keys: list[Key], source: Tensor, out: Tensor) -> Pass:
        plan = self._job.plan
        segments = list(spans(self._job.shape.steps, plan.segment_steps))
        result = out if self._job.replays else None
        part = Part(self._network, keys, segments, source, result)
        if plan.both_ways:
            return BothWays(part, self._first)
        return OneWay(part, self._first, plan.slots)


class Recurrence(torch.autograd.Function):
    """The computation of torch's recurrent layer, with activation checkpointing over time.

    It saves its inputs and the states between some segments. The saved activations of one segment
    at a time are held in the workspace.
    """

    @staticmethod
    def forward(ctx: Any, job: RnnJob, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Run the network. `tensors` holds h, then c for an LSTM, then the parameters."""
        ctx.job = job
        ctx.run = _Run(job, x, tensors)
        results: tuple[Tensor, ...] = ctx.run.forward()
        # If backward reads the output, save it so that autograd detects in-place changes to it.
        replayed = results[0] if job.replays else None
        ctx.save_for_backward(replayed, x, *tensors)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *last_grads: Tensor) -> tuple[Tensor | None, ...]:
        _, x, *tensors = ctx.saved_tensors
        run = ctx.run
        ctx.run = None
        if run is None:  # this is a second backward pass, and the first freed the stored states
            run = _Run(ctx.job, x, tensors)
            run.forward()
        return None, *run.backward(grad, last_grads, ctx.needs_input_grad[1:])
