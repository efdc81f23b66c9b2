"""Scripts under `kps.distribute()`, and the random programs of `harness.programs` as such."""

import dataclasses
import itertools
import random

import keras
import numpy as np

import kps
from harness import parts, programs
from harness.models import BACKEND, Alone, reset
from harness.tasks import until
from kps.frontends.optional import tf
from kps.runtime import session

UNDIVIDED = "Every worker computes the whole"


def distributed(script, **options):
    """Returns the script with the one line at its top."""

    def converted():
        kps.distribute(**options)
        return script()

    converted.__module__ = script.__module__
    return converted


def plain(script):
    reset()
    return script()


def check(pool, script, n=3, tolerance=1e-5, is_divided=True, **options):
    """`script` returns a dict of arrays, which must be plain Keras's on all workers."""
    results = pool.run(distributed(script, **options), n)
    assert "drifted" not in pool.logs[0]
    assert (UNDIVIDED not in pool.logs[0]) == is_divided, pool.logs[0]
    parts.assert_like(results, plain(script), tolerance)
    return results[0]


@dataclasses.dataclass
class Script:
    """A program, its data, and what happens to its job.

    Attributes:
        fault: After `fault_at` batches, the job stops and resumes on `resumed_on` workers, or the
            worker `victim` is killed and may return.
    """

    program: programs.Program
    workers: int
    form: str
    batch_size: int
    steps_per_epoch: int | None
    micro_batch_size: int | None
    listens: bool
    fault: str
    fault_at: int
    resumed_on: int
    victim: int

    def distribute(self):
        options = {"overlap": self.program.overlap, "shard_state": self.program.shard_state}
        kps.distribute(micro_batch_size=self.micro_batch_size, **options)


def generate(seed):
    program, pick = programs.generate(seed), random.Random(f"one line {seed}")
    program.step = program.step.removesuffix(" with a tape")
    if pick.random() < 0.15 and program.weights == "none":
        program.outputs[0].loss = pick.choice(list(programs.WHOLE_LOSSES))
    forms = ["arrays", "arrays", "PyDataset", "generator"]
    forms += {"tensorflow": ["tf.data", "stream"], "torch": ["DataLoader"] * 2}.get(BACKEND, [])
    form = pick.choice(forms[:3] if program.weights == "classes" else forms)
    rows = sum(program.rows)
    size = pick.choice([sum(program.batch_sizes)] * 3 + [pick.randint(1, 4)])
    size, batches = (size := max(size, -(-rows // 6))), -(-rows // size)
    steps = pick.randint(1, batches) if form == "generator" or pick.random() < 0.2 else None
    if steps:  # The oracle makes one step in each call, and Keras ends an epoch only between calls.
        program.steps_per_execution = 1
        steps = steps if form != "stream" or batches % steps else None
    program.epochs = pick.choice([1, 2, 3])
    adds_up = program.step == "plain" and program.outputs[0].loss in programs.LOSSES
    adds_up &= not any(kind.startswith(("batch norm", "remembering")) for kind in program.body)
    fault = pick.choices(
        ["none", "resume", "kill", "return"], [8, 4, 2, 2] if program.shard_state else [14, 4, 1, 1]
    )[0]
    return Script(
        program=program,
        workers=pick.choice([2, 2, 2, 3, 3, 4] if fault in ("none", "resume") else [3]),
        form=form,
        batch_size=size,
        steps_per_epoch=steps,
        micro_batch_size=pick.randint(1, 3) if adds_up and pick.random() < 0.3 else None,
        listens=pick.random() < 0.5,
        fault=fault,
        fault_at=pick.randint(1, (steps or batches) + (program.epochs > 1)),
        resumed_on=pick.randint(1, 4),
        victim=pick.randrange(3),
    )


def run(script, callbacks=(), traces=True):
    """Runs it as a script for one process, with nothing of kps."""
    program = script.program
    model = programs.compiled(program, Alone(1), traces)
    listener = [keras.callbacks.TerminateOnNaN()] if script.listens else []
    validation = _arrays(script, program.validation_rows, 1) if program.validation_rows else None
    history = model.fit(
        **as_input(script.form, _arrays(script, program.rows, 0), script.batch_size),
        validation_data=validation,
        validation_batch_size=script.batch_size,
        class_weight=programs.class_weight(program),
        steps_per_epoch=script.steps_per_epoch,
        epochs=program.epochs,
        shuffle=False,
        callbacks=[*listener, *callbacks],
        verbose=0,
    )
    return parts.outcome(model, history)


def _arrays(script, rows, use):
    # Under a loss that ignores the mask, a batch must not be all padding.
    ignores = any(output.loss.startswith("own") for output in script.program.outputs)
    own = [programs.arrays(script.program, n, [use, i], ignores) for i, n in enumerate(rows)]
    return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *own)


def as_input(form, arrays, size):
    """Returns the arguments of `fit` that give it these arrays in that form."""
    if form == "arrays":
        return dict(zip(("x", "y", "sample_weight"), arrays, strict=False), batch_size=size)
    rows = len(keras.tree.flatten(arrays)[0])

    def at(index):
        return keras.tree.map_structure(lambda array: array[index], arrays)

    if form in ("tf.data", "stream"):
        dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(size)
        return {"x": dataset if form == "tf.data" else dataset.filter(lambda *_: True)}
    if form == "DataLoader":
        import torch

        return {"x": torch.utils.data.DataLoader(list(map(at, range(rows))), size)}
    if form == "Grain":
        import grain

        return {"x": grain.MapDataset.range(rows).map(at).batch(size)}
    batches = [at(slice(i, i + size)) for i in range(0, rows, size)]
    return {
        "x": parts.Batches(batches)
        if form == "PyDataset"
        else (x for x in itertools.cycle(batches))
    }


def await_candidate():
    """Has rank 0 wait until a worker asks to join. The others then wait for it."""
    job = session.current()
    is_back = job.generation.number > 1 and job.size == job.first_size  # It came a step sooner.
    until(lambda: job.rank or is_back or job.presence.has_candidates, "a worker that asks to join")


class After(keras.callbacks.Callback):
    """Calls `action` when the job is about to make the step after that many."""

    def __init__(self, batches, action):
        super().__init__()
        # No plain numbers, which a resume or a return would restore.
        self._left, self._action = np.array(batches), iter([action])

    def on_train_batch_begin(self, batch, logs=None):
        if self._left <= 0:
            next(self._action, lambda: None)()
        self._left -= self.model.steps_per_execution


class Counter(keras.Model):
    """Takes row numbers, and its weights count how often each was trained on."""

    def __init__(self, rows):
        super().__init__()
        self.uses = self.add_weight(shape=(rows,), initializer="zeros")
        self(np.zeros((1, 1), "int32"))
        loss = keras.losses.MeanAbsoluteError(reduction="sum")
        self.compile(keras.optimizers.SGD(1.0), loss)

    def call(self, rows):
        return keras.ops.take(self.uses, keras.ops.cast(rows, "int32")) - 1000

    def batches_of(self, *data, callbacks=(), **options):
        """Fits, and returns the rows of each of the whole job's batches."""
        totals = [self.get_weights()[0]]
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: totals.append(self.get_weights()[0].round())
        )
        self.fit(*data, verbose=0, callbacks=[note, *callbacks], **options)
        return [
            np.repeat(np.arange(len(x)), x.astype(int)).tolist() for x in np.diff(totals, axis=0)
        ]
