"""The scripts of `benchmarks.one_line`. The first argument names one."""

import contextlib
import os
import runpy
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import kps
from benchmarks.chaos_worker import say
from benchmarks.crew import ROOT
from benchmarks.training import FASHION_MNIST
from kps.runtime import session


class Device(keras.layers.Layer):
    """Sleeps for each row, as a worker does that waits for an accelerator of its own."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds, self.supports_masking = [seconds], True

    def stop(self) -> None:
        self._seconds[0] = 0

    def call(self, x: Any) -> Any:
        def sleep(rows: Any) -> Any:
            time.sleep(rows * self._seconds[0])
            return rows

        with tf.control_dependencies([tf.numpy_function(sleep, [tf.shape(x)[0]], tf.int32)]):
            return tf.identity(x)

    def compute_output_shape(self, shape: Any) -> Any:
        return shape


def example(name: str) -> tuple[Any, Any, Any]:
    """Returns an example's training data, model and arguments of `compile`."""
    keras.utils.set_random_seed(0)
    if name == "text":
        code = runpy.run_path(str(ROOT / "examples" / "text_embedding.py"))
        return code["load"]()[0], code["build_model"](), (keras.optimizers.Adam(0.003), "bce")
    loss = "sparse_categorical_crossentropy"
    code = runpy.run_path(str(ROOT / "examples" / "keras_mnist.py"))
    train = code["load"](FASHION_MNIST if name == "images" else "digits")[0]
    return train, code["build_model"](*train[0].shape[1:]), (keras.optimizers.Adam(0.002), loss)


def cost(name: str, rounds: str) -> None:
    """Both ways take turns in one job, since a machine's speed drifts."""
    kps.distribute()
    job, timed = session.current(), {"shard": list[float](), "one line": list[float]()}
    settings, models, began = {"shard": None, "one line": job.dealing}, {}, [0.0]
    for way in [*timed] * int(rounds):
        job.dealing = settings[way]
        if way not in models:
            train, model, (optimizer, loss) = example(name)
            optimizer = kps.DistributedOptimizer(optimizer)
            model.compile(optimizer, loss, metrics=["accuracy"])
            models[way], data = model, [np.resize(x, (128 * 60, *x.shape[1:])) for x in train]

        def end(*_: Any, times: list[float] = timed[way]) -> None:
            times.append((time.perf_counter() - began[0]) / 60)

        clock = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: began.insert(0, time.perf_counter()), on_epoch_end=end
        )
        own = (
            []
            if job.dealing
            else [
                kps.callbacks.BroadcastGlobalVariablesCallback(0),
                kps.callbacks.MetricAverageCallback(),
            ]
        )
        given, size = (data, 128) if job.dealing else (kps.shard(data), 128 // kps.size())
        models[way].fit(*given, batch_size=size, callbacks=[*own, clock], verbose=0)
    ratios = np.divide(timed["one line"], timed["shard"])[1:]
    say("end", *(statistics.median(times[1:]) for times in timed.values()), np.median(ratios))


def unequal(slowdown: str) -> None:
    kps.distribute()
    device = Device(0.003 * (float(slowdown) if kps.rank() == 3 else 1))
    model = keras.Sequential([keras.Input((8,)), device, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x, ends, cuts = np.random.normal(size=(128 * 30, 8)), [], set()

    def note(*_: Any) -> None:
        ends.append(time.perf_counter())
        cuts.add(tuple(session.current().dealing.speeds.cut(128)))

    clock = keras.callbacks.LambdaCallback(on_epoch_end=note)
    model.fit(x, x[:, 0], 128, epochs=4, callbacks=[clock], verbose=0)
    say("end", (ends[-1] - ends[1]) / 60, sorted(cuts))


class Counted(np.memmap[Any, Any]):
    rows_read = 0

    def __getitem__(self, rows: Any) -> Any:
        Counted.rows_read += len(rows) if isinstance(rows, np.ndarray) else 0
        return np.asarray(self)[rows]


def resume(folder: str, stop_at: str) -> None:
    kps.distribute()
    x = Counted(f"{folder}/rows", "float32", "r", shape=(10_000_000, 4))
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    steps: list[float] = []

    def note(batch: int, logs: Any) -> None:
        steps.append(time.perf_counter())
        if batch == int(stop_at):
            raise InterruptedError

    backup = keras.callbacks.BackupAndRestore(f"{folder}/backup", save_freq=900)
    callbacks = [backup, keras.callbacks.LambdaCallback(on_train_batch_begin=note)]
    began = time.perf_counter()
    with contextlib.suppress(InterruptedError):
        model.fit(x, np.zeros(len(x), "float32"), 10_000, callbacks=callbacks, verbose=0)
    say("end", Counted.rows_read, len(steps), steps[0] - began)


def through_kills(name: str, steps: str, slow_steps: str, folder: str) -> None:
    """Only the first `slow_steps` sleep. Sleeping changes no number."""
    kps.distribute(micro_batch_size=10 if name == "images" else None)
    train, inner, (optimizer, loss) = example(name)
    size, seconds = (120, 0.004) if name == "images" else (48, 0.015)
    model = keras.Sequential([device := Device(seconds), inner])
    model.compile(optimizer, loss)
    rows = len(train[0]) // size // 10 * 10 * size  # So that epochs have ten whole batches.

    def note(batch: int, logs: Any) -> None:
        say("step", time.monotonic(), kps.size())
        say("update", updates := int(optimizer.iterations), time.monotonic())
        if updates >= int(slow_steps):
            device.stop()

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    options = {
        "epochs": int(steps) // 10,
        "steps_per_epoch": 10,
        "callbacks": [clock],
        "verbose": 0,
    }
    history = model.fit(*(x[:rows] for x in train), size, **options).history
    if kps.rank() == 0:
        np.save(f"{folder}/weights.npy", np.concatenate([x.ravel() for x in model.get_weights()]))
    say("end", history["loss"])


def main(arguments: Sequence[str]) -> None:
    say("pid", os.getpid())
    globals()[arguments[0]](*arguments[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
