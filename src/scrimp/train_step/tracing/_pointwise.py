"""The rule for operators that combine their operands element by element."""

import math
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

from scrimp.train_step.tracing._dependence import (
    NO_ROW,
    PENALTY,
    Along,
    Crossed,
    Dependence,
    Summed,
    added,
    as_sum,
    joined,
    of_row,
)
from scrimp.train_step.tracing._operation import Operation

# These leave a sum a sum. The last three are how a loss guards against a count of 0.
_KEEPING = {"clone", "_to_copy", "copy", "fill", "where", "masked_fill", "nan_to_num"}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}  # of `self` and of `other`
_OVERWRITING = {"copy", "fill", "zero"}  # nothing of their first operand reaches the result
_UNKNOWN_COUNT = 1009.0  # for each row. Any number will do, as a count has to cancel out


def pointwise(op: Operation) -> Dependence:
    """A linear operator keeps a sum a sum. In any other, the operands' rows have to line up."""
    operands = op.operands[1:] if op.name in _OVERWRITING else op.operands
    dependent = [tensor for tensor in operands if op.dependence(tensor) is not None]
    if not dependent:
        return None
    for rule in (_scaled, _combined, _kept):
        linear: Dependence = rule(op, dependent)
        if linear is not NotImplemented:
            return linear

    dependent = _without_a_librarys_flags(op, dependent)
    found = joined(aligned(op, tensor, op.result.dim()) for tensor in dependent)
    if isinstance(found, Along) and op.result.is_floating_point() and op.is_the_users:
        _note_constants(op, found)
    return found


def _without_a_librarys_flags(op: Operation, dependent: list[Tensor]) -> list[Tensor]:
    """transformers' labels are hidden by whether the batch has any: one bit for all rows."""

    def is_a_flag(tensor: Tensor) -> bool:
        return _is_statistic(op, tensor) and tensor.element_size() == 1

    others = [tensor for tensor in dependent if not is_a_flag(tensor)]
    has_both = 0 < len(others) < len(dependent)
    if has_both and not op.is_the_users:
        return others
    return dependent


def aligned(op: Operation, operand: Any, ndim: int) -> Dependence:
    """Return an operand's dependence once it is broadcast to `ndim` dimensions."""
    found = op.dependence(operand)
    if isinstance(found, Along) and found.dim is not None:
        return found.moved(found.dim + ndim - operand.dim())
    if isinstance(found, Summed) and len(found.rows) == 1:  # as in a loop over the rows
        op.findings.note_numbers(found.gains, found.rows)
        return of_row(*found.rows)
    return found


def _scaled(op: Operation, dependent: list[Tensor]) -> Any:
    """A sum stays one if it is multiplied or divided by a number, even one such as a count."""
    if op.name not in ("mul", "div") or op.given.get("rounding_mode"):
        return NotImplemented
    subject, factor = _subject_and_factor(op)
    found = op.dependence(subject)
    if not _is_the_same_for_all_rows(op, factor):
        return NotImplemented
    if found is None and isinstance(subject, Tensor) and not op.has_values(subject):
        return None  # a penalty on the weights, times the count
    if not isinstance(found, Summed):
        return NotImplemented
    if op.dependence(factor) is not None:
        op.note_use_of_values()
    return found.times(_gain(op, factor))


def _subject_and_factor(op: Operation) -> tuple[Any, Any]:
    """A product may have its operands in either order."""
    if op.name == "mul" and _rank(op, op["other"]) > _rank(op, op["self"]):
        return op["other"], op["self"]
    return op["self"], op["other"]


def penalty_scale(op: Operation) -> float:
    """Return the factor that a result has, if it is one number that depends on no row."""
    penalties = [each for each in op.operands if _is_a_penalty(op, each)]
    scales = [op.facts.of(each).scale for each in penalties]
    if len(penalties) == 1 and op.name in ("mul", "div"):
        if penalties[0] is op["self"]:
            return scales[0] * _gain(op, op["other"])
        if op.name == "mul":
            return scales[0] * _gain(op, op["self"])
    if op.name in _SIGNS or op.name in _KEEPING:
        return sum(scales)
    return 1.0


def _is_a_penalty(op: Operation, operand: Any) -> bool:
    """Return whether this is one number that follows from the weights alone."""
    is_a_number = isinstance(operand, Tensor) and operand.numel() == 1
    return is_a_number and op.dependence(operand) is None and op.is_from_weights(operand)


def _gain(op: Operation, factor: Any) -> float:
    """Return what a product or a quotient multiplies its other operand by."""
    number = _number(op, factor)
    if not number:  # a term that a schedule has yet to turn on shows nothing
        op.note_use_of_values()
    if op.name == "div":
        return 1 / number if number else math.nan
    return number


