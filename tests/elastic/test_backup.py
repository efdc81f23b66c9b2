"""BackupAndRestore, and what SIGTERM does."""

import json
import shutil
import signal
import subprocess

import pytest
from harness.elastic import Job, said
from harness.tasks import KPS, PYTHON, ROOT, script, warm_script

KILL, TERM = int(signal.SIGKILL), int(signal.SIGTERM)


def manifests(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/manifest.json"))]


def positions(task):
    return [(step["epoch"], step["batch"]) for step in said(task, "step")]


def alone(site, env=None, **options):
    return site.start(warm_script("elastic_fit", json.dumps(options)), **(env or {}))


@pytest.fixture
def saved(site, tmp_path):
    """A directory with the checkpoints of epochs 1 and 2."""
    alone(site, backup=[str(tmp_path)], batch=12, step={9: KILL}).wait()
    assert [manifest["epoch"] for manifest in manifests(tmp_path)] == [1, 2]
    return tmp_path


@pytest.mark.core
def test_resumed_job_ends_with_the_bits_of_an_undisturbed_one(site, tmp_path):
    options = {"seed": 1, "optimizer": {"gradient_accumulation_steps": 2}}
    undisturbed = Job(site, 2, None, options=options).ends_alike()
    # There is no shared disk, and after the restart it is rank 1 that has the files.
    ours, theirs = ({"backup": [str(tmp_path / name), 4]} for name in "ab")
    own = {"worker 0": ours, "worker 1": theirs | {"step": {9: KILL}}}
    Job(site, 2, None, options=options, own=own)["worker 0"].fails("kps.PeerLostError")
    assert not (tmp_path / "b").exists()
    job = Job(site, 2, None, options=options, own={"worker 0": theirs, "worker 1": ours})
    assert job.ends_alike() == undisturbed
    assert positions(job["worker 0"])[0] == (1, 4)
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("victim", ["worker 1", "ps 0"])
def test_sigterm_saves_at_an_agreed_step_and_another_number_of_workers_resumes(
    site, tmp_path, victim
):
    gate, options = (
        tmp_path / "gate",
        {"backup": [str(tmp_path)], "pause": 0.05, "epochs": 1, "batch": 1},
    )
    job = Job(site, 2, None, 1, options=options | {"step": {5: str(gate)}})
    job["worker 1"].says('"order"')
    job[victim].signal(signal.SIGTERM)
    gate.touch()
    assert [task.wait() for task in job.tasks.values()] == [143] * 3, job["worker 0"].output
    (manifest,) = manifests(tmp_path)
    assert 5 < manifest["step"] == manifest["updates"] < 24
    assert manifest["metrics"][1] == 2 * manifest["step"], "The loss counts another batch."
    resumed = Job(site, 3, None, options=options)
    resumed.ends_alike()
    first = said(resumed["worker 1"], "step")[0]
    assert (first["batch"], first["updates"]) == (manifest["step"], manifest["updates"] + 1)


def test_sigterm_on_a_ps_task_ends_a_job_that_has_no_backup(site, tmp_path):
    job = Job(site, 2, None, 1, options={"step": {1: str(tmp_path / "gate")}})
    job["worker 1"].says('"order"')
    job["ps 0"].signal(signal.SIGTERM)
    assert job["ps 0"].wait() == 143
    (tmp_path / "gate").touch()
    job["worker 1"].fails("kps.PeerLostError: ps 0 at", "was told to end (SIGTERM)")


def test_elastic_workers_leave_on_sigterm_until_too_few_would_remain(site, tmp_path):
    own = {"worker 0": {"step": {3: TERM}}, "worker 2": {"step": {10: TERM}}}
    job = Job(site, 3, 2, 1, options={"backup": [str(tmp_path)]}, own=own)
    assert [task.wait() for task in job.tasks.values()] == [143] * 4, job["worker 1"].output
    assert "worker 0 is leaving" in job["worker 0"].output
    latest = manifests(tmp_path)[-1]
    assert [latest[key] for key in ("epoch", "step", "updates", "workers")] == [1, 2, 10, 2]


def test_sigterm_on_all_elastic_workers_at_once_saves(site, tmp_path):
    job = Job(site, 3, 1, options={"backup": [str(tmp_path)], "step": {3: TERM}})
    assert [task.wait() for task in job.tasks.values()] == [143] * 3, job["worker 0"].output
    assert [manifest["step"] for manifest in manifests(tmp_path)] == [3]


def test_launcher_calls_a_saving_stop_no_failure(site, tmp_path):
    options = json.dumps({"backup": [str(tmp_path)], "step": {3: TERM}})
    command = [*KPS, "run", "-n", 2, *script("elastic_fit", options)]
    launcher = site.start(command, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    assert launcher.wait() == 143, launcher.output
    assert launcher.output.endswith("a task was told to end (SIGTERM).\n"), launcher.output


def test_sigterm_at_the_very_end_loses_nothing(site, tmp_path):
    options = {"backup": [str(tmp_path), 1000], "batch": 12}
    assert alone(site, **options, train_end={12: TERM}).wait() == 143
    again = alone(site, **options)
    again.succeeds()
    assert not said(again, "step") and said(again, "end")[0]["updates"] == 12


@pytest.mark.parametrize("pattern", ["*-0002-*/*.h5", "*-0002-*/*.json"])
def test_damaged_checkpoint_is_reported_and_the_one_before_is_used(site, saved, pattern):
    (victim,) = saved.glob(pattern)
    data = bytearray(victim.read_bytes())
    data[data.rindex(b'"step": ') + 8 if victim.suffix == ".json" else -100] ^= 1
    victim.write_bytes(data)
    resumed = alone(site, backup=[str(saved)], batch=12)
    assert "is damaged" in resumed.succeeds()
    assert positions(resumed)[0] == (1, 0) and said(resumed, "end")[0]["updates"] == 12


def test_unusable_checkpoints_are_an_error_and_are_kept(site, saved):
    alone(site, backup=[str(saved)], width=9).fails("kps.ConfigError", "does not fit this model")
    for path in saved.glob("*/*.h5"):
        path.write_bytes(b"")
    alone(site, backup=[str(saved)]).fails("kps.ConfigError", "Every checkpoint", "is damaged")
    assert len(list(saved.glob("*/*"))) == 4
    alone(site, backup=[str(path / "below a file")]).fails("kps.ConfigError", "cannot use")


def test_checkpoint_of_format_1_resumes(site, tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "checkpoint-format-1", tmp_path, dirs_exist_ok=True)
    resumed = alone(site, backup=[str(tmp_path)], batch=12)
    resumed.succeeds()
    assert positions(resumed)[0] == (1, 2) and said(resumed, "end")[0]["updates"] == 12


def test_kill_at_each_system_call_of_a_save_leaves_a_good_checkpoint(site, tmp_path):
    site.start(warm_script("save_and_die", tmp_path)).succeeds()


def test_full_disk_leaves_the_last_good_checkpoint(site, tmp_path, need):
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path])
    need(mounted.returncode == 0, "root, to mount a small disk")
    try:
        gate, options = tmp_path / "gate", {"backup": [str(tmp_path)], "batch": 12, "width": 4000}
        first = alone(site, **options, step={5: str(gate), 9: KILL})
        first.says('"order"')
        (tmp_path / "ballast").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 100_000))
        gate.touch()
        assert first.wait() == -KILL
        assert "Cannot save a checkpoint" in first.output, first.output
        assert "No space left" in first.output, first.output
        alone(site, **options).fails("kps.ConfigError", "Cannot save a checkpoint", "No space left")
        (tmp_path / "ballast").unlink()
        resumed = alone(site, **options)
        resumed.succeeds()
        assert positions(resumed)[0] == (1, 0)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.core
