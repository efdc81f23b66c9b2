"""An elastic job whose faults are scripted by task and step, and what its workers report."""

import functools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from harness.tasks import KPS, PATIENCE, until, warm_script

ROWS, BATCH = 48, 2
NUMPY = {"script": ["elastic_numpy"]}  # For a `Job` in whose question Keras has no part.


def say(kind, **fields):
    sys.stdout.write(f"@{json.dumps([kind, fields])}\n")


def said(task, kind):
    *whole, _ = task.output.split("\n")  # The last may be on its way.
    lines = (json.loads(line[1:]) for line in whole if line.startswith("@["))
    return [fields for theirs, fields in lines if theirs == kind]


def build(options):
    import keras

    import kps

    keras.utils.set_random_seed(options.get("seed", os.getpid()))
    layers = [keras.layers.Dense(options.get("width", 8), "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    chosen = {"mode": options.get("mode", "sync")}
    if name := options.get("compression"):
        chosen["compression"] = getattr(kps.compression, name)(*options.get("setting", ()))
    if chosen["mode"] == "local":
        chosen["sync_every"] = 3
    optimizer = keras.optimizers.Adam(0.01, **options.get("optimizer", {}))
    model.compile(
        kps.DistributedOptimizer(optimizer, **chosen), "mse", **options.get("compile", {})
    )
    return model


def rows():
    """A row's first value tells which one it is."""
    import numpy as np

    x = np.random.default_rng(0).normal(size=(ROWS, 4)).astype("float32")
    x[:, 0] = np.arange(ROWS) / ROWS
    return x, np.tanh(x[:, 1:2] + x[:, :1])


def digest(model):
    import hashlib

    # In local mode each host has its own moments.
    is_local = '"local"' in " ".join(sys.argv)
    variables = model.weights + [v for v in model.optimizer.variables if not (is_local and v.shape)]
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()


def await_checkpoints():
    """So that a test knows which of them are on the disk."""
    for thread in threading.enumerate():
        if thread.name == "kps-checkpoint":
            thread.join(PATIENCE)


def act(options, hook, updates):
    """Does `options[hook][updates]`: sends this process that signal, or waits for that file."""
    if order := options.get(hook, {}).pop(str(updates), None):
        await_checkpoints()
        say("order", hook=hook, updates=updates)
        if isinstance(order, int):
            os.kill(os.getpid(), order)
        else:
            until(Path(order).exists, order)


def director(options):
    """A callback that reports each step and epoch, and calls `act` at each hook."""
    import keras

    import kps

    class Director(keras.callbacks.Callback):
        def act(self, hook):
            act(options, hook, int(self.model.optimizer.iterations))

        def on_train_batch_begin(self, batch, logs=None):
            self.act("step")
            time.sleep(options.get("pause", 0))

        def on_train_batch_end(self, batch, logs=None):
            updates = int(self.model.optimizer.iterations)
            say("step", epoch=self.epoch, batch=batch, updates=updates, size=kps.size())
            self.act("step_end")

        def on_test_begin(self, logs=None):
            self.act("validation")

        def on_predict_begin(self, logs=None):
            self.act("prediction")

        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_epoch_end(self, epoch, logs=None):
            self.act("epoch_end")
            say("epoch", epoch=epoch, rank=kps.rank(), size=kps.size(), loss=logs["loss"])
            if (end := options.get("until")) and Path(end).exists():
                self.model.stop_training = True

        def on_train_end(self, logs=None):
            self.act("train_end")

    return Director()


def report(model):
    import kps

    updates = int(model.optimizer.iterations)
    say("end", digest=digest(model), updates=updates, rank=kps.rank(), size=kps.size())


def train():
    import kps

    options = json.loads(sys.argv[1])
    kps.init()
    model, data = build(options), kps.shard(rows())
    callbacks = [kps.callbacks.BroadcastGlobalVariablesCallback(0), director(options)]
    callbacks.append(kps.callbacks.MetricAverageCallback())
    if backup := options.get("backup"):
        callbacks.append(kps.callbacks.BackupAndRestore(*backup))
    model.fit(
        *data,
        validation_data=data if "validation" in options else None,
        batch_size=options.get("batch", BATCH),
        epochs=options.get("epochs", 3),
        shuffle=False,
        callbacks=callbacks,
        verbose=0,
    )
    report(model)


def _all_fired(task, options):
    """A fault that never comes would leave its test with nothing to show."""
    hooks = ("step", "step_end", "validation", "prediction", "epoch_end", "train_end")
    planned = {(hook, int(updates)) for hook in hooks for updates in options.get(hook, {})}
    fired = {(order["hook"], order["updates"]) for order in said(task, "order")}
    assert planned <= fired, f"These faults never fired: {planned - fired}"


class Job:
    """`options` go to every worker, and `own` ones to the task of that name.

    `script` is a name, and the arguments that follow the options.
    The tasks in `apart` share no memory, and `on` is a test bed with the host of each task.
    Those in `late` are not started.
    """

    def __init__(self, site, workers, least, servers=0, *, options=None, own=None, **more):
        self.script, self.apart = more.pop("script", ["elastic_fit"]), more.pop("apart", ())
        late = more.pop("late", ())
        self.bed, places = more.pop("on", (None, ()))
        self.site, self.options = site, options or {}
        self.env = {"KPS_MIN_WORKERS": least or "", "TF_NUM_INTRAOP_THREADS": 1, **more}
        self.cluster = site.cluster(worker=workers, ps=servers)
        self.names = [f"{k} {i}" for k, all in self.cluster.items() for i in range(len(all))]
        self.hosts = dict(zip(self.names, places, strict=False))
        if self.bed:
            ips = (f"{self.bed.ip(host)}:{2222 + i}" for i, host in enumerate(places))
            self.cluster = {k: [next(ips) for _ in all] for k, all in self.cluster.items()}
        self.tasks = {}
        for name in (name for name in self.names if name not in late):
            self.start(name, **(own or {}).get(name, {}))

    def start(self, name, **own):
        kind, index = name.split()
        command = warm_script(self.script[0], json.dumps(self.options | own), *self.script[1:])
        if self.bed:
            command = command.on(self.bed, self.hosts[name])
        if kind == "ps":
            command = [*(self.bed.on(self.hosts[name]) if self.bed else []), *KPS, "server"]
        env = self.env | ({"KPS_TRANSPORT": "tcp"} if name in self.apart else {})
        self.tasks[name] = self.site.task(self.cluster, kind, int(index), command, **env)
        if kind == "worker":
            self.site.checks.append(
                functools.partial(_all_fired, self.tasks[name], self.options | own)
            )
        return self.tasks[name]

    def __getitem__(self, name):
        return self.tasks[name]

    def wait_for(self, name, kind, **fields):
        """Until that task says such a thing from now on."""
        task, skipped = self[name], len(said(self[name], kind))

        def found():
            ended = task.popen.poll() is not None
            match = any(fields.items() <= each.items() for each in said(task, kind)[skipped:])
            assert match or not ended, task.output
            return match

        until(found, f"{kind} {fields} on {name}")

    def kill(self, name):
        self[name].signal(signal.SIGKILL)
        self[name].wait()

    def ends_alike(self, *without):
        """The other tasks succeed, and the workers among them hold the same bits."""
        rest = {name: task for name, task in self.tasks.items() if name not in without}
        for task in rest.values():
            assert "drifted" not in task.succeeds()
        ends = [said(task, "end")[-1] for name, task in rest.items() if name.startswith("worker")]
        assert len({end["digest"] for end in ends}) == 1
        assert sorted(end["rank"] for end in ends) == list(range(len(ends)))
        return ends[0]
