"""How far the loss and the gradient of some rows may be from those of their parts."""

import math
from typing import NamedTuple

from torch import nn

from scrimp.memory._devices import Device

# The relative errors that rounding explains in fp32.
_LOSS_ERROR = 2e-5
_GRADIENT_ERROR = 1e-4  # of all weights together
_ONE_WEIGHTS_ERROR = 3e-3  # so that a large gradient does not hide a small one that is wrong

# Coarser arithmetic multiplies them by its slack.
_FP32_SLACK = 1
_TF32_SLACK = 30
_HALF_PRECISION_SLACK = 500

_SLACK_BESIDE_GRADIENTS = 10  # for the loss, when the gradients are there to show a fault too
# With a loss as exact as this, only the rounding of long sums is left to allow for.
_EXACT_LOSS = 1e-6
_SLACK_OF_LONG_SUMS = 10
# A weight whose true gradient is zero has only rounding noise. It may have one part in so many
# of the error that all weights are allowed together.
_NOISE_PARTS_IN_FP32 = 50
_NOISE_PARTS_IF_COARSER = 10
_LEAST_LOSS = 0.01  # for each term, since nearer to zero a relative error is only noise
_LEAST_GRADIENT_ERROR = 1e-30  # so that a gradient of zero is not divided by
_BEYOND_A_TIPPED_RELU = 100  # times the allowed error of the gradient

_CUDNN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)


class Sum(NamedTuple):
    """A summed loss, and how many terms it has."""

    loss: float
    terms: float


class Comparison(NamedTuple):
    """What some rows give together and in parts. Without gradients, there are no norms."""

    whole: Sum
    parts: list[Sum]
    norms: list[float]  # of each weight's gradient, from the whole
    residues: list[float]  # the norm of what each of those differs by from the parts'

    def shows_nothing(self) -> bool:
        """Return whether the rows have no loss that a fault could change."""
        norm = math.hypot(*self.norms)
        if not self.whole.terms or not math.isfinite(self.whole.loss + norm):
            return True
        has_zero_gradients = bool(self.norms) and not norm and not any(self.residues)
        return has_zero_gradients and self.whole.loss == 0


class Errors(NamedTuple):
    """The errors of the parts, as multiples of what is allowed."""

    loss: float
    gradient: float

    def are_allowed(self) -> bool:
        return self.loss <= 1 and self.gradient <= 1

    def may_be_a_tipped_relu(self) -> bool:
        """Rounding can tip a ReLU, which changes the gradient a little and the loss not at all."""
        return self.loss <= 1 and self.gradient <= _BEYOND_A_TIPPED_RELU

    def culprit(self) -> str:
        """Name what is wrong, given that something is."""
        return "loss" if self.gradient <= 1 else "gradient"


def slack_of(module: nn.Module, device: Device, *, has_half_precision: bool) -> int:
    """Return how many times coarser than fp32 a pass's arithmetic is."""
    if has_half_precision:
        return _HALF_PRECISION_SLACK
    # cuDNN uses TF32 unless it is told not to.
    if not device.is_host and any(isinstance(each, _CUDNN_LAYERS) for each in module.modules()):
        return _TF32_SLACK
    if device.multiplies_in_tf32():
        return _TF32_SLACK
    return _FP32_SLACK


def errors_of(comparison: Comparison, slack: int, *, has_gradients: bool) -> Errors:
    loss_error = _relative_loss_error(comparison.whole, comparison.parts)
    gradient_error = _gradient_error(comparison, slack, has_exact_loss=loss_error < _EXACT_LOSS)
    allowed = slack * _LOSS_ERROR
    if has_gradients:
        allowed *= _SLACK_BESIDE_GRADIENTS
    loss_error /= allowed
    if not math.isfinite(loss_error + gradient_error):
        return Errors(math.inf, math.inf)
    return Errors(loss_error, gradient_error / slack)


def _relative_loss_error(whole: Sum, parts: list[Sum]) -> float:
    """The parts' losses have to add up to the whole's, and so do their counts."""
    scale = sum(abs(part.loss) for part in parts) + _LEAST_LOSS * whole.terms
    of_loss = abs(whole.loss - sum(part.loss for part in parts)) / scale
    of_count = abs(sum(part.terms for part in parts) / whole.terms - 1)
    return of_loss + of_count


def _gradient_error(comparison: Comparison, slack: int, *, has_exact_loss: bool) -> float:
    """Return the worst error of one weight or of all, as a multiple of what fp32 allows."""
    allowed = _GRADIENT_ERROR * math.hypot(*comparison.norms) + _LEAST_GRADIENT_ERROR
    noise_parts = _NOISE_PARTS_IN_FP32 if slack == _FP32_SLACK else _NOISE_PARTS_IF_COARSER
    noise = allowed / noise_parts
    of_each = [
        residue / (_ONE_WEIGHTS_ERROR * norm + noise)
        for residue, norm in zip(comparison.residues, comparison.norms, strict=True)
    ]
    if has_exact_loss:
        allowed *= _SLACK_OF_LONG_SUMS
    of_all = math.hypot(*comparison.residues) / allowed
    return max([of_all, *of_each])
