"""The files of a run, written so that a kill is safe. docs/run-folder.md has the format."""

import json
import logging
import math
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scrimp.checkpoint._tensor_file import DamagedFile, read_metadata
from scrimp.errors import InputError
from scrimp.memory._sizes import format_size
from scrimp.translation.config._config_file import (
    HUGGING_FACE,
    backend_in,
    config_from,
    rules_in,
    to_toml,
)
from scrimp.translation.config._recorded import changes, recorded_settings
from scrimp.translation.config._resolve import ResolvedRun, resolve
from scrimp.translation.config._text_files import TextFiles
from scrimp.translation.run._pretrained import SMALL_FILES
from scrimp.utils._files import (
    PARTIAL_SUFFIX,
    file_crc32,
    remove_abandoned,
    write_whole,
    writing_to,
)
from scrimp.utils._locking import locked

FOREIGN_FILE = "It is not from this run's settings and vocabulary. Restore the folder's own files."
# Two checkpoints are kept while a third is written, and a model is replaced by a whole new one.
MOST_CHECKPOINTS, MOST_MODELS = 3, 2

_log = logging.getLogger("scrimp")
_OURS = re.compile(rb"^format_version = \d+\s*$", re.MULTILINE)
_CHECKPOINT = re.compile(r"step-(\d+)\.safetensors")


@dataclass
class Progress:
    """The state that a resume needs besides tensors.

    The data order, dropout and learning rate follow from `step`.
    """

    step: int = 0
    optimizer_steps: int = 0  # fewer than `step` once an update has been skipped
    skipped_in_a_row: int = 0
    seconds: float = 0.0
    validated_step: int = 0
    start: dict[str, Any] | None = None  # the BLEU and loss before the first update, if known
    best: dict[str, Any] | None = None  # the step, BLEU and loss of the best validation
    validations_without_gain: int = 0
    log_bytes: int = 0
    runtime_bytes: int | None = None  # so that the same budget gives the same plan again
    kernels: str = "torch"  # which a resume keeps, as others round differently
    fingerprints: dict[str, list[str]] = field(default_factory=dict)  # of the data, by flag
    made_with: dict[str, Any] = field(default_factory=dict)  # see `made_with`
    lexicons: dict[str, list[list[int]]] = field(default_factory=dict)  # see `_texts.Lexicons`
    # For the report: predicted and measured bytes, and translations by the saved model.
    memory_parts: dict[str, list[int]] = field(default_factory=dict)
    samples: list[list[str]] = field(default_factory=list)


