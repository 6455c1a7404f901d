"""`scrimp.from_pretrained`: transformers' own loader, with the weights kept out of memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from scrimp.errors import InputError, ScrimpError
from scrimp.memory._allocator import trim_heap, tune_allocator
from scrimp.memory._devices import Device, get_device
from scrimp.memory.storage._mappings import Mapping, whole_file_mappings
from scrimp.memory.storage._scratch_file import ScratchFile, release_scratch_pages
from scrimp.memory.storage._store import Store
from scrimp.train_step._budget import Folder
from scrimp.train_step._precision import is_half
from scrimp.train_step.offloading._offloader import is_worth_offloading, offloadable
from scrimp.utils._hub import plain_downloads
from scrimp.utils._pytree import map_tensors

_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"  # a torch function mode covers only its own thread
_JOINING = torch.stack, torch.cat  # by which transformers makes one weight of several


def from_pretrained(cls: Any, name: Folder, *, offload: Folder | None = None, **kwargs: Any) -> Any:
    """Load a Hugging Face model that may be larger than memory, for `TrainStep(offload=)`.

    Large weights stay in the checkpoint's files. Those that change type or shape on the way are
    written to the offload folder, a slice at a time. They are ordinary parameters all the same, so
    any code can use them, but only scrimp does so inside a budget.

    Args:
        cls: A class of transformers, such as `AutoModelForCausalLM`.
        name: A model's name on the hub, or its folder.
        offload: A folder on a disk. With None, transformers loads the model as it always does.
        **kwargs: The arguments of `cls.from_pretrained`. `device_map` may name one device, such as
            "cuda", on which the model will compute.

    Returns:
        What `cls.from_pretrained` returns.

    Raises:
        InputError: `offload` is in RAM, `device_map` is not one device, or `weights_only` is False.
        ScrimpError: The offload folder has too little space.
    """
    if not kwargs.get("weights_only", True):
        raise InputError("scrimp does not unpickle a checkpoint. Leave out weights_only=False.")
    with plain_downloads():
        if offload is None:
            return cls.from_pretrained(name, **kwargs)
        device = _one_device(kwargs.pop("device_map", None))
        loaded = load_in_slices(cls, name, ScratchFile(offload), **kwargs)
    move_resident(_model_in(loaded), device.torch)
    return loaded


def load_in_slices(
    cls: Any, name: Folder, file: ScratchFile | None, *, keeps_types: bool = False, **kwargs: Any
) -> Any:
    """Load on the host. Large weights that cannot stay mapped go to `file`, or else to memory.

    With `keeps_types`, those in half precision stay so, for an `Offloader` that `keeps_frozen`.
    """
    loader = _Loader(file, keeps_types)
    tune_allocator(torch.get_num_threads())  # or the heap would strand the slices
    hook = register_module_parameter_registration_hook(loader.keep)
    try:
        with hook, _variable(_ONE_THREAD, "1"), loader:
            loaded = cls.from_pretrained(name, **kwargs)
    except Exception:
        if loader.failure is None:
            raise
    if loader.failure:  # transformers hides an error in converting a weight behind one of its own
        raise loader.failure
    loader.unmap_resident(_model_in(loaded))
    release_scratch_pages()
    return loaded


def move_resident(model: nn.Module, where: torch.device) -> None:
    """Move the buffers, and the weights that cannot be offloaded, to the device that computes."""
    large = set(offloadable(model))
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor not in large:
            tensor.data = tensor.data.to(where)


class _Loader(TorchFunctionMode):
    """A torch function mode that converts and compares large tensors a slice at a time."""

    def __init__(self, file: ScratchFile | None, keeps_types: bool) -> None:
        super().__init__()
        self.failure: ScrimpError | None = None
        self._file = file
        self._keeps_types = keeps_types
        self._store = Store(get_device("cpu"), file)
        self._shards: list[Mapping] | None = None
        self._slots: list[tuple[nn.Module, str]] = []  # where the model's weights will go
        self._has_written = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except ScrimpError as error:
            self.failure = self.failure or error
            raise

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.asarray and _is_for_bytes_of_storage(args, kwargs):
            # safetensors makes each tensor like this, and torch would look at its first byte.
            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(args[0])
        if func is Tensor.to and len(args) == 1 and "dtype" in kwargs and _may_be_mapped(args[0]):
            return self._loaded(args[0].detach(), kwargs["dtype"] or args[0].dtype)
        if func is torch.equal and all(t.is_cpu and is_worth_offloading(t) for t in args):
            return self._are_equal(*args)
        is_rearranging = func is Tensor.contiguous and not args[0].is_contiguous()
        if func in _JOINING or is_rearranging:
            args = map_tensors(args, self._read_if_mapped)
        return func(*args, **kwargs)

    def _are_equal(self, first: Tensor, second: Tensor) -> bool:
        if first.shape != second.shape:
            return False
        first = first.detach().view(-1)
        second = second.detach().view(-1)
        read = self._store.on_host
        parts = self._store.slices(first)
        return all(torch.equal(read(first[part]), read(second[part])) for part in parts)

    def keep(self, module: nn.Module, name: str, weight: nn.Parameter) -> None:
        """Offload a weight that transformers has made in memory, as by stacking experts."""
        if weight.is_meta:
            self._slots.append((module, name))
        elif weight.is_cpu and is_worth_offloading(weight):
            if _may_be_mapped(weight):  # it may have come without `Tensor.to`
                self._store.checkpoints.add([weight.data])
            if self._file and not self._store.holds(weight.data):
                weight.data = self._written(weight.data, weight.dtype)
        self._store.checkpoints.release()

    def unmap_resident(self, model: nn.Module) -> None:
        """Copy the mapped tensors that are never offloaded, which a pass would read unchecked."""
        large = set(offloadable(model))
        copies: dict[object, Tensor] = {}  # so that tensors that share memory still do
        for tensor in chain(model.parameters(), model.buffers()):
            # The small ones were copied as they came.
            is_mapped = is_worth_offloading(tensor) and tensor in self._store.checkpoints
            if is_mapped and tensor not in large:
                place = tensor.data_ptr(), tensor.shape
                if place not in copies:
                    copies[place] = self._store.on_host(tensor.detach())
                tensor.data = copies[place]
            if self._keeps_types and is_half(tensor) and tensor not in large:
                tensor.data = tensor.data.float()  # no stream would widen it

    def _loaded(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if self._shards is None:
            # All are open by now. One that is read last must not have changed meanwhile either.
            self._shards = whole_file_mappings()
        self._store.checkpoints.add([tensor])
        if not is_worth_offloading(tensor):
            # Writing to a mapped page would keep the checkpoint's pages from being released.
            return self._store.on_host(tensor).to(dtype)
        if dtype == tensor.dtype or (self._keeps_types and is_half(tensor)):
            return tensor
        return self._written(tensor, dtype)

    def _read_if_mapped(self, tensor: Tensor) -> Tensor:
        return self._store.on_host(tensor) if tensor in self._store.checkpoints else tensor

    def _written(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if self._file is None:
            return self._store.copy(torch.empty(tensor.shape, dtype=dtype, device="cpu"), tensor)
        if not self._has_written:
            weights = {getattr(module, name, None) for module, name in self._slots}
            self._file.require_space(sum(w.nbytes for w in weights if w is not None and w.is_meta))
            self._has_written = True
        trim_heap()  # of the parts that transformers has joined, and of the last weight's slices
        return self._store.copy(self._file.empty(tensor.shape, dtype), tensor)


def _may_be_mapped(tensor: Tensor) -> bool:
    """torch cannot resize a storage whose memory it did not allocate."""
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    return not tensor.untyped_storage().resizable()


def _model_in(loaded: Any) -> Any:
    return loaded[0] if isinstance(loaded, tuple) else loaded  # as with `output_loading_info`


def _is_for_bytes_of_storage(args: Any, kwargs: dict[str, Any]) -> bool:
    if len(args) != 1 or not isinstance(args[0], torch.UntypedStorage):
        return False
    is_on_host = args[0].device.type == "cpu"
    return is_on_host and {"device": "cpu"} | kwargs == {"device": "cpu", "dtype": torch.uint8}


def _one_device(device_map: Any) -> Device:
    if isinstance(device_map, dict):
        places = set(device_map.values())
        if len(places) != 1:
            raise InputError('With offload=, device_map must name one device, such as "cuda".')
        device_map = places.pop()
    if isinstance(device_map, int):
        return get_device(f"cuda:{device_map}")
    return get_device(device_map or "cpu")


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
