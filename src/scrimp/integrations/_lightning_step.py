"""One of a `LightningModule`'s steps as a loss function, and the whole batch's view of it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from inspect import signature
from numbers import Real
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from scrimp.train_step._passes import Result, divisor
from scrimp.train_step._rows import RowBatch, joined
from scrimp.train_step.interception._reductions import Reductions
from scrimp.train_step.restoring._snapshot import replaced
from scrimp.utils._pytree import map_tensors

_LOG_OPTIONS = list(signature(LightningModule.log).parameters)[3:]


class _Share(NamedTuple):
    """One micro-batch's part of a number: its own value, and the terms that it is a mean of."""

    value: Any
    terms: Tensor | int | None  # None for a sum

    @property
    def total(self) -> Any:
        return self.value if self.terms is None else self.value * self.terms


class _Logged(NamedTuple):
    name: str
    value: Any  # a `_Share` for a number, and otherwise a torchmetrics `Metric`
    options: dict[str, Any]


class _Output(NamedTuple):
    returned: Any
    numbers: dict[str, _Share]  # that `returned` has beside the loss
    logged: dict[tuple[str, int], _Logged]  # by the name, and the calls so far with that name


class Step:
    """The step called `name`.

    Attributes:
        arguments: What the step gets besides the batch.
        loss: The step as a loss function. All its numbers have to add up for a batch to be split.
    """

    def __init__(self, module: LightningModule, name: str) -> None:
        self.module = module
        self.method = method = getattr(module, name)
        self.arguments: tuple[Any, Any] = (), {}
        self._logs_each_step = name == "training_step"  # by Lightning's default

        # A closure, so that a snapshot finds the hooks and variables that the step can reach.
        def loss(_: Any, batch: Any) -> Result:
            return self._run(method, batch)

        self.loss = loss

    def merged(self, results: list[Result], mean: Tensor) -> Any:
        """Log what the micro-batches did, once, and return what the whole batch would have."""
        outputs: list[_Output] = [result.output for result in results]
        if not outputs:
            return None
        calls: dict[object, list[_Logged]] = defaultdict(list)
        for output in outputs:
            for key, call in output.logged.items():
                calls[key].append(call)
        for same in calls.values():
            self._log_once(same)
        returned = joined([output.returned for output in outputs])
        if not isinstance(returned, Mapping):
            return returned if _loss_in(returned) is None else mean
        numbers = {
            name: _whole([output.numbers[name] for output in outputs if name in output.numbers])
            for name in outputs[-1].numbers
        }
        return {**returned, **numbers, **({} if _loss_in(returned) is None else {"loss": mean})}

    def _log_once(self, calls: list[_Logged]) -> None:
        name, value, options = calls[-1]
        if isinstance(value, _Share):
            value = _whole([call.value for call in calls])
        if options.get("batch_size"):
            options = options | {"batch_size": sum(call.options["batch_size"] for call in calls)}
        self.module.log(name, value, **options)

    def _run(self, method: Callable[..., Any], batch: Any) -> Result:
        calls: list[_Logged] = []

        def log(name: str, value: Any, *others: Any, **options: Any) -> None:
            options = dict(zip(_LOG_OPTIONS, others, strict=False)) | options
            calls.append(_Logged(name, value, options))

        rows = RowBatch(batch).count
        with replaced(self.module, "log", log), Reductions() as reductions:
            returned = method(batch, *self.arguments[0], **self.arguments[1])
        mean = _loss_in(returned)
        count = reductions.terms_in(mean, or_else=rows)

        def share(value: Any, *, is_sum: bool = False) -> _Share:
            value = reductions.source_of(value)
            if not isinstance(value, Tensor):
                return _Share(value, None if is_sum else rows)
            terms = None if is_sum else reductions.terms_in(value, or_else=count)
            return _Share(value.detach(), terms)

        others = returned.items() if isinstance(returned, Mapping) else ()
        numbers = {name: share(v) for name, v in others if name != "loss" and _is_scalar(v)}
        sums = {f"the returned {name}": each.total for name, each in numbers.items()}
        logged: dict[tuple[str, int], _Logged] = {}
        for name, value, options in calls:
            if _is_scalar(value) or (isinstance(value, Tensor) and value.numel() == 1):
                value = share(value, is_sum=options.get("reduce_fx") in ("sum", torch.sum, sum))
                sums[f"the logged {name}"] = value.total
            elif self._is_logged_now(options):
                sums[f"the logged {name}"] = 1.0  # a metric's last value, which never adds up
            earlier = sum(key[0] == name for key in logged)
            logged[name, earlier] = _Logged(name, value, options)
        output = _Output(map_tensors(returned, Tensor.detach), numbers, logged)
        return Result(torch.zeros(()) if mean is None else mean * count, count, output, sums)

    def _is_logged_now(self, options: Mapping[str, Any]) -> bool:
        on_step = options.get("on_step")
        return self._logs_each_step if on_step is None else bool(on_step)


def _whole(shares: list[_Share]) -> Any:
    """Return the number that the whole batch would have given."""
    last = shares[-1]
    is_constant = not isinstance(last.value, Tensor) and len({each.value for each in shares}) == 1
    if len(shares) == 1 or (is_constant and last.terms is not None):
        return last.value
    if last.terms is None:
        return sum(each.value for each in shares)
    counts = [torch.as_tensor(each.terms) for each in shares]
    total: Any = 0
    for each, count in zip(shares, counts, strict=True):
        # A micro-batch with no terms has a mean of NaN.
        total = total + torch.where(count > 0, each.value * count.float(), 0)
    return total / divisor(sum(counts))


def _loss_in(returned: Any) -> Tensor | None:
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    return loss if isinstance(loss, Tensor) and not loss.dim() else None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and not value.dim())
