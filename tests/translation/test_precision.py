"""`translate --precision`, and the kernels that a run trains with."""

from dataclasses import replace

import pytest
import torch

import scrimp
from scrimp.checkpoint._tensor_file import read_metadata
from scrimp.ops.compiled._library import usable_kernels
from tests.support import MIB, last_checkpoint, losses, run_python, run_scrimp, toy_config

FASTEST = usable_kernels(torch.device("cpu"))[0]


@pytest.mark.parametrize("kernels", [FASTEST, "torch"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_every_precision_translates_the_toy_language(
    trained, precision, kernels, monkeypatch, caplog
):
    lines = (trained.parent / "valid.en").read_text().splitlines()
    expected = scrimp.Translator.load(trained, device="cpu").n_best(lines, 1)
    monkeypatch.setenv("SCRIMP_KERNELS", kernels)
    found = scrimp.Translator.load(trained, device="cpu", precision=precision).n_best(lines, 1)
    assert [own[0].text for own in found] == [own[0].text for own in expected]
    error = max(abs(a[0].score - b[0].score) for a, b in zip(found, expected, strict=True))
    assert error < 1e-5 if precision == "fp32" else 1e-5 < error < 0.05
    assert ("only rounds" in caplog.text) == ((precision, kernels) == ("int8", "torch"))


@pytest.mark.cuda
def test_a_card_takes_bf16_and_refuses_int8(trained):
    lines = (trained.parent / "valid.en").read_text().splitlines()
    found = scrimp.Translator.load(trained, device="cuda", precision="bf16").translate(lines)
    assert found == scrimp.Translator.load(trained, device="cpu").translate(lines)
    with pytest.raises(scrimp.InputError, match="--device cpu"):
        scrimp.Translator.load(trained, device="cuda", precision="int8")


def test_an_unknown_precision_is_refused(trained):
    with pytest.raises(scrimp.InputError, match="fp32, bf16 or int8"):
        scrimp.Translator.load(trained, precision="fp16")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_each_precision_fits_its_printed_minimum(tmp_path, precision):
    config = toy_config(tmp_path, steps=1, valid=(), dim=512, ffn=4096, n_dec_layers=3)
    scrimp.train(config)
    words = (tmp_path / "train.en").read_text().split()
    text = "".join(" ".join(words[:n]) + "\n" for n in (255, *range(1, 30))).encode()
    command = "translate", config.out, "--device", "cpu", "--threads", 2, "--precision", precision
    refusal = run_scrimp(*command, "--memory", "1MiB", code=3).err
    least = int(refusal.partition("at least ")[2].partition("MiB")[0])
    done = run_scrimp(*command, "--memory", f"{least}MiB", stdin=text)
    assert done.out.count("\n") == 30 and 0.8 * least * MIB < done.peak_bytes <= least * MIB


@pytest.mark.skipif(FASTEST == "torch", reason="needs the compiled kernels")
def test_a_resumed_run_keeps_its_kernels_or_says_that_it_cannot(tmp_path, monkeypatch, caplog):
    def run(name, *stages):
        config = toy_config(tmp_path, out=tmp_path / name, valid=())
        for steps, kernels in stages:
            monkeypatch.setenv("SCRIMP_KERNELS", kernels)
            scrimp.train(replace(config, steps=steps))
        progress = read_metadata(last_checkpoint(config.out))["progress"]
        return progress["kernels"], losses(config.out)

    plain, fused = run("plain", (12, "torch")), run("fused", (12, FASTEST))
    assert (plain[0], fused[0]) == ("torch", FASTEST) and plain[1] != fused[1]
    assert dict(plain[1]) == pytest.approx(dict(fused[1]), rel=1e-4)
    assert run("resumed", (6, "torch"), (12, FASTEST)) == plain
    assert "kernels" not in caplog.text
    assert run("moved", (6, FASTEST), (12, "torch"))[0] == "torch"
    assert f"began with the {FASTEST} kernels" in caplog.text


@pytest.mark.parametrize(("given", "spins"), [({}, True), ({"OMP_WAIT_POLICY": "ACTIVE"}, False)])
def test_threads_spin_briefly_unless_the_user_has_chosen(given, spins, monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    script = "import os, scrimp; scrimp.train; print('GOMP_SPINCOUNT' in os.environ)"
    assert run_python("-c", script).out == f"{spins}\n"
