"""`shard_state=True` for Keras's optimizers."""
