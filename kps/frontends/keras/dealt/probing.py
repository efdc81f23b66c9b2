"""Finds out how a step can be divided, by trying the model on two or three rows.

A row is independent if its results stay the same when the rows beside it change. The trials leave
all variables and random generators as they were.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kps.collectives.request import Tensor
from kps.collectives.tensors import SEED_STATE, label_of
from kps.engine.arrays import Array
from kps.errors import KpsError
from kps.frontends import hooks
from kps.frontends.keras import batch_metrics, doubts, internals, merge_rules, normalization
from kps.frontends.keras.backends import native as keras_native
from kps.frontends.keras.dealt.backends import native
from kps.frontends.keras.loss_log import LossLog
from kps.frontends.keras.replica import has_plain_step, replica_of
from kps.frontends.keras.tables import links
from kps.frontends.keras.weighing import Weighing
from kps.frontends.optional import is_tf, tf
from kps.log import logger
from kps.replica import sync

# Runs on these rows of two, and returns its results by what to call them.
Trial = Callable[[list[int]], list[tuple[str, Tensor]]]
_MERGED = {"sum", "max", "min"}


class Finding(NamedTuple):
    """Whether each worker can make a whole step on its own rows.

    Attributes:
        obstacle: Why not, if not.
        numbers: The length of `Weighing.numbers`.
    """

    obstacle: str
    numbers: int = 0


def of_step(model: Any, trains: bool, two_rows: Callable[[list[int]], Any]) -> Finding:
    """Tries the model, its losses and its metrics. `two_rows` makes a batch of rows 0 and 1."""
    for name in ("train_step" if trains else "test_step", "compute_loss", "compute_metrics"):
        if not has_plain_step(model, name):
            return Finding(f"the model has a {name} of its own")
    if links.tables_in(model):  # A lookup would change the table.
        return Finding("")
    try:
        with native.concretely():
            found = _of_reductions(model, trains, two_rows([0, 1]))
            return found._replace(obstacle=found.obstacle or _of_rows(model, trains, two_rows))
    except KpsError:
        raise
    except Exception as error:  # If the whole batch fails too, the script gets that error.
        return Finding(_needs_all(error))


def of_call(
    model: Any,
    call: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    allows_losses: bool = False,
) -> str:
    """Tries one call of a model on made-up rows, and returns why it cannot be divided, if so."""
    rows = rows_of((args, kwargs))
    added: list[str] = []

    def trial(indices: list[int]) -> list[tuple[str, Tensor]]:
        def made_up(leaf: Any) -> Any:
            return _made_up(leaf, indices if has_rows(leaf, rows) else None)

        own_args, own_kwargs = keras.tree.map_structure(made_up, (args, kwargs))
        with contextlib.ExitStack() as stack:
            for layer in internals.layers_of(model):
                note = functools.partial(lambda name, _: added.append(name), layer.name)
                stack.enter_context(hooks.replaced(layer, "add_loss", note))
            outputs = _tensors_in(call(*own_args, **own_kwargs))
        if any(not _is_dense(each) or tuple(each.shape[:1]) != (len(indices),) for each in outputs):
            raise ValueError("its outputs are not dense tensors with a row for each input")
        return [("its output", each) for each in outputs]

    scopes = {key: value for key, value in internals.scopes().items() if key != "stateless_scope"}
    try:
        with native.concretely(), internals.in_scopes(scopes):
            obstacle = _mixing(model, trial, ignored=[])
    except KpsError:
        raise
    except Exception as error:
        return _needs_all(error)
    return (
        f"its layer {added[0]!r} adds a loss"
        if added and not (obstacle or allows_losses)
        else obstacle
    )


def mixes_rows(model: Any, x: Any) -> bool:
    """Returns whether the model's prediction for one row may depend on the other rows."""
    return of_call(model, model, (x,), {"training": False}, allows_losses=True) != ""


def rows_of(nest: Any) -> int | None:
    """Returns the length of the first tensor, which is None if a trace does not know it."""
    return next((leaf.shape[0] for leaf in _tensors_in(nest) if len(leaf.shape)), 0)


def has_rows(leaf: Any, rows: int | None) -> bool:
    if not keras.ops.is_tensor(leaf) or not len(leaf.shape):
        return False
    return leaf.shape[0] is None or rows is None or leaf.shape[0] == rows


