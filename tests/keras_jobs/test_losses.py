"""The update and the logged loss on unequal batches, against one process on the joined ones."""

from unittest import mock

import keras
import numpy as np
import pytest
from harness import parts
from harness.models import BACKEND, MODES, Alone, Together, assert_close, data, mlp, reset
from keras import layers, losses, ops

import kps
import kps.compat.horovod as hvd
from kps.frontends.optional import tf


def rows(*sizes, seed=0):
    return [data(size, seed=seed + 10 * i) for i, size in enumerate(sizes)]


def sentences(*lengths, seed=0):
    """A batch of 4 for each length, padded to 8."""
    random, batches = np.random.default_rng(seed), []
    for length in lengths:
        words, tags = random.integers(1, 20, (4, 8)), random.integers(0, 3, (4, 8))
        words[:, length:], tags[:, length:] = 0, -1
        batches.append((words, tags))
    return batches


# The second step's last batch is short, and in the third one worker has none.
UNEQUAL = [rows(4, 4, 3), rows(2, 1, seed=1)]
# In the second step one batch is all padding, and in the third both are.
PADDED = [sentences(2, 0, 0, 3), sentences(8, 5, 0, 1, seed=1)]
IGNORING = losses.SparseCategoricalCrossentropy(ignore_class=-1)


def tagger(seed, *middle, words=20, **table):
    keras.utils.set_random_seed(seed)
    return keras.Sequential(
        [
            keras.Input((8,), dtype="int64"),
            layers.Embedding(words, 4, **table),
            *middle,
            layers.Dense(3, "softmax", kernel_regularizer=keras.regularizers.L2(0.1)),
        ]
    )


def fitted(side, model, batches, loss, optimizer=None, wrap=None, fit=None, **options):
    optimizer = optimizer or keras.optimizers.SGD(0.1, 0.5)
    if isinstance(side, Together):
        optimizer = kps.DistributedOptimizer(optimizer, **wrap or {})
    else:
        options |= {"jit_compile": False, "run_eagerly": True, "steps_per_execution": 1}
    model.compile(optimizer, loss, **options)
    own = parts.own_batches(side, batches)
    history = model.fit(own, shuffle=False, verbose=0, callbacks=side.callbacks(), **fit or {})
    return parts.outcome(model, history)


def check(pool, train, n=2, tolerance=1e-5, **options):
    results = pool.run(lambda: train(Together()), n, **options)
    assert not [log for log in pool.logs if "drifted" in log or "cannot tell" in log], pool.logs
    reset()
    parts.assert_like(results, train(Alone(n)), tolerance)


@pytest.mark.core
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("words", [20, 20_000], ids=["dense", "rows"])
def test_padded_text_with_a_regulariser(pool, mode, words):
    def train(side):
        model = tagger(side.rank, words=words, mask_zero=True)
        validation = {"validation_data": parts.own_batches(side, PADDED[::-1]), "epochs": 2}
        return fitted(side, model, PADDED, IGNORING, fit=validation, **MODES[mode])

    check(pool, train, transport="tcp" if mode == "graph" else "auto")


@pytest.mark.parametrize("adds", [False, True], ids=["alone", "with a regulariser"])
@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_with_sample_weight"])
def test_reductions_with_sample_weights(pool, reduction, adds):
    weighted = [
        [(x, y, np.linspace(0, scale, len(x) + 1, dtype="f")[1:]) for x, y in own]
        for own, scale in zip(UNEQUAL, (0.1, 2), strict=True)
    ]

    def train(side):
        model = mlp(side.rank, kernel_regularizer="l2" if adds else None)
        loss = losses.MeanSquaredError(reduction=reduction)
        return fitted(side, model, weighted, loss, keras.optimizers.SGD(0.02), run_eagerly=True)

    check(pool, train)


@pytest.mark.parametrize("beside", [None, "mae"], ids=["alone", "beside a mean"])
def test_loss_that_is_not_reduced(pool, beside):
    def train(side):
        model, loss, batches = mlp(side.rank), losses.MeanSquaredError(reduction=None), UNEQUAL
        if beside:
            second = layers.Dense(1, name="second")(model.layers[0].output)
            model.layers[-1].name = "first"
            model, loss = keras.Model(model.inputs[0], [model.outputs[0], second]), [loss, beside]
            batches = [[(x, (y, -y)) for x, y in own] for own in UNEQUAL]
        return fitted(side, model, batches, loss, keras.optimizers.SGD(0.02), run_eagerly=True)

    check(pool, train)


