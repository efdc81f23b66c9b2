"""Imported with Keras under `kps.distribute(shard_state=True)`, before any optimizer is made."""

from kps.frontends.keras.sharded import default

default.install()
