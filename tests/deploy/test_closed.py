"""Only a job's own tasks get in, with no setting at all."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from harness.hosts import REPORT, named
from harness.tasks import KPS, need, script, until

import kps
from kps.config import Settings

QUICK = {"KPS_START_TIMEOUT": 3}
ADD_THE_LINE = ("no secret in common", "export KPS_SECRET=")
SCRAPE = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"


@pytest.fixture
def home(tmp_path):
    """The variables of a host that shares no file with the others."""

    def make(host):
        (tmp_path / f"home-{host}").mkdir(exist_ok=True)
        return {"HOME": tmp_path / f"home-{host}"}

    return make


@pytest.fixture
def nobody():
    """The words that run a command as another user, who may read this checkout."""
    need(os.geteuid() == 0 and shutil.which("setpriv"), "root and setpriv")
    rights = [f"--{kind}-caps=+dac_override" for kind in ("inh", "ambient")]
    return ["setpriv", "--reuid=65534", *rights, "env", "PYTHONDONTWRITEBYTECODE=1"]


def workers_on(bed, count=2):
    return {"worker": [f"{bed.ip(host)}:2222" for host in range(count)]}


def ranked(bed, rank, size=2):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": bed.ip(0), "MASTER_PORT": 29500}


def test_tf_config_alone_encrypts_and_keeps_an_unlisted_host_out(hosts, site, home, tmp_path):
    bed = hosts(3)
    cluster, packets = workers_on(bed), tmp_path / "packets"
    site.start([*bed.on(0), *script("sniff", packets)]).says("listening")
    first = site.task(cluster, "worker", 0, [*bed.on(0), *REPORT], **home(0))
    until(lambda: ":2222" in bed.run(0, "ss -Hltn"), "the control port")
    copy = site.task(cluster, "worker", 1, [*bed.on(2), *REPORT], **home(2), **QUICK)
    status = site.start([*bed.on(2), *KPS, "status", cluster["worker"][0]], **home(2))
    assert "waits for" not in status.fails("answers only its own user")
    assert "RANK" not in copy.fails("worker 0 gets no answer at that address")

    second = site.task(cluster, "worker", 1, [*bed.on(1), *REPORT], **home(1))
    assert "RANK 1/2" in second.succeeds() and "is encrypted" in first.succeeds()
    seen = packets.read_bytes()
    assert len(seen) > 50_000 and b"\x17\x03\x03" in seen
    assert not any(text in seen for text in (b"KPS\0\1", b"\1" * 64, b"incarnation"))
    assert not list(tmp_path.glob("home-*/*"))


@pytest.mark.parametrize("lost", [0, 1])
def test_unlisted_host_cannot_take_the_place_of_a_lost_task(hosts, site, home, tmp_path, lost):
    bed = hosts(4)
    cluster, command = workers_on(bed, 3), script("sum_until", tmp_path / "end", 10)

    def start(index, host, **env):
        words = [*bed.on(host), *command]
        return site.task(cluster, "worker", index, words, KPS_MIN_WORKERS=2, **home(host), **env)

    tasks = [start(index, index) for index in range(3)]
    tasks[2].says("sum over 3.")
    tasks[lost].signal(signal.SIGKILL)
    tasks[2].says("sum over 2.")
    copy = start(lost, 3, **QUICK)
    status = site.start([*bed.on(3), *KPS, "status", cluster["worker"][2]], **home(3))
    status.fails("answers only its own user")
    fetch = site.start([*bed.on(3), *script("fetch_state", cluster["worker"][2])])
    assert fetch.succeeds() == "['Refuse']\n"
    assert "found the job running" not in copy.fails("kps.DeadlineError")
    tasks[lost] = start(lost, lost)
    tasks[lost].says("found the job running")


def test_restarted_first_slot_rejoins_its_own_and_the_other_hosts(hosts, site, home, tmp_path):
    bed, end = hosts(2), tmp_path / "end"
    options = ["--per-host", 2, "--min-workers", 2, "--max-restarts", 1]
    command = [*KPS, "run", *options, *script("sum_until", end, 10)]
    tasks = [
        site.task(workers_on(bed), "worker", i, [*bed.on(i), *command], **home(i))
        for i in bed.hosts
    ]
    tasks[0].says("sum over 4.")
    (pid,) = re.findall(r"pid=(\d+)", bed.run(0, "ss -Hltnp sport = 2222"))
    os.kill(int(pid), signal.SIGKILL)
    tasks[0].says("worker 0.0 has found the job running")
    end.touch()
    assert "sum over 3." in tasks[1].succeeds()


def test_slots_at_names_that_resolve_to_loopback_at_home(hosts, site, home, tmp_path):
    bed, tasks = hosts(2), []
    cluster = {"worker": ["node-0:2222", "node-1:2222"]}
    for host in (1, 0):
        names = {f"node-{i}": "127.0.1.1" if i == host else bed.ip(i) for i in bed.hosts}
        command = [*named(bed, host, tmp_path, names), *KPS, "run", "--per-host", 2, *REPORT]
        tasks.append(site.task(cluster, "worker", host, command, **home(host)))
    assert "RANK 3/4 LOCAL 1/2" in tasks[0].succeeds() and "is encrypted" in tasks[1].succeeds()


@pytest.mark.parametrize("place", [0, 1])
def test_another_user_of_the_machine_gets_no_place(site, home, nobody, place):
    cluster = site.cluster(worker=2)
    ours = site.task(cluster, "worker", 1 - place, REPORT, **home(0))
    theirs = site.task(cluster, "worker", place, [*nobody, *REPORT], **home(0), **QUICK)
    assert "RANK" not in theirs.fails("kps.DeadlineError") + ours.output
    site.task(cluster, "worker", place, REPORT, **home(1)).succeeds()
    assert "is encrypted" not in ours.succeeds()


@pytest.mark.parametrize("place", [0, 1])
def test_another_user_gets_no_place_beside_a_task_of_several_hosts(hosts, site, nobody, place):
    bed = hosts(2)
    cluster = {"worker": [f"{bed.ip(0)}:2222", f"{bed.ip(0)}:2223", f"{bed.ip(1)}:2222"]}
    site.task(cluster, "worker", 2, [*bed.on(1), *REPORT])
    ours = site.task(cluster, "worker", 1 - place, [*bed.on(0), *REPORT])
    theirs = site.task(cluster, "worker", place, [*bed.on(0), *nobody, *REPORT], **QUICK)
    assert "RANK" not in theirs.fails("kps.DeadlineError") + ours.output


def test_status_and_metrics_are_not_for_another_user(site, nobody):
    cluster, port = site.cluster(worker=2), site.port()
    tasks = site.job(cluster, script("stay"), KPS_METRICS_PORT=port, KPS_SECRET="ours")
    tasks["worker 0"].says("running")
    url = f"http://127.0.0.1:{port}/metrics"
    scrape = [sys.executable, "-c", SCRAPE, url]
    assert "kps_running" in site.start(scrape, no_proxy="*").succeeds()
    site.start([*nobody, *scrape], no_proxy="*").fails("403")
    site.start([*nobody, *KPS, "status"]).fails("You have no job")


def test_metrics_need_the_token_on_another_host(hosts, site):
    bed = hosts(2)
    cluster = {"worker": [f"{bed.ip(0)}:{port}" for port in (2222, 2223)]}
    tasks = site.job(cluster, [*bed.on(0), *script("stay")], KPS_METRICS_PORT=9400, KPS_SECRET="s")
    token = site.start([*KPS, "status", "--metrics-token"], KPS_SECRET="s").succeeds().strip()
    tasks["worker 0"].says("running")
    for given in (token, "wrong"):
        request = f"u.Request(sys.argv[1], headers={{'Authorization': 'Bearer {given}'}})"
        scrape = [sys.executable, "-c", SCRAPE.replace("sys.argv[1]", request)]
        task = site.start([*bed.on(1), *scrape, f"http://{bed.ip(0)}:9400/metrics"], no_proxy="*")
        assert ("kps_running" in task.output) if task.wait() == 0 else "403" in task.output
        assert (task.wait() == 0) == (given == token)


def test_other_launchers_stop_at_once_with_no_secret_in_common(hosts, site, home):
    bed = hosts(2)
    tasks = [site.start([*bed.on(i), *REPORT], **ranked(bed, i), **home(i)) for i in bed.hosts]
    for task in tasks:
        task.fails("kps.ConfigError", *ADD_THE_LINE)
    homeless = site.start([*bed.on(1), *REPORT], **ranked(bed, 1), HOME="/proc/none")
    homeless.fails("kps.ConfigError", "cannot keep one", ADD_THE_LINE[1])


def test_bpslaunch_on_two_machines_needs_just_the_secret(hosts, site, home):
    bed = hosts(2)
    launch = [Path(sys.executable).with_name("bpslaunch"), *REPORT]
    env = {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 0, "DMLC_PS_ROOT_URI": bed.ip(0)}

    def start(**more):
        common = env | more | {"DMLC_PS_ROOT_PORT": 1234}
        return [
            site.start([*bed.on(i), *launch], DMLC_ROLE=role, DMLC_WORKER_ID=i, **common, **home(i))
            for role, i in (("scheduler", 0), ("worker", 0), ("worker", 1))
        ]

    for task in start():
        task.fails(*ADD_THE_LINE)
    for task in start(KPS_SECRET="ours"):
        task.succeeds()


@pytest.mark.parametrize("way", ["shared home", "Open MPI", "file", "none"])
def test_other_launchers_find_a_secret(hosts, site, home, tmp_path, way):
    bed = hosts(2)
    (tmp_path / "secret").write_text("our own text\n")

    def env(host):
        if way == "Open MPI":
            world = {"OMPI_COMM_WORLD_RANK": host, "OMPI_COMM_WORLD_SIZE": 2}
            key = {"OMPI_MCA_orte_precondition_transports": "0123456789abcdef-fedcba9876543210"}
            return world | key | home(host) | {"KPS_COORDINATOR": f"{bed.ip(0)}:2222"}
        text = {"KPS_SECRET_FILE": tmp_path / "secret"} if host else {"KPS_SECRET": "our own text"}
        given = {"shared home": home(0), "file": text, "none": {"KPS_SECRET": "none"}}[way]
        return ranked(bed, host) | home(host) | given

    tasks = [site.start([*bed.on(host), *REPORT], **env(host)) for host in bed.hosts]
    assert "is encrypted" in tasks[0].succeeds() and "RANK 1/2" in tasks[1].succeeds()
    modes = [path.stat().st_mode & 0o777 for path in tmp_path.glob("home-*/.config/kps/*")]
    assert modes == [0o600] * (way == "shared home")


def test_none_opens_a_job_to_an_unlisted_host(hosts, site):
    bed = hosts(3)
    cluster, env = workers_on(bed), {"KPS_SECRET": "none"}
    for task in [
        site.task(cluster, "worker", index, [*bed.on(host), *REPORT], **env)
        for index, host in enumerate((0, 2))
    ]:
        task.succeeds()
    for task in [
        site.task(cluster, "worker", i, [*bed.on(i), *script("stay")], KPS_MIN_WORKERS=1, **env)
        for i in (0, 1)
    ]:
        task.says("running")
    fetch = site.start([*bed.on(2), *script("fetch_state", cluster["worker"][0])])
    assert fetch.succeeds() == "['Answer', 'Page']\n"


def test_what_is_no_secret_is_refused(monkeypatch, tmp_path):
    path = tmp_path / "secret"
    path.write_text("text\r\n")
    assert Settings.load({"secret_file": path}).secret == "text"
    assert Settings.load({"secret": b"text\n"}).secret == "text"
    (tmp_path / "empty").write_text("\n")
    for keywords, why in [
        ({"secret": path}, "is the path of a file"),
        ({"secret": tmp_path / "absent"}, "is the path of a file"),
        ({"secret": str(path)}, "is the path of a file"),
        ({"secret": "replace-this-with-random-text"}, "placeholder"),
        ({"secret": "/run/secrets/not-mounted"}, "path of a file"),
        ({"secret": "~/kps-secret"}, "path of a file"),
        ({"secret": "$(openssl rand -hex 16)"}, "no shell has replaced"),
        ({"secret": "${SECRET}"}, "no shell has replaced"),
        ({"secret": "off"}, "no switch"),
        ({"secret_file": tmp_path / "empty"}, "has nothing in it"),
        ({"secret_file": tmp_path / "absent"}, "cannot be read"),
        ({"secret": "none", "secret_file": path}, "Unset one"),
    ]:
        with pytest.raises(kps.ConfigError, match=why):
            Settings.load(keywords)
    monkeypatch.setenv("KPS_SECRET", "made by kps run")
    assert Settings.load({"secret_file": path}).secret == "text"
