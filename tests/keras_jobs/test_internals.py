"""What kps assumes about each private name of Keras's, and what happens where that fails."""

import ast
import contextlib
import functools
import inspect
import re
import sys
import threading
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from harness.models import BACKEND, Together, data, mlp
from harness.tasks import ROOT

import kps
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.in_memory import saved_in_memory
from kps.frontends.keras.layer_state import lookup_of
from kps.frontends.optional import tf

pytestmark = pytest.mark.core
X, Y = data(8)


@contextlib.contextmanager
def noting(calls, owner, name):
    def note(plain, *args, **kwargs):
        calls.append(name)
        return plain(*args, **kwargs)

    with hooks.around(owner, name, note):
        yield


def test_what_the_loop_takes_from_the_model():
    model, ready = mlp(0), keras.ops.array(1.0)
    model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True)
    internals.symbolic_build(model)(data_batch=(X, Y))
    logs = internals.plain_logs(model.test_on_batch(X, Y, return_dict=True))
    assert internals.results_of(model, dict.fromkeys(logs)) == logs
    assert internals.results_of(model, {"own": {"inner": ready}}) == {"inner": 1.0}
    assert internals.metrics_in_order(model)({"mae": 2, "loss": 1}) == [1, 2]
    assert internals.initial_epoch(model) is None
    assert [len(x) for x, _ in internals.split_validation((X, Y), 0.25)] == [6, 2]


def test_arrays_are_packed_and_sliced_as_in_fit():
    adapter = internals.adapter_for(x=X.astype(float), y=Y[:, 0] > 0, class_weight={0: 1, 1: 3})
    x, _, weights = internals.sliceable(internals.array_inputs(adapter))
    assert x[np.array([2, 0])].tolist() == X[[2, 0]].tolist() and x[:1].dtype == "float32"
    assert weights[:].tolist() == (1 + 2 * (Y[:, 0] > 0)).tolist()


def test_epoch_iterator_yields_numbers_and_then_an_iterator():
    source = internals.EpochIterator(tf.distribute.get_strategy(), x=X, y=Y, batch_size=4)
    assert internals.dataset(source).element_spec[0].shape[1:] == (6,)
    steps = list(source)
    assert [step[0] for step in steps] == [0, 1] and hasattr(steps[0][-1], "__next__")


def test_function_is_made_from_the_step():
    model = mlp(0)
    model.compile("sgd", "mse", run_eagerly=True)
    function = internals.make_function(model)(lambda batch: {"rows": tf.shape(batch)[0]})
    assert int(function(iter([X]))["rows"]) == 8 and internals.is_keras_function(function)


def test_loss_is_the_sum_of_its_listed_terms_and_the_added_ones():
    def own(y_true, y_pred):
        return y_pred[:, 0]

    model, calls = mlp(0, activity_regularizer="l2"), []
    model.compile("sgd", "mse", metrics=[own], run_eagerly=True)
    with contextlib.ExitStack() as stack:
        for name in (
            internals.compute_loss.name,
            "compute_loss",
            internals.aggregate_added_loss.name,
        ):
            stack.enter_context(noting(calls, model, name))
        logs = model.test_step((X, Y))
    assert calls[1] == "compute_loss" and len(set(calls)) == 3
    assert internals.layers_of(model)[0] is model and model.layers[0] in internals.layers_of(model)
    (added,) = internals.added_losses(model.layers[0])
    (term,) = internals.loss_terms(internals.compiled_loss(model))
    np.testing.assert_allclose(term.loss(Y, model(X), None) + added, logs["loss"], rtol=1e-5)
    assert term._replace(loss=None).loss is None
    assert float(internals.loss_tracker(model).result()) == float(logs["loss"])
    assert internals.metric_function(internals.compiled_metrics(model).metrics[0]) is own


def test_stateless_scope_holds_assignments_and_added_losses():
    layer, variable = keras.layers.ActivityRegularization(l2=1), keras.Variable(0.0)
    assert internals.stateless_scope() is None
    with keras.StatelessScope(collect_losses=True) as scope:
        variable.assign(1)
        layer(X)
        assert (
            internals.stateless_scope() is scope and float(scope.state_mapping[id(variable)]) == 1
        )
        assert internals.added_ids(layer) == set(map(id, scope.losses)) != set()
        internals.direct_assign(variable)(keras.ops.array(2.0))
    with hooks.replaced(layer, internals.losses_override.name, [3]):
        assert (float(variable), layer.losses) == (2, [3])


