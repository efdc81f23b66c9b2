"""Tables through checkpoints, and through the loss of servers and workers."""

import functools
import json
import os
import re
import shutil
import signal

import keras
import numpy as np
import pytest
from harness import models, tables
from harness.elastic import Job, await_checkpoints, said
from harness.models import Alone, Together
from harness.tables import KEYS, WIDTH, Sharded, clicks, stored
from harness.tasks import KPS, ROOT, until, warm_script

import kps

KILL = int(signal.SIGKILL)


@pytest.fixture(autouse=True)
def fresh():
    models.reset()


@functools.cache
def plain(epochs=3):
    """Six steps to an epoch."""
    model = tables.three_lookups(side := Alone(2))
    model.compile(keras.optimizers.Adagrad(0.3), "mse")
    history = side.fit(model, *clicks(), epochs=epochs, validation_data=clicks(seed=1)).history
    return [*tables.weights(model), history["val_loss"]]


@pytest.fixture
def start(site, tmp_path):
    def job(workers, least, servers, own=None, **options):
        options["result"] = str(tmp_path / "result.npz")
        return Job(site, workers, least, servers, options=options, own=own, script=["fit_tables"])

    return job


@pytest.fixture
def result(tmp_path):
    return lambda: list(np.load(tmp_path / "result.npz").values())


def at_gate(job, gate, action):
    """Does `action` while worker 0 waits for the file `gate`."""
    job.wait_for("worker 0", "order")
    action()
    gate.touch()


def test_two_copies_outlast_servers_that_are_lost_one_after_another(start, result, tmp_path):
    gates = [tmp_path / name for name in "abc"]
    waits = {
        "step": {"3": str(gates[0])},
        "validation": {"12": str(gates[1])},
        "prediction": {"18": str(gates[2])},
    }
    job = start(2, 1, 4, {"worker 0": waits}, table={"replicas": 2})
    for number, gate in enumerate(gates):
        at_gate(job, gate, functools.partial(job.kill, f"ps {number}"))
    job.ends_alike("ps 0", "ps 1", "ps 2")
    models.assert_close(result(), plain())
    assert "has all its copies" in job["worker 0"].output
    assert "has 1 of its 2 copies" in job["worker 0"].output


@pytest.mark.parametrize(
    ("servers", "victims"),
    [(2, ["ps 0", "ps 1", "worker 0", "ps 0"]), (0, ["worker 0", "worker 1", "worker 2"])],
)
def test_each_update_counts_once_whenever_tasks_are_killed(site, tmp_path, servers, victims):
    """In the end, every copy is one that was rebuilt."""
    options = {"until": str(end := tmp_path / "end")}
    job = Job(site, 3, 2, servers, options=options, script=["count_updates"], KPS_TRANSPORT="tcp")

    def count(text):
        return sum(task.output.count(text) for task in everyone)

    everyone = list(job.tasks.values())
    job.wait_for("worker 2", "step")
    for name in victims:
        job.kill(name)
        everyone.append(job.start(name))
        if name.startswith("worker"):
            job.wait_for(name, "step")
        else:
            copies = count("has all its copies")
            until(lambda copies=copies: count("has all its copies") > copies, f"{name} to return")
            job.wait_for("worker 2", "step")
    end.touch()
    updates = job.ends_alike()["updates"]
    assert said(job["worker 1"], "rows") == [{"values": [5, 5 + updates]}]


def test_server_that_is_told_to_end_hands_over_its_only_copy(start, result, tmp_path):
    job = start(2, 1, 2, {"worker 0": {"step": {"4": str(gate := tmp_path / "gate")}}}, pause=0.05)
    at_gate(job, gate, lambda: job["ps 0"].signal(signal.SIGTERM))
    assert job["ps 0"].wait() == 143
    job.ends_alike("ps 0")
    models.assert_close(result(), plain())


@pytest.mark.parametrize(
    ("table", "ending"),
    [
        ({"replicas": 2}, signal.SIGKILL),
        ({"max_rows": 16_384}, signal.SIGTERM),  # Each of its four buckets takes several blocks.
    ],
    ids=["rebuilt", "handed over"],
)
def test_rows_move_between_servers_and_not_through_rank_0(site, tmp_path, table, ending):
    """Only one server is left in the end, so the rows that are read include moved ones."""
    options = {"until": str(end := tmp_path / "end"), "table": table}
    job = Job(site, 1, 1, 3, options=options, script=["move_rows"])
    worker = job["worker 0"]
    for name in ("ps 0", "ps 1"):
        job.wait_for("worker 0", "step")
        earlier = len(said(worker, "rehomed"))
        job[name].signal(ending)
        job[name].wait()
        until(lambda n=earlier: len(said(worker, "rehomed")) > n, "the rows to move")
    job.wait_for("worker 0", "step")
    end.touch()
    job.ends_alike("ps 0", "ps 1")
    moved = sum(map(int, re.findall(r"(\d+) bytes were moved", worker.output)))
    traffic = sum(each["traffic"] for each in said(worker, "rehomed"))
    assert said(worker, "rows")[0]["error"] < 1e-3
    assert moved > 10**7 and traffic < moved / 20


