"""Run folders that earlier releases wrote. Never write them again with a later one."""

import json
import shutil
from pathlib import Path

import pytest

import scrimp
from scrimp.cli import main
from tests.support import ROOT, losses


@pytest.mark.parametrize(
    ("version", "name", "text", "target"),
    [
        ("v1", "transformer", "valid.en", "fr"),
        ("v1", "lstm", "valid.en", "fr"),
        ("v2", "mono", "v.en", "xx"),
    ],
)
def test_it_opens_translates_and_resumes(tmp_path, monkeypatch, version, name, text, target):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/saved" / version, tmp_path / version))
    expected = json.loads(Path("expected.json").read_text())[name]
    lines = Path(text).read_text().splitlines()[:3]
    translator = scrimp.Translator.load(name, device="cpu")
    assert translator.translate(lines, target=target) == expected["translations"]
    assert main(["report", name]) == 0
    assert main(["train", "--config", f"{name}/config.toml", "--steps", "63", "--memory=90%"]) == 0
    assert [loss for _, loss in losses(name)[60:]] == pytest.approx(expected["next_losses"], 1e-4)
    assert scrimp.Translator.load(name, device="cpu").target_language == target
    assert "Validation BLEU" in Path(name, "report.html").read_text()