class RunFolder:
    """The paths of a run's files, and the operations that read and write them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.vocab = path / "vocab.model"
        self.model = path / "model.safetensors"
        self.log = path / "log.jsonl"
        self.checkpoints = path / "checkpoints"
        self.corpus = path / "corpus"
        self.report = path / "report.html"
        self.tensorboard = path / "tensorboard"
        self.last_checkpoint: Path | None = None  # the newest that is known to be undamaged

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create and lock the folder, unless it is in use or has files in training's way."""
        created = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            os.scandir(self.path).close()
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as a run folder: {error.strerror}. Give another --out."
            ) from error
        with locked(self.path) as is_ours:
            if not is_ours:
                raise InputError(
                    f"Another run is using {self.path}. Wait for it to end, or give another --out."
                )
            if not self._is_ours():
                files = self.config, self.vocab, self.model, self.log
                self._refuse_files([*files, self.checkpoints, self.corpus])
            try:
                yield
            finally:
                if created:
                    with suppress(OSError):  # fails unless it is empty, as after a refusal
                        self.path.rmdir()

    def read_run(self) -> ResolvedRun:
        if not self.config.is_file():
            raise InputError(
                f"{self.path} is not a run folder: it has no config.toml. "
                "Give the folder that was --out in scrimp train."
            )
        config = config_from(self.config, {})
        return resolve(config, TextFiles(config, self.text_rules()))

    def read_trained_run(self) -> ResolvedRun:
        """Read the settings. Refuse them or the vocabulary if the weights were made with others."""
        run, record = self.read_run(), {}
        with suppress(DamagedFile):  # which is reported when the weights are read
            record = _record_in(read_metadata(self.model, verify=False))
        now = recorded_settings(run.config, self.backend_name())
        if changed := changes(record.get("settings", {}), now):
            raise InputError(
                f"{self.config} does not match {self.model.name}, which was made with other "
                f"settings: {changed}. Put them back, or restore the run's own {self.model.name}."
            )
        for name in self.changed_files(record):
            state = "is not the one" if (self.path / name).exists() else "is missing. It is one"
            raise InputError(
                f"{self.path / name} {state} that {self.model.name} was made with. Restore it, or "
                "repeat the run's scrimp train command, which tries to if the file is moved away."
            )
        return run

    def changed_files(self, record: Mapping[str, Any]) -> list[str]:
        """Return the names of the tokenizer's files that are missing, or not as `record` says."""
        marks = record.get("files", {})
        paths = (self.path / name for name in (self.vocab.name, *SMALL_FILES) if name in marks)
        return [p.name for p in paths if not p.is_file() or file_crc32(p) != marks[p.name]]

    def has_model_of(self, progress: Progress) -> bool:
        """Return whether the model file is whole, and not known to be another run's."""
        with suppress(InputError):
            record = _record_in(self.model_metadata())
            settings = record.get("settings", {}), progress.made_with["settings"]
            return not changes(*settings) and not self.changed_files(record)
        return False

    def whole_checkpoints(self) -> dict[int, Path]:
        found = {}
        for path in self._checkpoint_files():
            with suppress(DamagedFile, KeyError, TypeError):
                found[read_metadata(path)["progress"]["step"]] = path
        return found

    def saved_bytes(self) -> int:
        """Return the disk space that the run's saves already take."""
        return sum(p.stat().st_size for p in (self.model, *self._checkpoint_files()) if p.exists())

    def warn_if_short_of(self, nbytes: int) -> None:
        if (free := shutil.disk_usage(self.path).free) < nbytes:
            _log.warning(
                f"This run takes up to {format_size(nbytes)} in {self.path}, which has "
                f"{format_size(free)} free. It will stop at a save that does not fit."
            )

    def backend_name(self) -> str:
        return backend_in(self.config)

    def model_metadata(self) -> dict[str, Any]:
        """Check the whole model file for damage, and return its metadata."""
        if not self.model.is_file():
            raise InputError(
                f"{self.model} is missing. Repeat the run's scrimp train command, which tries to "
                "restore it."
                if self._checkpoint_files()
                else f"{self.model} does not exist yet. Let scrimp train reach its first save."
            )
        try:
            return read_metadata(self.model)
        except DamagedFile as error:
            raise InputError(f"{error}. Copy it again, or restore it from a backup.") from error

    def text_statistics(self) -> tuple[float, bool]:
        """Check the model, and return what it records of its training text.

        That is the target tokens for each source token, and whether lines had several sentences.
        """
        ratio, paragraphs = map(self.model_metadata().get, ["length_ratio", "paragraphs"])
        return ratio if isinstance(ratio, float) and 0 < ratio < 2**17 else 1.0, bool(paragraphs)

    def text_rules(self) -> int:
        return rules_in(self.config)

    def peek_progress(self) -> Progress | None:
        """Return the progress in the newest undamaged checkpoint, or None if there is none."""
        for path in self._checkpoint_files():
            try:
                progress = Progress(**read_metadata(path)["progress"])
            except (DamagedFile, KeyError, TypeError):
                _log.warning(f"The checkpoint {path} is damaged, so it is passed over.")
            else:
                self.last_checkpoint = path
                return progress
        return None

    def find_progress(self) -> Progress | None:
        """Return the progress to resume from, or None if the run must start from the beginning."""
        if (progress := self.peek_progress()) is None and self._has_trained_model():
            raise InputError(
                f"{self.path} has a trained model but no whole checkpoint to resume from. Give "
                f"another --out, or remove {self.model} to train again from the start."
            )
        return progress

    def begin(
        self, run: ResolvedRun, backend: str, files: dict[str, bytes], progress: Progress
    ) -> None:
        """Write the settings and `files`. Drop partial files and log lines past the checkpoint."""
        settings = to_toml(run.config, run.files, backend)
        if not self._is_ours():
            self._refuse_files(self.path / name for name in files)
        elif (
            not progress.step and self.backend_name() == HUGGING_FACE
        ):  # of a run that made no save
            for name in self.model.name, *SMALL_FILES:
                (self.path / name).unlink(missing_ok=True)
        write_whole(self.config, settings.encode(errors="replace"))  # marks the folder as ours
        for name, contents in files.items():
            write_whole(self.path / name, contents)
        with writing_to(self.path):
            for folder in (self.path, self.checkpoints, self.corpus):
                folder.mkdir(exist_ok=True)
                for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
                    remove_abandoned(partial, wait=False)  # a live `translate` may write here
            with self.log.open("ab") as log:
                log.truncate(min(progress.log_bytes, log.tell()))

    def append_to_log(self, event: Mapping[str, Any]) -> None:
        with writing_to(self.log), self.log.open("a") as log:
            log.write(json.dumps(_finite(event)) + "\n")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.safetensors"

    def sync_log(self) -> int:
        """Flush the log to disk, and return its size in bytes."""
        with writing_to(self.log), self.log.open("ab") as log:
            os.fsync(log.fileno())
            return log.tell()

    def drop_checkpoints_before(self, path: Path) -> None:
        """Delete all checkpoints but `path` and the previous one, a fallback in case of damage."""
        if path != self.last_checkpoint:
            for old in set(self._checkpoint_files()) - {path, self.last_checkpoint}:
                old.unlink()
        self.last_checkpoint = path

    def _checkpoint_files(self) -> list[Path]:
        """Return the paths of the checkpoints, newest first."""
        found = ((_CHECKPOINT.fullmatch(path.name), path) for path in self.checkpoints.glob("*"))
        steps = {path: int(match[1]) for match, path in found if match}
        return sorted(steps, key=steps.__getitem__, reverse=True)

    def _has_trained_model(self) -> bool:
        """A pretrained model is saved before its first update, which needs no checkpoint."""
        with suppress(InputError):
            return self.model_metadata().get("step") != 0
        return self.model.exists()

    def _is_ours(self) -> bool:
        return self.config.is_file() and bool(_OURS.search(self.config.read_bytes()))

    def _refuse_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if os.path.lexists(path):
                raise InputError(
                    f"{path} is not from a scrimp run, and training would write there. "
                    "Give another --out, or move it away."
                )


