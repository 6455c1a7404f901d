"""A pretrained model's linear layers in bf16 or int8."""

import torch
from torch import Tensor, nn

from scrimp.memory.storage._store import Store
from scrimp.ops._matrix import Matrix
from scrimp.ops._quantising import Precision
from scrimp.ops.compiled._library import TORCH, usable_kernels
from scrimp.ops.compiled._packed import PackedMatrix


class ConvertedLinear(nn.Module):
    """An `nn.Linear` whose weight is a `Matrix`, which always stays in memory."""

    def __init__(self, weight: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.out_features, self.in_features = weight.height, weight.width

    def forward(self, x: Tensor) -> Tensor:
        return self.weight(x) if self.bias is None else self.weight(x).add_(self.bias)


def convert(model: nn.Module, precision: Precision, store: Store | None) -> int:
    """Replace every linear layer, and return the bytes that their weights now take.

    Without a `store` to read the weights from, nothing is allocated. That serves for planning.
    """
    linears = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    total = 0
    for name in [] if precision == "fp32" else list(linears):
        old = model.get_submodule(name)
        assert isinstance(old, nn.Linear)
        values = old.weight.detach()
        where = store.device.torch if store else torch.device("meta")
        if (kernels := usable_kernels(where)[0]) == TORCH:
            matrix = Matrix(values.shape, precision, where)
        else:
            matrix = PackedMatrix(values.shape, precision, kernels)
        if store:
            for block in matrix.blocks():
                matrix.write(block, store.read(values[block]))
        model.set_submodule(name, ConvertedLinear(matrix, old.bias))
        total += Matrix.nbytes(values.shape, precision)
    return total
