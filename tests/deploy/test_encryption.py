"""KPS_ENCRYPT. The engine's own tests have somebody in the middle who alters the traffic."""

import numpy as np
import pytest
from harness.hosts import REPORT
from harness.tasks import script

import kps

ON = {"KPS_SECRET": "correct-horse-battery-staple", "KPS_ENCRYPT": 1}


def test_frames_are_in_the_clear_only_on_request(hosts, site, tmp_path):
    bed = hosts(2)
    site.start([*bed.on(0), *script("sniff", tmp_path / "packets")]).says("listening")
    cluster = {"worker": [f"{bed.ip(host)}:2222" for host in bed.hosts]}
    for env in ({"KPS_SECRET": ON["KPS_SECRET"]}, {"KPS_ENCRYPT": 0}):
        tasks = [site.task(cluster, "worker", i, [*bed.on(i), *REPORT], **env) for i in bed.hosts]
        output = "".join(task.succeeds() for task in tasks)
        packets, is_plain = (tmp_path / "packets").read_bytes(), "KPS_ENCRYPT" in env
        assert (b"KPS\0\1" in packets) == ("is encrypted" not in output) == is_plain
        assert b"incarnation" not in packets


@pytest.mark.parametrize("encrypt", ["", "1"])
def test_one_machine_pays_for_encryption_only_on_request(site, encrypt):
    tasks = site.job(site.cluster(worker=2), REPORT, KPS_TRANSPORT="tcp", KPS_ENCRYPT=encrypt)
    assert ("is encrypted" in tasks["worker 0"].succeeds()) == bool(encrypt)


def test_sums_beside_a_framework_and_through_new_keys(pool):
    def run():
        import keras  # noqa: F401 - TensorFlow brings a TLS library of its own.

        own = np.arange(20_000_000, dtype="int64") * (kps.rank() + 1)
        for _ in range(4):
            np.testing.assert_array_equal(kps.push_pull(own, op="sum"), own // (kps.rank() + 1) * 3)
        return kps.stats()["bytes_sent"]

    sent = pool.run(run, transport="tcp", secret="s", encrypt=True, threads=2)
    assert min(sent) > 4 * 2 * (16 << 10 << 12)  # Each of 4 connections needed a third key.


@pytest.mark.parametrize("states", [("on", "off"), ("off", "on")])
def test_tasks_that_disagree_are_named(site, states):
    cluster, secret = site.cluster(worker=2), {"KPS_SECRET": "s", "KPS_START_TIMEOUT": 3}
    tasks = [
        site.task(cluster, "worker", i, REPORT, KPS_ENCRYPT=state, **secret)
        for i, state in enumerate(states)
    ]
    for task in tasks:
        task.fails(
            "worker 1", f"KPS_ENCRYPT is {states[1]} for worker 1 and {states[0]} for worker 0"
        )


def test_newcomer_that_disagrees_is_named(site):
    cluster, elastic = site.cluster(worker=3), ON | {"KPS_MIN_WORKERS": 2, "KPS_TRANSPORT": "tcp"}
    tasks = site.job(cluster, script("exchange_for_ever"), **elastic)
    tasks["worker 2"].says("running")
    tasks["worker 2"].signal(9)
    tasks["worker 2"].wait()
    newcomer = site.task(cluster, "worker", 2, REPORT, **elastic | {"KPS_ENCRYPT": 0})
    newcomer.fails("KPS_ENCRYPT is off for worker 2 and on for worker 0")
