"""Loading a model for translating. Torch is imported only if the model needs it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from scrimp.backends._protocols import Inference
from scrimp.backends._registration import Registration
from scrimp.backends._registry import open_model
from scrimp.backends.compiled._inference import CompiledInference
from scrimp.errors import InputError
from scrimp.memory._device_memory import HOST_MEMORY, DeviceMemory
from scrimp.memory._sizes import Size
from scrimp.ops._precision import Precision
from scrimp.runs._folder import RunFolder
from scrimp.search._settings import SearchSettings
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._saved import Wishes
from scrimp.utils._forking import before_loading_torch, usable_threads


class Loading(NamedTuple):
    """The arguments of `Translator.load`, and the bytes to reserve for the caller's own text."""

    folder: RunFolder
    memory: Size | None
    device: str
    threads: int | None
    beam: int
    held_bytes: int
    wishes: Wishes
    precision: Precision


class Engine(NamedTuple):
    backend: Inference
    memory: DeviceMemory
    working: Callable[[], AbstractContextManager[None]]  # sets the process up for the backend


def load_engine(request: Loading) -> Engine:
    before_loading_torch()
    run, backend = open_model(request.folder, request.wishes)
    model = backend.without_torch(run, request.folder, request.device)
    if model is None:
        return _on_torch(request, run, backend)
    search = SearchSettings(request.beam)
    inference = CompiledInference(
        model, request.threads, request.memory, search, request.held_bytes, request.precision
    )
    return Engine(inference, HOST_MEMORY, nullcontext)


def _on_torch(request: Loading, run: ResolvedRun, backend: Registration) -> Engine:
    implementation = backend.load()
    from scrimp.memory._devices import get_device, working_on

    device = get_device(request.device)
    if request.precision == "int8" and not device.is_host:
        raise InputError("--precision int8 is for a CPU. Give --device cpu, or use bf16.")

    def working() -> AbstractContextManager[None]:
        return working_on(device, usable_threads(request.threads))

    search = SearchSettings(request.beam)
    with working():
        inference = implementation.inference(
            run,
            request.folder,
            device,
            request.memory,
            search,
            request.held_bytes,
            request.precision,
        )
    return Engine(inference, device, working)
