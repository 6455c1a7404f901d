"""Where caches go."""

import pwd

from scrimp.utils._cache import user_cache_folder


def test_the_environment_chooses_the_folder_and_asking_does_not_make_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert user_cache_folder() == tmp_path / "cache"
    assert not any(tmp_path.iterdir())


def test_a_user_with_no_home_has_no_folder(monkeypatch):
    def unknown(user):
        raise KeyError(user)

    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", unknown)
    assert user_cache_folder() is None
