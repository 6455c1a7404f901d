"""What an update changes in a model once, however often it runs the model."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from scrimp.recompute._attributes import Attributes
from scrimp.train_step.restoring._values import Values, is_changing, needs_copy


class ModelState:
    """The buffers and the plain attributes of some modules, and any weights that a pass changes.

    Attributes:
        attributes: The copy of the attributes.
        copied: The tensors whose values are copied.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        with_descendants = (each for module in modules for each in module.modules())
        self._modules = list(dict.fromkeys(with_descendants))
        self.attributes = Attributes(self._modules)
        # The public listing leaves out a buffer that is still None.
        self._buffers = [
            (m._buffers, dict(m._buffers.items())) for m in self._modules if m._buffers
        ]
        self.copied = list(dict.fromkeys(self._to_copy()))
        self._values = Values(self.copied)

    def restore(self) -> None:
        self.attributes.restore()
        self.restore_buffers()

    def restore_buffers(self) -> None:
        for table, buffers in self._buffers:
            for name, buffer in buffers.items():
                table[name] = buffer
        self._values.restore()

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that were copied, and the buffers that have been replaced since."""
        copied = set(self.copied)
        known = {buffer for _, buffers in self._buffers for buffer in buffers.values()}
        for index, module in enumerate(self._modules):
            own = (*module._buffers.items(), *module._parameters.items(), *vars(module).items())
            for name, tensor in own:
                is_new_buffer = name in module._buffers and tensor not in known
                if isinstance(tensor, Tensor) and (tensor in copied or is_new_buffer):
                    yield f"{type(module).__name__}.{name} (module {index})", tensor

    def _to_copy(self) -> Iterator[Tensor]:
        yield from filter(needs_copy, self.attributes.tensors())
        for module in self._modules:
            is_hidden = isinstance(module, torch.jit.ScriptModule)  # no mode sees its calls
            for buffer in module.buffers(recurse=False):
                if is_hidden or needs_copy(buffer):
                    yield buffer
            yield from filter(is_changing, module.parameters(recurse=False))
