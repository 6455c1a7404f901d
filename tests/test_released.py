"""Run folders that earlier releases wrote. Never write them again with a later one."""

import json
import shutil

import pytest

import scrimp
from scrimp.cli import main
from tests.support import ROOT, losses


@pytest.mark.parametrize("name", ["transformer", "lstm"])
def test_format_1_opens_translates_and_resumes(tmp_path, monkeypatch, name):
    folder = shutil.copytree(ROOT / "tests/saved/v1", tmp_path / "v1")
    monkeypatch.chdir(folder)
    expected = json.loads((folder / "expected.json").read_text())[name]
    lines = (folder / "valid.en").read_text().splitlines()[:3]
    assert scrimp.Translator.load(name, device="cpu").translate(lines) == expected["translations"]
    assert main(["report", name]) == 0
    assert main(["train", "--config", f"{name}/config.toml", "--steps", "63", "--memory=90%"]) == 0
    assert [loss for _, loss in losses(name)[60:]] == pytest.approx(expected["next_losses"], 1e-4)
    assert scrimp.Translator.load(name, device="cpu").target_language == "fr"
    assert "Validation BLEU" in (folder / name / "report.html").read_text()
