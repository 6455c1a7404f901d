"""Where `scrimp translate` writes. It destroys nothing that the command reads or a run needs."""

import bz2
import filecmp
import gzip
import lzma
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from scrimp.backends._registry import is_a_models_file
from scrimp.cli._console import say
from scrimp.errors import InputError, ScrimpError
from scrimp.text._encoding import BLOCK
from scrimp.utils._files import being_written, replacing, writing_to
from scrimp.utils._locking import lock_file

_MOST_LINKS = 40  # as in Linux
_STDIN = 0
_STDOUT = 1
# The lowest levels of bz2 and xz need a few MiB. Their defaults would strain a small budget.
_COMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", fileobj=file, mtime=0),
    ".bz2": lambda file: bz2.BZ2File(file, "wb", compresslevel=1),
    ".xz": lambda file: lzma.LZMAFile(file, "wb", preset=0),  # noqa: SIM115
}


class Output:
    """A checked destination: the file `path`, or standard output if that is None.

    `sources` are the files that the command reads, with None for standard input.

    Attributes:
        keeps_old: Whether a file that is replaced with other contents is kept beside it.
    """

    def __init__(
        self,
        path: Path | None,
        sources: Iterable[Path | None],
        model: Path,
        flag: str = "--output",
    ) -> None:
        self.keeps_old = False
        self._path = path
        self._descriptor = _descriptor_named(path, flag) if path else _STDOUT
        own = _identity(self.file or self._descriptor)
        read = (_identity(source or _STDIN) for source in sources)
        self._is_read = own is not None and own in read
        if self.file:
            _require_writable(self.file, model, flag)
        elif self._is_read:
            raise InputError(f"The output is redirected into an input file. Name it with {flag}.")

    @property
    def file(self) -> Path | None:
        """The path, unless it is that of a stream such as /dev/stdout."""
        return self._path if self._descriptor is None else None

    def is_the_same_file(self, other: "Output") -> bool:
        if self.file and other.file and self.file.resolve() == other.file.resolve():
            return self.file.is_file() or not self.file.exists()
        own = _identity(self.file or self._descriptor)
        return own is not None and own == _identity(other.file or other._descriptor)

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
            with _written_at_the_end(path) as file:
                before = _version(path)
                yield file
                self._keep_what_is_replaced(path, before, file)

    def _keep_what_is_replaced(
        self, path: Path, before: tuple[int, int] | None, new: BinaryIO
    ) -> None:
        if self._is_read:
            say(f"{path} is also an input, so the original is kept as {_kept(path)}.")
        elif _version(path) not in (before, None):
            say(f"{path} was changed meanwhile, so that version is kept as {_kept(path)}.")
        elif self.keeps_old and _would_be_lost(path, new):
            say(f"{path} had other contents, which are kept as {_kept(path)}.")


@contextmanager
def compressing(file: BinaryIO, path: Path | None) -> Iterator[BinaryIO]:
    """Compress what is written to `file` if the suffix of `path` says so, in a few MiB."""
    suffix = path.suffix.lower() if path else ""
    compressor = _COMPRESSORS.get(suffix)
    if compressor is None:
        yield file
        return
    with compressor(file) as stream:
        yield stream


def _require_writable(path: Path, model: Path, flag: str) -> None:
    if path.is_dir() or not path.resolve().parent.is_dir():
        raise InputError(f"Cannot write {path}. Give {flag} a file in a folder that exists.")
    if is_a_models_file(path, model):
        raise InputError(f"{path} is one of a model's own files. Give another {flag}.")
    if path.is_file() and _is_read_only(path):
        raise InputError(f"{path} is read-only. Give another {flag}, or make it writable.")


def _is_read_only(path: Path) -> bool:
    """The mode is checked too, as root may write anything."""
    return not path.stat().st_mode & stat.S_IWUSR or not os.access(path, os.W_OK)


def _written_at_the_end(path: Path) -> AbstractContextManager[BinaryIO]:
    """A second command is refused, as waiting would only let it replace the first's work."""
    has_other_names = path.exists() and path.stat().st_nlink > 1
    if has_other_names:
        return _overwriting(path.resolve())
    return replacing(path.resolve(), wait=False)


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


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def _would_be_lost(path: Path, new: BinaryIO) -> bool:
    """Return whether `path` has contents, and others than have been written to `new`."""
    if not path.is_file() or not path.stat().st_size:
        return False
    new.flush()
    if not new.readable():
        return not filecmp.cmp(path, new.name, shallow=False)
    new.seek(0)  # it has no name
    with path.open("rb") as old:
        while True:
            block = old.read(BLOCK)
            if block != new.read(BLOCK):
                break
            if not block:
                return False
    new.seek(0, os.SEEK_END)
    return True


def _kept(path: Path) -> Path:
    """Copy a file to an unused name that has the same suffixes."""
    stem, dot, suffixes = path.name.partition(".")
    marks = chain(["original"], (f"original-{number}" for number in count(2)))
    names = (path.with_name(f"{stem}.{mark}{dot}{suffixes}") for mark in marks)
    copy = next(name for name in names if not os.path.lexists(name))
    with replacing(copy, like=path) as file, path.open("rb") as original:
        shutil.copyfileobj(original, file)
    return copy


def _descriptor_named(path: Path, flag: str) -> int | None:
    """Return the open file of this process that a name such as /dev/stdout leads to."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    raise InputError(f"{path} is a link that leads to itself. Give another {flag}.")


def _identity(file: Path | int | None) -> tuple[int, int] | None:
    """Return what tells a regular file from all others, whatever its name."""
    if file is None:
        return None
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_dev, status.st_ino
