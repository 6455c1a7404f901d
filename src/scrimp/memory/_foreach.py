"""Operations on lists of tensors, in a few launches on a GPU instead of one for each tensor.

They use torch's private `_foreach_*` functions, and loop where those are missing.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor


def foreach_(
    name: Literal["add_", "copy_", "mul_"],
    targets: Sequence[Tensor],
    operand: Sequence[Tensor] | Tensor | float,
) -> None:
    """Call the in-place method `name` on each target, with its own operand or a common one."""
    fused = getattr(torch, f"_foreach_{name}", None)
    if targets and fused:
        fused(targets, operand)
        return
    operands = operand if isinstance(operand, Sequence) else [operand] * len(targets)
    for target, other in zip(targets, operands, strict=True):
        getattr(target, name)(other)
