import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import scrimp
from scrimp.memory._arena import Arena


@pytest.fixture
def space(device):
    scrimp.workspace(device).release()
    return scrimp.workspace(device)


def test_it_holds_the_largest_request_and_can_be_released(space, device):
    for nbytes in (100, 5000, 0, 300):
        with space.borrow(nbytes) as scratch:
            assert (scratch.shape, scratch.dtype) == ((nbytes,), torch.uint8)
            assert scratch.device.type == device.type
    assert space.nbytes == 5000
    space.release()
    assert space.nbytes == 0


def test_nested_borrowers_never_overlap(space):
    with space.borrow(64) as outer:
        outer.fill_(1)
        space.release()
        with space.borrow(4096) as inner:
            inner.fill_(2)
        assert outer.eq(1).all()


def test_threads_never_overlap(space):
    together = threading.Barrier(4)

    def borrow(mark):
        with space.borrow(1000) as scratch:
            scratch.fill_(mark)
            together.wait(10)
            return bool(scratch.eq(mark).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(borrow, range(4)))


def test_the_block_comes_back_after_an_error_and_outlives_inference_mode(space):
    with pytest.raises(KeyError), torch.inference_mode(), space.borrow(64) as first:
        raise KeyError
    with space.borrow(64) as second:
        assert second.zero_().data_ptr() == first.data_ptr()


@pytest.mark.cuda
@pytest.mark.hardware
def test_a_stream_waits_for_the_last_borrowers_work():
    space, busy = scrimp.workspace("cuda"), torch.ones(4096, 4096, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()), space.borrow(2**20) as scratch:
        scratch.fill_(1)
        for _ in range(20):
            busy @ busy
        total = scratch.sum()
    with torch.cuda.stream(torch.cuda.Stream()), space.borrow(2**20) as scratch:
        scratch.fill_(0)
    torch.cuda.synchronize()
    assert total == 2**20


def test_an_arena_reuses_frames_and_refuses_to_overflow():
    arena = Arena(torch.empty(1024, dtype=torch.uint8))
    with arena.frame():
        first = arena.take(200)
    assert arena.take(3, 5).data_ptr() == first.data_ptr()
    assert arena.peak_bytes == 800
    with pytest.raises(RuntimeError, match="planner"):
        arena.take(200)
