"""KPS_TRANSPORT=rdma on libfabric's tcp provider, which stands in for a card."""

import contextlib
import ctypes.util
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from harness.hosts import REPORT, drop
from harness.pool import Pool
from harness.tasks import KPS, PYTHON, over_rdma, script

import kps

APART = over_rdma(KPS_TRANSPORT="tcp")
ALL_BUT_KPS = "tcp dport != { 2222, 3333 } tcp sport != { 2222, 3333 }"  # So libfabric's own ports.
HAS_CARD = any(Path("/sys/class/infiniband").glob("*"))


@pytest.fixture(autouse=True)
def libfabric(need):
    need(ctypes.util.find_library("fabric"), "libfabric1")


@pytest.fixture
def start(hosts, site, tmp_path):
    """A worker on each host. `broken` is a host whose firewall stops libfabric from the start."""

    def start(workers, broken=None, **env):
        bed = hosts(workers)
        if broken is not None:
            drop(bed, broken, ALL_BUT_KPS)
        cluster = {"worker": [f"{bed.ip(host)}:2222" for host in bed.hosts]}
        command = script("sum_until", tmp_path / "end", 1_000_000)
        env = over_rdma(KPS_DATA_PORT=3333, KPS_PEER_TIMEOUT=3, KPS_SECRET="s", **env)
        return bed, [
            site.task(cluster, "worker", i, [*bed.on(i), *command], **env) for i in bed.hosts
        ]

    return start


def test_the_suite_uses_libfabric_only_on_request(site, plain_pool):
    def is_loaded():
        return "libfabric" in Path("/proc/self/maps").read_text()

    is_asked = bool(os.environ.get("TEST_OVER_RDMA"))
    assert plain_pool.run(is_loaded, transport="tcp") == [is_asked] * 2
    tasks = site.job(site.cluster(worker=2), REPORT, KPS_TRANSPORT="tcp")
    assert ("goes through libfabric" in tasks["worker 0"].succeeds()) == is_asked


@pytest.mark.parametrize("servers", [0, 2])
def test_the_bits_are_those_of_tcp(plain_pool, servers):
    def run():
        import hashlib

        random = np.random.default_rng(kps.rank())
        large = random.standard_normal(21_000_003, "float32")  # More than is registered.
        results = [
            *(kps.push_pull(large[:size]) for size in (1, 2048, 2049, 6200, 300_001, large.size)),
            kps.push_pull(large[:900_000].astype("float16"), op="sum"),
            kps.push_pull(large[:4_000_000] * (np.arange(4_000_000) % 40_000 < 2000)),
            kps.allgather(large[: 700_000 * (kps.rank() + 1)]),
            kps.alltoall(large[:3_000_000]),
            kps.broadcast(large, root_rank=1),
        ]
        return [hashlib.sha256(np.ascontiguousarray(each)).digest() for each in results]

    options = {"n": 3, "servers": servers, "transport": "tcp", "threads": 2}
    with contextlib.closing(Pool(**over_rdma())) as pool:
        assert pool.run(run, **options) == plain_pool.run(run, **options)
        assert "goes through libfabric's tcp provider on lo" in pool.logs[0]


def test_only_the_handshake_uses_the_data_port(start):
    bed, tasks = start(2)
    tasks[0].says("sum over 2.")
    sockets = bed.run(0, "ss -Htin sport = :3333")
    on_port = sum(map(int, re.findall(r"bytes_received:(\d+)", sockets)))
    assert 0 < on_port < 10_000 and bed.bytes_received(0) > 4_000_000


def test_forks_do_no_harm_and_hide_no_death(site):
    tasks = site.job(site.cluster(worker=2), script("fork_while_summing"), KPS_THREADS=1, **APART)
    for task in tasks.values():
        task.says("forked")
    tasks["worker 1"].signal(signal.SIGKILL)
    tasks["worker 0"].fails("worker 1 at", "is gone")


def test_loading_libfabric_leaves_the_signals_alone(site):
    code = (
        "import signal, time; from kps.engine import rdma\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A background job ignores it.
        "signal.signal(signal.SIGTERM, lambda *_: print('handled')); rdma.device()\n"
        "signal.raise_signal(signal.SIGTERM); signal.raise_signal(signal.SIGINT); time.sleep(9)"
    )
    task = site.start([*PYTHON, "-c", code], FI_PROVIDER="tcp")
    task.wait()
    assert "handled" in task.output and "KeyboardInterrupt" in task.output


@pytest.mark.parametrize("when", ["at the start", "later"])
def test_fabric_that_fails_is_named_and_tcp_does_not_take_over(start, when):
    bed, tasks = start(2, broken=1 if when == "at the start" else None)
    if when == "later":
        tasks[0].says("sum over 2.")
        drop(bed, 1, ALL_BUT_KPS)
    for task in tasks:
        how = "has been silent for 3 s" if when == "later" else "cannot reach it by RDMA"
        output = task.fails("kps.PeerLostError", how, "uses RDMA, with tcp on eth0")
        assert ("sum over" in output) == (when == "later")


