"""Who may use a backup directory, and what a job does when it cannot save. No framework runs."""

import contextlib
import json
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from harness.elastic import await_checkpoints, said
from harness.numpy_fit import Model, batches, one_process
from harness.tasks import PYTHON, ROOT, script, until

import kps
from kps.engine.tables import CTable
from kps.runtime import session
from kps.storage import claim, parts
from kps.storage.directory import open_storage

PATH = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
DATA = [batches(rank, [4] * 3) for rank in range(2)]


def command(backup, **options):
    return script("save_each_epoch", json.dumps({"backup": str(backup), **options}))


def saved_updates(folder):
    return [int(path.parent.name.split("-")[1]) for path in sorted(folder.glob("*/manifest.json"))]


def interrupted(folder, stop_at=3):
    def on_batch(protocol, epoch, number):
        protocol.save()
        await_checkpoints()
        if model.updates() == stop_at:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        (model := Model()).fit(DATA[0], 2, backup=folder, on_batch=on_batch)


def test_any_file_may_be_damaged_and_a_checkpoint_may_be_moved_as_a_unit(plain_pool, tmp_path):
    def resume(folder):
        weights = (model := Model(start=9)).fit(DATA[0], 2, backup=folder)
        np.testing.assert_allclose(weights, one_process(DATA[:1], 2), rtol=1e-5)
        return 6 - len(model.seen)

    def work():
        interrupted(source := tmp_path / "source")
        resumed_at = {}
        for i, file in enumerate(sorted(source.glob("*/*"))):
            for way, damage in {"cut": Path.touch, "gone": Path.exists}.items():
                copy = shutil.copytree(source, tmp_path / f"{way}{i}", ignore=without_claims)
                (victim := copy / file.relative_to(source)).unlink()
                damage(victim)
                resumed_at[way, i] = resume(copy)
        older, newer = sorted(source.glob("checkpoint-*"))
        shutil.copytree(older, tmp_path / "copied" / older.name)
        (tmp_path / "linked").mkdir()
        (tmp_path / "linked" / newer.name).symlink_to(newer)
        assert [resume(tmp_path / "copied"), resume(tmp_path / "linked")] == [2, 3]
        assert len(list(newer.iterdir())) == 2 and not list((tmp_path / "linked").iterdir())
        return list(resumed_at.values())

    without_claims = shutil.ignore_patterns("claim-*")
    assert plain_pool.run(work, 1) == [[3] * 4 + [2] * 4]


@pytest.mark.parametrize(
    ("epochs", "saves"), [(1, 3), (9, 27), (1, 2)], ids=["last save", "three saves", "no save"]
)
def test_weights_that_are_not_finite_never_cost_a_checkpoint(plain_pool, tmp_path, epochs, saves):
    def train():
        def on_batch(protocol, epoch, number):
            if number == 2:
                model.kernel.assign([0, np.inf, 0])
            if model.updates() <= saves:
                protocol.save()
            await_checkpoints()
            assert model.updates() <= 5 + kps.rank()

        model = Model()
        with np.errstate(invalid="ignore"):
            model.fit(DATA[kps.rank()], epochs, backup=tmp_path, on_batch=on_batch)

    plain_pool.fail(train, kps.ConfigError, "has diverged", "kernel is not finite")
    assert saved_updates(tmp_path) == [1, 2]


