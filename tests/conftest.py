import gc
import os
import signal
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import settings

import scrimp
from scrimp.memory.storage._places import is_in_ram
from tests.card import stand_in
from tests.support import ROOT, toy_config, write_pairs

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_one_thread(tmp_path_factory):
    """Leave the user's cache alone, and the other core to the other test process."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["CI"] = "1"  # or TRL would report each trainer that a test builds
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_interrupts():
    """A shell starts a background job with that signal ignored."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The stand-in is slow, so the quick suite runs one `cuda` case of each test that has many."""
    seen = set()
    for item in items:
        if getattr(item, "callspec", None) and item.callspec.params.get("device") == "cuda":
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


def pytest_collection_finish():
    """Each calibration collects garbage, and scanning every import would take half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def card():
    """The stand-in card, even where there is a real one, for tests that count its work."""
    with stand_in() as card:
        yield card


@pytest.fixture(autouse=True)
def _a_card_for_cuda_tests(request):
    """Tests marked `cuda` use a real card if there is one, and otherwise the stand-in."""
    if marker := request.node.get_closest_marker("hardware"):
        if torch.cuda.device_count() < (cards := marker.kwargs.get("cards", 1)):
            pytest.skip(f"needs real CUDA hardware: {cards} card(s)")
    elif request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        request.getfixturevalue("card")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def scratch(tmp_path):
    """A folder for `offload=`, which has to be on a disk."""
    with TemporaryDirectory(".scratch", dir=ROOT if is_in_ram(tmp_path) else tmp_path) as parent:
        yield Path(parent) / "scratch"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a run that has learned the toy language. Its text lies beside it."""
    folder = tmp_path_factory.mktemp("trained")
    config = toy_config(folder, steps=500, lr=0.01, warmup=30, cooldown=0.5, dropout=0.0)
    train = write_pairs(folder, "train", [1 + n % 6 for n in range(3000)])
    scrimp.train(replace(config, train=train, batch_tokens=256, valid_every=250, save_every=250))
    return folder / "run"
