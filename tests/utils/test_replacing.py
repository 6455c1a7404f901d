"""Writers of one file never mix their bytes, and killed ones leave no growing litter."""

import errno
import fcntl
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from scrimp import InputError, ScrimpError
from scrimp.utils._files import replacing, write_whole


def test_writers_take_turns_and_a_reader_only_sees_whole_files(tmp_path):
    path = tmp_path / "file"

    def write(letter):
        for _ in range(20):
            with replacing(path) as file:
                for _ in range(10):
                    file.write(letter)
                    file.flush()
            assert path.read_bytes() in (b"a" * 10, b"b" * 10, b"c" * 10)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, [b"a", b"b", b"c"]))
    assert list(tmp_path.iterdir()) == [path]


def test_a_writer_that_may_not_wait_is_refused_and_harms_nothing(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as file:
        file.write(b"first")
        with pytest.raises(InputError, match="is writing"), replacing(path, wait=False):
            pass
    assert path.read_bytes() == b"first"


def test_the_next_writer_clears_what_killed_ones_left(tmp_path):
    script = """
import os, pathlib, signal, sys
from scrimp.utils._files import replacing
with replacing(pathlib.Path(sys.argv[1]), wait=False) as file:
    file.write(b"x" * 100_000)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    path = tmp_path / "file"
    for _ in range(3):
        assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
        assert len(list(tmp_path.iterdir())) == 1
    write_whole(path, b"whole")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"whole"


def test_a_link_under_the_temporary_name_is_not_written_through(tmp_path):
    (tmp_path / "other").write_text("mine")
    (tmp_path / ".file.scrimp-partial").symlink_to("other")
    write_whole(tmp_path / "file", b"whole")
    assert (tmp_path / "other").read_text() == "mine"
    assert (tmp_path / "file").read_text() == "whole"


def test_without_locks_the_writer_that_lost_its_file_fails(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    path = tmp_path / "file"
    first = replacing(path)
    first.__enter__().write(b"first")
    with replacing(path) as file:
        file.write(b"second")
        with pytest.raises(ScrimpError, match="at the same time"):
            first.__exit__(None, None, None)
        assert not path.exists()
    assert path.read_bytes() == b"second"
