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
    _apart.setdefault(_held(variable), True)


def is_apart(variable: Any) -> bool:
    return bool(_apart.get(_held(variable)))


def slots_apart(optimizer: Any) -> list[Any]:
    """Keras's optimizers keep their state in lists, with an entry for each variable."""
    marks = list(map(is_apart, internals.built_for(optimizer)))
    lists = (held for held in vars(optimizer).values() if any(marks) and isinstance(held, list))
    aligned = (
        held for held in lists if len(held) == len(marks) and held is not optimizer.variables
    )
    return [slot for held in aligned for slot, mark in zip(held, marks, strict=True) if mark]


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
        self._known.setdefault(_held(variable), True)

    def __contains__(self, variable: object) -> bool:
        return bool(self._known.get(_held(variable)))


def _held(variable: Any) -> Any:
    """On TensorFlow, a tape may be given either. On other back ends the value is replaced."""
    wraps = isinstance(variable, keras.Variable) and internals.BACKEND == "tensorflow"
    return variable.value if wraps else variable
