"""Where `scrimp translate` writes. It destroys nothing that the command reads or a run needs."""

import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from scrimp.cli._console import say
from scrimp.errors import InputError, ScrimpError
from scrimp.translation.run._folder import is_a_models_file
from scrimp.utils._files import being_written, replacing, writing_to
from scrimp.utils._locking import lock_file

_MOST_LINKS = 40  # as in Linux


class Output:
    """A checked destination: the file `path`, or standard output if that is None.

    `sources` are the files that the command reads, with None for standard input.
    """

    def __init__(self, path: Path | None, sources: Iterable[Path | None], model: Path) -> None:
        self._path, self._descriptor = path, _descriptor_named(path) if path else 1
        own = _identity(self._descriptor if self._descriptor is not None else path)
        self._is_read = own is not None and own in (_identity(each or 0) for each in sources)
        if self._descriptor is not None and self._is_read:
            raise InputError("The output is redirected into an input file. Name it with --output.")
        if path is None or self._descriptor is not None:
            return
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise InputError(f"Cannot write {path}. Give --output a file in a folder that exists.")
        if is_a_models_file(path, model):
            raise InputError(f"{path} is one of a model's own files. Give another --output.")
        # The mode is checked too, as root may write anything.
        if path.is_file() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            raise InputError(f"{path} is read-only. Give another --output, or make it writable.")

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """A stream is written as it goes, and a file at the end, so a failure loses nothing."""
        path = self._path
        if path is None:
            yield sys.stdout.buffer
        elif self._descriptor is not None:  # opening its name would truncate it, or lose its place
            with open(self._descriptor, "wb", closefd=False) as file:
                yield file
        elif path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
        else:
            # A second command is refused, as waiting would only let it replace the first's work.
            has_links = path.exists() and path.stat().st_nlink > 1
            target = path.resolve()
            with _overwriting(target) if has_links else replacing(target, wait=False) as file:
                yield file
                if self._is_read:
                    say(f"{path} is also an input, so the original is kept as {_kept(path)}.")


@contextmanager
def _overwriting(path: Path) -> Iterator[BinaryIO]:
    """Write into the same file at the end, so that its other names see the new contents too."""
    with writing_to(path), path.open("r+b") as file, TemporaryFile(dir=path.parent) as whole:
        if not lock_file(file.fileno(), wait=False):  # the file's lock holds under all its names
            raise being_written(path)
        yield whole
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise ScrimpError(f"Another program has replaced {path}. Run the same command again.")
        if whole.tell() and hasattr(os, "posix_fallocate"):  # so that a full disk fails first
            os.posix_fallocate(file.fileno(), 0, whole.tell())
        whole.seek(0)
        shutil.copyfileobj(whole, file)
        file.truncate()
        os.fsync(file.fileno())


def _kept(path: Path) -> Path:
    """Copy a file to an unused name that has the same suffixes."""
    stem, dot, suffixes = path.name.partition(".")
    marks = (f"original{f'-{number}' * (number > 1)}" for number in count(1))
    names = (path.with_name(f"{stem}.{mark}{dot}{suffixes}") for mark in marks)
    copy = next(name for name in names if not os.path.lexists(name))
    with replacing(copy, like=path) as file, path.open("rb") as original:
        shutil.copyfileobj(original, file)
    return copy


def _descriptor_named(path: Path) -> int | None:
    """Return the open file of this process that a name such as /dev/stdout leads to."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    raise InputError(f"{path} is a link that leads to itself. Give another --output.")


def _identity(file: Path | int | None) -> tuple[int, int] | None:
    """Return what tells a regular file from all others, whatever its name."""
    with suppress(OSError):
        if file is not None and stat.S_ISREG((status := os.stat(file)).st_mode):  # noqa: PTH116
            return status.st_dev, status.st_ino
    return None
