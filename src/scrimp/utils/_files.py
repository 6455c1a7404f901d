"""Atomic file writes: a crash leaves either the old contents or the new.

Each file has one temporary name, so killed writers leave at most one file behind. A live writer
holds a lock on its temporary file, which is how the next one tells it from a killed writer's.
"""

import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from scrimp.errors import InputError, ScrimpError
from scrimp.utils._locking import lock_file

PARTIAL_SUFFIX = ".scrimp-partial"
_CHECKSUM_BLOCK = 2**18  # bytes


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Report an operating system error in the block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise ScrimpError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact. "
            "Check the free space and permissions there, then run the same command again."
        ) from error


@contextmanager
def replacing(path: Path, like: Path | None = None, *, wait: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that is synced to disk and replaces `path` when the block ends.

    It takes the mode of the file that it replaces, or of `like`, and the owner too if it may.
    If another writer is replacing `path`, wait for it to end, or without `wait` raise `InputError`.
    """
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with writing_to(path):
        file = _created(partial, wait=wait)
        if file is None:
            raise being_written(path)
        own = os.fstat(file.fileno())
        with file:  # the lock lasts until the file has its final name, or none
            try:
                _copy_permissions(like or path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
                _close_if_required(file)
                if not _is_named(own, partial):  # another writer could not see the lock
                    raise ScrimpError(
                        f"Could not write {path}, as another program wrote it at the same time. "
                        "Run the same command again once that has ended."
                    )
                partial.replace(path)
            except BaseException:
                _close_if_required(file)
                if _is_named(own, partial):
                    partial.unlink()
                raise
        sync_folder(path.parent)


def being_written(path: Path) -> InputError:
    return InputError(
        f"Another command is writing {path}. Wait for it to end, or write to another place."
    )


def remove_abandoned(partial: Path, *, wait: bool) -> bool:
    """Remove a temporary file that a killed writer left. Return False if its writer is alive."""
    with ExitStack() as stack:
        try:
            if not stat.S_ISREG(partial.lstat().st_mode):  # no writer makes a link or a pipe
                partial.unlink()
                return True
            # NFS locks only a file that is open for writing.
            mode = os.O_RDWR if os.access(partial, os.W_OK) else os.O_RDONLY
            handle = os.open(partial, mode)
        except FileNotFoundError:
            return True
        except PermissionError:  # another user's; if it is alive, it notices the loss and fails
            partial.unlink(missing_ok=True)
            return True
        stack.callback(os.close, handle)
        if not lock_file(handle, wait=wait):
            return False
        found = os.fstat(handle)
        if os.name != "posix":  # other systems cannot remove an open file
            stack.close()
        if _is_named(found, partial):  # or else its writer has finished meanwhile
            partial.unlink(missing_ok=True)
        return True


def sync_folder(folder: Path) -> None:
    """Make the folder's new names outlast a power cut."""
    if os.name == "posix":  # other systems cannot open a folder to sync it
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_whole(path: Path, contents: bytes) -> None:
    """Replace the contents of `path` atomically."""
    with replacing(path) as file:
        file.write(contents)


def file_crc32(path: Path, head: bytes = b"") -> int:
    """Return the CRC-32 of a file, with `head` in place of its first bytes."""
    crc = zlib.crc32(head)
    with path.open("rb") as file:
        file.seek(len(head))
        while block := file.read(_CHECKSUM_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc


def _created(partial: Path, *, wait: bool) -> BinaryIO | None:
    """Create and lock a temporary file. Return None if another writer has it."""
    while True:
        try:
            file = partial.open("xb")
        except FileExistsError:
            if not remove_abandoned(partial, wait=wait):
                return None
            continue
        lock_file(file.fileno(), wait=True)
        # Until it was locked, another writer could take it for abandoned and remove it.
        if _is_named(os.fstat(file.fileno()), partial):
            return file
        file.close()


def _is_named(file: os.stat_result, path: Path) -> bool:
    try:
        return os.path.samestat(file, path.lstat())
    except FileNotFoundError:
        return False


def _copy_permissions(source: Path, target: Path) -> None:
    with suppress(OSError):  # there may be no source yet, and only root may give a file away
        status = source.stat()
        target.chmod(status.st_mode)
        if os.name == "posix":
            os.chown(target, status.st_uid, status.st_gid)


def _close_if_required(file: BinaryIO) -> None:
    if os.name != "posix":  # other systems cannot rename or remove an open file
        file.close()
