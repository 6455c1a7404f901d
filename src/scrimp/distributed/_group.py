"""The collectives that scrimp uses. A single process runs the same code and sends nothing.

Messages are JSON or raw bytes, because torch's object collectives unpickle what they receive.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scrimp.errors import BudgetTooSmall, InputError, ScrimpError
from scrimp.memory._devices import get_device, is_out_of_memory
from scrimp.memory._sizes import budget_too_small

LOST_A_RANK = (
    "Another rank has ended or cannot be reached. Its own output has the cause. What was saved "
    "is intact: start the same command again on every machine."
)
_HOST = torch.device("cpu")


@contextmanager
def reporting_lost_ranks() -> Iterator[None]:
    """Turn the plain `RuntimeError` that gloo raises for a lost peer into a `ScrimpError`."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise ScrimpError(f"{LOST_A_RANK}\n({str(error).strip().splitlines()[0]})") from error


@dataclass(frozen=True)
class Ranks:
    """A process group and its collectives. Every rank must make the same calls in the same order.

    Attributes:
        rank: The index of this process. Rank 0 coordinates the others.
        size: The number of processes.
        wire: The device through which CPU data is sent. NCCL alone accepts no CPU tensors.
        group: torch's process group, or None for its default one. Ranks are numbered within it.
    """

    rank: int = 0
    size: int = 1
    wire: torch.device = _HOST
    group: Any = None

    @staticmethod
    def current() -> "Ranks":
        """Return torch's default process group, or this process alone if there is none."""
        if not dist.is_available() or not dist.is_initialized():
            return ALONE
        wire = _HOST if "cpu" in dist.get_backend_config() else get_device("cuda").torch
        return Ranks(dist.get_rank(), dist.get_world_size(), wire)

    @staticmethod
    def of_group(group: Any, wire: torch.device) -> "Ranks":
        return Ranks(dist.get_rank(group), dist.get_world_size(group), wire, group)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def sum(self, *numbers: float) -> list[float]:
        return self._reduce(numbers, "SUM")

    def max(self, *numbers: float) -> list[float]:
        return self._reduce(numbers, "MAX")

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's `value`, which must be serialisable as JSON."""
        return json.loads(self.broadcast_bytes(json.dumps(value).encode()))

    def broadcast_bytes(self, data: bytes, sender: int = 0) -> bytes:
        if self.size == 1:
            return data
        length = torch.tensor([len(data)], device=_HOST)
        self.broadcast_(length, sender)
        buffer = bytearray(data if self.rank == sender else int(length))
        if buffer:
            self.broadcast_(torch.frombuffer(buffer, dtype=torch.uint8), sender)
        return bytes(buffer)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which must be serialisable as JSON."""
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        ones = [1] * self.size
        sent = [len(data)] * self.size
        received = self.exchange(torch.tensor(sent, device=_HOST), ones, ones).tolist()
        parts = torch.split(self.exchange(data.repeat(self.size), sent, received), received)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block raises `ScrimpError` on any, so that no rank hangs."""
        failure = None
        try:
            yield
        except ScrimpError as error:
            failure = error
        # The lowest rank that failed gives the greatest number, and no failure gives 0.
        (from_the_end,) = self.max(self.size - self.rank if failure else 0)
        if not from_the_end:
            return
        sender = self.size - int(from_the_end)
        report = [isinstance(failure, InputError), getattr(failure, "minimum_bytes", None)]
        data = json.dumps([str(failure), *report]).encode()
        message, is_input, minimum = json.loads(self.broadcast_bytes(data, sender))
        if failure:
            raise failure
        message = f"On rank {sender}: {message}"
        if minimum is not None:
            raise BudgetTooSmall(message, minimum)
        if is_input:
            raise InputError(message)
        raise ScrimpError(message)

    @contextmanager
    def failing_together(self, elsewhere: str) -> Iterator[None]:
        """Like `together`, for ranks whose work differs: every refusal states the largest minimum.

        A rank that did not fail itself raises `elsewhere`, unless another was refused.
        """
        failure = None
        try:
            yield
        except ScrimpError as error:
            failure = error
        own_minimum = getattr(failure, "minimum_bytes", 0)
        has_failed, minimum = self.max(failure is not None, own_minimum)
        if not has_failed:
            return
        if failure and own_minimum == minimum:
            raise failure
        if minimum:
            raise budget_too_small("Another rank", int(minimum), None)
        raise ScrimpError(elsewhere)

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send consecutive runs of `rows` to the ranks, and return the rows received, by sender.

        Rank i gets `sent[i]` rows from this rank, and sends it `received[i]` rows.
        """
        if self.size == 1:
            return rows
        outgoing = self._ready(rows)
        incoming = outgoing.new_empty(sum(received), *rows.shape[1:])
        with reporting_lost_ranks():
            dist.all_to_all_single(incoming, outgoing, list(received), list(sent), self.group)
        return incoming.to(rows.device)

    def broadcast_(self, tensor: Tensor, sender: int = 0) -> None:
        if self.size > 1:
            moved = self._ready(tensor)
            with reporting_lost_ranks():
                dist.broadcast(moved, group=self.group, group_src=sender)
            tensor.copy_(moved)

    def sum_(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over the ranks."""
        if self.size > 1:
            moved = self._ready(tensor)
            with reporting_lost_ranks():
                dist.all_reduce(moved, group=self.group)
            tensor.copy_(moved)

    def sum_each_(self, tensors: Sequence[Tensor]) -> None:
        """Sum many tensors over the ranks at once, each where it is. They may be sparse."""
        with reporting_lost_ranks():
            pending = [dist.all_reduce(each, group=self.group, async_op=True) for each in tensors]
            for work in pending:
                work.wait()

    def move_(self, tensor: Tensor, sender: int, receiver: int) -> None:
        """Copy the sender's `tensor` into the receiver's. Only these two ranks call this method."""
        if sender == receiver:
            return
        moved = self._ready(tensor)
        with reporting_lost_ranks():
            if self.rank == sender:
                dist.send(moved, group=self.group, group_dst=receiver)
            else:
                dist.recv(moved, group=self.group, group_src=sender)
        tensor.copy_(moved)

    # gloo's reduce-scatter and all-gather copy their whole input. These versions work in place.
    def reduce_scatter_(self, flat: Tensor, shard_sizes: Sequence[int]) -> None:
        """Sum `flat` over ranks into each rank's own shard, leaving other shards undefined."""

        def start(shard: Tensor, owner: int) -> Any:
            return dist.reduce(shard, group=self.group, group_dst=owner, async_op=True)

        self._for_each_owner(start, flat, shard_sizes)

    def all_gather_(self, flat: Tensor, shard_sizes: Sequence[int]) -> None:
        """Copy each rank's own shard of `flat` to every other rank."""

        def start(shard: Tensor, owner: int) -> Any:
            return dist.broadcast(shard, group=self.group, group_src=owner, async_op=True)

        self._for_each_owner(start, flat, shard_sizes)

    def _for_each_owner(
        self, start: Callable[[Tensor, int], Any], flat: Tensor, shard_sizes: Sequence[int]
    ) -> None:
        """Start a collective on each non-empty shard of `flat`, and wait for them all."""
        if self.size == 1:
            return
        shards = enumerate(torch.split(flat, list(shard_sizes)))
        with reporting_lost_ranks():
            pending = [start(shard, owner) for owner, shard in shards if len(shard)]
            for work in pending:
                work.wait()

    def _reduce(self, numbers: Sequence[float], how: str) -> list[float]:
        if self.size == 1:
            return list(map(float, numbers))
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.wire)
        with reporting_lost_ranks():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, how), self.group)
        return tensor.tolist()

    def _ready(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on a device from which the backend can send it."""
        return tensor.to(self.wire) if tensor.is_cpu else tensor


ALONE = Ranks()
