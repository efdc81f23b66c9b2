"""The cases for training across the internet: 4 hosts, 100 Mbit/s and round trips of 100 ms."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import kps
from benchmarks.contestant import Contestant
from benchmarks.crew import Crew
from benchmarks.learners import TASKS
from benchmarks.long_links import LongLinks
from benchmarks.report import Table
from benchmarks.testbed import Testbed
from kps.compression import Dithering, OneBit, PowerSGD

_SEEDS, _MARKS, _TIMED_STEPS = range(3), 16, 20
_PLAIN, _LOCAL = "uncompressed", {"mode": "local", "compression": Dithering(7)}
_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "images": {
        _PLAIN: {},
        "`Dithering(7)`": {"compression": Dithering(7)},
        "`OneBit()`": {"compression": OneBit()},
        "`PowerSGD(2)`": {"compression": PowerSGD(2)},
        "`PowerSGD(4, bits=8)`": {"compression": PowerSGD(4, bits=8)},
        "local, `Dithering(7)`": _LOCAL,
    },
    "text": {
        _PLAIN: {},
        "`PowerSGD(6, bits=8)`": {"compression": PowerSGD(6, bits=8)},
        "local, `Dithering(7)`": _LOCAL,
    },
}
_OUTERS = ((1.0, 0.0), (1.0, 0.5), (0.7, 0.7), (0.7, 0.9))  # Rates and momenta.


class _Run(NamedTuple):
    """From the end of the first step, which traces. Each mark is seconds, steps and the score."""

    seconds: float
    waited: float
    marks: list[tuple[float, int, float]]


def train(me: Contestant, name: str, options: dict[str, Any], seed: int, steps: int) -> Any:
    """In a worker: one long epoch. With fewer steps than the task has, it is only timed."""
    import keras

    task, options = TASKS[name], dict(options)
    (x, y), test = task.data()
    random, wanted = np.random.default_rng(seed), steps * task.batch * me.size
    passes = [random.permutation(len(x)) for _ in range(-(-wanted // len(x)))]
    own = np.concatenate(passes)[:wanted][me.rank :: me.size]
    keras.utils.set_random_seed(seed)
    model = task.network()
    if outer := options.pop("outer", None):
        options["outer_optimizer"] = keras.optimizers.SGD(*outer, nesterov=True)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, task.steps - task.warm_up, warmup_target=task.rate, warmup_steps=task.warm_up
    )
    optimizer = kps.DistributedOptimizer(keras.optimizers.Adam(rate), **options)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    marks = []

    class Clock(keras.callbacks.Callback):
        save_freq = task.steps // _MARKS  # So that it sees the shared model, as a checkpoint does.

        def on_train_batch_end(self, batch: int, logs: object = None) -> None:
            if batch == 0 or (batch + 1) % self.save_freq == 0:
                self.mark(batch + 1)

        def mark(self, step: int) -> None:
            marks.append((time.monotonic(), step, kps.stats()["wait_seconds"], model.get_weights()))

    ours, clock = kps.callbacks.BroadcastGlobalVariablesCallback(0), Clock()
    model.fit(x[own], y[own], task.batch, shuffle=False, callbacks=[ours, clock], verbose=0)
    clock.mark(steps)
    began, _, waited_before, _ = marks[0]
    scored = []
    # Each worker scores some of the later marks.
    for at, step, _, weights in (
        marks[: _MARKS // 2 : -1][me.rank :: me.size] if steps == task.steps else ()
    ):
        model.set_weights(weights)
        scored.append((at - began, step, task.score(model, test)))
    return marks[-1][0] - began, marks[-1][2] - waited_before, scored


@contextlib.contextmanager
def _crew(is_far: bool) -> Iterator[Crew]:
    with LongLinks(4, 100, 100) if is_far else Testbed(4) as bed, Crew(bed, range(4)) as crew:
        yield crew.start().join("Kps")


def _trained(crew: Crew, name: str, options: Any, seed: int, steps: int = 0) -> tuple[_Run, int]:
    """And the bytes that all hosts' interfaces have sent."""
    before = sum(map(crew.bed.bytes_sent, crew.hosts))
    found = crew.call("call", __name__, "train", name, options, seed, steps or TASKS[name].steps)
    seconds, waits, marks = zip(*found, strict=True)
    joined = sorted((mark for own in marks for mark in own), key=lambda mark: mark[1])
    run = _Run(statistics.mean(seconds), statistics.mean(waits), joined)
    print(
        f"{name} {options} seed {seed}: {run.seconds:.1f} s, {run.waited:.1f} s of waiting,",
        *joined[-1:],
        flush=True,
    )
    return run, sum(map(crew.bed.bytes_sent, crew.hosts)) - before


