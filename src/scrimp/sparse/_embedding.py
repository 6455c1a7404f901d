"""An embedding table whose rows are sharded between ranks, and its optimizer."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from scrimp.checkpoint._saving import Saved, load, save
from scrimp.checkpoint._tensor_file import read_metadata
from scrimp.distributed._group import Ranks
from scrimp.distributed._launch import even_split
from scrimp.errors import InputError
from scrimp.memory._devices import DeviceName, get_device
from scrimp.memory._windows import WINDOW
from scrimp.sparse._rows import Rows, add_rows_, check_sections, checked_ids, merge
from scrimp.sparse._rules import STATE_NAMES, Kind, RowRule
from scrimp.sparse._shard import Shard
from scrimp.sparse._sums import RowSums
from scrimp.utils._keys import keyed_bits

# torch's defaults
_ADAM_EPS = 1e-8
_ADAGRAD_EPS = 1e-10


class ShardedEmbedding(nn.Module):
    """An `nn.Embedding` whose rows are sharded between the ranks of the default process group.

    Only the rows that are looked up, and their gradients, are sent between ranks. With no process
    group, this process holds every row. Train it with `RowOptimizer`. Every rank must create its
    embeddings in the same order and with the same arguments.

    Args:
        num_embeddings: The number of rows in the whole table.
        embedding_dim: The size of each row.
        seed: The seed of the initial values, which do not depend on how the rows are sharded.
        std: The standard deviation of the initial values, which are normally distributed.
        padding_idx: A row that starts as zeros and gets no gradient, or None.
        sections: The number of rows for each rank, in rank order. None splits the rows evenly.
        device: The device that holds this rank's shard.

    Attributes:
        num_embeddings: The number of rows in the whole table.
        embedding_dim: The size of each row.
        padding_idx: The row that gets no gradient, or None.

    Raises:
        InputError: If a size, `sections`, `padding_idx` or `device` is invalid on any rank, or the
            ranks disagree on `embedding_dim`, `seed` or the shard sizes.
        ScrimpError: If contact with another rank is lost.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        seed: int = 0,
        *,
        std: float = 1.0,
        padding_idx: int | None = None,
        sections: Sequence[int] | None = None,
        device: DeviceName = "cpu",
    ) -> None:
        super().__init__()
        ranks = Ranks.current()
        with ranks.together():
            where = get_device(device).torch
            sections = _checked_sections(num_embeddings, embedding_dim, sections, ranks.size)
            if padding_idx is not None:
                checked_ids(torch.tensor(padding_idx), num_embeddings)
        settings = ranks.gather(f"width {embedding_dim}, seed {seed} and sections {sections}")
        for rank, theirs in enumerate(settings):
            if theirs != settings[0]:
                raise InputError(
                    f"Rank 0 makes a table with {settings[0]}, but rank {rank} with {theirs}. "
                    "Give every rank the same arguments."
                )
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        weight = torch.empty(sections[ranks.rank], embedding_dim, device=where)
        self._shard = Shard(weight, sections, ranks)
        self._unsent: list[Rows] = []
        self._has_gradient = False
        self._draw(seed, std)

    @property
    def weight(self) -> Tensor:
        """This rank's shard of the embedding table.

        It is neither a parameter nor a buffer, so that dense optimizers and
        `DistributedDataParallel` leave it alone.
        """
        return self._shard.weight

    @property
    def owned(self) -> range:
        """The ids of the rows in `weight`."""
        return range(self._shard.start, self._shard.start + len(self.weight))

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to other ranks for lookups and gradients."""
        return self._shard.bytes_sent

    def forward(self, ids: Tensor) -> Tensor:
        """Look up rows, fetching them from the ranks that own them.

        The call waits until every other rank makes a lookup too, or reaches `RowOptimizer.step`.

        Args:
            ids: Row ids from 0 to `num_embeddings - 1`, as an integer tensor of any shape.

        Returns:
            The rows, of shape `(*ids.shape, embedding_dim)`.

        Raises:
            InputError: If an id on any rank is out of range or is not an integer.
            ScrimpError: If contact with another rank is lost.
        """
        fault = None
        try:
            ids = checked_ids(ids.to(self.weight.device), self.num_embeddings)
        except InputError as error:  # the other ranks wait for this one, so it joins their round
            ids = self._shard.gradient.rows[:0]
            fault = error
        rows, places = torch.unique(ids, return_inverse=True)
        values = self._shard.fetch(rows, fault).requires_grad_(torch.is_grad_enabled())
        found: Tensor = _Lookup.apply(values, rows, places, self)  # type: ignore[no-untyped-call]
        return found

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients that have accumulated since the last optimizer step.

        Args:
            set_to_none: Ignored. It is accepted for compatibility with `nn.Module.zero_grad`.
        """
        self._unsent.clear()
        if self._has_gradient:  # otherwise keep what faster ranks have sent for the next step
            self._shard.gradient.clear()
        self._has_gradient = False

    def save(self, path: str | os.PathLike[str], optimizer: "RowOptimizer | None" = None) -> None:
        """Write the whole embedding table to one safetensors file. Every rank must call this.

        Args:
            path: The file to write. Only rank 0 writes it.
            optimizer: An optimizer whose state and step count are saved too, or None.

        Raises:
            InputError: If another rank looks up an invalid id.
            ScrimpError: If the file cannot be written, or contact with another rank is lost.
        """
        self._shard.finish()
        metadata = {"steps": optimizer.steps} if optimizer else {}
        save(Path(path), self._saved(optimizer), metadata, self._shard.ranks)

    def load(self, path: str | os.PathLike[str], optimizer: "RowOptimizer | None" = None) -> None:
        """Read a file that `save` wrote with any number of ranks. Every rank must call this.

        Args:
            path: The file to read. Only rank 0 needs to have it.
            optimizer: An optimizer whose state and step count are restored too, or None.

        Raises:
            InputError: If the file is missing or damaged, it does not match the table's sizes or
                the optimizer's kind, or another rank looks up an invalid id.
            ScrimpError: If contact with another rank is lost.
        """
        ranks = self._shard.ranks
        self._shard.finish()
        with ranks.together():
            if ranks.is_rank_zero and not Path(path).is_file():
                raise InputError(f"There is no file {path}. Give one that save() wrote.")
            metadata = read_metadata(Path(path)) if ranks.is_rank_zero else {}
        way_out = "Give the table the saved sizes, and an optimizer only of the saved kind."
        load(Path(path), self._saved(optimizer), ranks, way_out, whole=False)
        if optimizer:
            optimizer.steps = ranks.broadcast(metadata.get("steps", 0))

    def get_extra_state(self) -> Tensor:
        """Return what `state_dict` stores for this module.

        Returns:
            This rank's shard only. Use `save` to store the whole table.
        """
        return self.weight

    def set_extra_state(self, state: Tensor) -> None:
        """Restore this rank's shard. `load_state_dict` calls this.

        Args:
            state: A shard that `get_extra_state` returned.

        Raises:
            InputError: If `state` does not have the shape of this rank's shard.
        """
        if state.shape != self.weight.shape:
            raise InputError(
                f"This rank holds {tuple(self.weight.shape)}, but the state has "
                f"{tuple(state.shape)}. Use save() and load() to change the number of ranks."
            )
        self.weight.copy_(state)

    def extra_repr(self) -> str:
        """Describe the module for `repr`.

        Returns:
            The table's sizes and the range of rows that this rank owns.
        """
        return f"{self.num_embeddings}, {self.embedding_dim}, owned={self.owned}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or cast the shard for `to`, `cuda` and `double`. `device=` does not need this."""
        moved = fn(self.weight)
        if moved is not self.weight:
            self._shard.weight = moved
            self._shard.gradient = RowSums(moved)
        return self

    def _deliver(self) -> RowSums | None:
        """Send gradients to their owners. Return this shard's, or None if no rank had any."""
        shard = self._shard
        if self._unsent:
            part = self._unsent[0] if len(self._unsent) == 1 else merge(self._unsent)
            self._unsent.clear()
            self._has_gradient |= shard.finish(part.rows, part.values.div_(shard.ranks.size))
        else:
            self._has_gradient |= shard.finish()
        return shard.gradient if self._has_gradient else None

    def _draw(self, seed: int, std: float) -> None:
        """Initialise the shard.

        Each block of rows has its own generator, so a rank draws only the blocks that overlap its
        shard.
        """
        owned = self.owned
        block = max(1, WINDOW // self.embedding_dim)
        drawn = torch.empty(block, self.embedding_dim, dtype=torch.float32, device="cpu")
        for first in range(owned.start - owned.start % block, owned.stop, block):
            generator = torch.Generator().manual_seed(int(keyed_bits(seed, first)[0]))
            drawn.normal_(std=std, generator=generator)
            rows = drawn[max(0, owned.start - first) : owned.stop - first]
            self.weight[max(0, first - owned.start) :][: len(rows)] = rows
        if self.padding_idx is not None and self.padding_idx in owned:
            self.weight[self.padding_idx - owned.start] = 0

    def _saved(self, optimizer: "RowOptimizer | None") -> list[Saved]:
        """Return the tensors that `save` writes and `load` fills."""
        state = optimizer._rule.saved("weight") if optimizer else []
        return [self._shard.saved("weight", self.weight), *state]


class _Lookup(torch.autograd.Function):
    """Computes `values[places]`, saving only the ids.

    The backward pass queues the gradient without communicating, so a rank may skip it.
    """

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, rows: Tensor, places: Tensor, table: ShardedEmbedding
    ) -> Tensor:
        ctx.save_for_backward(rows, places)
        ctx.table = table
        return nn.functional.embedding(places, values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        (rows, places) = ctx.saved_tensors
        table = ctx.table
        sums = grad.new_zeros(len(rows), table.embedding_dim)
        add_rows_(sums, places.reshape(-1), grad.reshape(-1, table.embedding_dim))
        if table.padding_idx is not None:
            real = rows != table.padding_idx
            rows = rows[real]
            sums = sums[real]
        table._unsent.append(Rows(rows, sums, table.num_embeddings))
        return None, None, None, None


class RowOptimizer:
    """An optimizer that updates only the rows of a `ShardedEmbedding` that have a gradient.

    Each row is updated on the rank that owns it. The result equals `torch.optim.SGD`, `Adagrad` or
    `SparseAdam` on an unsharded table, with the gradients averaged over all ranks, including ranks
    that had none.

    Args:
        table: The embedding to train.
        kind: "sgd", "adagrad" or "adam".
        lr: The learning rate.
        betas: Adam's decay rates for the first and second moments.
        eps: The term added to the denominator. None means torch's default: 1e-8 for Adam and 1e-10
            for Adagrad.

    Attributes:
        lr: The learning rate. Set it between steps to follow a schedule.
        steps: The number of steps in which at least one rank had a gradient.

    Raises:
        InputError: If `kind` is unknown, `lr` is negative, or a beta is outside [0, 1).
    """

    def __init__(
        self,
        table: ShardedEmbedding,
        kind: Kind = "adam",
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | None = None,
    ) -> None:
        if kind not in STATE_NAMES:
            raise InputError(f"The optimizer must be sgd, adagrad or adam, but got {kind!r}.")
        if not (lr >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise InputError(f"Expected lr ≥ 0 and betas in [0, 1), but got {lr} and {betas}.")
        if eps is None:
            eps = _ADAM_EPS if kind == "adam" else _ADAGRAD_EPS
        self.lr = lr
        self.steps = 0
        self._table = table
        self._rule = RowRule(table._shard, kind, betas, eps)

    def step(self) -> None:
        """Apply the gradients and clear them. Every rank must call this, even with no gradient.

        Raises:
            InputError: If another rank looks up an invalid id.
            ScrimpError: If contact with another rank is lost.
        """
        if self._table._deliver() is not None:
            self.steps += 1
            self._rule.apply(self.lr, self.steps)
        self.zero_grad()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the embedding's gradients.

        Args:
            set_to_none: Ignored. It is accepted for compatibility with torch's optimizers.
        """
        self._table.zero_grad()


def _checked_sections(
    height: int, width: int, sections: Sequence[int] | None, owners: int
) -> list[int]:
    """Return the number of rows for each rank: `sections` once checked, or an even split."""
    if height < 1 or width < 1:
        raise InputError(f"A table needs at least one row and column, but got {height} × {width}.")
    if sections is None:
        return even_split(height, owners)
    check_sections(sections, height)
    if len(sections) != owners:
        raise InputError(f"There are {len(sections)} sections for {owners} ranks. Give one each.")
    return list(map(int, sections))