def test_scopes_can_be_left_for_a_while():
    variable, outside, seen = keras.Variable([0.0]), internals.scopes(), []

    class Layer(keras.layers.Layer):
        def call(self, x):
            with internals.in_scopes(outside):
                variable.assign([1 + 2**-20])
                seen.append(variable.value.dtype)
            seen.append(variable.value.dtype)
            return x

    with keras.StatelessScope() as scope:
        Layer(dtype="mixed_float16")(X)
        assert internals.stateless_scope() is scope
    assert list(map(keras.backend.standardize_dtype, seen)) == ["float32", "float16"]
    assert variable.numpy() == 1 + 2**-20


@pytest.mark.skipif(BACKEND == "tensorflow", reason="Only the other back ends need these.")
def test_loop_of_the_other_back_ends():
    model, threads = mlp(0), []
    model.compile("sgd", "mse", jit_compile=False)
    source = internals.EpochIterator(x=X, y=Y, batch_size=5)
    assert [len(batch[0]) for batch in internals.numpy_batches(source.data_adapter)()] == [5, 3]

    class Spy(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, *_, **__):
            threads.append(threading.current_thread())
            assert bool(internals.jax_state.get(model)) == (BACKEND == "jax")

    callbacks = keras.callbacks.CallbackList([Spy()], add_history=True, model=model)
    assert internals.async_train(callbacks) and internals.async_test(callbacks)
    internals.async_train.set(callbacks, False)
    model.fit(X, Y, callbacks=callbacks)
    assert threads == [threading.current_thread()]


def test_masks():
    mask = internals.mask_of(keras.layers.Masking()(np.array([[[1.0], [0.0]]])))
    weights = internals.apply_mask(keras.ops.array([[3.0, 5.0]]), mask, "float32", "sum")
    assert np.asarray(weights).tolist() == [[3, 0]]


def test_accumulated_gradients_are_kept_by_variable():
    variables = [keras.Variable([1.0]), keras.Variable([2.0, 3.0])]
    optimizer = keras.optimizers.RMSprop(momentum=0.5, gradient_accumulation_steps=3)
    optimizer.apply([keras.ops.ones(1), keras.ops.full([2], 4.0)], variables)
    assert list(map(id, internals.built_for(optimizer))) == list(map(id, variables))
    assert (int(internals.batches_applied(optimizer)), int(optimizer.iterations)) == (1, 0)
    index = internals.variable_index(optimizer)(variables[1])
    assert internals.accumulators(optimizer)[index].numpy().tolist() == [4, 4]
    assert internals.rmsprop_momentums(optimizer)[index].shape == (2,)
    with pytest.raises(ValueError, match="Unknown variable"):
        internals.check_variables(optimizer)([keras.Variable([0.0])])


@pytest.mark.skipif(BACKEND == "jax", reason="There it goes through stateless_apply.")
def test_loss_scaling_checks_and_applies_in_one_method():
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 8.0)
    variable, calls = keras.Variable([0.0]), []
    with noting(calls, scaler, internals.scaled_apply.name):
        scaler.apply([keras.ops.array([8.0])], [variable])
        scaler.apply([keras.ops.array([np.inf])], [variable])
    assert (len(calls), float(variable[0]), float(scaler.dynamic_scale)) == (2, -1, 4)


@pytest.mark.skipif(
    not hasattr(keras.optimizers, "Muon"), reason="shard_state needs a newer Keras."
)
def test_an_update_clips_decays_steps_and_averages_in_one_method():
    variables, calls = [keras.Variable([[3.0]], name="kernel"), keras.Variable([1.0], name="b")], []
    optimizer = keras.optimizers.SGD(1.0, weight_decay=0.5, clipnorm=1.0, use_ema=True)
    optimizer.exclude_from_weight_decay(variables[1:])
    steps = internals.apply_gradients, internals.clip, internals.decay, internals.update_all
    with contextlib.ExitStack() as stack:
        for each in steps:
            stack.enter_context(noting(calls, optimizer, each.name))
        optimizer.apply([keras.ops.full([1, 1], 4.0), keras.ops.full([1], 0.5)], variables)
    assert calls == [each.name for each in steps]
    assert [each.numpy().item() for each in internals.averages(optimizer)] == [0.5, 0.5]
    assert list(map(internals.decays(optimizer), variables)) == [True, False]
    assert len(set(map(internals.variable_key(optimizer), variables))) == 2
    assert list(map(id, internals.listed(optimizer))) == list(map(id, optimizer.variables))
    assert list(map(internals.muon_uses_adam(keras.optimizers.Muon()), variables)) == [False, True]


