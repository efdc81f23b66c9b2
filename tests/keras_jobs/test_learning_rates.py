"""kps's warm-up and schedule callbacks."""

import keras
import numpy as np
from harness import parts
from harness.fitting import as_input, compiled
from harness.models import (
    BATCH,
    Together,
    assert_close,
    data,
    mlp,
)

import kps


def rates_under(make_callbacks, counts=(4, 4), epochs=4):
    model, rates = compiled(optimizer=keras.optimizers.SGD(0.5)), []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: rates.append(
            float(model.optimizer.learning_rate.numpy())
        )
    )
    callbacks = Together().callbacks(*make_callbacks(), spy)
    model.fit(
        **as_input("dataset", counts[kps.rank()]), epochs=epochs, callbacks=callbacks, verbose=0
    )
    return rates


def test_warmup_follows_horovods_curve_at_the_longest_shards_pace(pool):
    def warmup():
        return [kps.callbacks.LearningRateWarmupCallback(0.02, warmup_epochs=2, verbose=1)]

    short, long = pool.run(lambda: rates_under(warmup, (3, 4), 3))
    expected = [0.02 / 2 * (min(step, 8) / 4 * (2 - 1) / 2 + 1) for step in range(1, 13)]
    assert_close([long, short], [expected, np.delete(expected, [3, 7, 11])], 1e-7)
    assert "warm-up has ended" in pool.logs[0] and "drifted" not in pool.logs[0]


def test_schedule_follows_horovods_curves(pool):
    def schedules():
        schedule = kps.callbacks.LearningRateScheduleCallback
        return [
            schedule(0.1, 0.5, start_epoch=1, end_epoch=3),
            schedule(0.1, lambda epoch: 1 / epoch, start_epoch=3, staircase=False),
        ]

    expected = [0.5] * 4 + [0.1] * 4 + [0.05] * 4 + [0.1 / (3 + i / 4) for i in range(4)]
    assert_close(pool.run(lambda: rates_under(schedules)), [expected] * 2, 1e-7)


def test_momentum_correction_keeps_the_rate_out_of_the_velocity(pool):
    def train():
        model = compiled(optimizer=keras.optimizers.SGD(0.1, momentum=0.9))
        schedule = kps.callbacks.LearningRateScheduleCallback(0.1, 0.3)
        Together().fit(model, *data(2 * BATCH), schedule, epochs=3)
        return model.get_weights()

    model, (x, y) = mlp(0), data(2 * BATCH)
    velocities = [0] * len(model.weights)
    for epoch in range(3):
        for i, gradient in enumerate(parts.gradients_of_mse(model, x, y)):
            velocities[i] = 0.9 * velocities[i] + gradient
            model.weights[i].assign_sub(0.1 * 0.3**epoch * velocities[i])
    assert_close(pool.run(train)[0], model.get_weights())