class AddsInOddSteps(layers.Layer):
    def call(self, x, training=False):
        self._steps = getattr(self, "_steps", 0) + bool(training)
        if self._steps % 2:
            self.add_loss(keras.ops.mean(x))
        return x


def test_steps_whose_terms_differ_are_refused(pool):
    def train():
        model = mlp(0, AddsInOddSteps())
        model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
        Together().fit(model, *data(32))

    pool.fail(train, kps.ConfigError, "differ in their loss terms")


def test_loss_that_is_not_reduced_is_refused_in_a_custom_step(pool):
    class OwnStep(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.compute_loss(*batch, self(batch[0])))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights))
            return {"loss": loss}

    def train():
        model = OwnStep([keras.Input((6,)), layers.Dense(1)])
        model.compile(kps.DistributedOptimizer("sgd"), losses.MeanSquaredError(reduction=None))
        Together().fit(model, *data(32))

    pool.fail(train, kps.ConfigError, "Give the loss a reduction")


def test_class_weights_and_arrays_with_a_short_last_batch(pool):
    def train(side):
        model, (x, y) = mlp(side.rank), data(19)
        model.add(layers.Dense(2, "softmax"))
        loss = losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
        model.compile(side.wrap(keras.optimizers.SGD(0.1)), loss)
        labels = (y[:, 0] > 0).astype("int32")
        return parts.outcome(model, side.fit(model, x, labels, class_weight={0: 0.1, 1: 5.0}))

    check(pool, train)


@pytest.mark.core
@pytest.mark.parametrize("mode", MODES)
def test_outputs_with_counts_of_their_own(pool, mode):
    def train(side):
        keras.utils.set_random_seed(side.rank)
        words = keras.Input((8,), dtype="int64")
        x = parts.Penalty("sum")(layers.Embedding(20, 4, mask_zero=True)(words))
        tags = layers.Dense(3, "softmax", name="tags")(x)
        total = layers.Dense(1, name="total")(layers.Flatten()(x))
        batches = [
            [(x, (y, np.ones((4, 1)) * i)) for i, (x, y) in enumerate(own)] for own in PADDED
        ]
        batches[1][-1] = keras.tree.map_structure(lambda a: a[:1], batches[1][-1])
        model, loss = keras.Model(words, [tags, total]), [IGNORING, "mse"]
        return fitted(side, model, batches, loss, loss_weights=[2, 0.5], **MODES[mode])

    check(pool, train)


@pytest.mark.core
@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_every_form_of_add_loss(pool, mode):
    def train(side):
        active = layers.Dense(4, activity_regularizer="l2")
        model = tagger(side.rank, active, *map(parts.Penalty, parts.PENALTIES), mask_zero=True)
        batches = [PADDED[0], [(x[:3], y[:3]) for x, y in PADDED[1]]]
        return fitted(side, model, batches, IGNORING, **MODES[mode])

    check(pool, train)


@pytest.mark.parametrize("mode", ["xla", "eager"])
def test_loss_function_that_divides_by_its_own_count(pool, mode):
    def train(side):
        return fitted(side, tagger(side.rank), PADDED, parts.masked_by_itself, **MODES[mode])

    check(pool, train)


@pytest.mark.parametrize(
    ("penalty", "loss", "mention"),
    [
        (lambda x, *_: ops.square(ops.mean(x)), "mse", "the add_loss of 'odd'"),
        (lambda x, *_: ops.mean(x) + ops.sum(x), "mse", "the add_loss of 'odd'"),
        (lambda x, *_: ops.sum(x) + 1, "mse", "the add_loss of 'odd'"),
        (lambda x, *_: ops.max(x), "mse", "the add_loss of 'odd'"),
        ("mean", "dice", "the loss 'dice'"),
    ],
    ids=["square of a mean", "mean plus sum", "sum plus one", "maximum", "dice"],
)
def test_statistic_of_the_whole_batch_is_named(pool, penalty, loss, mention):
    def train():
        model = mlp(0, parts.Penalty(penalty, name="odd"))
        fitted(Together(), model, UNEQUAL, loss, run_eagerly=True)

    pool.run(train)
    assert [log.count(f"cannot tell how {mention}") for log in pool.logs] == [1, 1]


