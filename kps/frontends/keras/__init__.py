"""Keras's `fit`, optimizers, layers, metrics and files. Importing it puts kps's hooks in place."""

from kps.frontends import fit_patch  # noqa: F401
from kps.frontends.keras import fit, internals, layer_state, optimizer, step  # noqa: F401
from kps.frontends.keras.tables import updates

internals.check()
for _module in (layer_state, optimizer, step, updates):
    _module.install()