def _compared(name: str) -> Table:
    """A synchronous run's result does not depend on the link, so only some of its steps are far."""
    task, variants = TASKS[name], _VARIANTS[name]
    in_step = {label: each for label, each in variants.items() if "mode" not in each}
    with _crew(is_far=False) as crew:
        runs = {k: [_trained(crew, name, v, seed) for seed in _SEEDS] for k, v in in_step.items()}
    with _crew(is_far=True) as crew:
        far = {k: _trained(crew, name, v, 0, 1 + _TIMED_STEPS)[0] for k, v in in_step.items()}
        for label in variants.keys() - in_step:
            runs[label] = [_trained(crew, name, variants[label], seed) for seed in _SEEDS]

    def scores(label: str) -> list[float]:
        return [run.marks[-1][2] for run, _ in runs[label]]

    def steps_to_goal(label: str) -> float:
        marks = np.mean([run.marks for run, _ in runs[label]], 0)
        sign, goal = -1 if task.by_loss else 1, task.goal(statistics.mean(scores(_PLAIN)))
        return float(next((step for _, step, score in marks if sign * (score - goal) >= 0), np.inf))

    header = [
        "",
        "times fewer bytes",
        "mean",
        "by seed",
        "ms a step",
        "waiting",
        "seconds to the goal",
    ]
    table, digits = Table(task.title, header), 3 if task.by_loss else 2
    rows = [(f"{_PLAIN}, with no limit on the links", _PLAIN, None)]
    for shown, label, timed in rows + [(k, k, far.get(k)) for k in variants]:
        fewer = sum(sent for _, sent in runs[_PLAIN]) / sum(sent for _, sent in runs[label])
        own, steps = (
            ([timed], _TIMED_STEPS) if timed else ([r for r, _ in runs[label]], task.steps - 1)
        )
        seconds, waited = sum(run.seconds for run in own), sum(run.waited for run in own)
        step, mean = seconds / len(own) / steps, statistics.mean(scores(label))
        to_goal = step * steps_to_goal(label)
        table.add(
            shown,
            f"{fewer:.0f}" if fewer >= 10 else f"{fewer:.1f}",
            f"{mean:.{digits}f}",
            ", ".join(f"{score:.{digits}f}" for score in scores(label)),
            f"{1e3 * step:.0f}",
            f"{waited / seconds:.0%}",
            f"{to_goal:.0f}" if np.isfinite(to_goal) else "not reached",
        )
        table.points[label.replace("`", "")] = fewer, scores(label)
    return table


def internet_images(names: Sequence[str]) -> list[Table]:
    return [_compared("images")]


def internet_text(names: Sequence[str]) -> list[Table]:
    return [_compared("text")]


def outer_optimizers(names: Sequence[str]) -> list[Table]:
    """Local mode with each, on a seed that the other cases do not use."""
    header = ["rate", "Nesterov momentum", *(task.title for task in TASKS.values())]
    table = Table("Outer optimizers", header)
    with _crew(is_far=True) as crew:
        for outer in _OUTERS:
            runs = (
                _trained(crew, name, _LOCAL | {"outer": outer}, len(_SEEDS))[0] for name in TASKS
            )
            table.add(*map(str, outer), *(f"{run.marks[-1][2]:.4g}" for run in runs))
    return [table]