def test_a_variable_takes_a_value_of_another_shape():
    variable = keras.Variable([[1.0, 2.0]])
    internals.held_shape.set(variable, (1,))
    internals.initialize(variable)(keras.ops.ones(1))
    assert variable.shape == tuple(internals.held_value(variable).shape) == (1,)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only its variables go into such files.")
def test_a_tensorflow_checkpoint_asks_each_variable():
    variable = keras.Variable([1.0])
    with noting(calls := [], variable, internals.to_tf_checkpoint.name):
        tf.train.Checkpoint(variable=variable).write("ram://checkpoint")
    assert calls


def test_normalisation_layers():
    layer = keras.layers.BatchNormalization(momentum=0)
    with internals.moments.around(
        layer, lambda plain, x, mask: (keras.ops.full([6], 5.0), keras.ops.ones(6))
    ):
        layer(X, training=True)
    assert layer.moving_mean.numpy().tolist() == [5] * 6
    (layer := keras.layers.Normalization()).build(X.shape)
    layer.adapt_mean.assign(np.arange(6))
    assert keras.ops.convert_to_numpy(layer.mean).tolist() == [list(range(6))]


def test_lookup_tables():
    assert not hasattr(keras.layers.StringLookup(vocabulary=["a"]), "token_counts")
    words = keras.layers.TextVectorization()
    lookup = lookup_of(words)
    assert lookup.token_counts.size() == 0
    lookup.lookup_table = internals.table_from_tokens(lookup)(tf.constant(["b", "a"]))
    internals.record_vocabulary_size(lookup)()
    assert words(["a b c"]).numpy().tolist() == [[3, 2, 1]] and words.vocabulary_size() == 4


def test_callbacks(tmp_path):
    model = mlp(0)
    model.compile("sgd", "mse", run_eagerly=True)
    saver = keras.callbacks.ModelCheckpoint(str(tmp_path / "m.keras"), save_freq=100)
    model.fit(X, Y, batch_size=2, callbacks=[saver], verbose=0)
    assert (internals.batches_since_saving(saver), internals.last_batch_seen(saver)) == (4, 3)
    stopper = keras.callbacks.EarlyStopping("loss")
    stopper.set_model(model)
    internals.set_monitor_op(stopper)()
    assert stopper.monitor_op(0, 1)


def test_weights_go_through_a_store_that_can_write_to_memory(tmp_path):
    model, other, path = mlp(0), mlp(1), tmp_path / "m.weights.h5"
    with mock.patch.object(Path, "read_bytes", side_effect=AssertionError("It went to a file.")):
        path.write_bytes(saved_in_memory(model).getvalue())
    other.load_weights(path)
    np.testing.assert_equal(other.get_weights(), model.get_weights())
    with hooks.replaced(model, "save_weights", lambda path: Path(path).write_text("own")):
        assert saved_in_memory(model).getvalue() == b"own"


def test_an_optimizer_keeps_its_schedule():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 5)
    assert internals.learning_rate(keras.optimizers.SGD(schedule)) is schedule


def test_a_file_goes_by_way_of_the_disk_if_the_model_does_not_fit_in_memory(tmp_path):
    def stores_while(action):
        opened, store = [], internals.WeightsStore.__init__

        def note(self, place, *args, **kwargs):
            opened.append(place)
            store(self, place, *args, **kwargs)

        fits = internals.fits_in_memory
        with (
            mock.patch.object(internals.WeightsStore, "__init__", note),
            mock.patch.object(fits.owner, fits.name, return_value=False),
        ):
            action(tmp_path / "m.keras")
        return [Path(place).is_relative_to(tmp_path) for place in opened]

    assert stores_while(mlp(0).save) == stores_while(keras.saving.load_model) == [True]


