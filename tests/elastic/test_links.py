"""Half-broken networks: every task lives and answers, but some data does not get through."""

import signal
import subprocess

import pytest
from harness.elastic import NUMPY, Job
from harness.hosts import drop
from harness.tasks import script

FAULTS = {"data port": "tcp dport 3333", "large packets": "meta length > 1000"}


@pytest.fixture
def start(hosts, site, tmp_path):
    """A task on each host. `broken` is a host and a rule for its firewall, from the start."""

    def start(workers, servers=0, broken=None, **env):
        bed = hosts(workers + servers)
        addresses = [f"{bed.ip(host)}:2222" for host in bed.hosts]
        cluster = {"worker": addresses[:workers], "ps": addresses[workers:]}
        names = [(kind, index) for kind in cluster for index in range(len(cluster[kind]))]
        for host in bed.hosts:  # Or the firewall would see several packets as one.
            bed.run(host, "ip link set eth0 gso_max_segs 1")
        if broken:
            drop(bed, *broken)

        def task(host):
            command = [*bed.on(host), *script("sum_until", tmp_path / "end", 100_000)]
            settings = {"KPS_DATA_PORT": 3333, "KPS_PEER_TIMEOUT": 4, "KPS_SECRET": "s"} | env
            return site.task(cluster, *names[host], command, **settings)

        return bed, [task(host) for host in bed.hosts]

    return start


def block(bed, host, fault):
    drop(bed, host, FAULTS[fault])
    if fault == "data port":  # Also the connections that it has dialled.
        bed.run(host, "nft add rule inet test input tcp sport 3333 drop")


@pytest.mark.parametrize(
    ("fault", "host", "name"),
    [
        ("data port", 0, "worker 0"),
        ("data port", 3, "ps 0"),
        ("large packets", 0, "worker 0"),
        ("large packets", 2, "worker 2"),
    ],
)
def test_job_goes_on_without_the_one_host(start, tmp_path, fault, host, name):
    bed, tasks = start(3, 1, KPS_MIN_WORKERS=2)
    tasks[1].says("sum over 3.")
    block(bed, host, fault)
    link = f"The data link between {name} at {bed.ip(host)}:2222 and "
    tasks.pop(host).fails(link, f"does without {name}", "MTU")
    tasks[0].says(link)
    (tmp_path / "end").touch()
    for task in tasks:
        assert "sum over 1." not in task.succeeds()


@pytest.mark.parametrize("encrypt", [0, 1])
def test_link_between_survivors_is_kept(start, tmp_path, encrypt):
    def links():
        ends = f"src {bed.ip(2)}:3333 dst {bed.ip(3)}"
        listed = subprocess.check_output([*bed.on(2), "ss", "-Htn", *ends.split()], text=True)
        return {line.split()[-1] for line in listed.splitlines()}

    bed, tasks = start(5, KPS_MIN_WORKERS=2, KPS_ENCRYPT=encrypt, KPS_THREADS=1)
    tasks[2].says("sum over 5.")
    before = links()
    tasks.pop(0).signal(signal.SIGKILL)
    tasks[1].says("sum over 4.")
    assert links() == before and len(before) == 1
    (tmp_path / "end").touch()
    for task in tasks:
        task.succeeds()


def test_dismissed_worker_rejoins_only_once_its_link_works(hosts, site, tmp_path):
    bed, end = hosts(3), tmp_path / "end"
    options = {"epochs": 100_000, "until": str(end), "pause": 0.02, "width": 8000}
    env = {"KPS_DATA_PORT": 3333, "KPS_PEER_TIMEOUT": 4}
    job = Job(site, 3, 2, options=options, on=(bed, [0, 1, 2]), **env, **NUMPY)
    job.wait_for("worker 0", "epoch")
    block(bed, 1, "data port")
    job["worker 1"].fails("does without worker 1")
    job.start("worker 1").fails("does without worker 1")
    job.wait_for("worker 0", "epoch", size=2)
    bed.run(1, "nft flush ruleset")
    job.start("worker 1")
    job.wait_for("worker 1", "epoch", size=3)
    end.touch()
    job.ends_alike()


def test_one_link_between_two_younger_workers_costs_one_of_them(start, tmp_path):
    bed, tasks = start(5, KPS_MIN_WORKERS=2)
    tasks[0].says("sum over 5.")
    drop(bed, 3, f"ip saddr {bed.ip(4)}")
    tasks.pop().fails(f"between worker 4 at {bed.ip(4)}:2222 and worker 3 at")
    tasks[0].says("sum over 4.")
    (tmp_path / "end").touch()
    assert all("sum over 3." not in task.succeeds() for task in tasks)


def test_port_that_refuses_from_the_start(start, tmp_path):
    _, tasks = start(
        3, broken=(0, "tcp dport 3333 reject with tcp reset ; tcp dport 3333"), KPS_MIN_WORKERS=2
    )
    tasks.pop(0).fails("does without worker 0")
    tasks[0].says("sum over 2.")
    (tmp_path / "end").touch()
    for task in tasks:
        task.succeeds()


@pytest.mark.parametrize("fault", FAULTS)
def test_fixed_job_names_both_ends(start, fault):
    bed, tasks = start(2)
    tasks[0].says("sum over 2.")
    block(bed, 1, fault)
    for task in tasks:
        last = task.fails("has been silent for 4 s", "drops large packets").rpartition("Error:")[2]
        assert "worker 0" in last and "worker 1" in last
