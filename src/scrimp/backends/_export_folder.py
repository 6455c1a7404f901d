"""The folder that an export writes: it replaces an earlier export whole, and harms no other file.

An export's config.json lists its other files with their checksums. That is what tells them from
a user's, since transformers copies all that a config holds into any model that it saves.
"""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from scrimp.backends.huggingface._hub_model import read_json
from scrimp.backends.huggingface._pretrained import MARK, SMALL_FILES
from scrimp.errors import InputError
from scrimp.utils._files import PARTIAL_SUFFIX, being_written, file_crc32, sync_folder, writing_to
from scrimp.utils._locking import locked

CONFIG = "config.json"
# An export that has no config lists its files in the second of these.
_LISTS = CONFIG, "scrimp_export.json"
FILES_KEY = "scrimp_files"
# Patterns for the files that each engine would load from a folder.
CTRANSLATE2_FILES = (
    CONFIG,
    "model.bin",
    *(f"{side}_vocabulary.json" for side in ("shared", "source", "target")),
)
WEIGHT_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
)
NATIVE_FILES = (*CTRANSLATE2_FILES, "vocab.model")
# An engine starts from one of these, so a folder without them cannot be taken for a model.
_ENTRY_POINTS = (
    "model.bin",
    "model.safetensors",
    "pytorch_model.bin",
    "*.index.json",
    "model.gguf",
    "packed.json",
    "adapter_model.safetensors",
)
_MOST_LINKS = 40  # as in Linux


class ExportFolder:
    """A folder that is locked for one export. Get it from `claimed`."""

    def __init__(self, path: Path, earlier: set[str]) -> None:
        self.path = path
        self._earlier = earlier  # the names of the files of the export that is there

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield an empty folder, whose files replace the earlier export when the block ends."""
        with writing_to(self.path), TemporaryDirectory(PARTIAL_SUFFIX, ".", self.path) as staging:
            new = Path(staging, "new")
            old = Path(staging, "old")
            new.mkdir()
            old.mkdir()
            yield new
            names = _sealed(new)
            for name in sorted(names - self._earlier):
                if os.path.lexists(self.path / name):
                    raise _in_the_way(self.path / name)
            self._swap(new, names, old)
            sync_folder(self.path)

    def _swap(self, new: Path, names: set[str], old: Path) -> None:
        """Exchange the files in an order that is safe to kill at any point.

        The config always lists all the files that are there, so the next export can replace
        them. The entry point is there only while they are complete, so a mixture never loads.
        """
        for name in sorted(self._earlier - {*_LISTS}, key=_is_entry_point, reverse=True):
            with suppress(FileNotFoundError):
                (self.path / name).replace(old / name)  # deleting gigabytes would take longer
        for name in _LISTS:
            if name in names:
                (new / name).replace(self.path / name)
            elif name in self._earlier:
                (self.path / name).unlink()
        for name in sorted(names - {*_LISTS}, key=_is_entry_point):
            (new / name).replace(self.path / name)


@contextmanager
def claimed(path: Path, source: Path, patterns: Sequence[str]) -> Iterator[ExportFolder]:
    """Create and lock `path` for an export of the model in the folder `source`.

    `patterns` match the files that the export could write, or that would be loaded in their place.
    """
    created = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    if os.path.lexists(path) and not path.is_dir():
        raise InputError(f"{path} is not a folder. Give another --out.")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except NotADirectoryError:
        raise InputError(f"{path} lies under a file. Give another --out.") from None
    if path.samefile(source):
        raise InputError(f"{path} is the model that is being exported. Give another --out.")
    with locked(path) as is_ours:
        if not is_ours:
            raise being_written(path)
        try:
            earlier = {name for each in _LISTS for name in _earlier_export(path, each)}
            _refuse_other_files(path, earlier, patterns)
            _refuse_links_into(path, earlier, source)
            _clear_leftovers(path)
            yield ExportFolder(path, earlier)
        finally:
            for folder in created:
                with suppress(OSError):  # fails unless it is empty, as after a refusal
                    folder.rmdir()


def _earlier_export(folder: Path, list_name: str) -> set[str]:
    """Return the names of the files in `folder` that an export wrote."""
    try:
        config = read_json(folder / list_name) if (folder / list_name).is_file() else {}
    except InputError:
        return set()
    if MARK not in config and FILES_KEY not in config:
        return set()
    present = sorted(path.name for path in folder.iterdir() if not path.is_dir())
    checksums = config.get(FILES_KEY)
    if not isinstance(checksums, dict):
        usual = _usual_files(folder, config)
        return {name for name in present if _matches(name, usual)}
    listed = [name for name in present if name in checksums]
    for name in listed:
        path = folder / name
        if path.is_file() and file_crc32(path) != checksums[name]:
            raise InputError(
                f"{path} has changed since scrimp export wrote it, and this export would replace "
                "it. Give another --out, or remove the file."
            )
    return {list_name, *listed}


def _usual_files(folder: Path, config: dict[str, Any]) -> Sequence[str]:
    """Return patterns for the files of an export whose config does not list them."""
    if "model_type" in config:
        return (*SMALL_FILES, *WEIGHT_FILES)
    if (folder / "tokenizer_config.json").exists() and not (folder / "vocab.model").exists():
        return (*SMALL_FILES, *CTRANSLATE2_FILES)
    return NATIVE_FILES


def _refuse_other_files(folder: Path, earlier: set[str], patterns: Sequence[str]) -> None:
    if (folder / "config.toml").exists() and (folder / "checkpoints").exists():
        raise InputError(f"{folder} is a run folder. Give another --out.")
    for path in sorted(folder.iterdir()):
        if path.name not in earlier and _matches(path.name, patterns):
            raise _in_the_way(path)


def _refuse_links_into(folder: Path, earlier: set[str], source: Path) -> None:
    """Refuse a source whose files are links to those that the export would replace."""
    for link in sorted(source.iterdir()):
        path = link
        for _ in range(_MOST_LINKS):
            if not path.is_symlink():
                break
            path = path.parent / path.readlink()
            if path.name in earlier and path.parent.is_dir() and path.parent.samefile(folder):
                raise InputError(
                    f"{link} is a link to {folder / path.name}, which this export would replace. "
                    "Give another --out."
                )


def _clear_leftovers(folder: Path) -> None:
    """Remove the staging folders of killed exports. The lock shows that none is alive."""
    with writing_to(folder):
        for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
            if path.is_dir() and not path.is_symlink():  # a file is some other writer's
                shutil.rmtree(path)


def _sealed(folder: Path) -> set[str]:
    """List the folder's files in its config, sync them to disk, and return their names."""
    paths = sorted(folder.iterdir())
    has_config = folder / CONFIG in paths
    listing = folder / (CONFIG if has_config else _LISTS[1])
    config = read_json(listing) if has_config else {}
    config[FILES_KEY] = {path.name: file_crc32(path) for path in paths if path != listing}
    listing.write_text(json.dumps(config, indent=2))
    paths = sorted(folder.iterdir())
    for path in paths:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    return {path.name for path in paths}


def _is_entry_point(name: str) -> bool:
    return _matches(name, _ENTRY_POINTS)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} is not from scrimp export, and would be overwritten or loaded as part of it. "
        "Give another --out, or move it away."
    )
