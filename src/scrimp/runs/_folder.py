"""The files of a run, written so that a kill is safe. docs/run-folder.md has the format."""

import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from scrimp.checkpoint._tensor_file import DamagedFile, read_metadata
from scrimp.errors import InputError
from scrimp.memory._sizes import format_size
from scrimp.runs._progress import Progress
from scrimp.runs._record import Record, changes, record_in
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
MOST_CHECKPOINTS = 3
MOST_MODELS = 2

_log = logging.getLogger("scrimp")
_OURS = re.compile(rb"^format_version = \d+\s*$", re.MULTILINE)
_CHECKPOINT = re.compile(r"step-(\d+)\.safetensors")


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
        with locked(self.path) as is_locked:
            if not is_locked:
                raise InputError(
                    f"Another run is using {self.path}. Wait for it to end, or give another --out."
                )
            if not self.is_ours():
                files = self.config, self.vocab, self.model, self.log
                self._refuse_files([*files, self.checkpoints, self.corpus])
            try:
                yield
            finally:
                if created:
                    with suppress(OSError):  # fails unless it is empty, as after a refusal
                        self.path.rmdir()

    def is_ours(self) -> bool:
        """Return whether scrimp wrote the folder's config.toml."""
        return self.config.is_file() and bool(_OURS.search(self.config.read_bytes()))

    def model_record(self) -> Record:
        """Return what the model was made with, or {}. Damage is reported when weights are read."""
        with suppress(DamagedFile):
            return record_in(read_metadata(self.model, verify=False))
        return {}

    def changed_files(self, record: Record) -> list[str]:
        """Return the names of the small files that are missing, or not as `record` says."""
        changed = []
        for name, checksum in record.get("files", {}).items():
            path = self.path / name
            if path.name != name:  # a record may not point outside its folder
                continue
            if not path.is_file() or file_crc32(path) != checksum:
                changed.append(name)
        return changed

    def has_model_of(self, progress: Progress) -> bool:
        """Return whether the model file is whole, and not known to be another run's."""
        with suppress(InputError):
            record = record_in(self.model_metadata())
            changed = changes(record.get("settings", {}), progress.made_with["settings"])
            return not changed and not self.changed_files(record)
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
        free = shutil.disk_usage(self.path).free
        if free < nbytes:
            _log.warning(
                f"This run takes up to {format_size(nbytes)} in {self.path}, which has "
                f"{format_size(free)} free. It will stop at a save that does not fit."
            )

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
        progress = self.peek_progress()
        if progress is None and self._has_trained_model():
            raise InputError(
                f"{self.path} has a trained model but no whole checkpoint to resume from. Give "
                f"another --out, or remove {self.model} to train again from the start."
            )
        return progress

    def begin(
        self, settings: str, files: dict[str, bytes], progress: Progress, stale: Iterable[str] = ()
    ) -> None:
        """Write config.toml and `files`. Drop partial files and log lines past the checkpoint.

        `stale` names the files that an earlier start in this folder may have left.
        """
        if not self.is_ours():
            self._refuse_files(self.path / name for name in files)
        elif not progress.step:
            for name in {self.model.name, *stale} - files.keys():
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

    def _refuse_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if os.path.lexists(path):
                raise InputError(
                    f"{path} is not from a scrimp run, and training would write there. "
                    "Give another --out, or move it away."
                )


def _finite(value: object) -> object:
    """Replace NaN and infinity with None, because JSON cannot represent them."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
