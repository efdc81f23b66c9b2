import contextlib

import pytest
from harness.pool import Pool


@pytest.fixture(scope="session")
def pool():
    """Its workers have not imported Keras, as those of a plain PyTorch or JAX script have not."""
    with contextlib.closing(Pool()) as workers:
        yield workers
