"""safetensors files, moved a slice at a time between disk and tensors that already exist.

The library checks the header. It does not move the data, because it would map or copy whole
tensors, and both count against the budget.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from scrimp._files import replacing
from scrimp.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

_SLICE = 2**18
# The header opens with the file's CRC-32, taken while these eight digits are zeros.
_CRC_PREFIX = b'{"__metadata__":{"crc32":"'
_CRC_AT = 8 + len(_CRC_PREFIX)
_NO_CRC = b"0" * 8


class DamagedFile(InputError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} is damaged ({reason})")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    """Save contiguous fp32 tensors, with `notes` as JSON under the metadata key `scrimp`."""
    metadata = {"crc32": _NO_CRC.decode(), "format": "pt", "scrimp": json.dumps(notes)}
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        entries[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": span}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    with replacing(path) as file:
        file.write(header)
        crc = zlib.crc32(header)
        for tensor in tensors.values():
            for part in _slices(tensor):
                data = part.cpu().numpy().data
                file.write(data)
                crc = zlib.crc32(data, crc)
        file.seek(_CRC_AT)
        file.write(b"%08x" % crc)


def read_notes(path: Path) -> dict[str, Any]:
    """Check the whole file and return its notes. One saved by another tool may have none."""
    try:
        with safe_open(path, "np") as file:
            notes = json.loads((file.metadata() or {}).get("scrimp", "{}"))
        with path.open("rb") as raw:
            start, stated = raw.read(_CRC_AT), raw.read(len(_NO_CRC))
            crc = zlib.crc32(start + _NO_CRC)
            while block := raw.read(_SLICE):
                crc = zlib.crc32(block, crc)
    except (OSError, SafetensorError, ValueError) as error:
        raise DamagedFile(path, error) from error
    if start.endswith(_CRC_PREFIX) and stated != b"%08x" % crc:
        raise DamagedFile(path, "its checksum does not match")
    return dict(notes) if isinstance(notes, dict) else {}


def read_tensors(path: Path, into: Mapping[str, Tensor]) -> None:
    """Fill `into` from a checked file that holds exactly those names and shapes."""
    with safe_open(path, "np") as file:
        stored = {name: file.get_slice(name) for name in file.offset_keys()}
        found = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in stored.items()}
    expected = {name: ("F32", tuple(tensor.shape)) for name, tensor in into.items()}
    for name in expected | found:
        if found.get(name) != expected.get(name):
            raise InputError(
                f"{path} does not match the run's settings and vocabulary: for {name!r} it has "
                f"{found.get(name)}, not {expected.get(name)}. Restore the folder's own files."
            )
    with path.open("rb") as raw:
        # The format has no gaps: the data are the file's last bytes, in the order of the offsets.
        raw.seek(-4 * sum(math.prod(shape) for _, shape in found.values()), 2)
        for name in found:
            for part in _slices(into[name]):
                host = part.cpu()
                raw.readinto(host.numpy().data)
                part.copy_(host)


def _slices(tensor: Tensor) -> Iterator[Tensor]:
    flat = tensor.view(-1)
    return (flat[start : start + _SLICE] for start in range(0, len(flat), _SLICE))
