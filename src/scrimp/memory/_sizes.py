"""Parsing and formatting of memory sizes such as "512MiB", and errors for too small a budget."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from numbers import Integral

from scrimp.errors import BudgetTooSmall, InputError

KIB = 2**10
MIB = 2**20
GIB = 2**30

ALIGNMENT = 256  # bytes, for tensors in scratch memory; CUDA kernels prefer this alignment

Size = int | str

_DEFAULT_SHARE = "80%"
_UNITS = {"b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*([a-z]*|%)")


def parse_size(size: Size, available: Callable[[], int]) -> int:
    """Return `size` in bytes. `available` is called only if `size` is a percentage."""
    match = _SIZE.fullmatch(size.strip().lower()) if isinstance(size, str) else None
    if isinstance(size, Integral) and not isinstance(size, bool):
        count = int(size)
    elif match:
        count = _bytes_in(match[1], match[2], available)
    else:
        raise InputError(f"{size!r} is not a memory size. Write it like 512MiB, 2GB or 50%.")
    if count <= 0:
        raise InputError(f"A memory size must be above zero, but got {size!r}.")
    return count


def _bytes_in(number: str, unit: str, available: Callable[[], int]) -> int:
    if not unit:
        raise InputError(f"The memory size {number} needs a unit, as in {number}MiB or {number}B.")
    if unit == "%":
        if Fraction(number) > 100:
            raise InputError(
                f"A memory size cannot be {number}% of what is available: 100% is all."
            )
        return int(Fraction(number) * available() / 100)
    if unit not in _UNITS:
        raise InputError(f"{unit!r} is not a unit of memory. Use B, KiB, MiB, GiB, KB, MB or GB.")
    return int(Fraction(number) * _UNITS[unit])


def check_size(size: Size) -> None:
    """Raise `InputError` if `size` is malformed, without querying any device."""
    parse_size(size, lambda: GIB)


def budget_bytes(memory: Size | None, available: Callable[[], int]) -> int:
    """Return the budget for a `memory` setting. None means 80% of the available memory."""
    return parse_size(_DEFAULT_SHARE if memory is None else memory, available)


def budget_too_small(
    subject: str, minimum: int, budget: int | None, *details: str, flag: bool = False
) -> BudgetTooSmall:
    """Build the error that refuses a budget, with each of `details` on a line of its own.

    With `flag`, the advice names `--memory` instead of `memory=`. A `budget` of None is not shown.
    """
    size = format_size(minimum)
    had = ""
    if budget is not None:
        given = format_size(budget)
        if given == size:  # rounding would hide the difference
            given = f"{budget:,} bytes"
        had = f", but the budget is {given}"
    setting = f"--memory {size}" if flag else f"memory={size!r}"
    first = f"{subject} needs at least {size}{had}. Pass {setting} or more."
    return BudgetTooSmall("\n".join([first, *details]), minimum)


def require_bytes(budget: int, minimum: int, subject: str) -> None:
    """Raise `BudgetTooSmall` if the `memory=` budget of one operation is below `minimum`."""
    if budget < minimum:
        raise budget_too_small(subject, minimum, budget)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def where_it_goes(parts: Mapping[str, int]) -> str:
    """Format a breakdown of memory use, largest part first, without the empty parts."""
    largest_first = sorted(parts, key=parts.__getitem__, reverse=True)
    listed = (f"{name} {format_size(parts[name])}" for name in largest_first if parts[name])
    return "It goes to: " + ", ".join(listed)


def format_size(count: int) -> str:
    """Format `count` bytes, rounding up so that `parse_size` reads back at least `count`."""
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if count >= unit:
            return f"{round_up(count, unit) // unit}{name}"
    return f"{count}B"
