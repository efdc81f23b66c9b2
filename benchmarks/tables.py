"""The cases that measure sharded tables."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import clicks
from benchmarks.contestant import Contestant
from benchmarks.crew import Crew
from benchmarks.footprint import megabytes
from benchmarks.report import Table
from benchmarks.testbed import Testbed

_ROUNDS = 5
_FULL_ROWS, _FULL_WIDTH = 15_625_000, 64  # With Adam's two slots, 12 GB.


def _pooled(table: Any, length: int, distributed: bool = True) -> Any:
    import keras

    import kps

    layers = [table, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((length,), dtype="int32"), *layers])
    model.compile(kps.DistributedOptimizer("adam") if distributed else "adam", "mse")
    return model


def _step_seconds(model: Any, data: Any, steps: int, *callbacks: Any, alone: bool = False) -> float:
    """The mean step of a `fit`, after its first two."""
    import keras

    import kps

    marks: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: marks.append(time.monotonic())
    )
    ours = [] if alone else [kps.callbacks.BroadcastGlobalVariablesCallback(0)]
    options = {"steps_per_epoch": 2 + steps, "shuffle": False, "verbose": 0}
    model.fit(data, callbacks=[*ours, clock, *callbacks], **options)
    return (marks[-1] - marks[1]) / steps


def _uniform(rows: int, lookups: int, steps: int) -> Any:
    import tensorflow as tf

    keys = np.random.default_rng().integers(
        rows, size=(2 + steps, lookups // 16, 16), dtype="int32"
    )
    return tf.data.Dataset.from_tensor_slices((keys, np.ones((*keys.shape[:2], 1), "float32")))


def lookup_seconds(
    me: Contestant, kind: str, rows: int, width: int, lookups: int, steps: int
) -> float:
    """In a worker. A sharded table begins with all its rows, and plain Keras runs on one alone."""
    import keras

    import kps

    if kind == "plain" and me.rank:
        return 0.0
    if (key := repr((kind, rows, width))) not in me.kept:
        layer = kps.layers.ShardedEmbedding if kind == "sharded" else keras.layers.Embedding
        me.kept[key] = _pooled(table := layer(rows, width), 16, kind != "plain")
        for keys in (
            np.array_split(np.arange(rows), 100)[me.rank :: me.size] if kind == "sharded" else ()
        ):
            table.write_rows(keys, np.full((len(keys), width), 0.01, "float32"))
    return _step_seconds(me.kept[key], _uniform(rows, lookups, steps), steps, alone=kind == "plain")


def forget(me: Contestant) -> None:
    me.kept.clear()


def _medians(runs: dict[str, Callable[[], float]]) -> dict[str, float]:
    """They take turns, after one round that does not count."""
    rounds = [{name: run() for name, run in runs.items()} for _ in range(1 + _ROUNDS)][1:]
    return {name: statistics.median(each[name] for each in rounds) for name in runs}


def _on(crew: Crew, function: Any, *arguments: Any) -> Callable[[], float]:
    return lambda: float(max(crew.call("call", __name__, function.__name__, *arguments)))


def table_step(names: Sequence[str]) -> list[Table]:
    """256 lookups on each worker in 1,000,000 x 64, with Adam."""
    table = Table("A step with a large table", ["", "ms", "times as fast as plain Keras"])
    with Testbed(4) as bed, Crew(bed, [0, 1]) as crew:
        crew.start()
        for servers in ([], [2, 3]):
            crew.join("Kps", servers).call("call", __name__, "forget")
            kinds = {
                "plain Keras, one process": ("plain", 5),
                "`keras.layers.Embedding` on 2 workers": ("whole", 5),
                f"`ShardedEmbedding` on 2 workers and {len(servers)} ps tasks": ("sharded", 300),
            }
            runs = {
                k: _on(crew, lookup_seconds, v[0], 10**6, 64, 256, v[1]) for k, v in kinds.items()
            }
            seconds = _medians(runs)
            for name in list(kinds)[2 if servers else 0 :]:
                ratio = seconds["plain Keras, one process"] / seconds[name]
                table.add(name, f"{seconds[name] * 1e3:.1f}", f"{ratio:.1f}")
    return [table]


def table_growth(names: Sequence[str]) -> list[Table]:
    """Full tables of 16 columns with Adam, and uniform keys, on 2 workers and 2 ps tasks."""
    header = ["lookups on each worker", "1 million rows, ms", "50 million rows, ms", "growth"]
    table = Table("A step, by the table's size", header)
    with Testbed(4) as bed, Crew(bed, [0, 1]) as crew:
        crew.start().join("Kps", [2, 3])
        for lookups, steps in ((256, 500), (4096, 200), (65536, 20)):
            sizes = {str(rows): rows for rows in (10**6, 50 * 10**6)}
            runs = {
                k: _on(crew, lookup_seconds, "sharded", n, 16, lookups, steps)
                for k, n in sizes.items()
            }
            small, large = _medians(runs).values()
            cells = f"{small * 1e3:.2f}", f"{large * 1e3:.2f}", f"{large / small - 1:.0%}"
            table.add(f"{lookups:,}", *cells)
    return [table]


def click_seconds(me: Contestant, steps: int) -> float:
    if "clicks" not in me.kept:
        me.kept["clicks"] = clicks.keras_model(), clicks.batches(me.rank)
    return _step_seconds(*me.kept["clicks"], steps)


def _start_strategy(crew: Crew) -> Callable[[str], Callable[[], float]]:
    hosts = {"worker": [0, 1], "ps": [2, 3], "chief": [4]}
    cluster = {kind: [f"{crew.bed.ip(h)}:19000" for h in own] for kind, own in hosts.items()}
    for kind, own in hosts.items():
        for index, host in enumerate(own):
            config = json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})
            command = [sys.executable, "-m", "benchmarks.clicks"]
            chief = crew.spawn(host, command, kind == "chief", TF_CONFIG=config)

    def run(variant: str) -> float:
        os.write(chief.stdin.fileno(), f"{variant} 20\n".encode())
        return float(crew.line_of(chief))

    return lambda variant: lambda: run(variant)


def click_model(names: Sequence[str]) -> list[Table]:
    """26 tables with Adagrad, on 2 workers and 2 ps tasks. Each worker's batch is 4,096."""
    peer = "ParameterServerStrategy"
    table = Table(
        "A click model: examples a second",
        ["links", "kps", peer, "kps over that", "the same with `tf.unique`", "kps over that"],
    )
    with Testbed(5) as bed, Crew(bed, [0, 1]) as crew:
        strategy = _start_strategy(crew)
        crew.start().join("Kps", [2, 3])
        for megabits in (400, 1000, 10000):
            bed.shape(megabits)
            runs = {
                "kps": _on(crew, click_seconds, 20),
                **{v: strategy(v) for v in ("all", "distinct")},
            }
            ours, *theirs = (2 * clicks.BATCH / seconds for seconds in _medians(runs).values())
            cells = [cell for rate in theirs for cell in (f"{rate:,.0f}", f"{ours / rate:.1f}")]
            table.add(f"{megabits:,} Mbit/s", f"{ours:,.0f}", *cells)
    return [table]


