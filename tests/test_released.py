"""What releases have promised. Never write their folders again. Review each change to the list."""

import inspect
import json
import shutil
from pathlib import Path

import pytest

import scrimp
from docs.write_flags import COMMANDS, arguments
from scrimp.cli import main
from tests.support import ROOT, losses


@pytest.mark.parametrize(
    ("version", "name", "text", "target"),
    [
        ("v1", "transformer", "valid.en", "fr"),
        ("v1", "lstm", "valid.en", "fr"),
        ("v2", "mono", "v.en", "xx"),
        ("v3", "child", "valid.en", "fr"),
        ("v4", "marian", "train.en", "fr"),
        ("v4", "native", "train.en", "fr"),
        ("v4-overlap", "holdout", "train.en", "fr"),
        ("v4-overlap", "valid", "train.en", "fr"),
        ("v5", "holdout", "train.en", "fr"),
        ("v5", "valid", "train.en", "fr"),
    ],
)
def test_it_opens_translates_and_resumes(tmp_path, monkeypatch, version, name, text, target):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/saved" / version, tmp_path / version))
    expected = json.loads(Path("expected.json").read_text())[name]
    lines = Path(text).read_text().splitlines()[:3]
    translator = scrimp.Translator.load(name, device="cpu")
    assert translator.translate(lines, target=target, raw=True) == expected["translations"]
    assert main(["report", name]) == 0
    assert main(["train", "--config", f"{name}/config.toml", "--steps", "63", "--memory=90%"]) == 0
    assert [loss for _, loss in losses(name)[60:]] == pytest.approx(expected["next_losses"], 1e-4)
    assert scrimp.Translator.load(name, device="cpu").target_language == target
    assert "Validation BLEU" in Path(name, "report.html").read_text()


@pytest.mark.parametrize("name", ["adapter", "whole"])
def test_a_chat_run_generates_and_resumes(tmp_path, monkeypatch, name):
    pytest.importorskip("peft")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/saved/v5-chat", tmp_path / "saved"))
    expected = json.loads(Path("expected.json").read_text())[name]
    generator = scrimp.Generator.load(name, device="cpu")
    assert generator.generate(["dog", "old man"], max_new_tokens=4) == expected["answers"]
    assert main(["train", "--config", f"{name}/config.toml", "--steps", "8"]) == 0
    assert [loss for _, loss in losses(name)[6:]] == pytest.approx(expected["next_losses"], 1e-4)


def described(name, thing):
    """Its parameters in order, each with its default."""
    parameters = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name[0] != "_"]
    yield name
    for place, each in enumerate(bare):
        yield f"{name}({'*' if each.kind is each.KEYWORD_ONLY else place}: {each})"


def public_surface():
    for module in (scrimp, scrimp.nn, scrimp.sparse):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(thing) or name.endswith("Error"):
                yield name
                continue
            yield from described(name, thing)
            owners = [c for c in getattr(thing, "__mro__", ()) if "scrimp" in c.__module__]
            members = {m for c in owners for m in [*vars(c), *inspect.get_annotations(c)]}
            for member in sorted(m for m in members if not m.startswith("_")):
                if callable(method := getattr(thing, member, None)):
                    yield from described(f"{name}.{member}", method)
                elif thing is not scrimp.TrainConfig:
                    yield f"{name}.{member}"
    for command in COMMANDS:
        yield from (f"scrimp {command} {' '.join(each.names)}" for each in arguments(command))


def test_the_public_names_and_flags_are_those_listed():
    """To accept a change, run `python -m tests.test_released` and review the difference."""
    assert list(public_surface()) == (ROOT / "tests/saved/public.txt").read_text().splitlines()


if __name__ == "__main__":
    (ROOT / "tests/saved/public.txt").write_text("".join(f"{line}\n" for line in public_surface()))