def test_rebuild_that_is_cut_short_is_made_again(site, tmp_path):
    end, gate = tmp_path / "end", tmp_path / "gate"
    table = {"max_rows": 16_384, "replicas": 3}
    options = {"until": str(end), "table": table, "after_first_block": str(gate)}
    job = Job(site, 1, 1, 4, options=options, script=["move_rows"])
    job.wait_for("worker 0", "step")
    job.kill("ps 0")
    job["worker 0"].says('"moving"')
    job.kill("ps 1")
    gate.touch()
    job["worker 0"].says("has 2 of its 3 copies")
    job.kill("ps 2")
    job["worker 0"].says("has 1 of its 3 copies")
    job.wait_for("worker 0", "step")
    end.touch()
    job.ends_alike("ps 0", "ps 1", "ps 2")
    assert said(job["worker 0"], "rows")[0]["error"] < 1e-3


def test_one_copy_ends_the_job_which_resumes_with_other_servers(start, result, tmp_path):
    backup = [str(tmp_path / "backup"), 2]
    waits = {"worker 0": {"step": {"9": str(gate := tmp_path / "gate")}}}
    job = start(2, 1, 3, waits, backup=backup)
    at_gate(job, gate, lambda: job.kill("ps 1"))
    for name in ("worker 0", "worker 1", "ps 0"):
        job[name].fails("Rows of the table 'sharded_embedding", "are lost", "replicas=2")
    (tmp_path / "gate").unlink()
    job = start(2, None, 0, {"worker 1": {"step": {"15": KILL}}}, backup=backup)
    job["worker 0"].fails("Resuming at epoch 2, batch 3")
    job = start(1, None, 2, backup=backup, table={"replicas": 2})
    job.ends_alike()
    assert "Resuming at epoch 3, batch 3" in job["worker 0"].output
    models.assert_close(result(), plain())
    assert not list((tmp_path / "backup").iterdir())


def test_last_save_outlasts_the_loss_of_a_server(start, tmp_path):
    options = {"backup": [str(tmp_path / "backup")], "during_save": str(gate := tmp_path / "gate")}
    job = start(1, 1, 2, table={"replicas": 2}, epochs=1, **options)
    job["worker 0"].says('"saving"')
    job.kill("ps 0")
    gate.touch()
    job.ends_alike("ps 0")
    assert "Cannot save" not in job["worker 0"].output


@pytest.mark.parametrize("least", [None, 2])
def test_whole_job_that_is_told_to_end_saves_its_tables(start, result, tmp_path, least):
    backup, gate = [str(tmp_path / "backup")], tmp_path / "gate"
    job = start(2, least, 2, {"worker 0": {"step": {"2": str(gate)}}}, backup=backup)
    at_gate(job, gate, lambda: [task.signal(signal.SIGTERM) for task in job.tasks.values()])
    assert [task.wait() for task in job.tasks.values()] == [143] * 4, job["worker 0"].output
    job = start(2, None, 1, backup=backup)
    job.ends_alike()
    assert "Resuming at epoch 1, batch" in job["worker 0"].output
    models.assert_close(result(), plain())


def test_servers_keep_their_parts_in_an_object_store(site, s3, result, tmp_path):
    client, env = s3
    options = {"result": str(tmp_path / "result.npz"), "backup": ["s3://runs/backup", 2]}

    def start(servers, own=None):
        return Job(site, 2, None, servers, options=options, own=own, script=["fit_tables"], **env)

    def names():
        return [each["Key"] for each in client.list_objects(Bucket="runs").get("Contents", ())]

    start(2, {"worker 0": {"step": {"9": KILL}}})["worker 1"].fails("worker 0")
    assert {name[-1] for name in names() if "/rows-" in name} == {"0", "1"}
    (job := start(1)).ends_alike()
    assert "Resuming at epoch 2, batch 3" in job["worker 0"].output and not names()
    models.assert_close(result(), plain())


