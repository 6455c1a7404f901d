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

_FETCH, _SEND = range(2)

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


class Shard:
    """This rank's rows of an embedding table, and their gradient.

    Every rank must create its shards in the same order. `weight` starts uninitialised. `room` is
    the number of gradient rows to allocate at first; the buffer grows when needed.
    """

    def __init__(self, weight: Tensor, sections: Sequence[int], ranks: Ranks, room: int = 0):
        self.weight, self.sections, self.ranks = scattered(weight), list(sections), ranks
        self.gradient = RowSums(weight, room)
        self.bytes_sent = 0
        self._bounds = list(accumulate(sections, initial=0))
        self.start, self.height = self._bounds[ranks.rank], self._bounds[-1]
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
        ranks = self.ranks
        most = max(1, rows_in_a_round(values) // ranks.size)
        *starts, _ = _, *ends = torch.searchsorted(rows, rows.new_tensor(self._bounds)).tolist()
        while True:
            spans = [slice(a, min(a + most, b)) for a, b in zip(starts, ends, strict=True)]
            starts, counts = [s.stop for s in spans], [s.stop - s.start for s in spans]
            rest = sum(counts), starts != ends, last, has_gradient, fault is not None
            ours = [_Request(kind, self._number, n, *rest) for n in counts]
            told, ones = torch.tensor(ours, device="cpu"), [1] * ranks.size
            requests = [_Request(*row) for row in self._exchange(told, ones, ones).tolist()]
            if any(r.failed for r in requests):
                with ranks.together():
                    if fault:
                        raise fault
            for job in sorted({r[:2] for r in requests if r.total}):
                incoming = [r.rows if r[:2] == job else 0 for r in requests]
                if job == (kind, self._number):
                    self._trade(kind, rows, values, spans, incoming)
                else:
                    other = _shards[job[1]]
                    other._trade(job[0], *other._nothing(), [slice(0, 0)] * ranks.size, incoming)
            if last:
                if all(r.last and not r.more for r in requests):
                    return any(r.has_gradient for r in requests)
            elif not any(r.more and not r.last for r in requests):
                return False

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