def fill_by_training(me: Contestant) -> None:
    import tensorflow as tf

    import kps

    me.kept["full"] = model = _pooled(kps.layers.ShardedEmbedding(_FULL_ROWS, _FULL_WIDTH), 125)
    keys = np.arange(_FULL_ROWS, dtype="int32").reshape(-1, 500, 125)[me.rank :: me.size]
    data = tf.data.Dataset.from_tensor_slices((keys, np.ones((*keys.shape[:2], 1), "float32")))
    _step_seconds(model, data, len(keys) - 2)
    if model.layers[0].count_rows() != _FULL_ROWS:
        raise AssertionError("The table lacks rows.")


def checkpoint_seconds(me: Contestant, folder: str) -> list[float]:
    """Of three epochs of a few steps. The first's checkpoint has all rows."""
    import keras

    import kps

    marks: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_, **__: marks.append(time.monotonic())
    )
    ours = [
        kps.callbacks.BroadcastGlobalVariablesCallback(0),
        kps.callbacks.BackupAndRestore(folder),
    ]
    keys = np.random.default_rng().integers(_FULL_ROWS, size=(640, 125), dtype="int32")
    me.kept["full"].fit(keys, np.ones((len(keys), 1)), 64, 3, 0, [*ours, clock])
    return list(np.diff(marks))


def file_seconds(me: Contestant, path: str, loads: bool) -> float:
    import kps

    began, model = time.monotonic(), me.kept["full"]
    if me.rank == 0 and loads:
        keys = np.random.default_rng().integers(_FULL_ROWS, size=(1024, 125), dtype="int32")
        theirs = kps.load_model(path).predict(keys, verbose=0)
        if not np.array_equal(theirs, model.predict(keys, verbose=0)):
            raise AssertionError("The loaded model predicts otherwise.")
    elif me.rank == 0:
        model.save(path)
    return time.monotonic() - began


def table_memory(names: Sequence[str]) -> list[Table]:
    """12 GB of rows and Adam's slots on 4 ps tasks. It needs 40 GB of disk."""
    table, own = Table("A table of 12 GB", ["", "measured"]), _FULL_ROWS * _FULL_WIDTH * 12e-6
    with Testbed(6) as bed, Crew(bed, [0, 1]) as crew, tempfile.TemporaryDirectory() as folder:
        crew.start().join("Kps", [2, 3, 4, 5]).call("call", __name__, "fill_by_training")
        first, later = crew.call("call", __name__, "checkpoint_seconds", folder)[0]
        table.add("an epoch of 160,000 lookups with the first checkpoint", f"{first:.1f} s")
        table.add("the same with a later one", f"{later:.1f} s")
        for label, loads in (("`model.save`", False), ("`kps.load_model` and `predict`", True)):
            seconds = _on(crew, file_seconds, str(Path(folder, "model.keras")), loads)()
            table.add(label, f"{seconds:.0f} s")
        worker = max(megabytes(pid, "VmHWM") for pid in crew.pids)
        servers = sum(megabytes(pid, "VmHWM") for pid in crew.server_pids)
        table.add("a worker's peak memory through all that", f"{worker / 1000:.2f} GB")
        table.add("the servers' peak memory, over the rows' own bytes", f"{servers / own:.2f}")
    return [table]