FEATURES = {
    "clipping": lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.3),
    "loss scaling": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)),
    "accumulation": lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_optimizer_features(pool, feature):
    def train(side):
        return fitted(side, mlp(side.rank), UNEQUAL, "mse", FEATURES[feature](), run_eagerly=True)

    check(pool, train)


@pytest.mark.skipif(BACKEND == "jax", reason="There Keras itself cannot update that variable.")
def test_worker_that_missed_a_step_takes_optimizer_state_that_keras_does_not_list(pool):
    def train(side):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.05, epsilon=0.01))
        return fitted(
            side, mlp(side.rank), UNEQUAL, "mse", optimizer, fit={"epochs": 2}, run_eagerly=True
        )

    check(pool, train)


@pytest.mark.core
@pytest.mark.parametrize("options", [{"steps_per_execution": 2}, {"run_eagerly": True}], ids=str)
def test_worker_that_runs_out_of_data_hands_over_what_it_has_accumulated(pool, options):
    batches = [rows(3, 2), rows(1, 2, 4, 2, 3, seed=1), []]

    def train(side):
        optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=4)
        model = mlp(side.rank)
        model.compile(side.wrap(optimizer), "mse", **options if side.rank else MODES["eager"])
        own = parts.own_batches(side, batches).batches
        source = parts.streamed(own)
        history = model.fit(source, epochs=2, shuffle=False, verbose=0, callbacks=side.callbacks())
        return parts.outcome(model, history)

    check(pool, train, n=3)


def test_mixed_precision(pool):
    def train(side):
        keras.mixed_precision.set_global_policy("mixed_float16")
        middle = parts.Penalty("mean"), parts.Remembering("moving total")
        model = tagger(side.rank, *middle, mask_zero=True)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 64.0)
        return fitted(side, model, PADDED, IGNORING, optimizer)

    check(pool, train, tolerance=3e-3)
    reset()


def test_forward_overlap(pool):
    def train(side):
        model = tagger(side.rank, mask_zero=True)
        return fitted(side, model, PADDED, IGNORING, wrap={"overlap": "forward"})

    check(pool, train)
    assert "is off" not in pool.logs[0]


@pytest.mark.parametrize("hosts", ["apart", "two together"])
@pytest.mark.parametrize("codec", [None, "FP16"])
def test_large_gradients_with_and_without_compression(pool, codec, hosts):
    batches = [[data(size, 200, seed)] * 2 for seed, size in enumerate((1, 9, 3))]

    def train(side):
        wrap = {"compression": codec and kps.compression.FP16()}
        model = mlp(side.rank, width=128, features=200)
        optimizer = keras.optimizers.SGD(0.01)
        return fitted(side, model, batches, "mse", optimizer, wrap=wrap, run_eagerly=True)

    together = {} if hosts == "two together" else {"transport": "tcp"}
    settings = [together, together, {"transport": "tcp"}]
    check(pool, train, 3, 2e-4 if codec else 1e-5, settings=settings)


@pytest.mark.parametrize("through", ["optimizer", "tape", "compute_loss", "traced step"])
def test_custom_steps(pool, through):
    def train(side):
        kind = parts.with_custom_steps(keras.Model, *[side.tape] * (through == "tape"))
        kind = parts.with_own_loss(keras.Model) if through == "compute_loss" else kind
        if through == "traced step":
            kind.train_step = tf.function(kind.train_step)
        plain = tagger(side.rank, mask_zero=True)
        model, optimizer = kind(plain.inputs[0], plain.outputs[0]), keras.optimizers.SGD(0.1)
        model.compile(optimizer if through == "tape" else side.wrap(optimizer), IGNORING)
        own = parts.own_batches(side, [PADDED[0], PADDED[1][:3]])
        history = model.fit(
            own, validation_data=own, shuffle=False, verbose=0, callbacks=side.callbacks()
        )
        return parts.outcome(model, history)

    check(pool, train)


def test_custom_step_that_logs_its_last_loss_and_renames_a_metric(pool):
    class Raw(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*batch, predictions := self(batch[0]))
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss, "error": self.compute_metrics(*batch, predictions)["mae"]}

    def train(side):
        model = Raw([keras.Input((6,)), *mlp(side.rank).layers])
        batches = [UNEQUAL[0][:2], UNEQUAL[1]]
        return fitted(side, model, batches, "mse", metrics=["mae"], run_eagerly=True)

    check(pool, train)


