"""Small Keras programs, made at random from a seed, that run on several workers or in one process.

They leave out what docs/training.md lists as different from one process.
"""

import dataclasses
import random

import keras
import numpy as np
from keras import layers, losses, metrics, optimizers

import kps
from harness import parts
from harness.models import BACKEND, MODES, Together
from kps.frontends.optional import tf

LENGTH, FEATURES, WORDS, CLASSES, WIDTH = 5, 3, 9, 3, 4
LARGE_TABLE = 20_000  # Its gradient travels as rows.
REDUCTIONS = ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum"]

# Each loss, and the kind of its labels.
LOSSES = {
    "squared": (losses.MeanSquaredError, "real"),
    "huber": (losses.Huber, "real"),
    "log cosh": (losses.LogCosh, "real"),
    "binary": (losses.BinaryCrossentropy, "binary"),
    "focal": (losses.BinaryFocalCrossentropy, "binary"),
    "one-hot": (lambda **r: losses.CategoricalCrossentropy(label_smoothing=0.1, **r), "one-hot"),
    "sparse": (losses.SparseCategoricalCrossentropy, "class"),
    "ignoring": (lambda **r: losses.SparseCategoricalCrossentropy(ignore_class=-1, **r), "holes"),
    "own mean": (lambda **_: parts.reduced_by_itself, "real"),
    "own sum": (lambda **_: parts.summed_by_itself, "real"),
    "own mask": (lambda **_: parts.masked_by_itself, "holes"),
}
# These are of the batch as a whole, and so are only for `kps.distribute()`.
WHOLE_LOSSES = {
    "own dice": (lambda **_: losses.Dice(), "binary"),
    "own spread": (lambda **_: parts.spread_of_errors, "real"),
}
KINDS = LOSSES | WHOLE_LOSSES
METRICS = {
    "real": [metrics.MeanAbsoluteError, metrics.RootMeanSquaredError, metrics.CosineSimilarity],
    "binary": [metrics.BinaryCrossentropy, metrics.MeanSquaredError, metrics.Hinge],
    "one-hot": [metrics.CategoricalAccuracy, metrics.KLDivergence],
    "class": [metrics.SparseCategoricalAccuracy, metrics.SparseCategoricalCrossentropy],
    "holes": [metrics.SparseCategoricalAccuracy],
}
OWN_METRICS = [parts.Extreme, lambda name: parts.Extreme(name, False), parts.SmoothedMean]
# A large epsilon keeps them from magnifying the rounding in a gradient that is nearly zero.
OPTIMIZERS = {
    "SGD": {},
    "SGD with momentum": {"momentum": 0.9, "nesterov": True},
    "Adam": {"epsilon": 1e-2},
    "AdamW": {"epsilon": 1e-2, "weight_decay": 0.3},
    "RMSprop": {"epsilon": 1e-3, "momentum": 0.5},
    "Adagrad": {},
    "Adadelta": {"epsilon": 1e-2},
    "Nadam": {"epsilon": 1e-2},
}
if hasattr(optimizers, "ScheduleFreeAdamW"):
    OPTIMIZERS["ScheduleFreeAdamW"] = {"epsilon": 1e-2}
# Their rules need a whole tensor.
WHOLE_OPTIMIZERS = {"Lamb": {"epsilon": 1e-2}, "Adafactor": {"epsilon_1": 1e-3}}


@dataclasses.dataclass
class Output:
    loss: str
    reduction: str | None
    pooled: bool
    weight: float
    metrics: list[int]
    weighted_metrics: list[int]


@dataclasses.dataclass
class Program:
    seed: int
    inputs: str
    table: int
    body: list[str]
    outputs: list[Output]
    weights: str
    optimizer: str
    options: dict
    scales_loss: bool
    step: str
    mode: str
    steps_per_execution: int
    overlap: str
    transport: str
    batch_sizes: list[int]
    rows: list[int]
    validation_rows: list[int]
    knows_length: bool
    epochs: int
    shard_state: bool = False


