import ast
import re
import shlex

import pytest

import scrimp
from docs import write_api, write_flags
from scrimp.cli._commands import app
from scrimp.cli._flags import normalised
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
ENTRIES = [entry for entries in write_api.sections().values() for entry in entries]


def test_the_page_of_flags_is_up_to_date():
    assert (ROOT / "docs/flags.md").read_text("utf-8") == write_flags.page()


def test_the_api_page_is_up_to_date():
    assert (ROOT / "docs/api.md").read_text("utf-8") == write_api.page(), "Run make docs."


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_a_public_callable_documents_its_parameters_and_result(entry):
    doc, signature = entry.doc, entry.signature
    assert doc.short_description
    assert not doc.short_description.startswith(f"{entry.name}(")  # as Python writes for a tuple
    if signature is None or entry.thing is scrimp.TrainConfig:  # flags.md describes its fields
        return
    documented = [name.lstrip("*") for name, text in write_api.described(doc, "param") if text]
    assert documented == list(signature.parameters)
    if signature.return_annotation not in (None, "None"):
        assert doc.returns and doc.returns.description


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_parse(page):
    text = page.read_text("utf-8")
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text):
        if language == "python":
            ast.parse(block)
        for line in re.findall(r"(?m)(?:^|-m )scrimp ([^<>#\[\n]*)", block.replace("\\\n", "")):
            app.parse_args(normalised(shlex.split(line)), print_error=False, exit_on_error=False)
