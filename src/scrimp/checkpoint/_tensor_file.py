"""Reading and writing of safetensors files as streams of bytes.

The safetensors library only checks the header. It is not used to move the data, because it would
map or copy whole tensors, and both count against the budget.
"""

import json
import math
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from scrimp.checkpoint._dtypes import ITEM_BYTES
from scrimp.errors import InputError
from scrimp.utils._files import file_crc32, replacing
from scrimp.utils._watched_file import WatchedFile

Entry = tuple[str, tuple[int, ...]]  # a tensor's element type and shape
Layout = Mapping[str, Entry]  # in the order of the tensors' bytes

_LENGTH_BYTES = 8  # a file starts with the length of its header
_DATA_ALIGNMENT = 8  # the header is padded so that the data start at a multiple of this
_LARGEST_HEADER = 2**24  # room for over 100,000 tensors
# The header opens with the file's CRC-32, computed with its own eight digits set to zero.
_CRC_PREFIX = b'{"__metadata__":{"crc32":"'
_CRC_AT = _LENGTH_BYTES + len(_CRC_PREFIX)
_NO_CRC = b"0" * 8


class DamagedFile(InputError):
    """A tensor file is unreadable, truncated or fails its checksum."""

    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} is damaged ({reason})")


def write_tensors(
    path: Path, layout: Layout, data: Iterable[NDArray[np.uint8]], metadata: Mapping[str, Any]
) -> None:
    """Write a safetensors file atomically, with a checksum.

    `data` yields the tensors' bytes in the order of `layout`. `metadata` is stored as JSON under
    the metadata key `scrimp`.
    """
    header = _header(layout, metadata)
    if len(header) > _LARGEST_HEADER:
        raise InputError(f"{path} would list too many tensors. Use fewer layers, or share more.")
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    with replacing(path) as file:
        file.write(header)
        crc = zlib.crc32(header)
        for part in data:
            file.write(part.data)
            crc = zlib.crc32(part.data, crc)
        file.seek(_CRC_AT)
        file.write(b"%08x" % crc)


def read_metadata(path: Path, *, verify: bool = True) -> dict[str, Any]:
    """Return a file's metadata, which another tool's file may lack. `verify` reads all of it."""
    try:
        with path.open("rb") as raw:
            start = raw.read(_CRC_AT)
            stated = raw.read(len(_NO_CRC))
        if int.from_bytes(start[:_LENGTH_BYTES], "little") > _LARGEST_HEADER:
            raise ValueError(f"its header is above the limit of {_LARGEST_HEADER >> 20} MiB")
        with safe_open(path, "np") as file:
            metadata = json.loads((file.metadata() or {}).get("scrimp", "{}"))
        crc = file_crc32(path, start + _NO_CRC) if verify else 0
    except (OSError, SafetensorError, ValueError, RecursionError) as error:
        raise DamagedFile(path, error) from error
    if verify and start.endswith(_CRC_PREFIX) and stated != b"%08x" % crc:
        raise DamagedFile(path, "its checksum does not match")
    return dict(metadata) if isinstance(metadata, dict) else {}


def layout_of(path: Path) -> Layout:
    """Return what a verified file holds."""
    try:
        with safe_open(path, "np") as file:
            stored = {name: file.get_slice(name) for name in file.offset_keys()}
            return {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in stored.items()}
    except SafetensorError as error:  # it has changed since it was verified
        raise DamagedFile(path, error) from error


def places_in(path: Path) -> dict[str, range]:
    """Return where each tensor's bytes are in a verified file that scrimp wrote."""
    return _places(layout_of(path), path.stat().st_size)


class TensorReader:
    """A reader of the `wanted` tensors of a verified file, as one concatenated stream of bytes.

    With `whole`, the file must hold no other tensors. `way_out` is the advice to give if the file
    does not match.
    """

    def __init__(self, path: Path, wanted: Layout, way_out: str, *, whole: bool) -> None:
        self._file = WatchedFile(path)
        found = layout_of(path)
        foreign = [name for name, (dtype, _) in found.items() if dtype not in ITEM_BYTES]
        must_match = found if whole else foreign
        for name in (*wanted, *must_match):
            if found.get(name) != wanted.get(name):
                raise InputError(
                    f"{path} does not match: for {name!r} it has {found.get(name, 'nothing')}, "
                    f"not {wanted.get(name, 'nothing')}. {way_out}"
                )
        places = _places(found, self._file.size)
        self._unread = deque(places[name] for name in wanted)

    def fill(self, buffer: NDArray[np.uint8]) -> None:
        """Fill `buffer` with the next bytes of the stream."""
        while len(buffer):
            place = self._unread.popleft()
            count = min(len(buffer), len(place))
            self._file.read(place.start, buffer[:count].data)
            if count < len(place):
                self._unread.appendleft(place[count:])
            buffer = buffer[count:]


def _header(layout: Layout, metadata: Mapping[str, Any]) -> bytes:
    fields = {"crc32": _NO_CRC.decode(), "format": "pt", "scrimp": json.dumps(metadata)}
    entries: dict[str, object] = {"__metadata__": fields}
    for name, span in _spans(layout).items():
        dtype, shape = layout[name]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    header = json.dumps(entries, separators=(",", ":")).encode()
    return header + b" " * (-len(header) % _DATA_ALIGNMENT)


def _places(layout: Layout, file_size: int) -> dict[str, range]:
    """The format has no gaps: the data are the file's last bytes, in the order of the layout."""
    spans = _spans(layout)
    base = file_size - max((end for _, end in spans.values()), default=0)
    return {name: range(base + start, base + end) for name, (start, end) in spans.items()}


def _spans(layout: Layout) -> dict[str, tuple[int, int]]:
    """Return each tensor's start and end, in bytes from the start of the data."""
    sizes = [ITEM_BYTES[dtype] * math.prod(shape) for dtype, shape in layout.values()]
    bounds = list(accumulate(sizes, initial=0))
    return dict(zip(layout, pairwise(bounds), strict=True))
