"""The shape of the source tree. import-linter checks its layers."""

import re
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp

from tests.support import ROOT


def test_no_modules_import_each_other_in_a_cycle():
    """The graph includes imports inside functions and those for type checking."""
    graph = grimp.build_graph("scrimp", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_settings_and_the_command_line_load_without_torch():
    script = "import sys, scrimp.cli; scrimp.TrainConfig(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_no_test_module_imports_another():
    """What they share belongs in a helper module."""
    importing = re.compile(r"^\s*from tests[\w.]*\.test_\w+ import", re.MULTILINE)
    paths = (ROOT / "tests").rglob("*.py")
    assert [path for path in paths if importing.search(path.read_text())] == []
