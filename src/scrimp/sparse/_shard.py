"""One rank's shard of an embedding table, and the rounds in which ranks exchange rows.

A round starts with every rank sending every other rank a request: to fetch or to send some number
of rows of some table. Then all the requests are served. A rank with nothing more to request keeps
joining rounds until every rank is done, so ranks may make different numbers of requests, or none.
"""

from collections.abc import Sequence
from itertools import accumulate, count
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from scrimp.checkpoint._saving import Saved
from scrimp.distributed._group import Ranks
from scrimp.errors import InputError
from scrimp.memory._profiles import PROFILES
from scrimp.sparse._sums import RowSums, scattered

_FETCH = 0
_SEND = 1

_numbers = count()
_shards: WeakValueDictionary[int, "Shard"] = WeakValueDictionary()


class _Request(NamedTuple):
    """What one rank tells another at the start of a round."""

    kind: int
    table: int
    rows: int  # how many rows concern the rank that receives this request
    total: int  # how many rows concern any rank
    more: int  # whether rows are left for another round
    last: int  # whether the sender will request nothing else until all ranks are done
    has_gradient: int
    failed: int

    @property
    def job(self) -> tuple[int, int]:
        return self.kind, self.table


class Shard:
    """This rank's rows of an embedding table, and their gradient.

    Every rank must create its shards in the same order. `weight` starts uninitialised. `room` is
    the number of gradient rows to allocate at first; the buffer grows when needed.
    """

    def __init__(
        self, weight: Tensor, sections: Sequence[int], ranks: Ranks, room: int = 0
    ) -> None:
        self.weight = scattered(weight)
        self.sections = list(sections)
        self.ranks = ranks
        self.gradient = RowSums(weight, room)
        self.bytes_sent = 0
        self._bounds = list(accumulate(sections, initial=0))
        self.start = self._bounds[ranks.rank]
        self.height = self._bounds[-1]
        self._number = next(_numbers) if ranks.size > 1 else -1
        _shards[self._number] = self

    def fetch(self, rows: Tensor, fault: InputError | None = None) -> Tensor:
        """Return the values of distinct, sorted `rows`. Raise any rank's `fault` on all ranks."""
        values = self.weight.new_empty(len(rows), self.weight.shape[1])
        self._ask(_FETCH, rows, values, fault=fault)
        return values

    def send(self, rows: Tensor, values: Tensor) -> None:
        """Add `values` to the gradient of distinct, sorted `rows`, on the ranks that own them."""
        self._ask(_SEND, rows, values)

    def finish(self, rows: Tensor | None = None, values: Tensor | None = None) -> bool:
        """Send any last gradient rows, and serve requests until every rank is done.

        Return whether any rank passed rows. Call this before any other collective, unless all ranks
        made the same number of requests.
        """
        if rows is None or values is None:
            return self._ask(_SEND, *self._nothing(), last=True)
        return self._ask(_SEND, rows, values, last=True, has_gradient=True)

    def saved(self, name: str, local: Tensor) -> Saved:
        """Describe `local`, which is `weight` or is sharded like it, for a checkpoint."""
        width = self.weight.shape[1]
        return Saved({name: (self.height, width)}, local, [n * width for n in self.sections])

    def _ask(
        self,
        kind: int,
        rows: Tensor,
        values: Tensor,
        *,
        last: bool = False,
        has_gradient: bool = False,
        fault: InputError | None = None,
    ) -> bool:
        """Run rounds until this request is served, serving the other ranks' requests too.

        With `last`, continue until every rank is done, and return whether any had a gradient.
        """
        most = max(1, rows_in_a_round(values) // self.ranks.size)
        bounds = torch.searchsorted(rows, rows.new_tensor(self._bounds)).tolist()
        starts = bounds[:-1]  # of the rows that are left for each rank
        ends = bounds[1:]
        while True:
            spans = [slice(a, min(a + most, b)) for a, b in zip(starts, ends, strict=True)]
            starts = [span.stop for span in spans]
            counts = [span.stop - span.start for span in spans]
            ours = _Request(
                kind=kind,
                table=self._number,
                rows=0,
                total=sum(counts),
                more=starts != ends,
                last=last,
                has_gradient=has_gradient,
                failed=fault is not None,
            )
            requests = self._swap_requests([ours._replace(rows=count) for count in counts])
            if any(request.failed for request in requests):
                with self.ranks.together():
                    if fault:
                        raise fault
            self._serve(requests, ours.job, rows, values, spans)
            if last:
                if all(request.last and not request.more for request in requests):
                    return any(request.has_gradient for request in requests)
            elif not any(request.more and not request.last for request in requests):
                return False

    def _swap_requests(self, ours: list[_Request]) -> list[_Request]:
        """Send one request to each rank, and return the one from each."""
        ones = [1] * self.ranks.size
        theirs = self._exchange(torch.tensor(ours, device="cpu"), ones, ones)
        return [_Request(*row) for row in theirs.tolist()]

    def _serve(
        self,
        requests: list[_Request],
        own_job: tuple[int, int],
        rows: Tensor,
        values: Tensor,
        spans: list[slice],
    ) -> None:
        """Take part in each job of a round. Every rank takes them in the same order."""
        for job in sorted({request.job for request in requests if request.total}):
            kind, table = job
            incoming = [request.rows if request.job == job else 0 for request in requests]
            if job == own_job:
                self._trade(kind, rows, values, spans, incoming)
            else:
                other = _shards[table]
                other._trade(kind, *other._nothing(), [slice(0, 0)] * self.ranks.size, incoming)

    def _trade(
        self, kind: int, rows: Tensor, values: Tensor, spans: list[slice], incoming: list[int]
    ) -> None:
        """Exchange one round's row ids, and then their gradients or their values."""
        outgoing = [span.stop - span.start for span in spans]
        local = self._exchange(_joined(rows, spans), outgoing, incoming) - self.start
        if kind == _SEND:
            self.gradient.add(local, self._exchange(_joined(values, spans), outgoing, incoming))
            return
        answers = self._exchange(self.weight.index_select(0, local), incoming, outgoing)
        for span, answer in zip(spans, torch.split(answers, outgoing), strict=True):
            values[span] = answer

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Run an all-to-all exchange, counting the bytes that leave this rank."""
        if len(rows):
            self.bytes_sent += (len(rows) - sent[self.ranks.rank]) * rows[0].nbytes
        return self.ranks.exchange(rows, sent, received)

    def _nothing(self) -> tuple[Tensor, Tensor]:
        """Return the ids and values of an empty request."""
        return self.gradient.rows[:0], self.weight[:0]


def rows_in_a_round(like: Tensor) -> int:
    """Return the most rows of this width that a rank sends or receives in one round."""
    return max(1, PROFILES[like.device.type].exchange_elements // like.shape[1])


def _joined(tensor: Tensor, spans: list[slice]) -> Tensor:
    """Concatenate the `spans` of `tensor`, without a copy if they cover all of it."""
    if sum(span.stop - span.start for span in spans) == len(tensor):
        return tensor
    return torch.cat([tensor[span] for span in spans])
