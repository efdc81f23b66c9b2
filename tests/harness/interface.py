"""The public interface as plain data. `python -m harness.interface` prints that of a release."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import types

import kps
from kps.cli import main
from kps.config import Settings

MODULES = "kps kps.callbacks kps.compression kps.layers kps.compat.horovod kps.compat.byteps"


def describe():
    names = {}
    for module in map(importlib.import_module, MODULES.split()):
        for name in module.__all__:
            names |= _described(f"{module.__name__}.{name}", getattr(module, name))
    settings = {field.name: _shown(field.default) for field in dataclasses.fields(Settings)}
    return {"names": names, "flags": _flags(), "settings": settings}


def _described(name, value):
    """For each name, its parameters or its base classes."""
    if isinstance(value, types.SimpleNamespace | enum.EnumType):
        members = getattr(value, "__members__", vars(value)).items()
        return {k: v for key, each in members for k, v in _described(f"{name}.{key}", each).items()}
    if inspect.isclass(value) and issubclass(value, kps.KpsError):
        return {name: {"bases": [base.__name__ for base in value.__mro__]}}
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return {name: {}}
    parameters = inspect.signature(value).parameters.values()
    found = {name: {"parameters": [[p.name, p.kind.name, _shown(p.default)] for p in parameters]}}
    for member in vars(value) if value is kps.ClusterResolver else ():
        if not member.startswith("_"):
            found |= _described(f"{name}.{member}", getattr(value, member))
    return found


def _shown(default):
    if default is inspect.Parameter.empty or default is dataclasses.MISSING:
        return None
    shows_an_address = type(default).__repr__ is object.__repr__
    return "an object" if shows_an_address else repr(default)


def _flags():
    flags = {}
    for command, module in main._COMMANDS.items():
        parser = argparse.ArgumentParser()
        getattr(module, "add_arguments", lambda _: None)(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                flags[f"{command} {flag}"] = [action.nargs, _shown(action.default)]
    return flags


if __name__ == "__main__":
    sections = (
        f'"{section}": {{\n' + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in entries.items())
        for section, entries in describe().items()
    )
    print("{" + "\n},\n".join(sections) + "\n}}")
