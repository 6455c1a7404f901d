"""Locks on folders."""

import filelock

from scrimp.utils._locking import locked


def test_a_folder_has_one_holder_at_a_time_and_gains_no_file(tmp_path):
    with locked(tmp_path) as first, locked(tmp_path) as second:
        assert (first, second) == (True, False)
        assert not any(tmp_path.iterdir())
    with locked(tmp_path) as later:
        assert later


def test_a_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(filelock, "has_fcntl", False)
    with locked(tmp_path) as first, locked(tmp_path) as second:
        assert (first, second) == (True, True)
    assert "Cannot lock" in caplog.text