def test_gradients_that_pass_between_workers_are_weighed_before_that(pool):
    def train(side):
        norm = layers.BatchNormalization(momentum=0.5, synchronized=True)
        return fitted(side, mlp(side.rank, norm), UNEQUAL, "mse", run_eagerly=True)

    check(pool, train, tolerance=1e-4)


@pytest.mark.parametrize("made_before_init", [False, True])
def test_train_on_batch_with_no_callback(pool, made_before_init):
    def train(side):
        model = tagger(0, mask_zero=True)
        model.compile(side.wrap(keras.optimizers.SGD(0.1)), IGNORING)
        if made_before_init:
            with mock.patch("kps.runtime.session.has_peers", return_value=False):
                model.make_train_function()
        for batch in parts.own_batches(side, PADDED).batches:
            model.train_on_batch(*batch)
        return dict(enumerate(model.get_weights()))

    check(pool, train)


def test_logged_loss_of_a_long_epoch(pool):
    batches = [sentences(*np.arange(700) % 3), sentences(*np.arange(600) % 9, seed=1)]

    def score(side):
        model = tagger(0, mask_zero=True)
        model.compile(loss=IGNORING, steps_per_execution=50)
        own = parts.own_batches(side, batches)
        return model.evaluate(own, verbose=0, callbacks=side.callbacks(), return_dict=True)

    check(pool, score)


@pytest.mark.parametrize(("terms", "exchanges"), [(1, 1), (2, 2)])
def test_one_term_takes_no_exchange_of_its_own(pool, terms, exchanges):
    def count():
        model = tagger(0, *[parts.Penalty("mean")] * (terms - 1), mask_zero=True)
        model.compile(kps.DistributedOptimizer("sgd"), IGNORING)
        counts = []
        for batch in PADDED[kps.rank()]:
            model.train_on_batch(*batch)
            counts.append(kps.stats()["exchanges"])
        return counts[-1] - counts[-2]

    reports = BACKEND == "torch"  # Its reducer sends a small one beside the gradients.
    assert pool.run(count) == [exchanges + reports] * 2


@pytest.mark.parametrize("way", ["compat", "own loss", "own loss, weighed"])
def test_plain_mean_is_kept_where_kps_does_not_see_the_loss(pool, way):
    batches = [UNEQUAL[0][0], UNEQUAL[1][0]]

    def train():
        model, (x, y) = mlp(0), batches[kps.rank()]
        if way == "compat":
            model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)), "mse")
            model.train_on_batch(x, y)
            return model.get_weights()
        with kps.DistributedGradientTape(tf.GradientTape()) as tape:
            errors = tf.square(model(x) - y)
            count = tf.cast(tf.size(errors), "float32")
            loss = tf.reduce_sum(errors) / (kps.push_pull(count) if "weighed" in way else count)
        return list(map(tf.subtract, model.weights, tape.gradient(loss, model.weights)))

    model = mlp(0)
    with tf.GradientTape() as tape:
        errors = [tf.square(model(x) - y) for x, y in batches]
        loss = tf.reduce_mean(
            tf.concat(errors, 0) if "weighed" in way else list(map(tf.reduce_mean, errors))
        )
    expected = map(tf.subtract, model.weights, tape.gradient(loss, model.weights))
    assert_close(pool.run(train)[0], list(expected))


class Contrast(layers.Layer):
    """Each row's features are to be nearer to its own second half than to any other's."""

    def __init__(self, gather):
        super().__init__()
        self.gather = gather

    def call(self, x):
        scores = x[:, :4] @ ops.transpose(self.gather(x[:, 4:]))
        return (ops.logsumexp(scores, 1) - ops.sum(x[:, :4] * x[:, 4:], 1))[:, None]

    def compute_output_shape(self, shape):
        return (shape[0], 1)


@pytest.mark.core
@pytest.mark.parametrize("mode", MODES)
def test_contrastive_loss_over_the_gathered_batch(pool, mode):
    is_compiled = mode == "xla" or (mode, BACKEND) == ("graph", "jax")
    batches = [rows(4, 3), rows(4, 3, seed=1)] if is_compiled else UNEQUAL

    def train(side):
        model = mlp(side.rank, Contrast(kps.allgather if isinstance(side, Together) else ops.copy))
        return fitted(side, model, batches, "mae", **MODES[mode])

    check(pool, train)