def _combined(op: Operation, dependent: list[Tensor]) -> Any:
    """Adding sums gives a sum, and so does adding the terms of single rows."""
    if op.name not in _SIGNS:
        return NotImplemented
    terms = []
    for operand, gain in _addends(op):
        found = op.dependence(operand)
        if isinstance(found, Summed) or (isinstance(found, Along) and found.dim is None):
            terms.append(as_sum(found, operand.numel()).times(gain))
        elif found is not None:
            return NotImplemented
        elif _is_a_penalty(op, operand):
            scale = op.facts.of(operand).scale
            terms.append(Summed({gain * scale: Counter([PENALTY])}))
    total = added(terms)
    has_a_sum = any(isinstance(op.dependence(tensor), Summed) for tensor in dependent)
    stays_within_a_row = len(total.rows) == 1 and (op.result.numel() > 1 or not has_a_sum)
    if stays_within_a_row:
        return NotImplemented
    return total


def _addends(op: Operation) -> list[tuple[Any, float]]:
    """Return the operands of a sum or a difference, each with the factor that it gets."""
    self_gain, other_gain = _SIGNS[op.name]
    if op.name == "rsub":
        self_gain *= op["alpha"]
    else:
        other_gain *= op["alpha"]
    return [(op["self"], self_gain), (op["other"], other_gain)]


def _kept(op: Operation, dependent: list[Tensor]) -> Any:
    """A sum stays one if it is copied, negated, or chosen by one condition for all rows."""
    if op.name not in _KEEPING and op.name != "neg":
        return NotImplemented
    condition = op.given.get("condition", op.given.get("mask"))
    if not _is_the_same_for_all_rows(op, condition):
        return NotImplemented
    found = [op.dependence(tensor) for tensor in dependent if tensor is not condition]
    if len(found) != 1 or not isinstance(found[0], Summed):
        return NotImplemented
    if op.dependence(condition) is not None:
        op.note_use_of_values()
    return found[0].times(-1 if op.name == "neg" else 1)


def _is_the_same_for_all_rows(op: Operation, operand: Any) -> bool:
    return op.dependence(operand) is None or _is_statistic(op, operand)


def _is_statistic(op: Operation, operand: Any) -> bool:
    """Return whether this is one number that follows from several rows' data, as a count does."""
    is_of_many = isinstance(op.dependence(operand), Summed | Crossed)
    return is_of_many and operand.numel() == 1 and not op.is_from_weights(operand)


def _rank(op: Operation, operand: Any) -> tuple[bool, ...]:
    """Order the operands of a product, so that the one that is most like a factor comes first."""
    if not isinstance(operand, Tensor):
        return ()
    has_rows = not _is_the_same_for_all_rows(op, operand)
    is_learned = op.is_from_weights(operand)
    is_a_sum = isinstance(op.dependence(operand), Summed)
    return has_rows, is_learned, is_a_sum


def _number(op: Operation, factor: Any) -> float:
    """Return one real number that stands for a factor, and make one up if it has no values."""
    if isinstance(factor, complex):
        return float(abs(factor))
    if not isinstance(factor, Tensor):
        return float(factor)
    if op.has_values(factor):
        return float(op.values(factor).real.mean())
    if op.dependence(factor) is None:
        return 1.0
    return _UNKNOWN_COUNT * len(op.facts.rows)


def _note_constants(op: Operation, along: Along) -> None:
    """Note what is applied to the rows and depends on none of them, as far as torch can tell."""
    numbers = [value for value in op.given.values() if type(value) in (int, float)]
    for tensor in op.operands:
        if op.dependence(tensor) is not None or not op.has_values(tensor) or tensor.is_complex():
            continue
        if tensor.numel() == 1:
            numbers.append(_number(op, tensor))
        elif along.dim is not None:
            dim = along.dim - op.result.dim() + tensor.dim()
            may_differ_by_row = dim >= 0 and tensor.shape[dim] > 1 and tensor.stride(dim) != 0
            if may_differ_by_row:
                note_each_rows_range(op, tensor, along.moved(dim))
    if op.name == "add" and op["alpha"] == 1:  # only the first term of a total is added to 0
        numbers = [number for number in numbers if number not in (0, 1)]
    if numbers:
        op.findings.note_numbers(numbers, along.rows)


def note_each_rows_range(op: Operation, tensor: Tensor, along: Along) -> None:
    """Note the least and the most of each row's part of a tensor that has values."""
    parts = tensor.movedim(along.dim, 0).reshape(len(along.labels), -1)  # type: ignore[arg-type]
    least = op.values(parts.amin(1))
    most = op.values(parts.amax(1))
    for row in along.rows - {NO_ROW}:
        own = np.flatnonzero(along.labels == row)
        op.findings.note_numbers([float(least[own].min()), float(most[own].max())], [row])
