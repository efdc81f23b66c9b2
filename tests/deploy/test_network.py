"""Starting on several hosts, and what is said when that fails."""

import os
import socket
import subprocess

import pytest
from harness.hosts import REPORT, drop, named
from harness.tasks import script, until


def listening(bed, host):
    return {line.split()[3].rpartition(":")[0] for line in bed.run(host, "ss -Hltn").splitlines()}


def test_a_task_listens_only_on_the_address_that_its_peers_use(hosts, site):
    bed = hosts(2)
    bed.run(0, "ip link add other0 up type veth peer name other1")
    bed.run(0, "ip address add 10.78.0.1/24 dev other0")
    cluster = {"worker": [f"{bed.ip(0)}:2222", f"{bed.ip(1)}:2222"]}
    first = site.task(cluster, "worker", 0, [*bed.on(0), *REPORT])
    until(lambda: len(bed.run(0, "ss -Hltn").splitlines()) == 2, "both ports")
    assert listening(bed, 0) == {bed.ip(0)}
    second = site.task(cluster, "worker", 1, [*bed.on(1), *REPORT])
    assert (first.succeeds() + second.succeeds()).count("Data between hosts is encrypted") == 1


def test_an_unlisted_task_uses_the_interface_that_leads_to_the_coordinator(hosts, site):
    bed = hosts(3)
    for (
        host
    ) in bed.hosts:  # The same address on all, as Docker's bridge has, with the default route.
        bed.run(host, "ip link add other0 up type veth peer name other1")
        bed.run(host, "ip link set other1 up")
        bed.run(host, "ip address add 10.78.0.1/24 dev other0")
        bed.run(host, "ip route add default dev other0")
    env = {"OMPI_COMM_WORLD_SIZE": 3, "KPS_COORDINATOR": f"{bed.ip(0)}:2222"}
    for task in [
        site.start([*bed.on(i), *REPORT], OMPI_COMM_WORLD_RANK=i, **env) for i in range(3)
    ]:
        task.succeeds()


def test_own_name_that_resolves_to_loopback(hosts, site, tmp_path):
    bed = hosts(2)
    cluster = {"worker": ["node-0:2222", "node-0:2223", "node-1:2222"], "ps": ["node-1:2223"]}
    tasks = []
    for host, kind, index in ((0, "worker", 0), (0, "worker", 1), (1, "worker", 2), (1, "ps", 0)):
        names = {f"node-{i}": "127.0.1.1" if i == host else bed.ip(i) for i in bed.hosts}
        tasks.append(site.task(cluster, kind, index, [*named(bed, host, tmp_path, names), *REPORT]))
    assert "RANK 1/3 LOCAL 1/2" in "".join(task.succeeds() for task in tasks)


def test_ipv6(hosts, site):
    bed = hosts(3)
    for host in bed.hosts:
        bed.run(host, f"ip address add fd77::{host + 1}/64 dev eth0 nodad")
    cluster = {"worker": ["[fd77::1]:2222", "[fd77::2]:2222"], "ps": ["[fd77::3]:2222"]}
    roles = [("worker", 0), ("worker", 1), ("ps", 0)]
    for task in [
        site.task(cluster, *role, [*bed.on(i), *REPORT], KPS_SECRET="s")
        for i, role in enumerate(roles)
    ]:
        assert "KPS_SECRET" not in task.succeeds()


def test_each_missing_task_is_named_with_its_reason(hosts, site, tmp_path):
    bed = hosts(3)
    drop(bed, 2, "tcp dport 2222")
    here = f"{bed.ip(1)}"
    workers = [f"{bed.ip(0)}:2222", "absent.invalid:2222", f"{bed.ip(2)}:2222"]
    cluster = {"worker": workers + [f"{here}:{port}" for port in range(2223, 2229)]}
    old = script("old_version")
    web = script("web_server", here)
    site.start([*bed.on(1), *web])
    on_1 = named(bed, 1, tmp_path, {})
    refused = [
        site.task(cluster, "worker", 5, [*on_1, *old]),
        site.task(cluster | {"ps": [f"{here}:1"]}, "worker", 6, [*on_1, *REPORT]),
    ]
    outsider = site.task(
        cluster, "worker", 7, [*on_1, *REPORT], KPS_SECRET="other", KPS_START_TIMEOUT=12
    )
    joined = site.task(cluster, "worker", 8, [*on_1, *REPORT])
    first = site.task(
        cluster, "worker", 0, [*named(bed, 0, tmp_path, {}), *REPORT], KPS_START_TIMEOUT=6
    )
    reasons = [
        "no such host name",
        "no answer",
        "connection refused",
        "something that is not kps",
        "it runs kps 0.0.9",
        "it was given another cluster description",
        "it is running but has not joined, so it may have another KPS_SECRET",
    ]
    lines = [
        f"Missing: worker {i} at {cluster['worker'][i]} ({why}" for i, why in enumerate(reasons, 1)
    ]
    first.fails("kps.DeadlineError", "2 of 9 tasks joined", *lines)
    joined.fails("kps.DeadlineError", *lines[:6])
    for task, why in zip(refused, reasons[4:6], strict=True):
        task.fails("kps.ConfigError", why)
    outsider.fails("Missing: worker 0")


