"""`kps status` and the metrics, on jobs that train, wait, start and regroup."""

import json
import shutil
import signal
import socket
import subprocess
import time
import urllib.request

import pytest
from harness.elastic import Job, said
from harness.tasks import KPS, SCRIPTS, script, tf_config, until
from prometheus_client.parser import text_string_to_metric_families


def status(site, *arguments, on=(), **env):
    return site.start([*on, *KPS, "status", *arguments], **env)


def picture_when(condition, site, *arguments, **options):
    """The first picture that meets it, and its tasks by name."""

    def look():
        command = status(site, "--json", *arguments, **options)
        if command.wait() == 0:
            picture = json.loads(command.output)
            tasks = {task["task"]: task for task in picture["tasks"]}
            return condition(picture, tasks) and (picture, tasks)

    return until(look, "such a picture")


def waits(*names):
    return lambda _, tasks: tasks and all(tasks[name]["state"] == "waiting" for name in names)


def scrape(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = direct.open(f"http://127.0.0.1:{port}/metrics", timeout=60).read().decode()
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return text, {(each.name, each.labels.get("task")): each.value for each in samples}


def test_stuck_fit_shows_steps_and_who_waits_for_whom(site, need, tmp_path):
    need(shutil.which("promtool"), "promtool")
    port, go, own = site.port(), tmp_path / "go", {}
    own["worker 1"] = {"step": {"5": str(go)}}
    job = Job(site, 3, None, 1, own=own, KPS_METRICS_PORT=port)
    job.wait_for("worker 1", "order")
    env = {"TF_CONFIG": tf_config(job.cluster, "worker", 2)}

    def is_stuck(picture, tasks):
        stuck = waits("worker 0", "worker 2")(picture, tasks) and tasks["worker 1"]["pid"]
        return stuck and tasks["ps 0"]["pid"] and tasks["worker 0"]["waited_seconds"] > 2

    _, tasks = picture_when(is_stuck, site, **env)
    assert [tasks[f"worker {i}"]["step"] for i in range(3)] == [5, 5, 5]
    assert [task["pid"] for task in tasks.values()] == [each.pid for each in job.tasks.values()]
    assert {task["host"] for task in tasks.values()} == {socket.gethostname()}
    assert [task["waits_for"] for task in tasks.values()] == [["worker 1"], [], ["worker 1"], []]
    assert tasks["worker 0"]["waits_in"].startswith("gradients 1/1")
    assert 0 <= tasks["worker 1"]["waiting_share"] < tasks["worker 0"]["waiting_share"] <= 1
    assert all(tasks[f"worker {i}"]["seconds_since_step"] > 1.5 for i in range(3))
    assert (tasks["ps 0"]["state"], tasks["ps 0"]["step"]) == ("serving", None)

    table = status(site, job.cluster["worker"][0]).succeeds()
    assert "worker 0, worker 2 have waited" in table and "s for worker 1, in gradients" in table
    row = next(line.split() for line in table.splitlines() if line.startswith("worker 2 "))
    assert row[3:6] == [str(job["worker 2"].pid), "waiting", "5"] and row[-2:] == ["worker", "1"]

    text, numbers = scrape(port)
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, text=True)
    assert checked.returncode == 0
    assert numbers["kps_steps_total", "worker 1"] == 5 and numbers["kps_task_up", "ps 0"] == 1
    assert (
        numbers["kps_awaited_seconds", "worker 1"] > 2 > numbers["kps_awaited_seconds", "worker 0"]
    )
    go.touch()
    job.ends_alike()


def test_it_shows_the_script_without_its_arguments_and_the_start(site):
    cluster, before = site.cluster(worker=2), int(time.time())
    site.job(cluster, script("be_late", "sleeps"))["worker 1"].says("late")
    picture, _ = picture_when(waits("worker 0"), site, cluster["worker"][1])
    assert picture["script"] == str(SCRIPTS / "be_late.py")
    assert before <= picture["started"] <= time.time()
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(picture["started"]))
    table = status(site, cluster["worker"][0]).succeeds()
    assert f"It began at {when}, and runs {picture['script']}." in table


def test_from_another_host_only_with_the_secret(hosts, site):
    bed = hosts(2)
    cluster = {"worker": [f"{bed.ip(0)}:{port}" for port in (2222, 2223)]}
    command = [*bed.on(0), *script("be_late", "sleeps")]
    site.job(cluster, command, KPS_SECRET="right")["worker 1"].says("late")
    address, far, near = cluster["worker"][1], bed.on(1), bed.on(0)
    picture_when(waits("worker 0"), site, address, on=far, KPS_SECRET="right")
    env = {"TF_CONFIG": tf_config(cluster, "worker", 0), "KPS_SECRET": "right"}
    picture_when(waits("worker 0"), site, on=far, **env)
    refused = [
        status(site, address, on=far, KPS_SECRET="wrong"),
        status(site, address, on=far),
        status(site, on=near, KPS_SECRET="wrong"),
        status(site, on=near),
    ]
    assert all("worker" not in each.fails("KPS_SECRET") for each in refused)


