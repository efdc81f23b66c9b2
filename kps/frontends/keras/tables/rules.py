"""Keras's optimizers, as rules that a server can follow."""

from typing import Any

import keras

from kps.engine.tables import Optimizer
from kps.errors import ConfigError
from kps.tables.calls import Rule

_KINDS = {
    keras.optimizers.SGD: (Optimizer.SGD, ()),
    keras.optimizers.Adagrad: (Optimizer.ADAGRAD, ("epsilon",)),
    keras.optimizers.Adam: (Optimizer.ADAM, ("beta_1", "beta_2", "epsilon")),
    keras.optimizers.Ftrl: (
        Optimizer.FTRL,
        (
            "learning_rate_power",
            "l1_regularization_strength",
            "l2_regularization_strength",
            "l2_shrinkage_regularization_strength",
            "beta",
        ),
    ),
}
_EVERY_ROW, _NORM = "changes every row in every step", "needs the norm over all servers"
_REFUSED = {
    "momentum": _EVERY_ROW,
    "weight_decay": _EVERY_ROW,
    "use_ema": _EVERY_ROW,
    "clipnorm": _NORM,
    "global_clipnorm": _NORM,
    "amsgrad": "is not among the servers' optimizers",
    "gradient_accumulation_steps": "is not among the servers' optimizers",
}


def rule_of(optimizer: Any, label: str, loss_scale: float | None = None) -> Rule:
    # On torch, Keras makes each as a subclass of its own.
    home = type(optimizer).__module__.partition(".")[0]
    kinds = (kind for kind in _KINDS if isinstance(optimizer, kind) and home == "keras")
    if not (kind := next(kinds, None)):
        raise _refusal(label, f"{type(optimizer).__name__} is not among the servers' optimizers")
    for option, why in _REFUSED.items():
        if getattr(optimizer, option, None):
            raise _refusal(label, f"{type(optimizer).__name__}'s {option} {why}")
    number, names = _KINDS[kind]
    first = getattr(optimizer, "initial_accumulator_value", 0)
    options = [float(getattr(optimizer, name)) for name in names]
    return Rule(number, float(loss_scale or 1), max(optimizer.clipvalue or 0, 0), first, options)


def _refusal(label: str, why: str) -> ConfigError:
    return ConfigError(
        f"The rows of {label} are updated on the servers, but {why}.\n  Give the layer a plain "
        "SGD, Adagrad, Adam or Ftrl of its own, such as ShardedEmbedding(..., "
        "optimizer=keras.optimizers.Adagrad(0.05)). That may have a clipvalue. The model's "
        "optimizer then applies to all other weights."
    )
