import importlib
import sys

from kps.runtime import imports


def test_each_purpose_keeps_its_latest_action_until_the_import(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    calls = []
    for purpose, value in [("hooks", 1), ("pinning", 2), ("pinning", 3)]:
        imports.once_imported("late_library", purpose, lambda value=value: calls.append(value))
    assert not calls
    importlib.import_module("late_library")
    del sys.modules["late_library"]
    assert calls == [1, 3]
