"""The cases for compression and asynchronous mode: 4 worker hosts on links of 100 Mbit/s."""

import contextlib
import hashlib
import runpy
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import kps
from benchmarks import workloads
from benchmarks.contestant import Contestant
from benchmarks.crew import ROOT, Crew
from benchmarks.learners import image_network
from benchmarks.race import summary
from benchmarks.report import Table
from benchmarks.testbed import Testbed
from benchmarks.training import FASHION_MNIST
from kps.compression import BF16, FP16, Dithering, OneBit, RandomK, TopK
from kps.engine import library
from kps.engine.codecs import codec_of

COMPRESSORS = {
    "FP16()": FP16(),
    "BF16()": BF16(),
    "Dithering(7)": Dithering(7),
    "RandomK(0.25)": RandomK(0.25),
    "TopK(0.1)": TopK(0.1),
    "OneBit()": OneBit(),
    "TopK(0.01)": TopK(0.01),
}
PLAIN = "uncompressed"
EPOCHS, BATCH, SEEDS, GOAL = 5, 64, range(3), 0.88
SLEEPING_STEPS, SLOWDOWN = 40, 4


@contextlib.contextmanager
def _four_hosts() -> Iterator[Crew]:
    with Testbed(4) as bed, Crew(bed, range(4)) as crew:
        bed.shape(100)
        yield crew.start().join("Kps")


def codecs(names: Sequence[str]) -> list[Table]:
    """Each codec alone on one core, through memory and not only the cache."""
    table = Table("Encoding and decoding, with feedback: GB/s of input on one core", ["", "GB/s"])
    values = np.random.default_rng(0).standard_normal(1 << 24, "float32")
    for name, compressor in COMPRESSORS.items():
        codec, residual, decoded = codec_of(compressor), np.zeros_like(values), values.copy()
        kept, rates = residual.ctypes.data if codec.has_feedback else None, []
        for seed in range(8):
            began = time.monotonic()
            library.load().kps_round_trip(
                *codec[:2], values.ctypes.data, kept, values.size, seed, decoded.ctypes.data
            )
            rates.append(values.nbytes / (time.monotonic() - began))
        table.add(f"`{name}`", summary(rates[1:], 1e9))
    return [table]


def prepare(me: Contestant, name: str) -> bytes:
    """In a worker: sets an exchange up, checks that it points the right way, and digests it."""
    import tensorflow as tf

    if "gradients" not in me.kept:
        random = np.random.default_rng(me.rank)
        shapes = workloads.SHAPES["ResNet-50"]
        me.kept["gradients"] = [tf.Variable(random.standard_normal(s, "float32")) for s in shapes]
    me.exchanges[name] = tf.function(
        lambda: kps.push_pull(me.kept["gradients"], compression=COMPRESSORS.get(name), name=name)
    )
    mean = np.concatenate([np.ravel(tensor) for tensor in me.exchanges[name]()])
    exact = me.kept.setdefault("exact", mean)
    if mean @ exact < 0.1 * np.linalg.norm(mean) * np.linalg.norm(exact):
        raise AssertionError(f"{name} does not resemble the exact mean.")
    return hashlib.sha256(mean.data).digest()


def compression(names: Sequence[str]) -> list[Table]:
    """One exchange of ResNet-50's gradients, with each compressor."""
    times: dict[str, list[float]] = {name: [] for name in (PLAIN, *COMPRESSORS)}
    traffic = {}
    with _four_hosts() as crew:
        for name in times:
            if len(set(crew.call("call", __name__, "prepare", name))) > 1:
                raise SystemExit(f"With {name}, the workers got different bits.")
        for _ in range(3):
            for name, each in times.items():
                before = _traffic(crew.bed)
                each.append(crew.time(name))
                traffic[name] = _traffic(crew.bed) - before
    header = ["", "seconds", "times faster", "times fewer bytes sent", "and received"]
    table = Table("One exchange of ResNet-50's gradients", header)
    for name, each in times.items():
        faster = statistics.median(times[PLAIN]) / statistics.median(each)
        fewer = (traffic[PLAIN] / traffic[name]).min(axis=0)  # On the host that gains least.
        table.add(_shown(name), summary(each, 1), *(f"{ratio:.2f}" for ratio in (faster, *fewer)))
    return [table]


def _traffic(bed: Testbed) -> Any:
    return np.array([(bed.bytes_sent(host), bed.bytes_received(host)) for host in bed.hosts])


def _shown(name: str) -> str:
    return name if name == PLAIN else f"`{name}`"