@pytest.mark.parametrize("twin", [0, 1])
def test_two_tasks_with_one_index(hosts, site, twin):
    bed = hosts(3)
    cluster = {"worker": [f"{bed.ip(host)}:2222" for host in bed.hosts]}
    indices = [0, 1, twin]
    tasks = [
        site.task(cluster, "worker", indices[i], [*bed.on(i), *REPORT], KPS_START_TIMEOUT=6)
        for i in range(3)
    ]
    tasks[0].fails("Missing: worker 2", f"another address claimed to be worker {twin}")
    assert sum("two tasks have one index" in task.fails() for task in tasks) == 1


def test_a_restarted_task_takes_its_own_place(site):
    cluster = site.cluster(worker=3)
    first = site.task(cluster, "worker", 0, REPORT, KPS_JOB_ID="a")
    dies = script("die_while_joining")
    assert site.task(cluster, "worker", 1, dies, KPS_JOB_ID="a").wait() == 9
    for task in [site.task(cluster, "worker", i, REPORT, KPS_JOB_ID="a") for i in (1, 2)] + [first]:
        task.succeeds()


def test_blocked_data_port(hosts, site):
    bed = hosts(2)
    drop(bed, 0, "tcp dport 3000-3001")
    cluster = {"worker": [f"{bed.ip(host)}:2222" for host in bed.hosts]}
    env = {"KPS_PEER_TIMEOUT": 3, "KPS_DATA_PORT": 3000}
    tasks = [site.task(cluster, "worker", i, [*bed.on(i), *REPORT], **env) for i in bed.hosts]
    for task in tasks:
        task.fails("joined the job, but", "data port 3000", "firewall")


def test_tasks_of_a_host_count_up_from_the_data_port(hosts, site):
    bed = hosts(2)
    drop(bed, 0, "tcp flags syn / syn,ack tcp dport != { 2222, 3000, 3001 }")
    cluster = {"worker": [f"{bed.ip(0)}:2222", f"{bed.ip(0)}:2223", f"{bed.ip(1)}:2222"]}
    commands = [[*bed.on(host), *REPORT] for host in (0, 0, 1)]
    for task in [
        site.task(cluster, "worker", i, commands[i], KPS_DATA_PORT=3000) for i in range(3)
    ]:
        task.succeeds()


def test_a_taken_port_names_its_holder(site):
    cluster = site.cluster(worker=2)
    with socket.create_server(("127.0.0.1", int(cluster["worker"][0].split(":")[1]))):
        site.task(cluster, "worker", 0, REPORT).fails(f"held by process {os.getpid()} (")


def test_the_secret_is_never_sent(hosts, site, tmp_path):
    bed, secret = hosts(2), "correct-horse-battery-staple"
    sniff = script("sniff", tmp_path / "packets")
    site.start([*bed.on(0), *sniff]).says("listening")
    cluster = {"worker": [f"{bed.ip(host)}:2222" for host in bed.hosts]}
    for task in [
        site.task(cluster, "worker", i, [*bed.on(i), *REPORT], KPS_SECRET=secret) for i in bed.hosts
    ]:
        task.succeeds()
    packets = (tmp_path / "packets").read_bytes()
    assert b"CURVE" in packets and b"\x17\x03\x03" in packets
    assert secret.encode() not in packets and b"incarnation" not in packets


@pytest.mark.parametrize("secret", ["", "secret"])
def test_strangers_at_both_ports_do_no_harm(site, secret):
    cluster, data_port = site.cluster(worker=2), site.port()
    control_port = int(cluster["worker"][0].split(":")[1])
    first = site.task(cluster, "worker", 0, REPORT, KPS_SECRET=secret, KPS_DATA_PORT=data_port)
    until(lambda: socket.socket().connect_ex(("127.0.0.1", data_port)) == 0, "the data port")
    zeromq = b"\xff" + bytes(8) + b"\x7f\x03\x01NULL".ljust(55, b"\0")
    greetings = [
        b"GET / HTTP/1.1\r\n\r\n" * 9,
        os.urandom(100_000),
        zeromq + b"\x06" + b"\x7f" * 8,
        b"",
    ]
    strangers = []
    for port in (control_port, data_port):
        for greeting in greetings * 25:
            strangers.append(socket.create_connection(("127.0.0.1", port), 10))
            strangers[-1].send(greeting[:20_000])
    subprocess.run(script("send_junk", cluster["worker"][0]), check=True, timeout=60)
    other_job = {"worker": [cluster["worker"][0], f"127.0.0.1:{site.port()}"]}
    site.task(other_job, "worker", 1, REPORT, KPS_START_TIMEOUT=2).fails()
    with open(f"/proc/{first.pid}/status") as status:
        assert int(status.read().split("VmHWM:")[1].split()[0]) < 80_000
    site.task(cluster, "worker", 1, REPORT, KPS_SECRET=secret).succeeds()
    first.succeeds()
    for stranger in strangers:
        stranger.close()


def test_no_port_is_open_once_the_job_runs(hosts, site):
    bed = hosts(1)
    stays = script("stay")
    for task in site.job(
        {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}, [*bed.on(0), *stays]
    ).values():
        task.says("running")
    assert bed.run(0, "ss -Hlt") == ""
    # The one Unix socket of each task, which takes only its own user.
    assert [line.split()[4:6] for line in bed.run(0, "ss -Hlx").splitlines()] == [
        ["@kps", "status"]
    ] * 2
