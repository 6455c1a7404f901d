"""One of a `LightningModule`'s steps as a loss function, and the whole batch's view of it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from inspect import signature
from numbers import Real
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from scrimp.train_step import FunctionLoss, Reductions, Result, RowBatch, divisor, joined
from scrimp.utils._patching import replaced
from scrimp.utils._pytree import map_tensors

_LOG_OPTIONS = list(signature(LightningModule.log).parameters)[3:]  # after self, name and value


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
        loss: The step as a loss function. All its numbers have to add up for a batch to be split.
    """

    def __init__(self, module: LightningModule, name: str) -> None:
        self.module = module
        method = getattr(module, name)
        self.method = method
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        self._logs_each_step = name == "training_step"  # by Lightning's default

        # A closure, so that a snapshot finds the hooks and variables that the step can reach.
        def loss(_: Any, batch: Any) -> Result:
            return self._run(method, batch)

        self.loss = FunctionLoss(loss)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Take what the step gets besides the batch."""
        self._args = args
        self._kwargs = kwargs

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
        has_loss = _loss_in(returned) is not None
        if not isinstance(returned, Mapping):
            return mean if has_loss else returned
        numbers = {
            name: _whole([output.numbers[name] for output in outputs if name in output.numbers])
            for name in outputs[-1].numbers
        }
        if has_loss:
            numbers["loss"] = mean
        return {**returned, **numbers}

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
            returned = method(batch, *self._args, **self._kwargs)
        mean = _loss_in(returned)
        count = reductions.terms_in(mean, or_else=rows)

        def share(value: Any, *, is_sum: bool = False) -> _Share:
            value = reductions.source_of(value)
            is_tensor = isinstance(value, Tensor)
            terms: Tensor | int | None = rows
            if is_sum:
                terms = None
            elif is_tensor:
                terms = reductions.terms_in(value, or_else=count)
            return _Share(value.detach() if is_tensor else value, terms)

        others = returned.items() if isinstance(returned, Mapping) else ()
        numbers = {name: share(v) for name, v in others if name != "loss" and _is_scalar(v)}
        sums = {f"the returned {name}": each.total for name, each in numbers.items()}
        logged: dict[tuple[str, int], _Logged] = {}
        for name, value, options in calls:
            if _is_scalar(value) or (isinstance(value, Tensor) and value.numel() == 1):
                is_sum = options.get("reduce_fx") in ("sum", torch.sum, sum)
                value = share(value, is_sum=is_sum)
                sums[f"the logged {name}"] = value.total
            elif self._is_logged_now(options):
                sums[f"the logged {name}"] = 1.0  # a metric's last value, which never adds up
            earlier = sum(key[0] == name for key in logged)
            logged[name, earlier] = _Logged(name, value, options)
        output = _Output(map_tensors(returned, Tensor.detach), numbers, logged)
        loss = torch.zeros(()) if mean is None else mean * count
        return Result(loss, count, output, sums)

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
    if isinstance(loss, Tensor) and not loss.dim():
        return loss
    return None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and not value.dim())