def _of_reductions(model: Any, trains: bool, batch: Any) -> Finding:
    """Runs the hooks of a step, which say what they cannot join."""
    replica, log = replica_of(model), LossLog(model, "train_step" if trains else "test_step")
    step = functools.partial(_step_on_jax if internals.BACKEND == "jax" else _step, model, trains)
    weighing = Weighing(model, step, batch, 2.0, trains, log, analyses := {})  # type: ignore[var-annotated]
    with doubts.collected() as found, _isolated(model), contextlib.ExitStack() as stack:
        weighing.attach(stack)
        batch_metrics.watch(model, log, 2.0, analyses, stack)
        replica.merge_rules.watch(model, stack)
        _measure(model, batch, step(batch))
    with doubts.collected() as more:
        for metric in merge_rules.metrics_of(model):
            rules = set(replica.merge_rules.of(metric) or ())
            if hasattr(metric, merge_rules.HOOK) or rules - _MERGED:
                found.append(f"the metric {metric.name!r}")
    if found := found + more:
        return Finding(f"{found[0]} is no mean, sum or ratio over the rows")
    return Finding("", len(weighing.numbers))


def _of_rows(model: Any, trains: bool, two_rows: Callable[[list[int]], Any]) -> str:
    compiled, metrics = internals.compiled_loss(model), merge_rules.metrics_of(model)
    losses = [entry.loss for entry in internals.loss_terms(compiled)] if compiled else []
    wrappers = [each for each in metrics if isinstance(each, keras.metrics.MeanMetricWrapper)]
    joined, by_batch = merge_rules.own_functions(model), []

    def trial(indices: list[int]) -> list[tuple[str, Tensor]]:
        results: dict[Any, Tensor] = {}

        def note(owner: Any, plain: Any, *args: Any, **kwargs: Any) -> Tensor:
            results[owner, len(results)] = result = plain(*args, **kwargs)
            return result

        with contextlib.ExitStack() as stack:
            for loss in (each for each in losses if isinstance(each, keras.losses.Loss)):
                stack.enter_context(hooks.around(loss, "call", functools.partial(note, loss)))
            for metric in wrappers:
                noting = functools.partial(note, metric)
                stack.enter_context(internals.metric_function.around(metric, noting))
            outputs = _step(model, trains, batch := two_rows(indices))
            _measure(model, batch, outputs)
        for (owner, _), value in results.items():
            # One number for the batch is joined only if it is the script's, and has no weights.
            is_scalar = owner in wrappers and not len(keras.ops.shape(value))
            if is_scalar and not (owner in joined and float(owner.count.numpy()) == 1):
                by_batch.append(f"the metric {owner.name!r} is computed on each batch as a whole")
        named = [(repr(owner.name), value) for (owner, _), value in results.items()]
        return [*(("its output", each) for each in _tensors_in(outputs)), *named]

    trackers = [internals.loss_tracker(model), compiled, internals.compiled_metrics(model)]
    own = [
        metric for each in trackers if each for metric in getattr(each, "metrics", None) or [each]
    ]
    ignored = [variable for metric in own for variable in merge_rules.variables_of(metric)]
    return _mixing(model, trial, ignored + replica_of(model).aggregated()) or "".join(by_batch[:1])


def _mixing(model: Any, trial: Trial, ignored: list[Any]) -> str:
    """Returns in what way the rows depend on each other, if they do."""
    layers = internals.layers_of(model)
    norms = (layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization))
    left_out = {id(each) for each in (*ignored, *(w for layer in norms for w in layer.weights))}

    wrappers = (x for x in layers if isinstance(x, keras.layers.SpectralNormalization))
    spectral = {id(weight) for layer in wrappers for weight in layer.weights}
    assignable = set(map(id, model.weights))  # A buffer of torch's can only be compared.

    def run(indices: list[int]) -> tuple[list[tuple[str, Array]], dict[Any, Array]]:
        with _isolated(model) as changed:
            results = [(name, _array(value)) for name, value in trial(indices)]
            kept = (
                v for v, _ in changed.values() if id(v) not in left_out and v.name != SEED_STATE
            )
            state = {(id(v), label_of(v)): _array(v.numpy()) for v in kept}
        return [(name, value) for name, value in results if value.ndim], state

    (two, state), (alike, other_state), (mixed, _) = map(run, ([1, 1], [0, 0, 0], [0, 1, 1]))
    for key in state.keys() | other_state.keys():
        # An update that the first weights make alike for all rows may yet depend on them later.
        is_doubtful = key[0] in assignable and key[0] not in spectral
        if is_doubtful or not _is_close(state.get(key), other_state.get(key)):
            return f"it updates {key[1]} from the rows of each batch"
    for i, ((name, fewer), (_, ours), (_, theirs)) in enumerate(
        zip(two, alike, mixed, strict=True)
    ):
        first = len(ours) // 3
        if 2 * len(ours) != 3 * len(fewer):
            return f"{name} is of the batch as a whole"
        # A generator that kps does not know makes any two trials differ.
        if not _is_close(ours[:first], theirs[:first]) and _is_close(ours, run([0] * 3)[0][i][1]):
            return f"{name} for one row depends on the other rows"
    return ""


