"""scrimp's own Transformer translates with no torch, and within a budget that torch exceeds."""

import ctypes
import json
import sys

import pytest

from scrimp import Translator
from scrimp.memory import _torch_build
from tests.support import MIB, least_in, needs_kernels, run_python, run_scrimp_without

pytestmark = needs_kernels
HEAVY = "torch", "transformers"
CPU = "--device", "cpu"


@pytest.fixture(scope="module")
def lines(trained):
    first, second, *rest = (trained.parent / "valid.en").read_text().splitlines()
    start, end = first.split(maxsplit=1)
    marked = [f"{start} <b>{end}</b> {{count}}", f"{first.upper()} 1,200. {second} %s", "語 3"]
    return marked + rest


def test_protected_text_is_translated_at_the_stated_minimum(trained, lines):
    command = "translate", trained, *CPU, "--memory"
    text = "".join(f"{line}\n" for line in lines).encode()
    least = least_in(run_scrimp_without(HEAVY, *command, "20MiB", stdin=text, code=3))
    done = run_scrimp_without(HEAVY, *command, f"{least}MiB", stdin=text)
    assert done.out.splitlines() == Translator.load(trained, device="cpu").translate(lines)
    assert "<b>" in done.out
    assert done.peak_bytes <= least * MIB <= 128 * MIB


def test_scoring_needs_no_torch(trained):
    test = trained.parent / "valid.en", trained.parent / "valid.fr"
    flags = "--test", *test, "--against", trained, "--json", "--memory", "128MiB"
    done = run_scrimp_without(HEAVY, "score", trained, *CPU, *flags)
    assert json.loads(done.out)["bleu"] > 50
    assert done.peak_bytes <= 128 * MIB


_LIBRARY = """
import json, os, signal, sys, scrimp

def translated():
    translator = scrimp.Translator.load(sys.argv[1], device="cpu", threads=2)
    return translator.translate(sys.argv[2:])

first = translated()
assert "torch" not in sys.modules
if not (child := os.fork()):  # which has the threads' pool, but not the threads
    signal.alarm(60)
    os._exit(translated() != first)
assert os.waitpid(child, 0)[1] == 0

import torch
torch.set_num_threads(2)
assert torch.ones(10**6).sum() == 10**6 and translated() == first
paths = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
print(json.dumps([path for path in paths if "sentencepiece" not in path]))  # which has its own
"""


def test_the_library_forks_and_then_shares_one_openmp_with_torch(trained, lines):
    assert len(json.loads(run_python("-c", _LIBRARY, trained, *lines).out)) == 1


@pytest.mark.parametrize(
    ("build", "has_driver", "visible", "expected"),
    [
        ("cpu", True, None, False),
        ("cuda", False, None, False),
        ("cuda", True, None, True),
        ("cuda", True, "", False),
        ("hip", False, None, True),
    ],
)
def test_torch_is_asked_for_a_gpu_only_if_it_might_find_one(
    monkeypatch, build, has_driver, visible, expected
):
    def load(name):
        if not has_driver:
            raise OSError(name)

    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(_torch_build, "torch_libraries", lambda name: [name] * (build in name))
    monkeypatch.setattr(ctypes, "CDLL", load)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = _torch_build.may_find_a_gpu()
    monkeypatch.undo()
    assert found is expected