def made_with(run: ResolvedRun, backend: str, files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the settings, and the checksums of the tokenizer's files, for a save to record."""
    # transformers' users edit the settings of `generate`, which do not change what was learned.
    names = sorted(files.keys() - {"generation_config.json"})
    marks = {name: zlib.crc32(files[name]) for name in names}
    return {"settings": recorded_settings(run.config, backend), "files": marks}


def is_a_models_file(path: Path, model: Path) -> bool:
    """Return whether `path`, by any name, belongs to some run or to the model folder `model`."""
    for name in path.absolute(), path.resolve():
        for folder in map(RunFolder, name.parents[:2]):
            own = folder.config, folder.vocab, folder.model, folder.log, folder.report
            is_own = name in own or name.parent in (folder.checkpoints, folder.corpus)
            is_own |= name.parent == folder.path and name.name in SMALL_FILES
            with suppress(OSError):
                if is_own and folder._is_ours():
                    return True
    names = RunFolder(model).config.name, "vocab.model", "log.jsonl", *SMALL_FILES
    files = *(model / n for n in names), *model.glob("*.safetensors"), *model.glob("pytorch_*.bin")
    return path.exists() and any(file.exists() and file.samefile(path) for file in files)


def _record_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    record = metadata.get("made_with")
    is_usable = isinstance(record, dict) and all(isinstance(v, dict) for v in record.values())
    return dict(record or {}) if is_usable else {}


def _finite(value: object) -> object:
    """Replace NaN and infinity with None, because JSON cannot represent them."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