def test_fit_reads_its_data_through_one_adapter_and_marks_its_validation():
    made, model = [], mlp(0)
    model.compile("sgd", "mse", run_eagerly=True)
    sources = {
        "tensorflow": internals.tf_batches,
        "jax": internals.jax_batches,
        "torch": internals.torch_batches,
    }

    def make(plain, *args, **kwargs):
        made.append(adapter := plain(*args, **kwargs))
        source = sources[BACKEND]
        source.set(adapter, mock.Mock(wraps=source(adapter)))
        return adapter

    with internals.make_adapter.around(internals.make_adapter.owner, make):
        model.fit(X, Y, shuffle=False, verbose=0)
    assert isinstance(made[0], internals.ArrayAdapter) and sources[BACKEND](made[0]).called
    np.testing.assert_array_equal(next(iter(internals.numpy_batches(made[0])()))[0], X)


def test_each_private_name_is_tested_here_and_named_nowhere_else():
    known = {k: v for k, v in vars(internals).items() if isinstance(v, internals.Private)}
    tested = set(re.findall(r"internals\.(\w+)", Path(__file__).read_text()))
    assert known.keys() - tested == {"flatten_layers"}  # `layers_of` is all that uses it.
    files = [*ROOT.glob("kps/frontends/keras/**/*.py"), *ROOT.glob("callbacks/*.py")]
    found = [
        f"{file.name}: {ast.unparse(node)}"
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if file.name != "internals.py" and is_private(node, {each.name for each in known.values()})
    ]
    assert len(files) > 20 and not found


def test_each_patch_of_keras_is_listed():
    kps.layers.ShardedEmbedding(3, 2)
    saved_in_memory(mlp(0))
    modules = [module for name, module in sys.modules.items() if name.startswith("keras.src")]
    classes = {each for m in modules for each in vars(m).values() if isinstance(each, type)}
    functions = (
        (name, value.fget if isinstance(value, property) else value)
        for owner in (*modules, *classes)
        for name, value in vars(owner).items()
    )
    patched = {
        name
        for name, function in functions
        if inspect.isfunction(function) and "/kps/frontends/" in function.__code__.co_filename
    }
    page = (ROOT / "kps" / "frontends" / "README.md").read_text().split("\n## ")[1]
    assert {"fit", "__new__", "mean", "export"} <= patched <= set(re.findall(r"(\w+)`", page))


def test_nothing_scans_the_heap_or_follows_frames():
    files = [path for top in ("kps", "ops", "callbacks") for path in (ROOT / top).rglob("*.py")]
    forbidden = re.compile(r"gc\.get_|settrace|setprofile|f_back|_getframe|inspect\.stack")
    assert len(files) > 200 and [p.name for p in files if forbidden.search(p.read_text())] == []


def is_private(node, names):
    if isinstance(node, ast.ImportFrom):
        return node.module.startswith("keras.src")
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and node.value in names
    if not isinstance(node, ast.Attribute) or not re.match("_[a-z]", node.attr):
        return False
    is_ours = ast.unparse(node.value) in ("self", "log", "self._weighing")
    return node.attr in names or not (is_ours or node.attr == "_replace")


def test_missing_name_is_an_error(monkeypatch):
    monkeypatch.setattr(internals.moments, "name", "_renamed")
    with pytest.raises(kps.ConfigError, match="BatchNormalization has no _renamed"):
        internals.check()


def bypass(name, model):
    """Makes Keras go round one hook, as a later version of it might."""
    if name == "compute_loss":
        vars(model)["_compute_loss"] = lambda x, y, y_pred, **_: keras.ops.mean((y - y_pred) ** 2)
    else:
        optimizer = model.optimizer
        vars(optimizer)["apply"] = functools.partial(type(optimizer).apply, optimizer)


@pytest.mark.parametrize("name", ["compute_loss", "apply"])
def test_bypassed_hook_stops_training(pool, name):
    def train():
        model = mlp(0)
        model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
        bypass(name, model)
        Together().fit(model, X, Y)

    pool.fail(train, kps.ConfigError, "kps cannot work with Keras", name)


def test_newer_keras_is_named_once(pool):
    def train():
        model = mlp(0)
        model.compile(kps.DistributedOptimizer("sgd"), "mse", run_eagerly=True)
        with mock.patch.object(keras, "__version__", "3.99.0"):
            Together().fit(model, X, Y)
            Together().fit(model, X, Y)

    pool.run(train)
    assert pool.logs[0].count("Keras 3.99.0 is newer than any") == 1
