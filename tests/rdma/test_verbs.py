"""Real verbs. `make test-rdma` runs these on soft-RoCE, and they also run on a card."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from harness.hosts import REPORT
from harness.pool import Pool
from harness.tasks import KPS, over_rdma, script

import kps

pytestmark = pytest.mark.skipif(
    not any(Path("/sys/class/infiniband").glob("*")) and not os.environ.get("TEST_NEEDS_RDMA"),
    reason="There is no RDMA device.",
)
VERBS = over_rdma(KPS_TRANSPORT="tcp", FI_PROVIDER="", KPS_PEER_TIMEOUT=120)


def test_sums_are_right_and_pin_no_more_as_they_grow():
    def run():
        pinned = []
        for size in (3000, 300_001, 5_000_000, 20_000_000):
            own = np.arange(size, dtype="int32")
            assert np.array_equal(kps.push_pull(own * (kps.rank() + 1), op="sum"), own * 3)
            status = Path("/proc/self/status").read_text()
            pinned.append(int(status.partition("VmPin:")[2].split()[0]) >> 10)
        return pinned

    with contextlib.closing(Pool(**VERBS)) as pool:
        for pinned in pool.run(run, servers=1, transport="tcp", threads=1):
            print("MiB pinned:", pinned)
            assert 64 <= pinned[0] == pinned[-1]
        assert "goes through libfabric's verbs provider" in pool.logs[0]


def test_training_is_that_of_one_process():
    def train():
        import keras

        keras.utils.set_random_seed(0)
        layers = [keras.Input([64]), keras.layers.Dense(512, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
        x = np.random.default_rng(0).standard_normal((200, 64), "float32")
        model.fit(x, x[:, :1] * x[:, 1:2], batch_size=48, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()

    def on_worker():
        kps.distribute()
        return train()

    with contextlib.closing(Pool(warm=True, **VERBS)) as pool:
        results = pool.run(on_worker, transport="tcp")
        assert "goes through libfabric's verbs provider" in pool.logs[0]
    expected = train()
    for weights in results:
        for got, wanted in zip(weights, expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)


def test_job_goes_on_after_a_kill(site, tmp_path):
    cluster, command = site.cluster(worker=3), script("sum_until", tmp_path / "end", 500_000)
    tasks = site.job(cluster, command, KPS_MIN_WORKERS=2, **VERBS)
    tasks["worker 1"].says("sum over 3.")
    tasks.pop("worker 0").signal(signal.SIGKILL)
    tasks["worker 1"].says("sum over 2.")
    (tmp_path / "end").touch()
    for task in tasks.values():
        assert "sum over 1." not in task.succeeds()


def test_forks_do_no_harm_and_hide_no_death(site):
    tasks = site.job(site.cluster(worker=2), script("fork_while_summing"), KPS_THREADS=1, **VERBS)
    for task in tasks.values():
        task.says("forked")
    tasks["worker 1"].signal(signal.SIGKILL)
    tasks["worker 0"].fails("worker 1 at", "is gone")


@pytest.mark.parametrize(("megabytes", "threads"), [(0, 1), (8, 1), (66, 1), (100, 2)])
def test_low_limit_on_locked_memory_is_named(site, need, megabytes, threads):
    need(os.geteuid() == 0 and shutil.which("setpriv"), "root and setpriv")
    limited = ["prlimit", f"--memlock={megabytes << 20}", "setpriv", "--bounding-set=-ipc_lock"]
    env = VERBS | {"KPS_THREADS": threads, "KPS_PEER_TIMEOUT": 20}
    for task in site.job(site.cluster(worker=2), [*limited, *REPORT], **env).values():
        task.fails("kps.ConfigError", "ulimit -l unlimited")


def test_doctor_suggests_the_setting(site):
    command = [*KPS, "doctor", "--json", "--local"]
    output = site.task(site.cluster(worker=1, ps=1), "ps", 0, command).succeeds()
    check = next(each for each in json.loads(output)["checks"] if each["name"] == "RDMA")
    assert "verbs provider on " in check["detail"] and "KPS_TRANSPORT=rdma" in check["detail"]