def generate(seed):
    pick = random.Random(seed)

    def sometimes(chance):
        return pick.random() < chance

    inputs = pick.choice(["rows", "rows", "tokens", "tokens", "masked"])
    kinds = ["dense", "regularised", "activity", "layer norm", "normalisation", "unused"]
    kinds += ["penalty", "penalty", "remembering", "batch norm"]
    kinds += [] if inputs == "rows" else ["convolution", "recurrent"]
    body = []
    for kind in pick.choices(kinds, k=pick.randint(0, 3)):
        variants = {"penalty": parts.PENALTIES, "remembering": parts.UPDATES}.get(kind)
        body.append(f"{kind}: {pick.choice(list(variants))}" if variants else kind)

    outputs = [
        Output(
            pick.choice(list(LOSSES)),
            pick.choice(REDUCTIONS),
            inputs == "rows" or sometimes(0.3),
            pick.choice([1.0, 1.0, 0.3, 2.0]),
            pick.sample(range(6), pick.choice([0, 0, 1, 2])),
            pick.sample(range(3), pick.choice([0, 0, 1])),
        )
        for _ in range(pick.choice([1, 1, 1, 2, 3]))
    ]
    step = pick.choice(["plain"] * 6 + ["custom", "custom with a tape", "own compute_loss"])
    weights = pick.choice(["none", "none", "samples"])
    if len(outputs) == 1 and outputs[0].loss == "sparse" and outputs[0].pooled:
        weights = pick.choice([weights, "classes"])
    if any(output.loss.startswith("own") for output in outputs):
        weights = "none"  # Keras would multiply a mean by a mean.

    optimizer, options = pick.choice(list(OPTIMIZERS)), {}
    if sometimes(0.3):
        options[pick.choice(["clipnorm", "global_clipnorm", "clipvalue"])] = 0.1
    if sometimes(0.25) and step != "custom with a tape":
        options["gradient_accumulation_steps"] = pick.randint(2, 3)
    if sometimes(0.1):
        options |= {"use_ema": True, "ema_momentum": 0.5}
    if sometimes(0.1):
        options["loss_scale_factor"] = 32.0
    # Keras cannot add anything of another shape to a loss that is not reduced.
    adds = any(kind.startswith(("regularised", "activity", "penalty")) for kind in body)
    is_dense = inputs != "tokens" or not needs_dense_gradient(optimizer, options)
    if len(outputs) == 1 and is_dense and not adds and step == "plain" and sometimes(0.25):
        outputs[0].reduction = None

    workers = pick.choice([2] * 7 + [3, 3, 4])
    sizes = [pick.randint(1, 5) for _ in range(workers)]
    sizes = sizes if sometimes(0.6) else sizes[:1] * workers
    steps = pick.randint(1, 4)

    def lengths(steps):
        if sometimes(0.3):
            return [steps * size for size in sizes]
        found = [pick.randint(0 if sometimes(0.2) else size, steps * size + 1) for size in sizes]
        return found if any(found) else sizes

    program = Program(
        seed=seed,
        inputs=inputs,
        table=pick.choice([WORDS, WORDS, LARGE_TABLE]),
        body=body,
        outputs=outputs,
        weights=weights,
        optimizer=optimizer,
        options=options,
        scales_loss=sometimes(0.15),
        step=step,
        # Tracing takes far longer than these few steps, so most programs run eagerly.
        mode=pick.choice(["graph"] * 3 + ["xla"] + ["eager"] * 16),
        steps_per_execution=pick.choice([1, 1, 1, 1, 3]),
        overlap=pick.choice(["backward", "backward", "forward"]),
        transport=pick.choice(["auto", "tcp"]),
        batch_sizes=sizes,
        rows=lengths(steps),
        validation_rows=lengths(2) if sometimes(0.4) else [],
        knows_length=sometimes(0.7),
        epochs=pick.choice([1, 2]),
    )
    # Apart, so that the other programs stay what they are.
    if (other := random.Random(f"sharded {seed}")).random() < 0.4 and step != "custom with a tape":
        program.shard_state, program.overlap = True, "backward"
        if inputs != "tokens" or needs_dense_gradient(optimizer, options):
            program.optimizer = other.choice([optimizer, other.choice(list(WHOLE_OPTIMIZERS))])
    return program if BACKEND == "tensorflow" else _without_tensorflow(program)


