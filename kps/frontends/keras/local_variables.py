"""Variables that are each worker's own, as Horovod's local variables are."""

from collections.abc import Iterable
from typing import Any

import keras

from kps.collectives.identity import ByIdentity
from kps.collectives.tensors import label_of
from kps.errors import ConfigError
from kps.frontends.keras import internals

_apart: ByIdentity[bool] = ByIdentity()


def set_apart(variable: Any) -> None:
    """From now on `fit` neither compares it between workers, nor sends it."""
    _mark(_apart, variable)


def is_apart(variable: Any) -> bool:
    return bool(_apart.get(variable))


def slots_apart(optimizer: Any) -> list[Any]:
    """Keras's optimizers keep their state in lists, with an entry named after each variable."""
    variables = internals.built_for(optimizer)
    apart = {i: label_of(v).replace("/", "_") for i, v in enumerate(variables) if is_apart(v)}
    lists = (held for held in vars(optimizer).values() if apart and isinstance(held, list))
    return [
        held[i]
        for held in lists
        for i, prefix in apart.items()
        if len(held) == len(variables) and getattr(held[i], "name", "").startswith(prefix)
    ]


def refuse(variables: Iterable[Any], feature: str) -> None:
    for apart in filter(is_apart, variables):
        raise ConfigError(
            f"{label_of(apart)} is a local variable, which {feature} would lose: it keeps one "
            "worker's state for all. Have each worker save and load its own weights."
        )


class Unaveraged:
    """The `local` of `kps.collectives.gradients.Options`.

    Args:
        divides: Whether their gradients are divided by the number of workers.
    """

    def __init__(self, divides: bool) -> None:
        self.divides = divides
        self._known: ByIdentity[bool] = ByIdentity()

    def add(self, variable: Any) -> None:
        set_apart(variable)
        _mark(self._known, variable)

    def __contains__(self, variable: object) -> bool:
        return bool(self._known.get(variable))


def _mark(marks: ByIdentity[bool], variable: Any) -> None:
    marks.setdefault(variable, True)
    if isinstance(variable, keras.Variable) and internals.BACKEND == "tensorflow":
        marks.setdefault(variable.value, True)  # A tape may be given either.
