"""Work done a slice at a time must not spread over the gaps that an update left in the heap."""

import platform

import pytest
import torch

from scrimp.memory._allocator import keeping_freed_memory
from scrimp.memory._devices import get_device
from scrimp.memory._host import resident_bytes
from scrimp.memory.storage._store import Store
from scrimp.ops._matrix import TorchMatrix
from scrimp.ops._precision import matrix_bytes
from tests.support import MIB, in_a_child, run_python


def leave_gaps(sizes):
    """Return the blocks that separate gaps of these sizes, whose pages are not resident."""
    with keeping_freed_memory(1):
        blocks = [torch.empty(n, dtype=torch.uint8) for size in sizes for n in (size, MIB)]
        del blocks[::2]
    return blocks


# The sizes rise so that no gap is used twice. In real runs, glibc's alignment does that by chance.
def growth_in_copying():
    store, source = Store(get_device("cpu"), None), torch.ones(2 * MIB)
    lengths = [MIB + 4096 * n for n in range(40)]
    _kept, before = leave_gaps(4 * length + 4096 for length in lengths), resident_bytes()
    for length in lengths:
        store.on_host(source[:length])
    return resident_bytes() - before


def growth_in_converting():
    matrix = TorchMatrix(shape := (128 * 256, 1024), "fp32")
    heights = range(256, 256 + 128)
    _kept, before = leave_gaps(4096 * height + 1024 for height in heights), resident_bytes()
    for block, height in zip(matrix.blocks(), heights, strict=True):
        matrix.write(block, torch.ones(height, 1024)[:256])
    return resident_bytes() - before - matrix_bytes(shape, "fp32")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
@pytest.mark.parametrize("growth", [growth_in_copying, growth_in_converting])
def test_work_on_weights_gives_back_its_temporaries(growth):
    assert int(run_python(*in_a_child(growth)).out) < 20 * MIB
