import ast
import re
import shlex

import pytest

from docs import write_flags
from scrimp.cli._commands import app
from scrimp.cli._flags import normalised
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_page_of_flags_is_up_to_date():
    assert (ROOT / "docs/flags.md").read_text("utf-8") == write_flags.page()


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