def test_infinity_that_a_model_starts_with_is_saved(plain_pool, tmp_path):
    def train():
        model = Model()
        model.statistics, mask = list, type(model.kernel)("mask", [0, -np.inf])
        model.weights = lambda: [model.kernel, mask]
        model.fit(DATA[0], backup=tmp_path, on_batch=lambda protocol, *_: protocol.save())

    plain_pool.run(train, 1)


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({}, "(3 saves in a row)"),
        ({"epochs": 2}, "the disk is broken"),
        ({"then": {1: "exit"}}, "the disk is broken"),
        ({"then": {1: "wait"}}, "Stopping on a SIGTERM, without a checkpoint"),
    ],
    ids=["keep failing", "last", "last before sys.exit", "on SIGTERM"],
)
def test_failed_saves_end_the_job_with_an_error(site, tmp_path, options, mention):
    train = command(tmp_path, breaks=1, fault="fail", **options)
    tasks = list(site.job(site.cluster(worker=2), train, **PATH).values())
    for task in tasks if "SIGTERM" in mention else ():
        task.says('"waiting"')
        task.signal(signal.SIGTERM)
    for task in tasks[:1] if options == {"then": {1: "exit"}} else tasks:  # The other has left.
        assert task.wait() == 1 and mention in task.output, task.output
    assert saved_updates(tmp_path) == [2] and not list(tmp_path.glob("claim-*"))


def test_directory_with_checkpoints_that_cannot_be_written_fails_at_once(site, tmp_path, need):
    site.start(command(tmp_path, then={0: "exit"}), **PATH).succeeds()
    mount = ["mount", "--bind", "-o", "ro", tmp_path, tmp_path]
    need(subprocess.run(mount).returncode == 0, "root, to mount a read-only directory")
    try:
        task = site.start(command(tmp_path), **PATH)
        task.fails("kps.ConfigError", "cannot use", "Read-only file system")
        assert not said(task, "epoch")
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_write_to_s3_in_flight_at_an_error_is_finished_and_the_claim_holds_there(
    site, s3, tmp_path
):
    client, env = s3
    env = PATH | {name: value.replace("127.0.0.1", "localhost") for name, value in env.items()}
    url, gate = "s3://runs/backup", tmp_path / "gate"
    first = site.start(command(url, then={0: str(gate), 1: "raise"}, breaks=1, fault=1), **env)
    first.says('"epoch"')
    site.start(command(url, machine="other"), **env).fails(f"Another job is using {url}")
    gate.touch()
    assert "Cannot save" not in first.fails("The script has a bug")
    keys = [each["Key"] for each in client.list_objects(Bucket="runs")["Contents"]]
    assert [key.split("-")[1] for key in keys] == ["000000002"] * 2 + ["000000004"] * 2

    # This is how a checkpoint takes over the rows of another.
    name, copy = keys[0].removeprefix("backup/"), "next/copy"
    code = f"from kps.storage.directory import *; open_storage({url!r}).duplicate{name, copy}"
    site.start([*PYTHON, "-c", code], **env).succeeds()
    read = (client.get_object(Bucket="runs", Key=f"backup/{key}")["Body"] for key in (name, copy))
    assert len({body.read() for body in read}) == 1


def test_second_job_is_refused_until_the_first_is_dead(site, tmp_path):
    def start(**options):
        return site.start(command(tmp_path, **options), **PATH)

    (first := start()).says('"epoch"')
    refusal = f"Another job is using {tmp_path}: process {first.pid} on"
    start(machine="other").fails("kps.ConfigError", refusal)
    first.signal(signal.SIGSTOP)
    start(lapse=0.5).fails(refusal)
    first.signal(signal.SIGKILL)
    first.wait()
    # On the same machine it takes no wait to tell that the holder is dead.
    (second := start(lapse=10_000)).says("Resuming")

    # From another machine a suspended job looks dead. It must not write when it wakes up.
    second.says('"epoch"')
    second.signal(signal.SIGSTOP)
    (third := start(machine="other", lapse=1)).says('"epoch"')
    second.signal(signal.SIGCONT)
    second.fails("kps.ConfigError", f"process {third.pid} on")
    count = len(said(third, "epoch"))
    until(lambda: len(said(third, "epoch")) > count + 3 or third.popen.poll(), "more epochs")
    assert third.popen.poll() is None, third.output


