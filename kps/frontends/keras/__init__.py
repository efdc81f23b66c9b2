"""Keras's `fit`, optimizers, layers, metrics and files. Importing it puts kps's hooks in place."""

from kps.frontends.keras import feed, fit, internals, layer_state, optimizer, step
from kps.frontends.keras.tables import updates

internals.check()
for _module in (feed, fit, layer_state, optimizer, step, updates):
    _module.install()
