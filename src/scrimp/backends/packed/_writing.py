"""Writing a packed export, a block of rows at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from scrimp.backends._export_folder import CONFIG
from scrimp.backends.compiled._weights import Tensors
from scrimp.backends.packed._folder import FORMAT_VERSION, MANIFEST, VERSION_KEY, WEIGHTS, Manifest
from scrimp.checkpoint._tensor_file import write_tensors
from scrimp.memory._allocator import trim_heap
from scrimp.memory._sizes import MIB
from scrimp.ops._precision import row_blocks
from scrimp.ops._quantising import weight_levels

Rows = Callable[[str, slice], Tensor]  # returns a span of the named tensor's first axis, in fp32
WRITING_BYTES = 16 * MIB  # for a block of rows on its way to the file
USAGE = "scrimp translate runs it, with neither torch nor transformers."


def write_packed(folder: Path, manifest: Manifest, rows: Rows, files: Mapping[str, bytes]) -> None:
    """Write all but the checksums, which `ExportFolder` adds. `files` are the tokenizer's."""
    tensors = manifest.tensors
    data = (part.contiguous().numpy() for part in _parts(tensors, rows))
    write_tensors(folder / WEIGHTS, tensors.layout, map(_as_bytes, data), {})
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    (folder / MANIFEST).write_bytes(manifest.as_json())
    (folder / CONFIG).write_text(json.dumps({VERSION_KEY: FORMAT_VERSION}))


def _parts(tensors: Tensors, rows: Rows) -> Iterator[Tensor]:
    for name, shape in tensors.shapes.items():
        if name not in tensors.matrices:
            yield rows(name, slice(None))
            continue
        if tensors.is_int8:
            yield from (weight_levels(rows(name, block))[1] for block in row_blocks(shape))
        for block in row_blocks(shape):
            values = rows(name, block)
            yield weight_levels(values)[0].char() if tensors.is_int8 else values
            trim_heap()  # glibc may never reuse the blocks' temporaries, which would add up


def _as_bytes(array: NDArray[np.generic]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)
