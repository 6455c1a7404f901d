"""`scrimp train` in real ranks, over loopback."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.testing import assert_close

import scrimp
from scrimp.distributed._launch import even_split
from scrimp.memory._devices import Device
from scrimp.settings._config_file import config_from
from tests.support import (
    as_toml,
    events,
    last_checkpoint,
    losses,
    run_ranks,
    started_ranks,
    toy_config,
    write_halves,
    write_pairs,
)

SPARSE = {"share_encdec_emb": False, "share_decpro_emb": False, "sparse_emb": True}
# Two sentences leave a third rank with none. Words come most frequent first, so some lookups
# have no row for the last owner.
CASES = {
    "dense": {"batch_sentences": 2},
    "sparse": {"batch_sentences": 2, "average": 3, **SPARSE},
    "sparse lstm": {"batch_sentences": 7, "arch": "lstm", **SPARSE},
    "adafactor": {"batch_sentences": 4, "optimizer": "adafactor"},
}


def written(config, name="config.toml"):
    path = Path(config.out).with_name(name)
    path.write_text(as_toml(config))
    return path


def train_each(*files):
    """Several runs in one launch, which also shows that a process can form a group again."""
    bound, real = set(), threading.Thread.start
    Device.bind = lambda _: bound.add(threading.current_thread())
    started = []
    threading.Thread.start = lambda thread: started.append(thread) or real(thread)
    for file in files:
        scrimp.train(config_from(Path(file), {}))
    assert not any(thread.is_alive() for thread in started)
    assert (on_devices := {t for t in started if "encoding" not in t.name}) and on_devices <= bound


def assert_same_run(found, expected):
    for kind in ("update", "validation"):
        assert dict(losses(found, kind)) == pytest.approx(dict(losses(expected, kind)), rel=1e-5)
    for key in ("target_tokens", "grad_norm"):
        ours, theirs = ([event[key] for event in events(run)] for run in (found, expected))
        assert ours == pytest.approx(theirs, rel=1e-4)
    for file in (last_checkpoint, lambda run: run / "model.safetensors"):
        assert_close(load_file(file(found)), load_file(file(expected)), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_any_number_of_ranks_trains_and_resumes_the_same_model(tmp_path):
    base = toy_config(tmp_path, dropout=0.3, batch_tokens=None, lr=0.003, steps=15)
    configs = [replace(base, out=tmp_path / name, **case) for name, case in CASES.items()]
    mono = write_halves(tmp_path, 60) | SPARSE | {"share_lang_emb": False, "share_dec": 0}
    mono |= {"batch_sentences": 2, "lambda_xe_otfd": "1:1,4:0"}
    configs.append(replace(base, out=tmp_path / "mono", **mono))
    script = (
        "import sys; from tests.distributed.test_ranks import train_each; train_each(*sys.argv[1:])"
    )
    for count, steps in ((3, 5), (2, 10)):
        files = [written(replace(c, steps=steps), f"{n}.toml") for n, c in enumerate(configs)]
        run_ranks(count, "-c", script, *files)
    for config in configs:
        alone = scrimp.train(replace(config, out=f"{config.out} alone")).folder
        assert_same_run(scrimp.train(config).folder, alone)
        assert len(scrimp.Translator.load(config.out).translate(["a"], source="en")) == 1


@pytest.mark.slow
def test_torchrun_keeps_each_rank_within_its_smaller_minimum(tmp_path):
    files = write_pairs(tmp_path, "train", [20] * 2000, words=9000)
    flags = ["--train", *files, "--tokens", "word", "--device", "cpu", "--max-len", "20"]
    flags += ["--n-enc-layers", "1", "--n-dec-layers", "1", "--no-share-encdec-emb", "--sparse-emb"]
    flags += ["--out", tmp_path / "run"]
    plan = json.loads(run_ranks(2, "-m", "scrimp", "plan", "--json", *flags)[0][0])
    assert plan["parts"]["optimizer"] <= 4.01 * plan["parameters"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    flags += ["--memory", f"{plan['minimum_bytes']}B"]
    torchrun += ["--local-addr", "127.0.0.1", "-m", "scrimp", "train"]
    done = subprocess.run(
        [*torchrun, *flags, "--steps", "2", "--save-every", "1"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("in 2 ranks") == 1
    peak = events(tmp_path / "run")[-1]["peak_bytes"]
    assert 0.85 * plan["minimum_bytes"] <= peak <= plan["minimum_bytes"]


@pytest.mark.parametrize(
    ("victim", "number", "codes"),
    [(1, signal.SIGKILL, [1]), (0, signal.SIGSTOP, [1]), (1, signal.SIGTERM, [130, 130])],
    ids=["killed", "silent", "asked to stop"],
)
@pytest.mark.slow
def test_one_ranks_end_ends_all_and_the_run_resumes(tmp_path, victim, number, codes):
    config = toy_config(tmp_path, steps=10**6, lr=0.001, valid=())
    script = (
        "import sys, scrimp.cli, scrimp.distributed._joining as j;"
        "j._SILENCE_SECONDS, j._GRACE_SECONDS, j._PULSE_SECONDS = 4, 1, 0.2;"
        "sys.exit(scrimp.cli.main())"
    )
    with started_ranks(2, "-c", script, "train", "--config", written(config)) as children:
        while not (config.out / "model.safetensors").exists():
            assert children[0].poll() is None, children[0].stderr.read()
            time.sleep(0.005)
        children[victim].send_signal(number)
        survivors = children if len(codes) == 2 else [children[1 - victim]]
        errors = [child.communicate(timeout=60)[1] for child in survivors]
        assert [child.returncode for child in survivors] == codes
    assert all(("Another rank" if codes == [1] else "is saved") in error for error in errors)
    assert not any("Traceback" in error for error in errors)
    config = replace(config, steps=len(events(config.out)) + 2)
    alone = scrimp.train(replace(config, out=tmp_path / "alone")).folder
    assert_same_run(scrimp.train(config).folder, alone)


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ([["--init", "nowhere"]] * 2, 2, "nowhere is not a run folder"),
        ([[], ["--seed", "9"]], 2, "differs from rank 0 in --seed"),
        ([[], ["--memory", "9MiB"]], 3, "needs at least"),
    ],
)
@pytest.mark.slow
def test_a_refusal_on_one_rank_is_every_ranks(tmp_path, flags, code, message):
    command = ["-m", "scrimp", "train", "--config", written(toy_config(tmp_path))]
    printed = run_ranks(2, *command, each=flags.__getitem__, code=code)
    assert all(message in error for _, error in printed)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_only_rank_zero_needs_the_tabular_file_and_the_parent(tmp_path, trained):
    (tmp_path / "a.csv").write_text("fr,en\nUN DEUX,one two\n")
    paths = [tmp_path / "a.csv", trained], ["elsewhere.csv", "elsewhere"]
    flags = [["--train", table, "--init", parent] for table, parent in paths]
    command = ["-m", "scrimp", "train", "--steps", 1, "--device", "cpu", "--out", tmp_path / "run"]
    run_ranks(2, *command, each=flags.__getitem__)
    assert scrimp.Translator.load(tmp_path / "run").directions == [("fr", "en")]


def test_sparse_embeddings_get_sparse_adam_and_the_rest_is_unchanged(tmp_path):
    config = toy_config(tmp_path, batch_tokens=4, steps=1, weight_decay=0.0, **SPARSE)
    dense = scrimp.train(replace(config, sparse_emb=False, out=tmp_path / "dense")).folder
    first = load_file(last_checkpoint(scrimp.train(config).folder))
    for name, tensor in load_file(last_checkpoint(dense)).items():
        # The two place epsilon differently, which shows in the smallest gradients.
        assert_close(first[name], tensor, rtol=1e-4, atol=1e-3 if "weights/tab" in name else 1e-7)
    second = load_file(last_checkpoint(scrimp.train(replace(config, steps=2)).folder))
    for table in ("tables.source", "tables.target"):
        moved = (first[f"weights/{table}"] != second[f"weights/{table}"]).any(1)
        assert 1 <= moved.sum() <= 7  # one sentence's rows; momentum moves no other
        assert not moved[0]  # the row that padding reads


def test_sparse_emb_with_every_embedding_tied_is_refused():
    with pytest.raises(scrimp.InputError, match=r"--sparse-emb .* --no-share-encdec-emb"):
        scrimp.TrainConfig(sparse_emb=True)


@pytest.mark.cuda
@pytest.mark.hardware(cards=2)
@pytest.mark.parametrize("case", CASES)
def test_two_cards_train_what_one_does(tmp_path, case):
    config = toy_config(tmp_path, device="cuda", batch_tokens=None, steps=10, **CASES[case])
    run_ranks(2, "-m", "scrimp", "train", "--config", written(config))
    assert_same_run(config.out, scrimp.train(replace(config, out=tmp_path / "alone")).folder)


@given(st.integers(0, 10_000), st.integers(1, 9), st.integers(1, 300))
def test_shards_are_even_and_aligned(count, owners, multiple):
    shards = even_split(count, owners, multiple)
    assert (len(shards), sum(shards)) == (owners, count)
    assert max(shards) == shards[0] <= count / owners + multiple
    assert all(sum(shards[:n]) % multiple == 0 or not sum(shards[n:]) for n in range(owners))
