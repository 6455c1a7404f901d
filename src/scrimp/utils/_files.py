"""Atomic file writes: a crash leaves either the old contents or the new."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from scrimp.errors import ScrimpError

PARTIAL_SUFFIX = ".scrimp-partial"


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
def replacing(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """Open a temporary file that is synced to disk and replaces `path` when the block ends.

    It takes the mode of the file that it replaces, or of `like`, and the owner too if it may.
    """
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with writing_to(path):
        try:
            partial.unlink(missing_ok=True)
            with partial.open("wb") as file:
                with suppress(OSError):
                    partial.chmod((status := (like or path).stat()).st_mode)
                    if os.name == "posix":
                        os.chown(partial, status.st_uid, status.st_gid)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if os.name == "posix":  # other systems cannot open a folder to sync it
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def write_whole(path: Path, contents: bytes) -> None:
    """Replace the contents of `path` atomically."""
    with replacing(path) as file:
        file.write(contents)


def file_crc32(path: Path, head: bytes = b"") -> int:
    """Return the CRC-32 of a file, with `head` in place of its first bytes."""
    crc = zlib.crc32(head)
    with path.open("rb") as file:
        file.seek(len(head))
        while block := file.read(2**18):
            crc = zlib.crc32(block, crc)
    return crc
