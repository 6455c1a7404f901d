"""What `TrainStep` tells scrimp's own layers about the pass that they are running in."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_Value = TypeVar("_Value")

# Whether tensors have shapes and no values. A layer then calls its plain equivalent in torch.
IS_TRACING = ContextVar("is_tracing", default=False)
# The numbers that the pass's rows have in the whole batch, by which dropout is keyed.
PASS_ROWS: ContextVar[Any] = ContextVar("pass_rows", default=None)


@contextmanager
def setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