@contextlib.contextmanager
def _isolated(model: Any) -> Iterator[dict[int, tuple[Any, Tensor]]]:
    """Yields the variables that are assigned meanwhile, by id, and puts their values back."""
    changed: dict[int, tuple[Any, Tensor]] = {}
    replica, building = replica_of(model), list[Any]()
    kind = type(internals.global_seed())
    plain_assign = internals.direct_assign(kind)

    def assign(variable: Any, value: Tensor) -> None:
        # What a layer assigns in `build` is to stay.
        if id(variable) not in changed and not building:
            changed[id(variable)] = variable, keras_native.copies([variable])[0]
        plain_assign(variable, value)

    def build(plain: Any, *args: Any, **kwargs: Any) -> Any:
        building.append(plain)
        try:
            return plain(*args, **kwargs)
        finally:
            building.pop()

    changed |= {id(each): (each, each.numpy()) for each in replica.buffers()}
    generators = [(each, each.numpy()) for each in keras_native.seeds()]
    try:
        with contextlib.ExitStack() as stack:
            # On the class, since the trial may build layers and metrics.
            stack.enter_context(hooks.set_for_a_while(kind, internals.direct_assign.name, assign))
            for layer in replica.layers():
                if not layer.built:
                    # Keras reads the signature of a layer's own.
                    marked = functools.wraps(layer.build)(functools.partial(build, layer.build))
                    stack.enter_context(hooks.replaced(layer, "build", marked))
                stack.enter_context(hooks.replaced(layer, internals.added_losses.name, []))
            stack.enter_context(normalization.frozen(replica.layers()))
            yield changed
    finally:
        sync.restore([*changed.values(), *generators])


def _step(model: Any, trains: bool, batch: Any) -> Any:
    x, y, weights = _unpacked(batch)
    outputs = model(x, training=trains)
    given = {"x": x, "y": y, "y_pred": outputs, "sample_weight": weights, "training": trains}
    internals.compute_loss(model)(**given)
    return outputs


def _step_on_jax(model: Any, trains: bool, batch: Any) -> Any:
    """Passes the added losses as Keras's own step does there, which the hooks rely on."""
    groups = model.trainable_variables, model.non_trainable_variables, model.metrics_variables
    state = [[variable.value for variable in group] for group in groups]
    slots = [variable.value for variable in model.optimizer.variables] if trains else None
    return model.compute_loss_and_updates(*state, *_unpacked(batch), trains, slots)[1][1]


def _measure(model: Any, batch: Any, outputs: Any) -> None:
    x, y, weights = _unpacked(batch)
    model.compute_metrics(x, y, outputs, weights)


def _unpacked(batch: Any) -> Any:
    return keras.utils.unpack_x_y_sample_weight(batch)


def _made_up(leaf: Any, indices: list[int] | None) -> Any:
    if not keras.ops.is_tensor(leaf):
        return leaf
    if not _is_dense(leaf):
        raise ValueError("its inputs are ragged or sparse")
    shape = [4 if size is None else size for size in leaf.shape]
    dtype = keras.backend.standardize_dtype(leaf.dtype)
    values = np.random.default_rng(0).random(shape if indices is None else [2, *shape[1:]])
    if "float" not in dtype:  # Zeros and ones suit ids and masks alike.
        values = np.ones_like(values)
        values.flat[values.size // 2 + 1 :: 2] = indices is None or dtype == "bool"
    values = values if indices is None else values[indices]
    if dtype == "string":
        return tf.constant(np.where(values, "a b", "a c"))
    return keras.ops.cast(np.asarray(values, "float32"), dtype)


def _needs_all(error: Exception) -> str:
    logger.debug("A trial on a few rows has failed.", exc_info=True)
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    line = next((x for x in text.splitlines() if x.strip() and "Exception enc" not in x), "")
    return f"it fails on a part of a batch ({type(error).__name__}: {line.strip()[:200]})"


def _tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(nest) if keras.ops.is_tensor(leaf)]


def _is_dense(tensor: Tensor) -> bool:
    return not is_tf(tensor, "RaggedTensor", "SparseTensor") and not hasattr(tensor, "todense")


def _array(value: Any) -> Array:
    if is_tf(value, "RaggedTensor"):
        value = value.to_tensor()[:, :1]
    array = np.asarray(
        value if isinstance(value, np.ndarray) else keras.ops.convert_to_numpy(value)
    )
    return array if array.dtype.kind in "OSU" else array.astype(float)


def _is_close(ours: Array | None, theirs: Array | None) -> bool:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return False
    if ours.dtype.kind in "OSU":
        return bool((ours == theirs).all())
    return bool(np.allclose(ours, theirs, rtol=1e-5, atol=1e-7, equal_nan=True))
