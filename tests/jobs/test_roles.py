"""Tasks that find each other through TF_CONFIG alone."""

import pytest
from harness.tasks import KPS, script, tf_config

REPORT = script("report_role")


@pytest.mark.parametrize("leader", ["chief", "master"])
def test_one_script_serves_every_role(site, leader):
    tasks = site.job(site.cluster(ps=1, evaluator=1, worker=2, **{leader: 1}), REPORT)
    assert "I AM worker 0 3 0 [0, 1, 2]" in tasks[f"{leader} 0"].succeeds()
    assert "I AM worker 2 3 2 [0, 1, 2]" in tasks["worker 1"].succeeds()
    assert "I AM evaluator 0 1 0 [0]" in tasks["evaluator 0"].succeeds()
    assert "I AM" not in tasks["ps 0"].succeeds()


def test_one_worker_with_a_ps_task(site):
    for task in site.job(site.cluster(worker=1, ps=1), REPORT).values():
        task.succeeds()


def test_no_launch_environment_is_a_job_of_one(site):
    assert "I AM worker 0 1 0 [0]" in site.start(REPORT).succeeds()


@pytest.mark.parametrize("last", [("worker", 0), ("ps", 0)])
def test_tasks_start_in_any_order_and_say_whom_they_wait_for(site, last):
    cluster = site.cluster(worker=2, ps=1)
    first = [("worker", 0), ("worker", 1), ("ps", 0)]
    tasks = [site.task(cluster, *task, REPORT) for task in first if task != last]
    for task in tasks:
        task.says(f"is waiting for {last[0]} 0 at {cluster[last[0]][0]}")
    for task in [site.task(cluster, *last, REPORT), *tasks]:
        task.succeeds()


def test_many_missing_tasks_are_counted(site):
    site.task(site.cluster(worker=30), "worker", 0, REPORT).says(") and 23 more.")


def test_host_names_may_resolve_late(site, tmp_path):
    # Stands in for a name server that learns of each pod a while after it starts.
    late = script("late_name_server")
    cluster = {"worker": [f"pod-{i}.invalid:{site.port()}" for i in range(2)]}
    for task in site.job(cluster, late, KPS_TRANSPORT="tcp").values():
        assert "[0, 1]" in task.succeeds()


def test_kps_server_needs_no_tensorflow_or_numpy(site):
    cluster = site.cluster(worker=2, ps=1)
    without = script("server_without_frameworks")
    gather = script("gather_a_megabyte")
    server = site.task(cluster, "ps", 0, without, KPS_TRANSPORT="tcp")
    for worker in [site.task(cluster, "worker", i, gather, KPS_TRANSPORT="tcp") for i in range(2)]:
        worker.succeeds()
    assert "it summed 1000" in server.succeeds()


def test_kps_server_refuses_other_roles(site):
    site.task(site.cluster(worker=2), "worker", 0, [*KPS, "server"]).fails('"ps"', "worker 0")


def test_evaluator_cannot_train_and_device_settings_may_follow_init(site):
    train = script("evaluator")
    config = tf_config(site.cluster(worker=2), "evaluator", 0)
    site.start(train, TF_CONFIG=config).fails("kps.ConfigError", "kps.role()")


def test_job_that_only_divides_work_by_rank_succeeds(site):
    for task in site.job(site.cluster(worker=2), script("only_init")).values():
        assert "differ" not in task.succeeds()
