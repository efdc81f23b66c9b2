"""The timeline, `kps bench`, and what crosses the network."""

import itertools
import json
import re
from pathlib import Path

import pytest
from harness.tasks import KPS, script

EXCHANGES = script("traced_exchanges")


@pytest.mark.parametrize("threads", [1, 2])
def test_timeline_holds_all_tasks(site, tmp_path, threads):
    path = tmp_path / "trace.json"
    command = [*KPS, "run", "-n", 3, "--servers", 1, *EXCHANGES]
    site.start(command, KPS_TIMELINE=path, KPS_THREADS=threads).succeeds()
    events = json.loads(path.read_text())
    tasks = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    spans = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"]))
    assert {span["name"] for span in spans} == {'a "big" one'}
    of_worker = ["waits for other workers", *["exchanges", "sums"] * threads]
    expected = [(f"worker {i}", what) for i in range(3) for what in of_worker]
    expected += [("ps 0", "sums")] * threads
    assert sorted((tasks[span["pid"]], span["cat"]) for span in spans) == sorted(expected * 3)
    for first, second in itertools.pairwise(spans):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"]


def test_timeline_that_cannot_be_written(site, tmp_path):
    path = tmp_path / "absent" / "trace.json"
    for task in site.job(site.cluster(worker=2), EXCHANGES, KPS_TIMELINE=path).values():
        task.fails(f"kps.ConfigError: KPS_TIMELINE names {path}")


def test_kps_bench(site):
    tasks = site.job(site.cluster(worker=4, ps=1), [*KPS, "bench"], KPS_TRANSPORT="tcp")
    output = "".join(task.succeeds() for task in tasks.values())
    assert len(re.findall(r"^ +\d+ [KM]iB +[\d.]+ +[\d.]+$", output, re.MULTILINE)) >= 3
    assert "1.11 times with 2, 1.22 times with 3, 1.33 times with 4" in output
    site.start([*KPS, "bench"]).fails("several workers")


def test_a_host_sends_each_byte_once_and_uses_no_dev_shm(hosts, site):
    bed = hosts(2)
    exchange = script("large_sum")
    tiny_shm = ["sh", "-c", 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"', "-"]
    cluster = {"worker": [f"{bed.ip(i // 2)}:{2222 + i}" for i in range(4)]}
    for task in [
        site.task(cluster, "worker", i, [*bed.on(i // 2), *tiny_shm, *exchange]) for i in range(4)
    ]:
        task.succeeds()
    assert all(1e8 < bed.bytes_sent(host) < 1.06e8 for host in bed.hosts)


@pytest.mark.parametrize(
    ("route", "used"), [("bbr", "cubic"), ("lock bbr", "bbr"), ("reno", "reno")]
)
def test_congestion_control_between_near_hosts(hosts, site, route, used):
    if "bbr" not in Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text():
        pytest.skip("This kernel has no bbr.")
    bed = hosts(2)
    bed.use_congestion_control(route)
    cluster = {"worker": [f"{bed.ip(host)}:2222" for host in bed.hosts]}
    loop = script("exchange_for_ever")
    for task in [
        site.task(cluster, "worker", i, [*bed.on(i), *loop], KPS_DATA_PORT=3333) for i in bed.hosts
    ]:
        task.says("running")
    for host in bed.hosts:
        sockets = bed.run(host, "ss -Hti state established ( sport 3333 or dport 3333 )")
        assert set(re.findall(r"\s(bbr|cubic|reno)\s", sockets)) == {used}
