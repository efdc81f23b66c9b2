"""Hooks for a library that the script may import at any time, or never."""

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def follow(library: str, hooks: str) -> None:
    """Imports the module `hooks` as soon as `library` has been imported."""
    once_imported(library, hooks, functools.partial(importlib.import_module, hooks))


def once_imported(library: str, purpose: str, action: Callable[[], object]) -> None:
    """Calls `action` now or when `library` has been imported. It replaces one of that purpose."""
    if sys.modules.get(library):
        action()
        return
    _finder.actions.setdefault(library, {})[purpose] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, dict[str, Callable[[], object]]] = {}
        self._is_asking = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self.actions or self._is_asking:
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
                for action in list(self.actions[name].values()):
                    action()

            vars(spec.loader)["exec_module"] = execute_both
        return spec


_finder = _Finder()
