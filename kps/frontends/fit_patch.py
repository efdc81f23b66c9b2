"""The one patch of Keras's `Model.fit` and `Model.evaluate`. Importing it puts that in place.

In `model.fit(callbacks=[kps.callbacks...])`, Python looks the method up before it loads kps's
callbacks. So `kps.init()` makes this patch, which loads nothing more of kps.
"""

import functools
import sys
from typing import Any

import keras

from kps.frontends import hooks


def _enter(name: str, plain: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    # Until that is loaded, the script has neither a kps callback nor a distributed optimizer.
    if front_end := sys.modules.get("kps.frontends.keras.fit"):
        return getattr(front_end, name)(plain, model, *args, **kwargs)
    return plain(model, *args, **kwargs)


for _name in ("fit", "evaluate"):
    hooks.patch(keras.Model, _name, functools.partial(_enter, _name))