def test_job_goes_on_without_a_host_whose_fabric_fails(start, tmp_path):
    bed, tasks = start(3, KPS_MIN_WORKERS=2)
    tasks[0].says("sum over 3.")
    drop(bed, 1, ALL_BUT_KPS)
    tasks.pop(1).fails("does without worker 1", "RDMA")
    tasks[0].says("sum over 2.")
    (tmp_path / "end").touch()
    for task in tasks:
        assert "sum over 1." not in task.succeeds()


@pytest.mark.parametrize(
    ("env", "mentions"),
    [
        ({"KPS_ENCRYPT": ""}, ["is not encrypted", "KPS_ENCRYPT=0"]),
        ({"KPS_ENCRYPT": 1}, ["is not encrypted", "KPS_ENCRYPT=0"]),
        ({"FI_PROVIDER": ""}, ["finds no RDMA device", "fi_info", "KPS_TRANSPORT=auto"]),
        ({"FI_PROVIDER": "^psm3"}, ["finds no RDMA device with FI_PROVIDER=^psm3"]),
        ({"FI_PROVIDER": "efa"}, ["finds no RDMA device with FI_PROVIDER=efa"]),
        ({"FI_PROVIDER": "", "FI_VERBS_IFACE": "ib9"}, ["with FI_VERBS_IFACE=ib9", "or unset"]),
        ({"LD_LIBRARY_PATH": "."}, ["needs libfabric", "apt-get install libfabric1"]),
    ],
)
def test_what_is_missing_is_named_before_the_others_are_awaited(site, tmp_path, env, mentions):
    if HAS_CARD and "FI_PROVIDER" in env:
        pytest.skip("This machine has an RDMA device.")
    (tmp_path / "libfabric.so.1").touch()
    task = site.task(site.cluster(worker=2), "worker", 0, REPORT, tmp_path, **APART | env)
    task.fails("kps.ConfigError", *mentions)


def test_tasks_that_disagree_are_named(site):
    cluster, common = site.cluster(worker=2), {"KPS_START_TIMEOUT": 3, "KPS_ENCRYPT": 0}
    first = site.task(cluster, "worker", 0, REPORT, **over_rdma(**common))
    for task in (site.task(cluster, "worker", 1, REPORT, **common), first):
        task.fails("KPS_TRANSPORT", "is off for worker 1 and on for worker 0")


def test_providers_that_differ_are_named(site):
    cluster = site.cluster(worker=2)
    tasks = [
        site.task(cluster, "worker", i, REPORT, **APART | {"FI_PROVIDER": provider})
        for i, provider in enumerate(["tcp", "sockets"])
    ]
    for task in tasks:
        task.fails("does not fit", "from sockets of libfabric", "same libfabric and FI_ variables")


def test_provider_as_an_env_file_gives_it(site):
    tasks = site.job(site.cluster(worker=2), REPORT, **APART | {"FI_PROVIDER": '"tcp" \r'})
    assert "libfabric's tcp provider on lo" in tasks["worker 0"].succeeds()


def test_one_host_says_that_it_needs_none(site):
    tasks = site.job(site.cluster(worker=2), REPORT, **over_rdma())
    assert "need no RDMA" in tasks["worker 0"].succeeds()


def test_byteps_job_that_asks_for_it(hosts, site):
    bed = hosts(3)
    common = {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 1, "DMLC_ENABLE_RDMA": "ibverbs"}
    common |= {"DMLC_PS_ROOT_URI": bed.ip(2), "DMLC_PS_ROOT_PORT": 1234}
    common |= {"KPS_ENCRYPT": 0, "FI_PROVIDER": "tcp"}
    tasks = [
        site.start([*bed.on(host), *REPORT], DMLC_ROLE=role, DMLC_WORKER_ID=host, **common)
        for host, role in enumerate(["worker", "worker", "server"])
    ]
    with_no_device = common | {"FI_PROVIDER": "absent"}
    tasks.append(site.start([*bed.on(2), *REPORT], DMLC_ROLE="scheduler", **with_no_device))
    output = "".join(task.succeeds() for task in tasks)
    assert "goes through libfabric's tcp provider on eth0" in output


def test_doctor_shows_the_provider_and_the_device(site):
    def check(**env):
        cluster = site.cluster(worker=1, ps=1)
        task = site.task(cluster, "ps", 0, [*KPS, "doctor", "--json", "--local"], **env)
        task.wait()
        return next(each for each in json.loads(task.output)["checks"] if each["name"] == "RDMA")

    assert "libfabric's tcp provider on " in check(**APART)["detail"]
    assert check(**APART | {"KPS_ENCRYPT": ""})["status"] == "FAIL"
    assert check()["status"] == ("ok" if HAS_CARD else "skip")
