"""The backend for scrimp's own architectures. This module does not import torch."""

from typing import Any

from scrimp.backends._registration import TRANSLATION, Implementation
from scrimp.backends.compiled._model import SavedTransformer
from scrimp.backends.native._saved_transformer import saved_transformer
from scrimp.errors import InputError
from scrimp.memory._torch_build import may_find_a_gpu
from scrimp.ops.compiled._library import usable_builds, usable_kernels
from scrimp.runs._folder import RunFolder
from scrimp.runs._record import flag
from scrimp.settings._config import TrainConfig, refuse_pretrained_settings, ties
from scrimp.settings._resolve import ResolvedRun
from scrimp.settings._saved import Wishes, read_run
from scrimp.settings._shape import SHAPE, require_shape
from scrimp.settings._text_files import TextFiles
from scrimp.settings._upgrade import DEFAULT_BACKEND


class Native:
    name = DEFAULT_BACKEND
    task = TRANSLATION
    learns_vocabulary = True
    is_pretrained = False
    unused_settings = frozenset[str]()
    file_names: tuple[str, ...] = ("vocab.model",)
    editable_files = frozenset[str]()
    unknown_tokens_advice = ""

    def accepts(self, config: TrainConfig) -> bool:
        return not config.init

    def inherited_settings(
        self, config: TrainConfig, parent: RunFolder, files: TextFiles | None
    ) -> dict[str, Any]:
        refuse_pretrained_settings(config)
        theirs = read_run(parent).config
        taken = {name: getattr(theirs, name) for name in SHAPE}
        require_shape(config, taken, f"the run in {parent.path}")
        if all(getattr(config, name) is None for name in ties(config)):
            taken |= ties(theirs)
        else:  # tied is the default, and saying so could contradict the flags that were given
            untied = (name for name, on in ties(theirs).items() if not on)
            taken |= {name: False for name in untied if getattr(config, name) is None}
        for name in ("share_enc", "share_dec"):
            if getattr(config, name) is None:
                taken[name] = getattr(theirs, name)
        return taken

    def starting_files(self, config: TrainConfig) -> dict[str, bytes]:
        return {}  # the vocabulary is read or learned with the text

    def read_run(self, folder: RunFolder) -> ResolvedRun:
        return read_run(folder)

    def as_a_run(self, folder: RunFolder) -> ResolvedRun:
        return read_run(folder)  # which refuses it, as these models are always runs

    def for_inference(self, run: ResolvedRun, folder: RunFolder, wishes: Wishes) -> ResolvedRun:
        for name, value in wishes.given().items():
            if value != "":
                raise InputError(
                    f"{flag(name)} is for a Hugging Face model, which {folder.path} is not."
                )
        return run

    def without_torch(
        self, run: ResolvedRun, folder: RunFolder, device: str
    ) -> SavedTransformer | None:
        if run.arch == "transformer" and _is_the_cpu(device) and usable_builds():
            return saved_transformer(run, folder)
        return None

    def describe(self, run: ResolvedRun) -> str:
        config = run.config
        layers = f"{config.n_enc_layers} + {config.n_dec_layers} layers"
        return f"{run.arch} with {layers} of width {config.dim}"

    def load(self) -> Implementation:
        from scrimp.backends.native._export import export
        from scrimp.backends.native._inference import TorchInference
        from scrimp.backends.native._planning import NativePlanner

        return Implementation(NativePlanner, TorchInference, export, usable_kernels)


def _is_the_cpu(device: str) -> bool:
    if device == "cpu" or (device == "auto" and not may_find_a_gpu()):
        return True
    from scrimp.memory._devices import get_device

    return get_device(device).is_host
