"""The back ends, and the native ops through which TensorFlow and JAX call the engine."""
