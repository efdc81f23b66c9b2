"""Exceptions that a script catches from Keras's `fit` and `evaluate`, on only one worker."""

import contextlib

import keras
import pytest
from harness.models import Together, check_like_one_process, data, mlp, state

import kps


def raising(hook, number=None, error=InterruptedError, rank=0):
    def look(first=None, logs=None):
        if number in (None, first):
            raise error("It is enough.")

    return [keras.callbacks.LambdaCallback(**{hook: look})] if rank == 0 else []


def compiled(side, **options):
    model = mlp(0)
    model.compile(side.wrap(keras.optimizers.SGD(0.1, **options)), "mse", run_eagerly=True)
    return model


@pytest.mark.parametrize(
    ("hook", "number", "steps"), [("on_train_begin", None, None), ("on_train_batch_end", 1, 3)]
)
def test_next_fit_goes_on_as_in_one_process(pool, hook, number, steps):
    def train(side):
        model = compiled(side, gradient_accumulation_steps=steps)
        with pytest.raises(InterruptedError, match="It is enough"):
            side.fit(model, *data(32), *raising(hook, number, rank=side.rank))
        side.fit(model, *data(32))
        return state(model)

    check_like_one_process(pool, train)


def test_evaluate_raises_on_all(pool):
    def train(side):
        model, own = compiled(side), side.shard(data(32))
        options = {"batch_size": side.batch, "verbose": 0}
        failing = side.callbacks(*raising("on_test_batch_end", 1, rank=side.rank))
        if isinstance(side, Together):  # On JAX, plain Keras would lose the weights here.
            with pytest.raises(InterruptedError):
                model.evaluate(*own, callbacks=failing, **options)
        return [model.evaluate(*own, callbacks=side.callbacks(), **options)]

    check_like_one_process(pool, train)


@pytest.mark.parametrize(
    ("case", "mention"),
    [
        ("first batch", "caught OSError"),
        ("interrupt", "caught KeyboardInterrupt"),
        ("accumulation", "different numbers of batches"),
    ],
)
def test_calls_that_cannot_be_brought_together_end_the_job(pool, case, mention):
    def batches(fails):
        if fails:
            raise OSError("The first file is bad.")
        yield from [data(4)] * 4

    def train():
        side = Together()
        model = compiled(side, gradient_accumulation_steps=3 if case == "accumulation" else None)
        error = KeyboardInterrupt if case == "interrupt" else InterruptedError
        for is_first in (True, False):
            fails = is_first and kps.rank() == 0
            extra = raising("on_train_batch_end", 0, error) if fails else []
            with contextlib.suppress(OSError, KeyboardInterrupt):
                x = batches(fails and case == "first batch")
                model.fit(x, shuffle=False, verbose=0, callbacks=side.callbacks(*extra))

    pool.fail(train, kps.MismatchError, mention)
