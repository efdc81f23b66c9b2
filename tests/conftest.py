import contextlib
import os
import sys
import tempfile

import pytest
import testbed

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Workers share cores, so torch must not spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Nor may NumPy.
# A test compiles for far longer than it computes. XLA's own passes still run, and order the calls.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
_STATE = tempfile.TemporaryDirectory(prefix="kps-state-")  # For the seeds of unfinished jobs.
os.environ["XDG_STATE_HOME"] = _STATE.name
pytest.register_assert_rewrite("harness")

from harness import tasks  # noqa: E402
from harness.heap import set_heap_aside  # noqa: E402
from harness.ledger import Ledger  # noqa: E402
from harness.pool import Pool  # noqa: E402

BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")
# What needs JAX and PyTorch runs where TensorFlow is not installed: see `make test-backends`.
collect_ignore_glob = (
    ["frameworks", "backends"]
    if BACKEND == "tensorflow"
    else ["*/test_compat*.py", "*/test_tuning.py"]
)


@pytest.fixture(scope="session")
def pool():
    """Its workers have imported Keras."""
    with contextlib.closing(Pool(warm=True)) as workers:
        yield workers


@pytest.fixture(scope="session")
def plain_pool():
    """Its workers never load a framework."""
    with contextlib.closing(Pool()) as workers:
        yield workers


@pytest.fixture
def site(request):
    with contextlib.closing(tasks.Site()) as place:
        failures = request.session.testsfailed
        yield place
        for check in place.checks if request.session.testsfailed == failures else ():
            check()


@pytest.fixture
def need():
    return tasks.need


@pytest.fixture
def hosts():
    """Makes a test bed of so many network namespaces."""
    tasks.need(testbed.available(), "root and iproute2")
    with contextlib.ExitStack() as stack:
        yield lambda count: stack.enter_context(testbed.Testbed(count))


@pytest.fixture
def s3(site):
    """The environment for a local S3 server that has a bucket named `runs`."""
    import boto3

    port = site.port()
    server = site.start([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port])
    server.says("Running on")
    url, keys = f"http://127.0.0.1:{port}", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, **{key.lower(): "dummy" for key in keys}
    )
    client.create_bucket(Bucket="runs")
    env = {"AWS_ENDPOINT_URL": url, "S3_ENDPOINT": url, "AWS_EC2_METADATA_DISABLED": "true"}
    return client, env | dict.fromkeys(keys, "dummy") | {"AWS_REGION": "us-east-1"}


@pytest.fixture
def endless(tmp_path):
    """Options under which the job trains until `endless.end()`."""

    class Options(dict):
        def end(self):
            (tmp_path / "end").touch()

    return Options(epochs=100_000, until=str(tmp_path / "end"), pause=0.02)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for start in _listed("quick.txt"):
        found = [item for item in items if item.nodeid.startswith(start)]
        assert found or config.args != ["tests"], f"quick.txt names no test with {start}"
        for item in found:
            item.add_marker("quick")
    slow = _listed("slow.txt")
    for item in (item for item in items if item.nodeid.startswith(slow)):
        item.add_marker("slow")
    if config.getoption("--over-rdma"):
        for start in (chosen := _listed("over_rdma.txt")):
            is_there = any(item.nodeid.startswith(start) for item in items)
            assert is_there or config.args != ["tests"], f"over_rdma.txt names no test with {start}"
        if config.args == ["tests"]:
            items[:] = [item for item in items if item.nodeid.startswith(chosen)]
    if BACKEND != "tensorflow":
        left_out = _listed("tensorflow_only.txt")
        # JAX compiles by default, and `test_retrace_on_one_worker` covers torch.compile.
        items[:] = [x for x in items if not x.nodeid.startswith(left_out) and "xla" not in x.name]


def _listed(name):
    lines = (tasks.ROOT / "tests" / name).read_text().splitlines()
    return tuple(f"tests/{line}" for line in lines if line and not line.startswith("#"))


def pytest_runtest_setup():
    set_heap_aside()


def pytest_runtest_teardown():
    if keras := sys.modules.get("keras"):  # Or a later test's oracle would compute in float16.
        keras.mixed_precision.set_global_policy("float32")


def pytest_sessionfinish():
    tasks.end_fork_server()


def pytest_configure(config):
    if config.getoption("--over-rdma"):
        os.environ["TEST_OVER_RDMA"] = "1"
    if path := config.getoption("--ledger"):
        config.pluginmanager.register(Ledger(path, BACKEND))


def pytest_addoption(parser):
    parser.addoption(
        "--over-rdma",
        action="store_true",
        help="Run the tests named, or those of over_rdma.txt, on libfabric's tcp provider.",
    )
    parser.addoption("--ledger", help="A file through which runs on several back ends share tests.")
    parser.addoption("--programs", type=int, default=36, help="How many random programs to run.")
    parser.addoption("--scripts", type=int, default=24, help="How many of them under the one line.")
    parser.addoption("--loops", type=int, default=30, help="How many random PyTorch loops to run.")
    parser.addoption("--faults", type=int, default=16, help="How many faults the storm has.")
