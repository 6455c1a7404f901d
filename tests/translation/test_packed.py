"""A packed export of scrimp's own model, and what any packed folder refuses."""

import json
import random
import shutil
import subprocess
import sys
import zlib

import pytest

import scrimp
from scrimp import InputError, Translator
from scrimp.cli import main
from tests.support import ROOT, needs_kernels, packed, toy_config, write_pairs

pytestmark = needs_kernels


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return packed(trained, tmp_path_factory.mktemp("packed"), "--quantization", "int8")


@pytest.fixture
def copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


@pytest.fixture(scope="module")
def lines(trained):
    plain = (trained.parent / "valid.en").read_text().splitlines()
    return [*plain, f"<b>{plain[0]}</b> {{count}} 12", ""]


def n_best(folder, lines, precision="fp32", **languages):
    translator = Translator.load(folder, device="cpu", precision=precision)
    return translator.n_best(lines, 3, **languages), translator.needs_review


def test_it_gives_the_runs_own_bits_in_each_precision(trained, exported, lines, tmp_path):
    assert n_best(exported, lines) == n_best(trained, lines, "int8") != n_best(trained, lines)
    whole = packed(trained, tmp_path)
    for precision in "fp32", "bf16", "int8":
        assert n_best(whole, lines, precision) == n_best(trained, lines, precision)


def test_it_runs_on_another_build_of_the_kernels(exported, lines, monkeypatch):
    expected = Translator.load(exported).translate(lines)
    monkeypatch.setenv("SCRIMP_KERNELS", "avx2")
    assert Translator.load(exported).translate(lines) == expected


def test_it_keeps_every_direction_unless_one_is_chosen(tmp_path, lines):
    english, french = write_pairs(tmp_path, "pairs", [2, 3] * 20)
    train = [english, french, f"en:{english}", f"de:{english}"]
    config = toy_config(tmp_path, train=train, valid=[], steps=2, share_dec=0)
    scrimp.train(config)
    both = packed(config.out, tmp_path / "both")
    one = packed(config.out, tmp_path / "one", "--to", "de")
    for target in "fr", "de":
        assert n_best(both, lines, target=target) == n_best(config.out, lines, target=target)
    assert n_best(one, lines) == n_best(config.out, lines, target="de")
    with pytest.raises(InputError, match="cannot do target=fr"):
        n_best(one, lines, target="fr")


def test_it_is_scored_against_its_run(trained, exported, capsys):
    test = [str(trained.parent / f"valid.{side}") for side in ("en", "fr")]
    assert main(["score", str(exported), "--test", *test, "--against", str(trained), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["bleu"] == pytest.approx(figures["against"]["bleu"], abs=5)


@pytest.mark.parametrize(
    "name", ["config.json", "packed.json", "packed.safetensors", "vocab.model"]
)
@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_a_damaged_folder_is_refused_by_name(copy, name, damage):
    contents = bytearray((copy / name).read_bytes())
    contents[-12] ^= 1
    (copy / name).write_bytes(contents if damage == "flipped" else contents[: len(contents) // 2])
    if damage == "missing":
        (copy / name).unlink()
    with pytest.raises(InputError, match=f"(?s){name}.*export it again"):
        Translator.load(copy)


def numbers_in(node):
    """Yield the container and the key of each integer in JSON."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict | list):
            yield from numbers_in(value)
        elif type(value) is int:
            yield node, key


def test_wrong_sizes_are_refused_even_with_the_right_checksum(copy):
    original = (copy / "packed.json").read_text()
    config = json.loads((copy / "config.json").read_text())
    rng = random.Random(0)
    for _ in range(40):
        manifest = json.loads(original)
        node, key = rng.choice(list(numbers_in([manifest["networks"], manifest["shapes"]])))
        node[key] += rng.choice([-(10**4), 10**4 + 1])
        contents = json.dumps(manifest).encode()
        (copy / "packed.json").write_bytes(contents)
        config["scrimp_files"]["packed.json"] = zlib.crc32(contents)
        (copy / "config.json").write_text(json.dumps(config))
        with pytest.raises(InputError, match="export it again"):
            Translator.load(copy)


def test_a_later_format_asks_for_an_upgrade(copy):
    (copy / "config.json").write_text('{"scrimp_packed_version": 2}')
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        Translator.load(copy)


def test_it_says_what_it_cannot_do(copy, trained, tmp_path, capsys, monkeypatch):
    def refusal(*words):
        assert main(list(map(str, words))) == 2
        return " ".join(capsys.readouterr().err.split())

    text = trained.parent / "valid.en", trained.parent / "valid.fr"
    out = "--out", tmp_path / "new"
    reading = "translate", copy, "--input", text[0]
    assert "only translates" in refusal("train", "--init", copy, "--train", *text, *out)
    assert "only translates" in refusal("export", copy, *out)
    assert "runs on a CPU" in refusal(*reading, "--device", "cuda")
    assert "--prefix is for" in refusal(*reading, "--prefix", "Say: ")
    assert "before its target" in refusal("score", copy, "--test", *text[::-1])
    for model in copy, trained:
        overwriting = "translate", model, "--input", text[0], "--output", copy / "packed.json"
        assert "packed.json" in refusal(*overwriting)
    (tmp_path / "config.toml").touch()
    assert "config.toml" in refusal("export", trained, "--format", "packed", "--out", tmp_path)
    monkeypatch.setenv("SCRIMP_KERNELS", "torch")
    assert "compiled kernels" in refusal(*reading)


def test_a_closed_standard_error_adds_no_line_to_the_translations(exported, lines):
    command = "sh", "-c", '"$0" -m scrimp translate "$1" 2>&-', sys.executable, exported
    done = subprocess.run(command, input=lines[0], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == Translator.load(exported).translate(lines[:1])


def test_it_replaces_another_export_whole(trained, tmp_path, capsys):
    assert main(["export", str(trained), "--out", str(tmp_path)]) == 0
    assert "--format packed keeps" in " ".join(capsys.readouterr().err.split())
    names = {path.name for path in packed(trained, tmp_path).iterdir()}
    assert names == {"config.json", "packed.json", "packed.safetensors", "vocab.model"}


@pytest.mark.parametrize("name", ["own", "marian", "t5"])
def test_a_released_export_translates_as_it_did(name):
    saved = ROOT / "tests/saved/packed-v1"
    expected = json.loads((saved / "expected.json").read_text())[name]
    found = Translator.load(saved / name).n_best(expected["lines"], 1, beam=2, raw=True)
    assert [best.text for (best,) in found] == expected["translations"]
    assert [best.score for (best,) in found] == pytest.approx(expected["scores"], abs=0.02)