def test_claim_outlasts_the_loss_of_rank_zero(site, tmp_path):
    tasks = site.job(site.cluster(worker=3), command(tmp_path), KPS_MIN_WORKERS=2, **PATH)
    until(lambda: len(list(tmp_path.glob("claim-*"))) == 3, "the standby claims")
    tasks["worker 0"].signal(signal.SIGKILL)
    site.start(command(tmp_path), **PATH).fails("Another job is using")
    tasks["worker 1"].says('"rank": 0, "size": 2')
    tasks["worker 1"].signal(signal.SIGTERM)
    assert [tasks[f"worker {i}"].wait() for i in (1, 2)] == [143] * 2, tasks["worker 1"].output
    assert "Cannot save" not in tasks["worker 1"].output


def test_of_jobs_that_start_together_one_goes_on_past_a_damaged_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "RENEWAL_SECONDS", 0.3)
    monkeypatch.setattr(claim, "LAPSE_SECONDS", 2)
    (tmp_path / f"claim-{'0' * 16}-{'0' * 8}").write_text("{")
    (tmp_path / f"unfinished-claim-{'0' * 16}-{'0' * 8}").touch()  # Its next version.
    holders, refused = set(), threading.Barrier(4, timeout=60)

    def contend(job):
        own = claim.Claim(open_storage(str(tmp_path)), str(tmp_path), job)
        with contextlib.suppress(kps.ConfigError):
            own.hold()
            holders.add(job)
        refused.wait()

    threads = [threading.Thread(target=contend, args=(job,)) for job in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(holders) == 1 and len(list(tmp_path.iterdir())) == 1


def test_table_server_keeps_to_the_directory_that_its_job_has_claimed(plain_pool, tmp_path):
    ours, theirs, part = tmp_path / "ours", tmp_path / "theirs", "checkpoint-1-1-00000000"

    def work():
        def ask(kind, directory, name):
            shares = [(bytes(CTable()).hex(), [], 0)]
            arguments = {"name": name} if kind == "save" else {"files": [(name, 0)]}
            chore = {"kind": kind, "directory": str(directory)}
            chore["arguments"] = arguments | {"shares": shares}
            return parts.have_done({1: chore})[1].get("error", "")

        for folder, job in {ours: session.current().id, theirs: "another"}.items():
            claim.Claim(open_storage(str(folder)), str(folder), job).hold()
        rows = f"{part}/rows-00000000-0"
        for kind in ("save", "load"):
            for directory in (theirs, tmp_path / "new"):
                assert "no fit of this job has claimed" in ask(kind, directory, rows)
            for name in (f"../theirs/{rows}", f"{theirs}/{rows}", f"{part}/manifest.json"):
                assert "not the name of a checkpoint's rows" in ask(kind, ours, name)
        (ours / part).symlink_to(theirs)
        assert "is a link" in ask("save", ours, rows)
        (ours / part).unlink()
        assert not ask("save", ours, rows)

    plain_pool.run(work, 1, servers=1)
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*rows*")] == [
        f"ours/{part}/rows-00000000-0"
    ]


@pytest.mark.parametrize("grace", [None, 5], ids=["default", "longer"])
def test_mpirun_kills_a_slow_save_unless_it_is_told_to_wait(site, tmp_path, need, grace):
    need(shutil.which("mpirun"), "openmpi-bin")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    mpirun += ["--mca", "odls_base_sigkill_timeout", grace] if grace else []
    train = command(tmp_path, then={2: "wait"}, breaks=2, fault=2 if grace else 60)
    launcher = site.start([*mpirun, *train], **PATH)
    until(lambda: launcher.output.count('"waiting"') == 2 or launcher.popen.poll(), "both workers")
    launcher.signal(signal.SIGTERM)
    assert launcher.wait() != 0
    assert saved_updates(tmp_path) == ([4, 6] if grace else [2, 4]), launcher.output
    resumed = site.start(command(tmp_path, epochs=4), **PATH)
    assert f"Resuming at epoch {3 if grace else 2}" in resumed.succeeds()
    assert not list(tmp_path.iterdir())
