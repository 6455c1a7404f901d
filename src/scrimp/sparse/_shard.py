"""One rank's rows of a table, and the rounds in which ranks trade rows.

A round opens with every rank telling every other what it wants: to fetch or to send so many rows
of some table. Then all the wishes are served. A rank with nothing more to ask keeps opening
rounds until every rank is done, so ranks may make different numbers of requests, or none.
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


class _Wish(NamedTuple):
    kind: int
    table: int
    rows: int  # for the rank that reads this
    total: int  # for all ranks
    more: int  # whether rows are left for another round
    last: int  # whether the rank will ask nothing else until all are done
    has_gradient: int
    failed: int


class Shard:
    """Every rank must make its tables in the same order. `weight` starts uninitialised."""

    def __init__(self, weight: Tensor, sections: Sequence[int], ranks: Ranks, room: int = 0):
        """`room` is for so many rows of gradient. More is found when needed."""
        self.weight, self.sections, self.ranks = scattered(weight), list(sections), ranks
        self.gradient = RowSums(weight, room)
        self.bytes_sent = 0
        self._bounds = list(accumulate(sections, initial=0))
        self.start, self.height = self._bounds[ranks.rank], self._bounds[-1]
        self._number = next(_numbers) if ranks.size > 1 else -1
        _shards[self._number] = self

    def fetch(self, rows: Tensor, fault: InputError | None = None) -> Tensor:
        """The values of these distinct, sorted rows. One rank's `fault` is raised on all."""
        values = self.weight.new_empty(len(rows), self.weight.shape[1])
        self._ask(_FETCH, rows, values, fault=fault)
        return values

    def send(self, rows: Tensor, values: Tensor) -> None:
        """Add to the gradient of these distinct, sorted rows, on their owners."""
        self._ask(_SEND, rows, values)

    def finish(self, rows: Tensor | None = None, values: Tensor | None = None) -> bool:
        """Send any last rows, and serve until every rank is done. Return whether any gave rows.

        Call it before any other collective, unless all ranks made the same number of requests.
        """
        if rows is None or values is None:
            return self._ask(_SEND, *self._nothing(), last=True)
        return self._ask(_SEND, rows, values, last=True, has_gradient=True)

    def saved(self, name: str, local: Tensor) -> Saved:
        """For `weight`, or for anything else of its shape."""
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
        ranks = self.ranks
        most = max(1, rows_in_a_round(values) // ranks.size)
        *starts, _ = _, *ends = torch.searchsorted(rows, rows.new_tensor(self._bounds)).tolist()
        while True:
            spans = [slice(a, min(a + most, b)) for a, b in zip(starts, ends, strict=True)]
            starts, counts = [s.stop for s in spans], [s.stop - s.start for s in spans]
            rest = sum(counts), starts != ends, last, has_gradient, fault is not None
            told = torch.tensor([_Wish(kind, self._number, n, *rest) for n in counts], device="cpu")
            ones = [1] * ranks.size
            wishes = [_Wish(*wish) for wish in self._exchange(told, ones, ones).tolist()]
            if any(wish.failed for wish in wishes):
                with ranks.together():
                    if fault:
                        raise fault
            for job in sorted({wish[:2] for wish in wishes if wish.total}):
                incoming = [wish.rows if wish[:2] == job else 0 for wish in wishes]
                if job == (kind, self._number):
                    self._trade(kind, rows, values, spans, incoming)
                else:
                    other = _shards[job[1]]
                    other._trade(job[0], *other._nothing(), [slice(0, 0)] * ranks.size, incoming)
            if last:
                if all(wish.last and not wish.more for wish in wishes):
                    return any(wish.has_gradient for wish in wishes)
            elif not any(wish.more and not wish.last for wish in wishes):
                return False

    def _trade(
        self, kind: int, rows: Tensor, values: Tensor, spans: list[slice], incoming: list[int]
    ) -> None:
        outgoing = [span.stop - span.start for span in spans]
        local = self._exchange(_joined(rows, spans), outgoing, incoming) - self.start
        if kind == _SEND:
            self.gradient.add(local, self._exchange(_joined(values, spans), outgoing, incoming))
            return
        answers = self._exchange(self.weight.index_select(0, local), incoming, outgoing)
        for span, answer in zip(spans, torch.split(answers, outgoing), strict=True):
            values[span] = answer

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if len(rows):
            self.bytes_sent += (len(rows) - sent[self.ranks.rank]) * rows[0].nbytes
        return self.ranks.exchange(rows, sent, received)

    def _nothing(self) -> tuple[Tensor, Tensor]:
        return self.gradient.rows[:0], self.weight[:0]


def rows_in_a_round(like: Tensor) -> int:
    """Return the most rows of this width that a rank sends or receives in one round."""
    return max(1, PROFILES[like.device.type].exchange_elements // like.shape[1])


def _joined(tensor: Tensor, spans: list[slice]) -> Tensor:
    if sum(span.stop - span.start for span in spans) == len(tensor):
        return tensor
    return torch.cat([tensor[span] for span in spans])
