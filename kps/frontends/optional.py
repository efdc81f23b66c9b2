"""TensorFlow, for code that must also run where it is not installed."""

import importlib
import operator
import sys
from typing import Any


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow"), name)


tf: Any = _OnFirstUse()


def is_tf(value: Any, *classes: str) -> bool:
    """Whether it is of one of these, such as "data.Dataset". Asking imports nothing."""
    loaded = sys.modules.get("tensorflow")
    return bool(loaded) and any(isinstance(value, operator.attrgetter(c)(loaded)) for c in classes)


def is_grain(value: Any) -> bool:
    return any(kind.__module__.startswith("grain.") for kind in type(value).__mro__)


def is_loader(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.utils.data.DataLoader))