class StopError(Exception):
    pass


def backed_up(folder, table, stop_at=None):
    def interrupt(epoch, logs):
        if epoch == stop_at:
            raise StopError

    model = tables.tower(table)
    model.compile(kps.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)]
    callbacks += [kps.callbacks.BackupAndRestore(folder, delete_checkpoint=False)] if folder else []
    try:
        Together().fit(model, *clicks(96), *callbacks, epochs=5)
    except StopError:
        await_checkpoints()
    return sorted(stored(table)), tables.weights(model)


def manifests(folder):
    found = [json.loads(file.read_text()) for file in sorted(folder.glob("*/*.json"))]
    assert {manifest["format"] for manifest in found} == {3}
    return [manifest["tables"]["saves"] for manifest in found]


def test_checkpoints_hold_only_changed_rows_and_resume_to_the_same_bits(pool, tmp_path):
    def train(folder, stop_at=None, seed=0):
        keras.utils.set_random_seed(seed)
        table = kps.layers.ShardedEmbedding(10**5, WIDTH, min_count=3, max_rows=20_000)
        if seed == 0:
            (model := tables.tower(table)).compile(kps.DistributedOptimizer("sgd"), "mse")
            for keys in np.split(np.arange(KEYS, KEYS + 30_000), 2):  # They overfill it.
                model.train_on_batch(*clicks(4))  # After an update, earlier writes may be evicted.
                table.write_rows(keys, np.ones((len(keys), WIDTH)))
                kps.barrier()
        return backed_up(folder, table, stop_at)

    pool.run(lambda: train(tmp_path, 4), servers=2)
    saves = manifests(tmp_path)[-1]
    sizes = [sum(size for _, size in save) for save in saves]
    assert [len(save) for save in saves] == [2] * 2 and sizes[0] > 100 * sizes[1]
    assert len({file.stat().st_ino for file in tmp_path.glob("*/rows-*")}) == 8
    shutil.rmtree(min(tmp_path.iterdir()))  # The newer checkpoint does not need the older.
    resumed = pool.run(lambda: train(tmp_path, seed=7), servers=3)[1]
    assert "Resuming at epoch 5" in pool.logs[0] and "damaged" not in pool.logs[0]
    straight = pool.run(lambda: train(None))[0]
    assert resumed[0] == straight[0] and len(resumed[0]) == 20_000
    models.assert_same_bits([resumed[1], straight[1]])


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_damaged_part_gives_way_to_the_checkpoint_before(pool, tmp_path, damage):
    def train(stop_at=None):
        return backed_up(tmp_path, tables.embedding(Sharded(1)), stop_at)

    expected = pool.run(train, n=1)[0]
    part = max(tmp_path.iterdir()) / manifests(tmp_path)[-1][0][0][0]
    data = bytearray(part.read_bytes())
    data[-9] ^= 1
    part.write_bytes(data if damage == "flipped" else data[:-8])
    if damage == "missing":
        part.unlink()
    models.assert_same_bits([pool.run(train, n=1, servers=2)[0][1], expected[1]])
    assert "is damaged" in pool.logs[0] and "Resuming at epoch 5" in pool.logs[0]


def test_checkpoint_of_format_2_resumes_and_refuses_another_table(pool, tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "checkpoint-format-2", tmp_path, dirs_exist_ok=True)

    def train(folder, **options):
        return backed_up(folder, tables.embedding(Sharded(1), **options))[1]

    refusal = "saved with min_count=1, and this one has min_count=2"
    pool.fail(lambda: train(tmp_path, min_count=2), kps.ConfigError, refusal)
    resumed = pool.run(lambda: train(tmp_path), servers=1)[0]
    assert "Resuming at epoch 4" in pool.logs[0]
    models.assert_close(resumed, pool.run(lambda: train(None))[0], 1e-4)


def test_server_that_cannot_see_the_backup_dir_is_named(site, tmp_path, need):
    need(shutil.which("unshare") and not os.geteuid(), "root and unshare")
    cluster = site.cluster(worker=1, ps=1)
    hidden = f"mount -t tmpfs none {tmp_path} && exec {' '.join(KPS)} server"
    site.task(cluster, "ps", 0, ["unshare", "--mount", "sh", "-c", hidden])
    options = json.dumps({"backup": [str(tmp_path)]})
    worker = site.task(cluster, "worker", 0, warm_script("fit_tables", options))
    worker.fails("ps 0 cannot see its files", "shared file system")
