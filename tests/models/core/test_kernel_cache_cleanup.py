"""Removal of stale directories from the kernel cache."""

import os

from nextapp.models.core import kernel_cache


def test_only_stale_directories_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_ROOT", tmp_path)
    (tmp_path / "stale").mkdir()
    (tmp_path / "recent").mkdir()
    os.utime(tmp_path / "stale", (0, 0))
    assert kernel_cache.prepare_cache_root()
    assert [directory.name for directory in tmp_path.iterdir()] == ["recent"]
