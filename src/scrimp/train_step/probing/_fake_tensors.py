"""Running operations on fake (shape-only) tensors, to find the sizes of their results.

A fake tensor here is an ordinary tensor on the real device, so any code accepts it. Its storage is
a shared buffer of zeros that is never written, and on a CPU never becomes resident. On a GPU it
is real memory, of the size of the largest tensor.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from scrimp.memory._allocator import untouched_zeros
from scrimp.memory._operators import in_place_result, is_mutable, takes, written_in
from scrimp.memory._sizes import KIB, MIB
from scrimp.memory._tracking import storages
from scrimp.utils._pytree import map_tensors, tensors_in

Predicted = tuple[Any, int] | None

_LARGEST_REAL = 256 * KIB  # smaller results are really computed, as control flow may depend on them
_LARGEST_REAL_IDS = 8 * MIB  # the same for ids, positions and masks; see `_must_fake`
_MOST_KNOWN = 1024  # cached operations; layers share entries, but each batch shape adds more
_LSTM_SAVED = 16  # oneDNN saves up to this multiple of its output; the meta kernel omits that
# The same for cuDNN's reserve, in hidden sizes for each position, layer and direction. It holds
# the gates and the states. The keys are cuDNN's modes: two plain RNNs, the LSTM and the GRU.
_CUDNN_SAVED = {0: 3, 1: 3, 2: 8, 3: 8}


class Shapes:
    """A cache of what each operation would allocate, according to torch's meta kernels."""

    def __init__(self) -> None:
        self._known: dict[object, Predicted] = {}

    def of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Predicted:
        """Return an operation's meta result and the bytes that it allocates, or None if unknown."""
        if is_mutable(func):
            return None
        key = func, repr(map_tensors([args, kwargs], _described))
        if key not in self._known:
            if len(self._known) == _MOST_KNOWN:
                del self._known[next(iter(self._known))]
            try:
                self._known[key] = _predicted(func, args, kwargs)
            except Exception:  # no meta kernel, or a size that depends on the values
                self._known[key] = None
        return self._known[key]


class Outgrown(BaseException):
    """A signal that a GPU's fake tensors need a larger buffer, with its bytes as the argument.

    The caller starts again, which frees the smaller one. No model catches a `BaseException`.
    """


class FakeTensors:
    """A factory of fake tensors that share one buffer of zeros, of at least `least_bytes`."""

    def __init__(self, device: torch.device, least_bytes: int = 0) -> None:
        self._device = device
        self._least_bytes = least_bytes
        self._zeros = torch.empty(0, dtype=torch.uint8, device=device)
        self._addresses: set[int] = set()
        self.living: weakref.WeakSet[Any] = weakref.WeakSet()  # their storages

    def like(self, template: Tensor) -> Tensor:
        """Return a fake tensor with the shape, strides and storage size of `template`."""
        nbytes = template.untyped_storage().nbytes()
        tensor = torch.empty(0, dtype=template.dtype, device=self._device)
        if nbytes <= _LARGEST_REAL:
            storage = self._new_zeros(nbytes).untyped_storage()
        else:
            storage = self._at_least(nbytes).untyped_storage()[:nbytes]
        self.living.add(storage)
        return tensor.set_(storage, template.storage_offset(), template.shape, template.stride())

    def twin(self, real: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        """Return the fake equivalent of `torch.empty_like(real, dtype=dtype)`."""
        return self.like(torch.empty_like(real, dtype=dtype, device="meta"))

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], predicted: Predicted) -> Any:
        """Run an operation, skipping writes to fake tensors and faking its result if possible."""
        written = written_in(func, args, kwargs)
        if self._holds(written) and torch.Tag.inplace_view not in func.tags:
            return in_place_result(func, written)
        if predicted is not None and self._must_fake(*predicted, [args, [*kwargs.values()]]):
            return map_tensors(predicted[0], self.like)
        return func(*args, **kwargs)

    def _must_fake(self, result: Any, nbytes: int, operands: Any) -> bool:
        if nbytes and self._holds(operands):
            return True
        if nbytes <= _LARGEST_REAL:
            return False
        # Ids, positions and masks choose a model's path, such as whether it builds a square
        # attention mask. So they stay real, as long as they are about the size of the batch's.
        results = tensors_in(result)
        if any(tensor.is_floating_point() or tensor.is_complex() for tensor in results):
            return True
        given = tensors_in(operands)
        is_a_range = not given and results[0].dim() == 1
        elements = sum(tensor.numel() for tensor in given if not tensor.is_floating_point())
        is_batch_sized = is_a_range or results[0].numel() <= elements
        return nbytes > _LARGEST_REAL_IDS or not is_batch_sized

    def _new_zeros(self, nbytes: int) -> Tensor:
        return torch.zeros(nbytes, dtype=torch.uint8, device=self._device)

    def _holds(self, values: object) -> bool:
        """Return whether any tensor in `values` is backed by the shared zeros."""
        return any(storage.data_ptr() in self._addresses for storage in storages(values))

    def _at_least(self, nbytes: int) -> Tensor:
        """Return the shared zeros, grown to at least `nbytes`."""
        if nbytes > len(self._zeros):
            if self._device.type == "cpu":
                self._zeros = torch.frombuffer(untouched_zeros(nbytes), dtype=torch.uint8)
            elif len(self._zeros):
                raise Outgrown(nbytes)
            else:
                self._zeros = self._new_zeros(max(nbytes, self._least_bytes))
            self._addresses.add(self._zeros.data_ptr())
        return self._zeros


def _described(tensor: Tensor) -> Any:
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return tuple(tensor.shape), strides, tensor.dtype


def _predicted(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, int]:
    """Run an operation on the meta device, and return its result and the bytes allocated."""

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = map_tensors([args, kwargs], on_meta)
    if takes(func, "device"):
        kwargs = kwargs | {"device": torch.device("meta")}
    elif not list(storages(args)):
        raise NotImplementedError(func)
    result = _on_meta(func, args, kwargs)
    inputs = list(storages([args, [*kwargs.values()]]))
    fresh = [storage for storage in storages(result) if not any(storage is s for s in inputs)]
    return result, sum(storage.nbytes() for storage in fresh)


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a meta kernel, and add what those of the fused RNN libraries leave out."""
    name = func.__name__.partition(".")[0]
    if name == "_cudnn_rnn_backward":  # it has none
        x, weights, _, _, hidden, cell = args[:6]
        gradients = map_tensors([x, hidden, cell, weights], torch.empty_like)
        return tuple(gradients)
    result = func(*args, **kwargs)
    if name == "mkldnn_rnn_layer":
        return *result[:3], result[3].new_empty(_LSTM_SAVED * result[0].nbytes)
    if name == "_cudnn_rnn":
        output, hidden, cell, reserve, weights = result
        mode, hidden_size = args[6:8]
        is_training = args[12]
        if is_training:
            positions = output.shape[:-1].numel()
            cells = len(hidden)  # one for each layer and direction
            values = _CUDNN_SAVED[mode] * positions * cells * hidden_size
            reserve = reserve.new_empty(values * output.element_size())
        return output, hidden, cell, reserve, weights
    return result
