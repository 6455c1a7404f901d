"""A `Translator` under signals, Python threads and `fork` gives a result or an error."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import scrimp
from tests.pretrained.folders import LINES, build
from tests.support import ROOT, run_python

_FORKING = """
import json, os, signal, sys, threading

def in_a_fork(work):
    if not (child := os.fork()):
        signal.alarm(60)  # so that a hang fails
        try:
            print(json.dumps(work()), flush=True)
        except Exception as error:
            print(json.dumps(f"{type(error).__name__}: {error}"), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def load():
    import scrimp
    return scrimp.Translator.load(sys.argv[1], device="cpu", threads=2)

def use_threads():
    import torch
    torch.set_num_threads(2)
    torch.ones(10**6).sum()

lines = sys.stdin.read().splitlines()
"""


@pytest.fixture(
    scope="module", params=["transformer", pytest.param("lstm", marks=pytest.mark.slow), "marian"]
)
def model(request, tmp_path_factory):
    if request.param == "marian":
        return build(tmp_path_factory.mktemp("marian"), "marian")
    return ROOT / "tests/saved/v1" / request.param


@pytest.fixture
def lines():
    return [*(ROOT / "tests/saved/v1/valid.en").read_text().splitlines()[:4], *LINES[:4]]


def printed_by(script, *args, lines=()):
    done = run_python("-c", _FORKING + script, *args, stdin="\n".join(lines).encode())
    return list(map(json.loads, done.out.splitlines()))


def test_a_forked_process_translates_as_its_parent_does(model, lines):
    script = """
use_threads()
in_a_fork(lambda: load().translate(lines))  # scrimp is first imported in the child
translator = load()
print(json.dumps(translator.translate(lines)), flush=True)
in_a_fork(lambda: translator.translate(lines))
in_a_fork(lambda: load().translate(lines))
"""
    first, *others = printed_by(script, model, lines=lines)
    assert len(first) == len(lines)
    assert others == [first] * 3


def test_a_fork_during_another_threads_search_gets_an_error(lines):
    script = """
translator, inside, forked = load(), threading.Event(), threading.Event()
search = translator._backend.search

def paused(*args):
    inside.set()
    forked.wait()
    return search(*args)

translator._backend.search = paused
(thread := threading.Thread(target=translator.translate, args=[lines])).start()
inside.wait()
in_a_fork(lambda: translator.translate(lines))
forked.set()
thread.join()
in_a_fork(lambda: len(translator.translate(lines)))
"""
    during, after = printed_by(script, ROOT / "tests/saved/v1/transformer", lines=lines)
    assert during.startswith("ScrimpError: This process was forked while")
    assert after == len(lines)


def test_training_in_a_fork_keeps_its_threads_unless_torch_came_first(tmp_path):
    script = f"""
import pathlib, scrimp
from scrimp import train

def trained(name):
    saved = pathlib.Path({str(ROOT)!r}, "tests/saved/v1")
    config = scrimp.TrainConfig(
        train=[saved / "train.en", saved / "train.fr"], out=pathlib.Path(sys.argv[1], name),
        preset="tiny", tokens="word", steps=1, threads=2, device="cpu",
    )
    threads = []
    train(config, on_event=lambda _: threads.append(sys.modules["torch"].get_num_threads()))
    return threads[-1]

in_a_fork(lambda: trained("before"))
use_threads()
in_a_fork(lambda: trained("after"))
"""
    assert printed_by(script, tmp_path) == [2, 1]


def test_threads_that_share_a_translator_get_their_own_results(model, lines):
    translator = scrimp.Translator.load(model, device="cpu")

    def job(number):
        found = translator.translate([*lines[number:][:2], "語" * number], beam=1 + number % 3)
        return found, translator.needs_review

    expected = list(map(job, range(6)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(job, range(6))) == expected


def test_threads_may_load_at_once(model, lines):
    def job(_):
        return scrimp.Translator.load(model, device="cpu").translate(lines[:1], beam=1)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(job, range(6))) == [job(0)] * 6
