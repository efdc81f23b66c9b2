"""Keeps a weak list of the process's Keras layers. `import kps` has this follow Keras's import.

Nothing in Keras leads from a variable to its layer, or from a model to the layers that prepared its
data. Both may hold state that must be equal on all workers.
"""

import weakref
from typing import Any

import keras

from kps.frontends import hooks

by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _note(plain: Any, *args: Any, **kwargs: Any) -> Any:
    layer = plain(*args, **kwargs)
    by_id[id(layer)] = layer
    return layer


hooks.patch(keras.layers.Layer, "__new__", _note)
