"""Restarted and new tasks join a running job."""

import json
import signal
import time
from pathlib import Path

import pytest
from harness.elastic import NUMPY, ROWS, Job, said
from harness.tasks import KPS, script, warm_script

KILL = int(signal.SIGKILL)


@pytest.mark.core
def test_restarted_tasks_rejoin_with_the_state_and_position_of_the_rest(site, endless):
    job = Job(site, 3, 1, 1, options=endless | {"width": 8000, "batch": 1}, KPS_TRANSPORT="tcp")
    job.wait_for("worker 1", "epoch")
    job.kill("worker 0")
    job.kill("ps 0")
    job.wait_for("worker 1", "step", size=2)
    job.start("ps 0")
    job.start("worker 0")
    job.wait_for("worker 0", "epoch", size=3, rank=2)
    job.wait_for("worker 0", "epoch", size=3, rank=2)
    endless.end()
    job.ends_alike()
    first = said(job["worker 0"], "step")[0]
    theirs = {(s["epoch"], s["batch"]): s["updates"] for s in said(job["worker 1"], "step")}
    assert first["updates"] == theirs[first["epoch"], first["batch"]] > 16
    assert "it summed 0 bytes" not in job["ps 0"].output


def test_newcomer_gets_the_logs_of_an_epoch_that_lost_a_worker_after_its_last_step(site, endless):
    gate = Path(endless["until"]).with_name("gate")
    own = {"worker 0": {"step_end": {8: KILL}}, "worker 1": {"epoch_end": {8: str(gate)}}}
    job = Job(site, 3, 2, options=endless, own=own)
    job["worker 1"].says('"order"')
    job.start("worker 0").says("has found the job running")
    time.sleep(3)  # So that it is let in as the next epoch begins, and goes through this one's end.
    gate.touch()
    job.wait_for("worker 0", "step")
    endless.end()
    job.ends_alike()
    losses = [{e["epoch"]: e["loss"] for e in said(job[f"worker {i}"], "epoch")} for i in (0, 1)]
    assert losses[0].items() <= losses[1].items()


def test_survivor_with_no_majority_goes_on_when_the_other_is_back(site, endless):
    job = Job(site, 2, 1, options=endless, own={"worker 0": {"step": {5: KILL}}}, **NUMPY)
    job["worker 0"].wait()
    job.start("worker 0")
    job.wait_for("worker 0", "epoch", size=2, rank=1)
    endless.end()
    job.ends_alike()
    assert {step["size"] for step in said(job["worker 1"], "step")} == {2}


def test_calls_before_fit_are_replayed_and_the_oldest_decides(site, endless):
    job = Job(
        site,
        3,
        2,
        options=endless,
        own={"worker 0": {"step": {11: KILL}}},
        script=["calls_before_fit"],
    )
    job["worker 0"].wait()
    job.start("worker 0", late=True)
    for _ in range(3):
        job.wait_for("worker 0", "epoch", size=3)
    endless.end()
    job.ends_alike()
    assert said(job["worker 0"], "before") == said(job["worker 1"], "before")


@pytest.mark.parametrize("kind", ["arrays", "dataset", "PyDataset"])
def test_every_full_epoch_covers_each_example_once(site, endless, kind):
    job = Job(site, 4, 2, options=endless, script=["count_examples", kind])

    def full_epoch(size):
        job.wait_for("worker 0", "epoch", size=size)
        job.wait_for("worker 0", "epoch", size=size)
        seen = said(job["worker 0"], "seen")[-1]
        assert (seen["train"], seen["test"]) == (ROWS, ROWS)

    full_epoch(4)
    job.kill("worker 1")
    job.kill("worker 2")
    full_epoch(2)
    job.start("worker 1")
    job.start("worker 2")
    full_epoch(4)
    endless.end()
    job.ends_alike()


