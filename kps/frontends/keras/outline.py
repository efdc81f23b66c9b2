"""Names a model's variables in a way that does not depend on what else the process has built.

Keras loads a weights file by position, and so does a table. A checkpoint therefore keeps an outline
of its model, and is loaded only into a model that has the same variables in the same order.
"""

import re
from collections import Counter
from typing import Any

import keras

from kps.frontends.keras import internals

Outline = dict[str, Any]


def outline_of(model: Any) -> Outline:
    """Returns each variable's name, shape and whether it trains, and the order of named inputs."""
    layers = internals.layers_of(model)
    counters, attributes = _counters_in(layers), _attributes_of(layers)
    paths: dict[int, list[str]] = {id(weight): [] for weight in model.weights}
    for layer in layers[1:]:  # A layer comes before those inside it.
        name = counters.sub(r"\1", layer.name)
        if _class_pattern(type(layer)).fullmatch(name):
            name = attributes.get(id(layer), name)
        for weight in layer.weights:
            paths.get(id(weight), []).append(name)
    trainable = set(map(id, model.trainable_weights))
    inputs = (layer.name for layer in layers if isinstance(layer, keras.layers.InputLayer))
    return {
        "variables": [
            ["/".join([*paths[id(w)], counters.sub(r"\1", w.name)]), [*w.shape], id(w) in trainable]
            for w in model.weights
        ],
        "inputs": [counters.sub(r"\1", name) for name in inputs],
    }


def check_same(saved: Outline, own: Outline) -> None:
    """Raises a ValueError that names the first difference."""
    theirs, ours = ([name for name, _, _ in each["variables"]] for each in (saved, own))
    if removed := _surplus(saved, own):
        raise ValueError(f"it has the variable {removed}, which this model lacks")
    if added := _surplus(own, saved):
        raise ValueError(f"it lacks the variable {added}")
    _check_order("variable", theirs, ours)
    # Layers that have no names may still be told apart by the inputs that they read.
    if Counter(saved["inputs"]) == Counter(own["inputs"]):
        _check_order("input", saved["inputs"], own["inputs"])
    for i, (name, shape, trained) in enumerate(saved["variables"]):
        (_, own_shape, trains), where = own["variables"][i], f"in model.weights[{i}]"
        if shape != own_shape:
            raise ValueError(f"{name} has the shape {(*shape,)}, but {(*own_shape,)} {where}")
        if trained != trains:
            change = "trained, and is now frozen" if trained else "frozen, and is now trainable"
            raise ValueError(f"{name} {where} was {change}")


def _surplus(one: Outline, other: Outline) -> str:
    """Describes a variable that only `one` has. Its shape tells layers of one class apart."""
    names, others = (Counter(name for name, _, _ in each["variables"]) for each in (one, other))
    shaped, theirs = (Counter((v[0], (*v[1],)) for v in each["variables"]) for each in (one, other))
    found = (f"{name} {shape}" for name, shape in shaped - theirs if names[name] > others[name])
    return next(found, "")


def _check_order(kind: str, theirs: list[str], ours: list[str]) -> None:
    for then, now in zip(theirs, ours, strict=True):
        if then != now:
            raise ValueError(
                f"its layers are in another order, with the {kind} {then} where this model has "
                f"{now}. Build them in the order that they had"
            )


def _class_pattern(*kinds: type) -> re.Pattern[str]:
    """Matches the names that Keras makes from these classes and their bases, such as `conv2d`."""
    names = {re.sub(r"[\W_]", "", base.__name__.lower()) for k in kinds for base in k.__mro__}
    return re.compile("|".join("_?".join(name) for name in sorted(names)))


def _counters_in(layers: list[Any]) -> re.Pattern[str]:
    """Matches Keras's numbering, as in `dense_3`, also within a name such as `forward_lstm_3`."""
    names = _class_pattern(*{type(layer) for layer in layers}).pattern
    return re.compile(rf"({names}|variable)_\d+")


def _attributes_of(layers: list[Any]) -> dict[int, str]:
    """Returns the attribute or key under which a class of the script's own holds each layer."""
    found: dict[int, str] = {}
    for parent in layers:
        if type(parent).__module__.startswith("keras."):
            continue
        for attribute, held in vars(parent).items():
            items = held.items() if isinstance(held, dict) else [("", held)]
            for key, item in items:
                if isinstance(item, keras.Layer) and isinstance(key, str):
                    found.setdefault(id(item), f"{attribute}[{key}]" if key else attribute)
    return found
