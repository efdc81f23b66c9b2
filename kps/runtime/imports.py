"""Hooks for a library that the script may import at any time, or never."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def follow(library: str, hooks: str) -> None:
    """Imports the module `hooks` as soon as `library` has been imported."""
    if library in sys.modules:
        importlib.import_module(hooks)
    elif not any(getattr(finder, "hooks", None) == hooks for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(library, hooks))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, library: str, hooks: str) -> None:
        self._library, self.hooks, self._is_asking = library, hooks, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._library or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(self.hooks)

            vars(spec.loader)["exec_module"] = execute_both
        return spec