def test_job_with_no_secret_has_no_open_port_and_answers_on_its_host(hosts, site):
    bed = hosts(2)
    cluster = {"worker": [f"{bed.ip(0)}:{port}" for port in (2222, 2223)]}
    site.job(cluster, [*bed.on(0), *script("be_late", "sleeps")])["worker 1"].says("late")
    assert bed.run(0, "ss -Hltn") == ""
    status(site, cluster["worker"][0], on=bed.on(1)).fails("refused", "on one of its hosts")
    status(site, on=bed.on(1)).fails("You have no job")
    picture_when(waits("worker 0"), site, on=bed.on(0))


def test_watch_follows_a_job_of_kps_run_whose_worker_holds_the_gil(hosts, site):
    here = hosts(1).on(0)
    launcher = site.start([*here, *KPS, "run", "-n", 2, *script("be_late", "holds the GIL")])
    launcher.says("late")
    picture_when(lambda _, tasks: tasks["worker 1"]["state"] == "busy", site, on=here)
    watch = status(site, "--watch", on=here)
    until(lambda: watch.output.count("s for worker 1") > 1, "two pictures")
    launcher.signal(signal.SIGTERM)
    watch.fails("The job has failed, or was stopped before its end.")


@pytest.mark.parametrize("fault", [False, True])
def test_watch_exits_as_the_job_does(hosts, site, tmp_path, fault):
    bed, end = hosts(2), tmp_path / "end"
    cluster = {"worker": [f"{bed.ip(0)}:{port}" for port in (2222, 2223)]}
    tasks = site.job(cluster, [*bed.on(0), *script("sum_until", end, 10)], KPS_SECRET="s")
    tasks["worker 1"].says("sum over 2.")
    watches = [
        status(site, "--watch", cluster["worker"][0], on=bed.on(host), KPS_SECRET="s")
        for host in bed.hosts
    ]
    for watch in watches:
        watch.says("worker 1")
    tasks["worker 1"].signal(signal.SIGKILL) if fault else end.touch()
    for watch in watches:
        assert watch.wait() == fault and ("The job has failed" in watch.output) == fault


def test_job_that_is_starting_says_for_whom_it_waits(site):
    cluster = site.cluster(worker=3)
    for index in (0, 2):
        site.task(cluster, "worker", index, script("only_init"))
    expected = {"state": "starting", "why": "it waits for worker 1"}.items()
    picture_when(lambda picture, _: expected <= picture.items(), site, cluster["worker"][0])


def test_steps_and_metrics_go_on_through_changes_of_membership(site, tmp_path):
    port, end = site.port(), tmp_path / "end"
    options = {"epochs": 100_000, "until": str(end), "pause": 0.02}
    job = Job(site, 3, 2, options=options, KPS_METRICS_PORT=port, KPS_SECRET="s")
    ask = {"TF_CONFIG": tf_config(job.cluster, "worker", 0), "KPS_SECRET": "s"}
    job.wait_for("worker 0", "epoch")
    holders = subprocess.check_output(["ss", "-Hltnp", f"sport = {port}"], text=True)
    (serving,) = [name for name, task in job.tasks.items() if f"pid={task.pid}," in holders]
    stays, other = [name for name in job.tasks if name != serving]
    job.kill(serving)
    job.wait_for(stays, "step", size=2)
    job.start(serving)
    job.wait_for(serving, "epoch", size=3)

    before = said(job[stays], "step")[-1]["updates"]
    picture, tasks = picture_when(
        lambda _, all: all and all[stays]["steps_per_second"] and all[serving]["step"], site, **ask
    )
    job.wait_for(stays, "step")
    after = said(job[stays], "step")[-1]["updates"]
    assert picture["generation"] >= 3 and before - 1 <= tasks[stays]["step"] <= after + 1
    # In the epoch in which it came, its shard had 8 batches and the others' 12.
    assert 0 < tasks[stays]["steps_per_second"] <= 1 / options["pause"]
    assert -5 <= tasks[serving]["step"] - tasks[stays]["step"] <= 5
    assert scrape(port)[1]["kps_regroupings_total", None] == picture["generation"] - 1

    job.kill(serving)
    job.kill(other)
    picture_when(lambda p, _: p["state"] == "regrouping" and other in p["why"], site, **ask)


def test_metrics_port_that_another_program_holds(site):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port, cluster = other.getsockname()[1], site.cluster(worker=2)
        task = site.task(cluster, "worker", 0, script("only_init"), KPS_METRICS_PORT=port)
        task.fails(f"KPS_METRICS_PORT is {port}", "held by process")


@pytest.mark.parametrize("address", ["node-a", "http://node-a:2222", ""])
def test_address_that_is_none(site, address):
    assert "Traceback" not in status(site, address).fails(f"has the address {address!r}")
