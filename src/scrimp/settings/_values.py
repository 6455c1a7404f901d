"""Checking the value of one setting by itself."""

import codecs
import os
import re
import reprlib
from collections.abc import Sequence
from dataclasses import Field
from typing import Any, Literal, get_args, get_origin

from scrimp.errors import InputError
from scrimp.memory._sizes import check_size
from scrimp.optim._loss_weight import LossWeight
from scrimp.runs._record import flag

WEIGHT_SETTINGS = ("lambda_xe_para", "lambda_xe_mono", "lambda_xe_otfd")
MANY = 2**40  # the upper limit of a number that needs none
_MOST_FILES = 10_000
_LONGEST_PREFIX = 1000
_LONGEST_PROMPT = 2**16
_NOT_TEXT = re.compile("[\ud800-\udfff]")
_BREAK = re.compile("[\r\n\ud800-\udfff]")  # or bytes that were not text


def column_names(asked: object, counts: Sequence[int] = (0, 2)) -> tuple[str, ...]:
    """Parse `--columns`, given as a string such as `en,fr` or as a list of names or numbers."""
    words = [asked] if isinstance(asked, str) else asked or ()
    if isinstance(words, list | tuple) and all(type(word) in (str, int) for word in words):
        names = str(words[0]).split(",") if len(words) == 1 else words
        found = tuple(str(name).strip() for name in names)
        if len(found) in counts and all(found):
            return found
    raise InputError(
        "--columns must be the source's column and the target's, by name or by number from 1, "
        f"as in en,fr or 2,4, but got {asked!r}."
    )


def check_value(setting: Field[Any], value: object) -> None:
    """Raise `InputError` if `value` is invalid for this setting, whatever the other settings."""
    name = setting.name
    if value is None and setting.default is None:
        return
    if name == "columns":
        column_names(value)
    elif name in WEIGHT_SETTINGS:
        try:
            LossWeight.parse(str(value))
        except ValueError:
            raise InputError(
                f"{flag(name)} must be a weight of 0 or more, or rising updates with their "
                f"weights, as in 0:1,1000:0.1,3000:0, but got {value!r}."
            ) from None
    else:
        expected = _unmet(setting.type, value, *setting.metadata["range"])
        if expected:
            raise InputError(f"{flag(name)} must be {expected}, but got {reprlib.repr(value)}.")
    if name == "memory" and isinstance(value, int | str):
        check_size(value)
    elif name in ("prefix", "add_language") and not _is_short_line(value):
        raise InputError(f"{flag(name)} must be one line of up to {_LONGEST_PREFIX} characters.")
    elif name in ("prompt", "system") and not _is_short_text(value):
        raise InputError(f"{flag(name)} must be text of up to {_LONGEST_PROMPT:,} characters.")
    elif name == "device" and not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", str(value)):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, but got {value!r}.")
    elif name == "encoding":
        try:
            codecs.getincrementaldecoder(str(value))
            "".encode(str(value))
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding {value!r} is not known. Try utf-8, utf-16, cp1252 or latin-1."
            ) from None


def _choices_of(hint: Any) -> tuple[str, ...]:
    """Return the values of a `Literal`, which may be optional, or () for any other type."""
    for each in (hint, *get_args(hint)):
        if get_origin(each) is Literal:
            return get_args(each)
    return ()


def _is_short_text(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_PROMPT and not _NOT_TEXT.search(value)


def _is_short_line(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_PREFIX and not _BREAK.search(value)


def _unmet(hint: Any, value: object, low: float, high: float) -> str | None:
    """Describe the expected value, or return None if `value` has type `hint` and is in range."""
    kinds = get_args(hint) or (hint,)
    choices = _choices_of(hint)
    if choices:
        return None if value in choices else "one of " + ", ".join(choices)
    if get_origin(hint) is Sequence:
        names = value if isinstance(value, list | tuple) else [value]
        fine = all(isinstance(name, str | os.PathLike) and "\0" not in str(name) for name in names)
        expected = f"a list of up to {_MOST_FILES} files"
        return None if fine and len(names) <= _MOST_FILES else expected
    if bool in kinds:
        return None if isinstance(value, bool) else "true or false"
    if str in kinds:
        allowed = (str, int) if int in kinds else (str, os.PathLike)
        return None if isinstance(value, allowed) and "\0" not in str(value) else "text"
    number = int | float if float in kinds else int
    name = "a number" if float in kinds else "a whole number"
    if isinstance(value, number) and not isinstance(value, bool) and low <= value <= high:
        return None
    return f"{name} of {low} or more" if high == MANY else f"{name} from {low} to {high}"
