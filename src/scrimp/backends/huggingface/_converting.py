"""A pretrained model's linear layers in bf16 or int8."""

from typing import Any

import torch
from torch import Tensor, nn

from scrimp.memory.storage._store import Store
from scrimp.ops._matrix import Matrix, TorchMatrix
from scrimp.ops._precision import Precision, matrix_bytes
from scrimp.ops.compiled._library import TORCH, usable_kernels
from scrimp.ops.compiled._matrix import CompiledMatrix


class ConvertedLinear(nn.Module):
    """An `nn.Linear` whose weight is a `Matrix`, which always stays in memory."""

    def __init__(self, weight: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.out_features = weight.height
        self.in_features = weight.width

    def forward(self, x: Tensor) -> Tensor:
        product = self.weight(x)
        if self.bias is not None:
            product += self.bias
        return product


def convert(model: nn.Module, precision: Precision, store: Store | None) -> int:
    """Replace every linear layer, and return the bytes that their weights now take.

    Without a `store` to read the weights from, nothing is allocated. That serves for planning.
    """
    if precision == "fp32":
        return 0
    # A list of the layers themselves would keep every old weight alive.
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    where = store.device.torch if store else torch.device("meta")
    total = 0
    for name in names:
        old = model.get_submodule(name)
        assert isinstance(old, nn.Linear)
        values = old.weight.detach()
        matrix = _empty_matrix(values.shape, precision, where)
        if store:
            for block in matrix.blocks():
                matrix.write(block, store.read(values[block]))
        model.set_submodule(name, ConvertedLinear(matrix, old.bias))
        total += matrix_bytes(values.shape, precision)
    return total


def precision_of(model: Any) -> Precision:
    head = model.get_output_embeddings()
    return head.weight.precision if isinstance(head, ConvertedLinear) else "fp32"


def _empty_matrix(shape: tuple[int, ...], precision: Precision, where: torch.device) -> Matrix:
    kernels = usable_kernels(where)[0]
    if kernels == TORCH:
        return TorchMatrix(shape, precision, where)
    return CompiledMatrix(shape, precision, kernels)