def test_remote_data_and_checkpoints(site, s3):
    import numpy as np
    import tensorflow as tf

    client, env = s3
    for part in range(2):
        x = np.random.default_rng(part).normal(size=(256, 8)).astype("float32")
        rows = "\n".join(",".join(map(str, [*row, row.sum()])) for row in x)
        client.put_object(Bucket="runs", Key=f"data/part-{part}.csv", Body=rows)
    command = [
        *PYTHON,
        ROOT / "examples" / "remote_storage.py",
        "s3://runs/data",
        "s3://runs/backup",
    ]
    cluster = site.cluster(worker=2)
    tasks = site.job(cluster, [*command, "--epochs", 100_000], **env)
    tasks["worker 0"].says("Epoch 3/")
    tasks["worker 1"].signal(signal.SIGTERM)
    assert [task.wait() for task in tasks.values()] == [143, 143], tasks["worker 0"].output
    keys = [
        entry["Key"]
        for entry in client.list_objects(Bucket="runs", Prefix="backup/checkpoint")["Contents"]
    ]
    epoch = max(int(key.split("-")[2]) for key in keys)

    output = site.start([*command, "--epochs", epoch + 2], **env).succeeds()
    assert f"Resuming at epoch {epoch + 1}" in output and "Epoch 1/" not in output
    way = "tf.io.gfile" if tf.__version__.startswith("2.16.") else "fsspec"
    assert f"Reading through {way}" in output
    assert "Contents" not in client.list_objects(Bucket="runs", Prefix="backup/checkpoint")
