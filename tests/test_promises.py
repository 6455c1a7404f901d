"""The five promises, on real processes whose memory is measured from outside."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from scrimp.memory.storage._places import is_in_ram
from tests.support import BUILD_BYTES, MIB, events, losses, run_python, run_scrimp, write_pairs

SMALL_MODEL = "--dim 48 --ffn 96 --heads 4 --n-enc-layers 1 --n-dec-layers 2"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Flags for 3,000 pairs of 1 to 60 words from 9,000, and a few to validate on."""
    folder, rng = tmp_path_factory.mktemp("data"), random.Random(0)
    lengths = [min(rng.randint(1, 60), rng.randint(1, 60)) for _ in range(3000)]
    train = write_pairs(folder, "train", lengths, words=9000)
    valid = write_pairs(folder, "valid", [3, 8, 5], words=9000, seed=1)
    return ["--train", *train, "--valid", *valid, "--device", "cpu", "--out", folder / "run"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    """The runtime's size drifts with the page cache, so no test starts from another's figure."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def minimum(*flags):
    return json.loads(run_scrimp("plan", "--json", *flags).out)["minimum_bytes"]


@pytest.mark.parametrize(
    "model",
    [
        "--preset tiny --tokens word --max-len 60 --batch-tokens 700",
        "--dim 320 --ffn 700 --heads 5 --n-enc-layers 2 --n-dec-layers 1 --precision fp32 "
        "--no-share-decpro-emb --vocab-size 9001 --batch-sentences 6",
        f"{SMALL_MODEL} --tokens char --max-len 400 --batch-tokens 600",
        "--arch gru --dim 150 --n-enc-layers 2 --n-dec-layers 2 --batch-sentences 9 --threads 2",
    ],
)
@pytest.mark.slow
def test_the_minimum_is_enough_and_needed_and_less_is_refused(data, tmp_path, model):
    longer = write_pairs(
        tmp_path, "valid", [3, 20, 8 if "--threads" in model else 300], words=9000, seed=1
    )
    flags = [*data, *model.split(), "--valid", *longer, "--out", tmp_path / "run"]
    least = minimum(*flags)
    if "--threads" in model:
        refused = run_scrimp("train", *flags, "--memory", f"{least - MIB}B", code=3)
        assert f"--memory {least // MIB}MiB" in refused.err
        assert "Traceback" not in refused.err
        assert refused.peak_bytes < least - MIB
    for steps in (1, 2) if "--dim 320" in model else (2,):  # the second of two resumes
        done = run_scrimp("train", *flags, "--memory", f"{least}B", "--steps", steps)
        assert 0.85 * least <= done.peak_bytes <= least


@pytest.mark.parametrize("first", ["scrimp", "torch"])
@pytest.mark.slow
def test_a_program_can_try_again_with_the_minimum_it_was_given(data, tmp_path, first):
    script = """
import sys, scrimp
settings = dict(train=sys.argv[2:], out=sys.argv[1], dim=32, ffn=32, steps=1, device="cpu")
try:
    scrimp.train(scrimp.TrainConfig(memory=1, **settings))
except scrimp.BudgetTooSmall as refusal:
    print(scrimp.train(scrimp.TrainConfig(memory=refusal.minimum_bytes, **settings)).budget_bytes)
"""
    done = run_python("-c", f"import {first}{script}", tmp_path, *data[1:3])
    assert done.peak_bytes <= int(done.out)


def test_small_trains_in_512_mib_and_translates_in_400(data, tmp_path):
    run = tmp_path / "run"
    done = run_scrimp(
        "train", *data, "--out", run, "--memory", f"{512 * MIB + BUILD_BYTES}B", "--steps", 2
    )
    assert done.peak_bytes <= 512 * MIB + BUILD_BYTES
    # So little training leaves a model that never ends its sentences.
    text = b"".join(data[1].read_bytes().splitlines(keepends=True)[:12])
    done = run_scrimp(
        "translate", run, "--memory", f"{400 * MIB + BUILD_BYTES}B", "--device", "cpu", stdin=text
    )
    assert done.peak_bytes <= 400 * MIB + BUILD_BYTES
    assert done.out.count("\n") == 12


@pytest.mark.slow
def test_the_attention_lstm_of_56_million_parameters_trains_in_1_115_982_080_bytes(tmp_path):
    if is_in_ram(tmp_path):
        pytest.skip("needs a temporary folder on a disk")
    files = write_pairs(tmp_path, "train", [80] * 1600, words=30_000)
    flags = "--arch lstm --dim 512 --n-enc-layers 1 --n-dec-layers 1 --no-share-encdec-emb "
    flags += "--no-share-decpro-emb --tokens word --vocab-size 30000 --max-len 80 --device cpu "
    flags += "--batch-sentences 16 --steps 1"
    flags += f" --memory {1_115_982_080 + BUILD_BYTES}B"
    done = run_scrimp("train", "--train", *files, *flags.split(), "--out", tmp_path / "run")
    assert "56,3" in done.err
    assert done.peak_bytes <= 1_115_982_080 + BUILD_BYTES


@pytest.mark.slow
def test_back_translation_fits_its_minimum(data, tmp_path):
    flags = ["--mono", *data[1:3], *SMALL_MODEL.split(), "--device", "cpu", "--tokens", "word"]
    flags += ["--vocab-size", 4000, "--max-len", 12, "--lambda-xe-otfd", 1, "--share-dec", 1]
    flags += data[3:6]  # held-out pairs
    plan = json.loads(run_scrimp("plan", "--json", *flags, "--out", tmp_path, "--memory=1B").out)
    least = plan["minimum_bytes"]
    assert least - MIB < plan["predicted_peak_bytes"] <= least
    assert ["--word-swap", "0"] in [advice["flags"] for advice in plan["advice"]]
    done = run_scrimp("train", *flags, "--out", tmp_path, "--memory", f"{least}B", "--steps", 1)
    assert done.peak_bytes <= least


@pytest.mark.slow
def test_a_corpus_larger_than_the_budget_whose_longest_pair_comes_last(tmp_path):
    sources = write_pairs(tmp_path, "text", [3] * 900 + [256])[0].read_text().splitlines()
    with (table := tmp_path / "a.tsv").open("w") as file:
        file.writelines(f"{line}\t{line.upper()}\t{'x' * 400_000}\n" for line in sources)
    flags = ["--train", table, "--columns", "1,2", *SMALL_MODEL.split(), "--tokens", "word"]
    flags += ["--batch-tokens", 1000, "--epochs", 1, "--device", "cpu", "--out", tmp_path / "run"]
    least = minimum(*flags)
    done = run_scrimp("train", *flags, "--memory", f"{least}B")
    assert done.peak_bytes <= least < table.stat().st_size
    assert sum(update["target_tokens"] for update in events(tmp_path / "run")) == 900 * 4 + 257
    table.unlink()


@pytest.mark.slow
def test_a_line_of_20000_tokens_is_translated_at_the_minimum(trained):
    flags = ["translate", trained, "--device", "cpu", "--memory"]
    least = run_scrimp(*flags, "1MiB", code=3).err.split("--memory ")[1].split()[0]
    words = (trained.parent / "valid.en").read_text().split()
    text = "a\n" + " ".join(random.Random(0).choices(words, k=20_000)) + "\n"
    done = run_scrimp(*flags, least, stdin=text.encode())
    assert done.peak_bytes <= int(least.removesuffix("MiB")) * MIB
    assert done.out.count("\n") == 2
    assert "line 2" in done.err


@pytest.mark.slow
def test_memory_stays_flat_over_changing_shapes(data, tmp_path):
    flags = [*data, *SMALL_MODEL.split(), "--vocab-size", 300, "--batch-sentences", 3]
    least = minimum(*flags) + 20 * MIB
    length = ["--steps", 400, "--valid-every", 100]
    done = run_scrimp("train", *flags, *length, "--out", tmp_path, "--memory", f"{least}B")
    peaks = [update["peak_bytes"] for update in events(tmp_path)]
    assert peaks[-1] - peaks[150] <= 3 * MIB
    assert done.peak_bytes <= least


@pytest.mark.parametrize("arch", ["transformer", pytest.param("lstm", marks=pytest.mark.slow)])
def test_the_budget_does_not_change_the_update(data, tmp_path, arch):
    flags = [*data, "--arch", arch, "--preset", "tiny", "--precision", "fp32", "--steps", 3]
    flags += ["--vocab-size", 1000, "--max-len", 20]
    flags += ["--valid", *write_pairs(tmp_path, "valid", [2, 3, 30], words=9000, seed=1)]
    flags += ["--dropout", 0.3, "--batch-tokens", 1200, "--warmup", 40]
    tight, roomy = tmp_path / "tight", tmp_path / "roomy"
    done = [
        run_scrimp("train", *flags, "--out", run, "--memory", memory)
        for run, memory in ((tight, f"{minimum(*flags)}B"), (roomy, "4GiB"))
    ]
    assert done[1].peak_bytes > done[0].peak_bytes + 50 * MIB
    assert ["offloaded" in run.err for run in done] == [not is_in_ram(tmp_path), False]
    for kind in ("update", "validation"):
        assert dict(losses(tight, kind)) == pytest.approx(dict(losses(roomy, kind)), rel=1e-5)
    ours, theirs = (load_file(run / "model.safetensors") for run in (tight, roomy))
    for name, weight in ours.items():
        assert (weight - theirs[name]).norm() <= 1e-4 * weight.norm() + 1e-5


@pytest.mark.slow
def test_stopped_three_times_at_the_minimum_it_resumes_bit_for_bit(data, tmp_path):
    flags = [*data, *SMALL_MODEL.split(), "--vocab-size", 300, "--batch-tokens", 500]
    flags += ["--steps", 30, "--save-every", 2, "--valid-every", 15, "--average", 5]
    least = minimum(*flags)
    flags += ["--memory", f"{least}B"]  # tight, so that the plan shapes the sums
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    run_scrimp("train", *flags, "--out", whole)

    command = [sys.executable, "-m", "scrimp", "train", *map(str, flags), "--out", broken]
    log = broken / "log.jsonl"
    for lines, number, code in ((5, "KILL", -9), (15, "TERM", 130), (23, "KILL", -9)):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
            while child.poll() is None and not (
                log.exists() and log.read_text().count("\n") >= lines
            ):
                time.sleep(0.001)
            child.send_signal(signal.Signals[f"SIG{number}"])
        assert child.returncode == code
    (broken / "checkpoints/.step-00000024.safetensors.scrimp-partial").write_bytes(b"cut short")
    assert run_scrimp("train", *flags, "--out", broken).peak_bytes <= least
    assert max(update["peak_bytes"] for update in events(broken)) <= least
    assert not list(broken.rglob(".*"))
    assert losses(broken) == losses(whole)
    assert (broken / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


@pytest.mark.cuda
@pytest.mark.hardware
def test_all_that_is_held_on_a_card_stays_flat_and_under_budget(data, tmp_path):
    flags = [*data, "--device", "cuda", "--steps", "300", "--valid-every", "100"]
    budget = minimum(*flags) + 64 * MIB
    command = [sys.executable, "-m", "scrimp", "train", *flags, "--out", tmp_path]
    # The driver's view of the whole card, so nothing else may be starting or ending on it.
    free_before, lowest = torch.cuda.mem_get_info()[0], []
    with subprocess.Popen([*command, "--memory", f"{budget}B"]) as child:
        while child.poll() is None:
            lowest.append(torch.cuda.mem_get_info()[0])
            time.sleep(0.01)
    assert child.returncode == 0
    assert free_before - min(lowest) <= budget
    peaks = [update["peak_bytes"] for update in events(tmp_path)]
    assert peaks[-1] - peaks[150] <= 4 * MIB