def _without_tensorflow(program):
    """JAX compiles a step sooner than each of its ops, and both take the gradient of one number."""
    for output in program.outputs:
        output.reduction = output.reduction or "sum"
    mode = "graph" if BACKEND == "jax" and program.seed % 10 else "eager"
    return dataclasses.replace(program, step=program.step.removesuffix(" with a tape"), mode=mode)


def needs_dense_gradient(optimizer, options):
    """Keras clips and squares each repeat of an id on its own, and cannot unscale rows."""
    special = any("clip" in name or name == "loss_scale_factor" for name in options)
    return special or not optimizer.startswith("SGD")


def run(program, side):
    model = compiled(program, side, traces=isinstance(side, Together))
    history = model.fit(
        _data(program, side, program.rows, 0),
        validation_data=_data(program, side, program.validation_rows, 1),
        class_weight=class_weight(program),
        epochs=program.epochs,
        shuffle=False,
        callbacks=side.callbacks(),
        verbose=0,
    )
    return parts.outcome(model, history)


def class_weight(program):
    return {0: 0.2, 1: 1.0, 2: 4.0} if program.weights == "classes" else None


def compiled(program, side, traces):
    together = isinstance(side, Together)
    keras.mixed_precision.set_global_policy("float32")  # An earlier test may have left another.
    random.seed(side.rank)  # Keras's initialisers draw their seeds from it.
    model = _model(program, side)
    optimizer = getattr(optimizers, program.optimizer.split()[0])(
        0.02, **(OPTIMIZERS | WHOLE_OPTIMIZERS)[program.optimizer], **program.options
    )
    if program.scales_loss:
        optimizer = optimizers.LossScaleOptimizer(optimizer, 256.0, dynamic_growth_steps=2)
    if program.optimizer == "ScheduleFreeAdamW":  # Built in a trace, it would lose its state.
        optimizer.build(model.trainable_weights)
    if together and program.step != "custom with a tape":
        optimizer = kps.DistributedOptimizer(
            optimizer, overlap=program.overlap, shard_state=program.shard_state
        )

    def for_outputs(make):
        made = [make(i, output) for i, output in enumerate(program.outputs)]
        return made if len(made) > 1 else made[0]

    def some_metrics(output, numbers, prefix):
        known = METRICS[KINDS[output.loss][1]]
        kinds = (known[i % len(known)] if i < 3 else OWN_METRICS[i - 3] for i in numbers)
        return [kind(name=f"{prefix}{i}") for i, kind in enumerate(kinds)]

    # One process runs eagerly, which is quick. Traced, Keras also weighs the logs of single outputs
    # by whether it happened to know the size of a batch.
    is_traced = program.mode != "eager" or BACKEND == "torch"
    execution = MODES[program.mode] | {"steps_per_execution": program.steps_per_execution}
    model.compile(
        optimizer,
        for_outputs(lambda _, output: KINDS[output.loss][0](reduction=output.reduction)),
        for_outputs(lambda _, output: output.weight),
        for_outputs(lambda i, output: some_metrics(output, output.metrics, f"m{i}")),
        for_outputs(lambda i, output: some_metrics(output, output.weighted_metrics, f"w{i}")),
        **execution if traces and is_traced else {"run_eagerly": BACKEND != "jax" or traces},
    )
    return model


def _model(program, side):
    if program.inputs == "tokens":
        dense = needs_dense_gradient(program.optimizer, program.options)
        table = layers.Embedding(
            program.table, WIDTH, "he_normal", "l2" if dense else None, mask_zero=True
        )
        x = table(given := keras.Input((LENGTH,), dtype="int32"))
    else:
        x = given = keras.Input((FEATURES,) if program.inputs == "rows" else (LENGTH, FEATURES))
        x = layers.Dense(WIDTH, "tanh")(layers.Masking()(x) if program.inputs == "masked" else x)
    for kind in program.body:
        x = _layer(kind, side)(x)

    ends = []
    for i, output in enumerate(program.outputs):
        pools = output.pooled and program.inputs != "rows"
        labels = KINDS[output.loss][1]
        units, activation = {"real": (2, None), "binary": (1, "sigmoid")}.get(
            labels, (CLASSES, "softmax")
        )
        head = layers.Dense(units, activation, name=f"output{i}")
        ends.append(head(layers.Flatten()(x) if pools else x))
    kind = {
        "plain": keras.Model,
        "custom": parts.with_custom_steps(keras.Model),
        "custom with a tape": parts.with_custom_steps(keras.Model, side.tape),
        "own compute_loss": parts.with_own_loss(keras.Model),
    }[program.step]
    return kind(given, ends if len(ends) > 1 else ends[0])


