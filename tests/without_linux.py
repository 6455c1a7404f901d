"""Running as on a system that has none of Linux's own calls.

`pytest -p tests.without_linux` runs any tests so, in this process and in its Python children.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from scrimp.memory import _linux

_CHILDREN = """
from scrimp.memory import _linux
_linux.is_available = lambda: False
"""


def turn_off(patch):
    """Also remove the calls, so that code which makes one without asking first fails."""
    patch.setattr(_linux, "is_available", lambda: False)
    patch.setattr(_linux, "_libc", None)
    patch.setattr(tempfile, "_O_TMPFILE_WORKS", False)
    patch.setattr(shutil, "_USE_CP_SENDFILE", False)
    for name in "posix_fallocate", "posix_fadvise", "sendfile":
        patch.delattr(os, name, raising=False)


@pytest.fixture(scope="session", autouse=True)
def _without_linux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("without-linux")
    Path(folder, "sitecustomize.py").write_text(_CHILDREN)
    with pytest.MonkeyPatch.context() as patch:
        turn_off(patch)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield
