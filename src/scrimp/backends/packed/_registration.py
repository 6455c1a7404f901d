"""The backend for packed exports, which only translate. This module does not import torch."""

from pathlib import Path
from typing import NoReturn

from scrimp.backends._registration import TRANSLATION, Implementation, with_wished_prefix
from scrimp.backends.compiled._model import SavedTransformer
from scrimp.backends.compiled._text import OwnText, Text
from scrimp.backends.packed._folder import (
    FILES,
    MANIFEST,
    OWN_SUBWORDS,
    WAY_OUT,
    PackedFolder,
    is_packed,
)
from scrimp.backends.packed._text import PackedTokenizer, PretrainedText
from scrimp.errors import InputError
from scrimp.memory._host import peak_resident_bytes
from scrimp.ops.compiled._library import usable_builds
from scrimp.planner._planner import Limits
from scrimp.runs._folder import RunFolder
from scrimp.settings._config import TrainConfig
from scrimp.settings._resolve import ResolvedRun, resolve
from scrimp.settings._saved import Wishes
from scrimp.settings._text_files import TextFiles
from scrimp.text._vocabulary import Vocabulary


class Packed:
    name = "packed"
    task = TRANSLATION
    learns_vocabulary = False
    is_pretrained = True
    unused_settings = frozenset[str]()
    file_names: tuple[str, ...] = FILES
    editable_files = frozenset[str]()
    unknown_tokens_advice = ""

    def accepts(self, config: TrainConfig) -> bool:
        return bool(config.init) and is_packed(Path(str(config.init)))

    def inherited_settings(
        self, config: TrainConfig, parent: RunFolder, files: TextFiles | None
    ) -> NoReturn:
        raise _only_translates(parent.path)

    def starting_files(self, config: TrainConfig) -> NoReturn:
        raise _only_translates(config.init)

    def read_run(self, folder: RunFolder) -> NoReturn:
        raise _only_translates(folder.path)

    def as_a_run(self, folder: RunFolder) -> ResolvedRun:
        return resolve(TrainConfig(init=folder.path))

    def for_inference(self, run: ResolvedRun, folder: RunFolder, wishes: Wishes) -> ResolvedRun:
        return with_wished_prefix(run, folder, wishes)

    def without_torch(self, run: ResolvedRun, folder: RunFolder, device: str) -> SavedTransformer:
        _require_kernels(folder.path, device)
        packed = PackedFolder(folder.path)
        manifest = packed.manifest
        file = packed.checked_weights()
        before = peak_resident_bytes()
        with packed.reading(MANIFEST):
            text = _text(packed, run.config.prefix)
        peak = peak_resident_bytes()
        return SavedTransformer(
            text=text,
            statistics=manifest.statistics,
            network=manifest.network,
            file=file,
            tensors=manifest.tensors,
            way_out=WAY_OUT,
            tokenizer_peak=peak if peak > before else 0,  # an earlier peak is the caller's own
        )

    def describe(self, run: ResolvedRun) -> str:
        return str(run.config.init)

    def load(self) -> Implementation:
        def refuse(run: ResolvedRun, folder: RunFolder, *_: object) -> NoReturn:
            raise _only_translates(folder.path)

        return Implementation(None, refuse, refuse, lambda _: [])


def _text(packed: PackedFolder, prefix: str | None) -> Text:
    manifest = packed.manifest
    settings = manifest.text
    if manifest.is_pretrained:
        tokenizer = PackedTokenizer(settings, packed.read, str(packed.path), prefix)
        return PretrainedText(tokenizer, manifest.directions, manifest.max_len)
    if prefix:
        raise InputError(f"--prefix is for a Hugging Face model, which {packed.path} is not.")
    vocabulary = Vocabulary(packed.read(OWN_SUBWORDS), settings["tokens"])
    return OwnText(vocabulary, manifest.directions, Limits.for_max_len(manifest.max_len))


def _require_kernels(path: Path, device: str) -> None:
    if device not in ("auto", "cpu"):
        raise InputError(f"{path} is a packed export, which runs on a CPU. Give --device cpu.")
    if not usable_builds():
        raise InputError(
            f"{path} is a packed export, which needs scrimp's compiled kernels and a CPU with "
            "AVX2. Install scrimp from its wheel or with a C++ compiler, and unset SCRIMP_KERNELS; "
            "or use the model that it was exported from."
        )


def _only_translates(path: object) -> InputError:
    return InputError(
        f"{path} is a packed export, which only translates. "
        "Give the model that it was exported from."
    )