def _layer(description, side):
    kind, _, variant = description.partition(": ")
    shared = isinstance(side, Together)
    return {
        "dense": lambda: layers.Dense(WIDTH, "tanh"),
        "regularised": lambda: layers.Dense(WIDTH, "tanh", kernel_regularizer="l2"),
        "activity": lambda: layers.Dense(WIDTH, "tanh", activity_regularizer="l2"),
        "layer norm": lambda: layers.LayerNormalization(epsilon=0.1),
        "normalisation": lambda: layers.Normalization(mean=0.2, variance=2.0),
        "unused": lambda: parts.Branch(False),
        "penalty": lambda: parts.Penalty(variant),
        "remembering": lambda: parts.Remembering(variant),
        "batch norm": lambda: (
            kps.layers.SyncBatchNormalization if shared else layers.BatchNormalization
        )(momentum=0.7, epsilon=0.1),
        "convolution": lambda: layers.Conv1D(WIDTH, 3, padding="same", activation="tanh"),
        "recurrent": lambda: layers.SimpleRNN(WIDTH, return_sequences=True, unroll=True),
    }[kind]()


def _data(program, side, rows, use):
    if not rows:
        return None
    steps = [-(-count // size) for count, size in zip(rows, program.batch_sizes, strict=True)]
    # Under a loss that ignores the mask, a joined batch must not be all padding.
    ignores = any(output.loss.startswith("own") for output in program.outputs)
    by_rank = [
        arrays(program, count, [use, rank], ignores and rank == np.argmax(steps))
        for rank, count in enumerate(rows)
    ]
    if isinstance(side, Together) and BACKEND == "tensorflow":
        own = tf.data.Dataset.from_tensor_slices(by_rank[side.rank])
        own = own.batch(program.batch_sizes[side.rank])
        return own if program.knows_length else own.filter(lambda *_: True)
    batches = [
        [
            keras.tree.map_structure(lambda a, i=i, n=size: a[i : i + n], own)
            for i in range(0, count, size)
        ]
        for own, count, size in zip(by_rank, rows, program.batch_sizes, strict=True)
    ]
    return parts.own_batches(side, batches)


def arrays(program, count, salt, shortest):
    draw = np.random.default_rng([program.seed, *salt])
    # Workers differ in how long their sequences are, and one's may be all padding.
    longest = draw.choice([0, 1, 2, LENGTH, LENGTH, LENGTH])
    real = np.arange(LENGTH) < np.maximum(draw.integers(longest + 1, size=(count, 1)), shortest)
    x = {
        "rows": lambda: draw.normal(size=(count, FEATURES)),
        "masked": lambda: draw.normal(size=(count, LENGTH, FEATURES)) * real[..., None],
        "tokens": lambda: draw.integers(1, WORDS, (count, LENGTH)) * real,
    }[program.inputs]()

    def labels(output, shape):
        classes = draw.integers(CLASSES, size=shape)
        return {
            "real": draw.normal(size=(*shape, 2)),
            "binary": (classes[..., None] > 0) * 1.0,
            "one-hot": np.eye(CLASSES)[classes],
            "class": classes,
            "holes": np.where(draw.random(shape) < draw.choice([0.1, 0.6, 1]), -1, classes),
        }[KINDS[output.loss][1]]

    shapes = [(count,) if output.pooled else (count, LENGTH) for output in program.outputs]
    found = [tuple(map(labels, program.outputs, shapes))]
    if program.weights == "samples":
        scale = draw.choice([0, 0.1, 1, 1, 3])
        found.append(tuple(scale * draw.random(shape) for shape in shapes))
    whole = (x, *(each if len(each) > 1 else each[0] for each in found))
    return keras.tree.map_structure(lambda a: a.astype(f"{a.dtype.kind}4"), whole)