def train(me: Contestant, options: dict[str, Any], seed: int) -> tuple[float, float, float]:
    """In a worker: the test accuracy, the seconds to `GOAL`, and the seconds in all."""
    import keras

    example = runpy.run_path(str(ROOT / "examples" / "keras_mnist.py"))
    if "fashion" not in me.kept:
        me.kept["fashion"] = [kps.shard(split) for split in example["load"](FASHION_MNIST)]
    rows, test = me.kept["fashion"]
    keras.utils.set_random_seed(seed)
    model = image_network()
    rate = keras.optimizers.schedules.CosineDecay(0.004, EPOCHS * -(-len(rows[0]) // BATCH))
    optimizer = kps.DistributedOptimizer(keras.optimizers.Adam(rate), **options)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    marks, quarter = [], len(rows[0]) // BATCH // 4

    def mark(batch: int, logs: object = None) -> None:
        if batch % quarter == 0:
            marks.append((time.monotonic(), model.get_weights()))

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=mark, on_train_end=lambda _: mark(0))
    ours = kps.callbacks.BroadcastGlobalVariablesCallback(0)
    model.fit(*rows, batch_size=BATCH, epochs=EPOCHS, callbacks=[ours, clock], verbose=0)

    def accuracy(weights: Any) -> float:
        model.set_weights(weights)
        return float(kps.push_pull(model.evaluate(*test, batch_size=250, verbose=0)[1]))

    reached = next((at for at, weights in marks[1:] if accuracy(weights) >= GOAL), float("inf"))
    return accuracy(marks[-1][1]), reached - marks[0][0], marks[-1][0] - marks[0][0]


def slow_training(names: Sequence[str]) -> list[Table]:
    """Fashion-MNIST, with each compressor and in asynchronous mode."""
    variants: dict[str, dict[str, Any]] = {PLAIN: {}}
    variants |= {name: {"compression": compressor} for name, compressor in COMPRESSORS.items()}
    variants['mode="async"'] = {"mode": "async"}
    runs: dict[str, list[tuple[float, float, float]]] = {name: [] for name in variants}
    with _four_hosts() as crew:
        for seed in SEEDS:
            for name, options in variants.items():
                runs[name].append(crew.call("call", __name__, "train", options, seed)[0])
    header = ["", "mean test accuracy, %", "by seed", f"seconds to {GOAL:.0%}", "seconds in all"]
    table = Table(f"Fashion-MNIST, {EPOCHS} epochs, {len(SEEDS)} seeds", header)
    for name, results in runs.items():
        accuracies, to_goal, in_all = zip(*results, strict=True)
        table.add(
            _shown(name),
            f"{100 * statistics.mean(accuracies):.2f}",
            ", ".join(f"{100 * each:.1f}" for each in accuracies),
            summary(to_goal, 1),
            summary(in_all, 1),
        )
    return [table]


def sleeping_step(me: Contestant, options: dict[str, Any], compute: float, steps: int) -> float:
    """In a worker: the mean step of an epoch in which the workers take turns at being slow."""
    import keras

    if repr(options) not in me.kept:
        model = me.kept[repr(options)] = keras.Sequential([keras.layers.Dense(512)])
        model.compile(kps.DistributedOptimizer("sgd", **options), "mse")

    def sleep(batch: int, logs: object = None) -> None:
        time.sleep(compute * (SLOWDOWN if batch % me.size == me.rank else 1))

    x = np.random.default_rng(me.rank).standard_normal((steps, 1024), "float32")
    ours = kps.callbacks.BroadcastGlobalVariablesCallback(0)
    callbacks = [ours, keras.callbacks.LambdaCallback(on_train_batch_begin=sleep)]
    kps.barrier()
    began = time.monotonic()
    me.kept[repr(options)].fit(x, x[:, :512], batch_size=1, callbacks=callbacks, verbose=0)
    return (time.monotonic() - began) / steps


def stragglers(names: Sequence[str]) -> list[Table]:
    """2 MB of weights, and compute simulated by sleeping for as long as an exchange takes."""
    variants: dict[str, dict[str, Any]] = {
        'mode="sync"': {},
        'mode="async"': {"mode": "async"},
        'mode="async", max_staleness=1': {"mode": "async", "max_staleness": 1},
    }
    with _four_hosts() as crew:

        def step(options: dict[str, Any], compute: float, steps: int) -> float:
            return float(max(crew.call("call", __name__, "sleeping_step", options, compute, steps)))

        for options in variants.values():
            step(options, 0, 2)
        wire = step({}, 0, 20)
        steps = {name: step(options, wire, SLEEPING_STEPS) for name, options in variants.items()}
    title = f"Compute and wire {wire * 1e3:.0f} ms each; one worker in turn {SLOWDOWN} times slower"
    table = Table(title, ["", "ms a step", "samples a second, over sync's"])
    for name, seconds in steps.items():
        table.add(
            f"`{name}`", f"{seconds * 1e3:.0f}", f"{next(iter(steps.values())) / seconds:.2f}"
        )
    return [table]