def test_checkpoints_go_on_with_their_best_value_when_rank_zero_is_lost(site, tmp_path):
    # One in mid-epoch, one just before it would save the best model, and one after that.
    faults = [{"step": {2: KILL}}, {"epoch_end": {4: KILL}}, {"step": {5: KILL}}]
    own = {f"worker {i}": fault for i, fault in enumerate(faults)}
    assert (
        Job(site, 5, 2, own=own, script=["best_checkpoints", tmp_path]).ends_alike(*own)["updates"]
        == 6
    )
    assert sorted(path.name for path in tmp_path.glob("*.keras")) == [
        "1.keras",
        "2.keras",
        "4.keras",
    ]
    rows = (tmp_path / "log.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows] == ["epoch", *"012345"]


def test_worker_that_restarts_after_the_job_has_succeeded_does_no_harm(site):
    job = Job(site, 2, 1, own={"worker 1": {"step": {2: KILL}}}, **NUMPY)
    job.ends_alike("worker 1")
    job.env["KPS_START_TIMEOUT"] = 2
    job.start("worker 1").fails("kps.DeadlineError", "Missing: worker 0")
    assert not said(job["worker 1"], "step")


def test_tasks_must_agree_on_the_minimum(site):
    cluster, code = site.cluster(worker=2), warm_script("only_init")
    site.task(cluster, "worker", 0, code, KPS_MIN_WORKERS=1)
    site.task(cluster, "worker", 1, code).fails("kps.ConfigError", "KPS_MIN_WORKERS is not set")


def test_dynamic_workers(site, endless):
    cluster = site.cluster(worker=3, ps=2)

    def start(kind, index, **env):
        sparse = {"worker": {index: cluster[kind][index]}, "ps": cluster["ps"]}
        command = warm_script("elastic_numpy", json.dumps(endless))
        if kind == "ps":
            sparse, command = {"worker": {}, "ps": [cluster["ps"][index]]}, [*KPS, "server"]
        config = json.dumps({"sparseCluster": sparse, "task": {"type": kind, "index": index}})
        return site.start(command, TF_CONFIG=config, **({"KPS_MIN_WORKERS": 2} | env))

    start("worker", 0, KPS_MIN_WORKERS="").fails("kps.ConfigError", "Set KPS_MIN_WORKERS")
    job = Job(site, 0, 2)
    job.tasks = {f"{kind} {i}": start(kind, i) for kind in ("worker", "ps") for i in (0, 1)}
    job.wait_for("worker 0", "epoch", size=2)
    job.kill("ps 0")
    job.tasks["worker 2"] = start("worker", 2)
    job.wait_for("worker 2", "epoch", size=3)
    job["worker 1"].signal(signal.SIGTERM)  # How TFJob scales down.
    assert job["worker 1"].wait() == 143
    job.wait_for("worker 2", "epoch", size=2)
    endless.end()
    job.ends_alike("worker 1", "ps 0")


@pytest.mark.parametrize(
    ("options", "result"),
    [
        ("--min-workers 1", ["first with 1"]),  # Only the launcher's word breaks this tie.
        ("--min-workers 2 --max-restarts 1", ["first with 2"] * 2),
        ("--max-restarts 1", ["second with 2"] * 2),
    ],
)
def test_launcher(site, tmp_path, options, result):
    command = [
        *KPS,
        "run",
        "-n",
        2,
        "--servers",
        1,
        *options.split(),
        *script("lose_rank_zero"),
        "mark",
    ]
    output = site.start(command, cwd=tmp_path).succeeds()
    lines = [line.partition("] ")[2].strip() for line in output.splitlines()]
    assert [line for line in lines if line.startswith(("first", "second"))] == result


def test_launcher_reports_the_failure_of_the_last_rank_zero(site, tmp_path):
    command = [*KPS, "run", "-n", 3, "--min-workers", 1, *script("lose_rank_zero"), "mark", "fail"]
    launcher = site.start(command, cwd=tmp_path)
    assert launcher.wait() == 7, launcher.output
    assert launcher.output.endswith("worker 1 failed first: it exited with status 7.\n")


def test_the_job_starts_afresh_when_every_worker_is_lost(site):
    job = Job(site, 2, 1, 1, options={"epochs": 100_000}, **NUMPY)
    job.wait_for("worker 1", "step")
    for name in ("worker 0", "worker 1"):
        job[name].signal(signal.SIGSTOP)
    for name in ("worker 0", "worker 1"):
        job.kill(name)
    for name in ("worker 0", "worker 1"):
        job.start(name, epochs=1)
    assert job.ends_alike()["updates"] == 12


@pytest.mark.parametrize(
    "choice",
    [{"compression": "OneBit"}, {"mode": "async"}, {"compression": "PowerSGD", "setting": [1]}],
)
def test_what_servers_keep_is_rebuilt_after_a_change(site, endless, choice):
    job = Job(
        site,
        3,
        2,
        3,
        options=endless | choice | {"seed": 1, "width": 2000, "optimizer": {"epsilon": 1.0}},
        KPS_TRANSPORT="tcp",
    )
    job.wait_for("worker 1", "step", batch=3)
    job.kill("ps 1")
    job.wait_for("worker 1", "epoch")
    job.wait_for("worker 1", "step", batch=3)
    job.kill("worker 0")
    job.start("worker 0")
    job.wait_for("worker 0", "epoch", size=3)
    job.wait_for("worker 0", "epoch", size=3)
    endless.end()
    job.ends_alike("ps 1")
    losses = [epoch["loss"] for epoch in said(job["worker 1"], "epoch")]
    assert losses[-1] < 0.8 * losses[0]  # From weights of zero, this model would learn nothing.


@pytest.mark.parametrize("where", ["on rank 0", "everywhere"])
def test_newcomer_gets_the_layers_and_the_best_weights_and_may_be_the_last(site, endless, where):
    job = Job(
        site,
        2,
        1,
        options=endless,
        own={"worker 1": {"step": {5: KILL}}},
        script=["layers_and_best_weights", where],
    )
    job["worker 1"].wait()
    job.start("worker 1")
    job.wait_for("worker 1", "epoch", size=2)
    job["worker 0"].signal(signal.SIGTERM)
    job.wait_for("worker 1", "epoch", size=1, rank=0)
    endless.end()
    job["worker 1"].succeeds()
    outputs = {each["epoch"]: each["values"] for each in said(job["worker 0"], "outputs")}
    first = said(job["worker 1"], "outputs")[0]
    assert first["values"] == outputs[first["epoch"]] != outputs[0]
    assert said(job["worker 1"], "final")[0]["values"] == outputs[0]


def test_newcomer_gets_a_large_object_as_it_was_sent(site, tmp_path):
    options = ["-n", 2, "--min-workers", 2, "--max-restarts", 1]
    command = [*KPS, "run", *options, *script("large_object_and_a_newcomer", tmp_path / "mark")]
    output = site.start(command).succeeds()
    assert "is started again" in output and output.count("done with 2") == 2, output


@pytest.mark.parametrize("kind", ["1", "bytes"])
def test_large_object_is_kept_for_a_newcomer_and_fetched_in_little_memory(site, tmp_path, kind):
    options = ["-n", 2, "--min-workers", 2, "--max-restarts", 1]
    command = [*KPS, "run", *options, *script("broadcast_large_object", kind, tmp_path / "mark")]
    output = site.start(command, KPS_START_TIMEOUT=60).succeeds()
    assert "is started again" in output and "AssertionError" not in output, output


def test_newcomer_to_a_long_job_is_refused_only_if_it_reads_weights_that_are_gone(site, endless):
    options = endless | {"room": 800_000, "fits": 4, "width": 8000}  # Its state takes 576 kB.
    job = Job(site, 2, 1, options=options, script=["many_fits"])
    job.wait_for("worker 0", "epoch")
    job.kill("worker 1")
    job.start("worker 1").fails("kps.ConfigError", "no longer keep", "only on rank 0")
    assert not said(job["worker 1"], "fit")
    job.start("worker 1", reads_from=3)
    job.wait_for("worker 1", "epoch", size=2)
    endless.end()
    job.ends_alike()
    (last,) = said(job["worker 1"], "fit")
    assert last["digest"] == said(job["worker 0"], "fit")[3]["digest"]
    assert said(job["worker 1"], "evaluated") == said(job["worker 0"], "evaluated")


@pytest.mark.parametrize("ranks", [[0, 1], [1]], ids=str)
def test_script_that_catches_an_exception_from_fit_goes_on_also_on_a_newcomer(site, endless, ranks):
    job = Job(site, 2, 1, options=endless | {"raise": ranks}, script=["catch_and_go_on"])
    job.wait_for("worker 0", "epoch")
    job.kill("worker 1")
    job.start("worker 1")
    job.wait_for("worker 1", "epoch", size=2)
    endless.end()
    job.ends_alike()
    (caught,) = said(job["worker 0"], "caught")
    assert said(job["worker 1"], "caught") == [caught]
    assert (caught["text"], caught["seen"]) == ("That is enough.", [3, 2])


def test_shards_are_not_taken_for_the_same_data_after_rank_zero_has_returned(site):
    options = {"fits": 2, "epochs": 1}
    own = {"worker 0": {"dies_after": 0}}
    job = Job(site, 2, 2, options=options, own=own, script=["many_fits"])
    job["worker 0"].wait()
    job.start("worker 0")
    job.ends_alike()
    assert "same data" not in job["worker 1"].output


def test_newcomer_has_the_weights_of_each_earlier_fit(site, endless):
    options = endless | {"fits": 4, "width": 8000}
    job = Job(site, 2, 1, options=options, script=["many_fits"])
    job.wait_for("worker 0", "epoch")
    job.kill("worker 1")
    job.start("worker 1")
    job.wait_for("worker 1", "epoch", size=2)
    endless.end()
    job.ends_alike()
    old, new = ([fit["digest"] for fit in said(task, "fit")] for task in job.tasks.values())
    assert old == new and len(old) == 4
    # An epoch has one step here, so the newcomer often comes too late for that of its first.
    assert all(epoch["loss"] > 0 for epoch in said(job["worker 1"], "epoch"))


def test_memory_does_not_grow_with_each_fit(site):
    options = {"fits": 20, "new": True, "epochs": 1, "width": 300_000}  # 21.6 MB of state.
    job = Job(site, 2, 1, options=options, script=["many_fits"])
    job.ends_alike()
    kilobytes = [fit["kilobytes"] for fit in said(job["worker 0"], "fit")]
    assert min(kilobytes[-5:]) - min(kilobytes[5:10]) < 5 * 21_600, kilobytes
