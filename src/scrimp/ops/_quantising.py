"""int8 weights and activations, defined so that no CPU's 8-bit products can saturate.

Without VNNI, two products are summed in 16 bits. Activations take all of 0 to 255, so weights stay
within 64 of zero. Every row has a scale of its own.
"""

from torch import Tensor

from scrimp.ops._precision import Precision

_WEIGHT_LEVELS = 64
_ACTIVATION_LEVELS = 255
_TINY = 1e-30  # keeps a constant row from dividing by zero


def weight_levels(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each weight as a whole number of its row's steps, and those steps, (rows, 1)."""
    steps = rows.abs().amax(1, keepdim=True).clamp_(min=_TINY) / _WEIGHT_LEVELS
    return (rows / steps).round_(), steps


def rounded_weights(rows: Tensor, precision: Precision) -> Tensor:
    """Return the values that rows of any shape have as those of a weight in `precision`."""
    if precision == "int8":
        levels, steps = weight_levels(rows.flatten(0, -2))
        return levels.mul_(steps).view_as(rows)
    return rows.bfloat16().float() if precision == "bf16" else rows


def rounded_activations(x: Tensor) -> Tensor:
    """Round each row to even steps between its lowest and its highest value."""
    lowest, highest = x.aminmax(dim=-1, keepdim=True)
    steps = (highest - lowest).clamp_(min=_TINY) / _ACTIVATION_LEVELS
    return (x - lowest).mul_(steps.reciprocal()).round_().mul_(steps).add_(lowest)
