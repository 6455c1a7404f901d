"""One forward pass on ghosts, and the structure that it shows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from scrimp.train_step._blocks import Block, checkpointing
from scrimp.train_step._hugging_face import every_layer, experts_one_by_one
from scrimp.train_step._passes import Passes
from scrimp.train_step._rows import RowBatch, copy_of
from scrimp.train_step.interception._layouts import Layouts
from scrimp.train_step.interception._noise import Noise
from scrimp.train_step.tracing._dependence import (
    PENALTY,
    Along,
    Crossed,
    Dependence,
    Summed,
    as_sum,
)
from scrimp.train_step.tracing._dropout_sites import DropoutSites
from scrimp.train_step.tracing._facts import Constants, Facts, Findings, rounded
from scrimp.train_step.tracing._ghosts import Ghost, ghost_like
from scrimp.train_step.tracing._reads import Reads
from scrimp.train_step.tracing._state_changes import StateChanges
from scrimp.train_step.tracing._tracer import LARGEST_REAL, Tracer
from scrimp.utils._context import IS_TRACING, setting
from scrimp.utils._pytree import tensors_in

CONSTANT = "a constant"
_LOSS = "its loss"  # the name of the first sum, as a refusal gives it


class Entry(NamedTuple):
    """A constant that a row meets, or else the factor that the row has in the sum of that name."""

    name: str
    value: Hashable  # None for a factor that divides by 0
    terms: int | None = None  # that have this factor, unless values decide how many


Signature = frozenset[Entry]


@dataclass
class Structure:
    """How the rows reach the loss, and all else that a pass leaves behind.

    Attributes:
        obstacle: Why no split can be exact, if the pass alone shows that.
        signatures: For each row, the factors and constants with which it enters the results. A
            split is exact only if each row has the same in every micro-batch.
        shared: What must be the same in every micro-batch: the model's state, and the random draws.
        branches: See `Reads.places`. These must be the same too.
        penalty: The factor of the loss's terms that depend on the weights alone, for each row and
            for each counted term. One of the two must be the same.
        is_empty: Whether the loss counts no term.
        varies: See `Findings`.
        layouts: Where each call of dropout had its rows.
    """

    obstacle: str | None
    signatures: dict[int, Signature]
    shared: dict[str, Hashable]
    branches: frozenset[Hashable]
    penalty: tuple[float | None, ...]
    is_empty: bool
    varies: bool
    layouts: Layouts


class Trace:
    """A pass over the batch's `rows`, which are all of them or a few. `guess` is for `Reads`."""

    def __init__(
        self, passes: Passes, facts: Facts, batch: RowBatch, rows: Sequence[int], guess: float
    ) -> None:
        self._passes = passes
        self._facts = facts
        self._batch = batch
        if len(rows) != batch.count:
            self._batch = RowBatch(batch.rows(rows))
        self._rows = rows
        self._findings = Findings()
        self._reads = Reads(
            facts,
            self._findings,
            passes.device.torch,
            guess,
            has_python_data=self._batch.has_python_data,
        )
        # What is found inside the blocks, if the question is about those.
        self._block_obstacle: str | None = None
        self._block_constants: Constants = defaultdict(set)
        self._block_places: set[Hashable] = set()

    def run(self, blocks: Sequence[Block] = ()) -> Structure:
        """Trace the pass, and leave it to the caller to undo what that changes.

        With `blocks`, the structure is that of those blocks alone.
        """
        passes = self._passes
        findings = self._findings
        self._facts.begin_pass(self._rows)
        rows = self._labelled_rows()
        known = passes.traits.dropout_layouts
        sites = DropoutSites(passes.dropout_key, self._rows, known, self._facts)
        in_blocks = [module for block in blocks for module in block.modules()]
        state = StateChanges(in_blocks or passes.snapshot.modules, self._facts)
        with self._on_ghosts(), checkpointing(blocks, self._through_block):
            result = passes.forward(rows, Noise(passes.device, sites))
            self._reads.follow_backward()
        sums: dict[str, Any]
        if blocks:
            sums = {}
            constants = self._block_constants
            places = self._block_places
        else:
            sums = {_LOSS: result.loss, **result.sums}
            constants = findings.constants
            places = self._reads.places
        obstacle = self._block_obstacle or self._crossing(sums) or state.obstacle()
        terms = self._facts.total(result.terms)
        return Structure(
            obstacle=obstacle or findings.doubt or sites.obstacle,
            signatures=self._signatures(sums, constants),
            shared=self._shared(sums) | state.values(),
            branches=frozenset(places),
            penalty=self._penalty(sums.get(_LOSS), terms),
            is_empty=terms == 0 and not blocks,
            varies=findings.varies or self._reads.has_python_data,
            layouts=sites.found,
        )

    @property
    def last_guess(self) -> tuple[Hashable, bool] | None:
        return self._reads.last_guess

    @contextmanager
    def _on_ghosts(self) -> Iterator[None]:
        passes = self._passes
        tracer = Tracer(
            self._facts, self._findings, self._reads, passes.shapes, passes.device.torch
        )
        torch.clear_autocast_cache()  # it may hold an earlier trace's ghosts
        with (
            setting(IS_TRACING, True),
            every_layer(passes.module),
            experts_one_by_one(passes.module),
            saved_tensors_hooks(self._saved, lambda tensor: tensor),
            self._reads,
            tracer.watch(),
        ):
            yield

    def _saved(self, tensor: Tensor) -> Tensor:
        """Return what autograd keeps for backward. Real tensors would add up over the layers."""
        if isinstance(tensor, Ghost) or tensor.layout != torch.strided:
            return tensor.detach()
        ghost = ghost_like(tensor, tensor.device)
        self._facts.write(ghost, self._facts.dependence(tensor))
        return ghost

    def _labelled_rows(self) -> Any:
        """Return a copy of the batch on the device, in which each tensor is labelled by row."""
        device = self._passes.device.torch

        def labelled(tensor: Tensor) -> Tensor:
            if tensor.numel() > LARGEST_REAL:
                copy: Tensor = ghost_like(tensor, device)
            else:
                copy = tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
            if copy.dim() and len(copy) == len(self._rows):
                self._facts.write(copy, Along(0, np.array(self._rows)))
            return copy.requires_grad_(tensor.requires_grad)

        def small(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray) or leaf.size <= LARGEST_REAL:
                return leaf.copy()
            first = leaf[0].copy()  # it stands for all the rows
            return np.lib.stride_tricks.as_strided(first, leaf.shape, (0, *first.strides))

        return copy_of(self._batch.batch, labelled, small)

    def _through_block(
        self, modules: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        guesses = self._reads.guesses
        with (
            self._findings.constants_into(self._block_constants),
            self._reads.places_into(self._block_places),
        ):
            result = forward(*args, **kwargs)
        if self._reads.guesses > guesses:
            self._block_obstacle = "a block reads a value that several rows give"
        for found in map(self._facts.dependence, tensors_in(result)):
            has_rows_first = isinstance(found, Along) and found.dim == 0
            if found is not None and not has_rows_first:
                self._block_obstacle = "a block does not keep its rows apart"
        return result

    def _dependence(self, value: object) -> Dependence:
        if isinstance(value, Tensor):
            return self._facts.dependence(value)
        return None

    def _crossing(self, sums: dict[str, Any]) -> str | None:
        """Say where the rows meet on the way to one of the sums, if they do."""
        for name, value in sums.items():
            found = self._dependence(value)
            if isinstance(found, Crossed):
                return f"on the way to {name}, its rows meet {found.where}".strip()
        return None

    def _penalty(self, loss: object, terms: float | None) -> tuple[float | None, ...]:
        found = self._dependence(loss)
        gains = found.gains if isinstance(found, Summed) else {}
        total = sum(gain * counts[PENALTY] for gain, counts in gains.items() if counts[PENALTY])
        for_each_row = rounded(total / len(self._rows))
        for_each_term = rounded(total / terms) if terms else None
        return for_each_row, for_each_term

    def _signatures(self, sums: dict[str, Any], constants: Constants) -> dict[int, Signature]:
        entries: dict[int, set[Entry]] = {row: set() for row in self._rows}
        for constant, rows in constants.items():
            for row in rows:
                entries[row].add(Entry(CONSTANT, constant))
        for name, value in sums.items():
            for row, entry in self._factors_in(name, value):
                if row in entries:  # and not `PENALTY`
                    entries[row].add(entry)
        return {row: frozenset(own) for row, own in entries.items()}

    def _factors_in(self, name: str, total: Any) -> Iterator[tuple[int, Entry]]:
        """Yield each row with each factor that its terms have in one sum."""
        found = self._dependence(total)
        if not isinstance(found, Along | Summed):
            return
        has_read_sizes = self._findings.has_read_sizes or self._batch.has_python_data
        for gain, terms in as_sum(found, total.numel()).gains.items():
            for row, count in terms.items():
                counted = None if has_read_sizes else count
                yield row, Entry(name, rounded(gain), counted)

    def _shared(self, sums: dict[str, Any]) -> dict[str, Hashable]:
        if not sums:
            return {}
        shared: dict[str, Hashable] = {
            "the model draws random numbers for each row": tuple(self._findings.draws)
        }
        for name, value in sums.items():
            if name != _LOSS and self._dependence(value) is None:
                shared[f"{name} is not a mean over the rows"] = self._share_of_a_row(value)
        return shared

    def _share_of_a_row(self, value: Tensor | float) -> Hashable:
        """A sum that shows no rows can only add up if it grows with their number."""
        total = self._facts.total(value)
        if total is None:
            return None
        if self._reads.has_read_arrays:
            # What NumPy makes of made-up arrays can be the same for any number of rows.
            return object()  # equal to no other
        return rounded(total / len(self._rows))
