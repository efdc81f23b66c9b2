"""Random PyTorch loops on several workers, against one process."""

from unittest import mock

import numpy as np
import pytest
from harness.torch_loops import Loop

import kps
from kps.collectives import buckets

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("loops")))


def refusal(pool, loop):
    """Checks the result, or returns the error with which the job has stopped."""

    def train():
        try:
            with mock.patch.object(buckets, "_LEAST_BYTES", loop.bucket_bytes):
                result = loop.train([kps.rank()])
            kps.shutdown()
        except (kps.ConfigError, kps.MismatchError) as error:
            return str(error)
        return result

    first, *others = pool.run(train, loop.workers, stall_timeout=60)
    if isinstance(first, str):
        return first
    np.testing.assert_allclose(first, loop.train(range(loop.workers)), rtol=0, atol=1e-9)
    assert all(each.tobytes() == first.tobytes() for each in others)
    return None


def test_random_loop(pool, seed):
    print(loop := Loop.random(seed))
    error = refusal(pool, loop)
    print("Refused:" if error else "Right", error or "")
    assert loop.may_be_refused or not error


RIGHT = [
    {"checkpoint": "reentrant", "branches": True, "shared": True, "clip": "norm"},
    {"optimizers": 3, "branches": True, "clip": "norm"},
    {"gradients": "assigned", "clip": "data"},
    {"gradients": "added", "passes": 2},
    {"extra": "data", "clip": "norm"},
    {"gradients": "masters", "scaler": True, "clip": "norm"},
    {"gradients": "masters_data", "scaler": True, "zero": "keep", "seed": 1},
    {"passes": 3, "uneven": True},
    {"uneven": True, "clip": "norm", "workers": 3},
    {"passes": 3, "uneven": True, "synchronize": True, "clip": "norm"},
    {"passes": 2, "no_sync": "all", "clip": "norm"},
    {"table": "small", "uneven": True},
    {"table": "large", "passes": 2},
    {"norm": "torch", "seed": 1, "optimizers": 2},
    {"norm": "horovod", "seed": 1, "compile": "model"},
    {"compile": "step", "clip": "norm"},
    {"compile": "optimizer", "wrapper": "forward"},
    {"wrapper": "parallel", "uneven": True, "branches": True},
    {"looks": "loss", "passes": 2},
    {"shard_state": True, "looks": "first", "passes": 3, "norm": "torch", "seed": 1},
    {"shard_state": True, "optimizers": 3, "branches": True, "no_sync": "all", "clip": "norm"},
]
REFUSED = [
    ({"fault": "rate"}, "a learning rate that follows"),
    ({"fault": "rate", "shard_state": True}, "a learning rate that follows"),
    ({"fault": "max_norm", "table": "small"}, "max_norm"),
    ({"fault": "unwrapped", "optimizers": 2}, "not wrapped"),
    ({"passes": 3, "uneven": True, "clip": "norm"}, "optimizer.synchronize()"),
    ({"fault": "unwrapped", "gradients": "masters"}, "not wrapped"),
    ({"gradients": "masters", "looks": "first", "clip": "divide"}, "optimizer.synchronize()"),
    ({"no_sync": "all", "branches": True, "extra": "add"}, "optimizer.synchronize()"),
    ({"gradients": "assigned", "branches": True, "clip": "norm"}, "optimizer.synchronize()"),
]


@pytest.mark.parametrize("ingredients", RIGHT, ids=lambda given: " ".join(map(str, given.items())))
def test_gives_the_result_of_one_process(pool, ingredients):
    assert refusal(pool, Loop(**ingredients)) is None


@pytest.mark.parametrize(("ingredients", "cause"), REFUSED)
def test_stops_and_names_the_cause(pool, ingredients, cause):
    assert cause in refusal(pool, Loop(**ingredients))
