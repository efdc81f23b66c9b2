"""Everything private in Keras that kps relies on. No other file names any of it.

tests/keras_jobs/test_internals.py states what kps assumes about each.
"""

import contextlib
import importlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kps.errors import ConfigError
from kps.frontends import hooks
from kps.runtime import session

NEWEST_TESTED = (3, 16)
BACKEND: str = keras.backend.backend()
# For each back end: the oldest Keras that kps works with, and the class that reads its data.
_BACKENDS = {
    "tensorflow": ((3, 0), "TFEpochIterator"),
    "jax": ((3, 16), "JAXEpochIterator"),
    "torch": ((3, 16), "TorchEpochIterator"),
}
_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
if BACKEND not in _BACKENDS or _BACKENDS[BACKEND][0] > _VERSION:
    raise ConfigError(
        f"kps cannot train with Keras {keras.__version__} on {BACKEND}.\n  Set KERAS_BACKEND to "
        "tensorflow, or to jax or torch with Keras 3.16 or later."
    )
_ADVICE = f"Upgrade kps, or install keras<{NEWEST_TESTED[0]}.{NEWEST_TESTED[1] + 1}."


def changed(what: str) -> ConfigError:
    return ConfigError(
        f"kps cannot work with Keras {keras.__version__}, or with this subclass of its classes: "
        f"{what}.\n  {_ADVICE}"
    )


def warn_if_untested() -> None:
    if tuple(map(int, keras.__version__.split(".")[:2])) > NEWEST_TESTED:
        session.warn_once(
            f"Keras {keras.__version__} is newer than any that this kps was tested with. Compare a "
            f"short run with one process. {_ADVICE}"
        )


class Private:
    """An attribute. Call this with an object to read it there.

    Args:
        owner: The class that has it, if a class does.
    """

    def __init__(self, name: str, owner: Any = None) -> None:
        self.name, self.owner = name, owner

    def __call__(self, owner: Any) -> Any:
        try:
            return getattr(owner, self.name)
        except AttributeError:
            kind = getattr(owner, "__name__", type(owner).__name__)
            raise changed(f"{kind} has no {self.name}") from None

    def get(self, owner: Any, default: Any = None) -> Any:
        """Reads an attribute that only some kinds of object have."""
        return getattr(owner, self.name, default)

    def set(self, owner: Any, value: Any) -> None:
        self(owner)
        vars(owner)[self.name] = value

    def around(
        self, owner: Any, handler: Callable[..., Any]
    ) -> contextlib.AbstractContextManager[None]:
        self(owner)
        return hooks.around(owner, self.name, handler)

    def patch(self, handler: Callable[..., Any], owner: Any = None) -> None:
        """Replaces the method for good, on its class or a subclass, as `hooks.patch` does."""
        hooks.patch(owner or self.owner, self.name, handler)


def _imported(module: str, name: str) -> Any:
    try:
        return Private(name)(importlib.import_module(f"keras.src.{module}"))
    except ImportError:
        raise changed(f"it has no module keras.src.{module}") from None


_Model, _Optimizer = keras.Model, keras.optimizers.Optimizer
_Scaler, _Lookup = keras.optimizers.LossScaleOptimizer, keras.layers.StringLookup

# Fit and evaluate.
EpochIterator = _imported(f"backend.{BACKEND}.trainer", _BACKENDS[BACKEND][1])
make_function = Private("_make_function", _Model if BACKEND == "tensorflow" else None)
symbolic_build = Private(f"{'' if BACKEND == 'torch' else '_maybe'}_symbolic_build", _Model)
initial_epoch = Private("_initial_epoch")
metrics_in_order = Private("_flatten_metrics_in_order", _Model)
split_validation = _imported("trainers.data_adapters.array_slicing", "train_validation_split")
plain_logs = _imported("utils.python_utils", "pythonify_logs")
dataset = Private("_distributed_dataset")
async_train, async_test = Private("_async_train"), Private("_async_test")

# The objects through which Keras reads its data.
ArrayAdapter = _imported("trainers.data_adapters", "ArrayDataAdapter")
make_adapter = Private("get_data_adapter", _imported("trainers", "data_adapters"))
array_inputs = Private("_inputs")
sliceable = _imported("trainers.data_adapters.array_slicing", "convert_to_sliceable")
numpy_batches, tf_batches = Private("get_numpy_iterator"), Private("get_tf_dataset")
jax_batches, torch_batches = Private("get_jax_iterator"), Private("get_torch_dataloader")
torch_loader_of = _imported("trainers.data_adapters.data_adapter_utils", "get_torch_dataloader")

# State that is kept outside the variables, as in a step on JAX.
stateless_scope = _imported("backend.common.stateless_scope", "get_stateless_scope")
jax_state = Private("_jax_state")
direct_assign = Private("_direct_assign", keras.Variable)

# Losses and metrics.
mask_of = _imported("backend.common.masking", "get_keras_mask")
set_mask = _imported("backend.common.masking", "set_keras_mask")
apply_mask = _imported("losses.loss", "apply_mask")
compute_loss = Private("_compute_loss", _Model)
aggregate_added_loss = Private("_aggregate_additional_loss", _Model)
compiled_loss = Private("_compile_loss")
compiled_metrics = Private("_compile_metrics")
loss_terms = Private("_flat_losses")
loss_tracker = Private("_loss_tracker")
added_losses = Private("_losses")
added_ids = Private("_loss_ids")
losses_override = Private("_losses_override")
metric_function = Private("_fn")

# Optimizers.
batches_applied = Private("_iterations")
learning_rate = Private("_learning_rate")
built_for = Private("_trainable_variables")
accumulators = Private("_accumulated_gradients")
check_variables = Private("_check_variables_are_known", _Optimizer)
variable_index = Private("_get_variable_index", _Optimizer)
rmsprop_momentums = Private("_momentums")
scaled_apply = Private("_common_apply", _Scaler)

# Sharded state. Older versions of Keras lack some of these, and then only that option fails.
listed, averages = Private("_variables"), Private("_model_variables_moving_average")
apply_gradients, variable_key = Private("_backend_apply_gradients"), Private("_var_key")
clip, decay = Private("_clip_gradients"), Private("_apply_weight_decay")
decays, muon_uses_adam = Private("_use_weight_decay"), Private("_should_use_adamw")
held_value, held_shape, initialize = Private("_value"), Private("_shape"), Private("_initialize")
update_all, to_tf_checkpoint = Private("_backend_update_step"), Private("_serialize_to_tensors")
# A subclass that has its own may let one weight's update depend on another's.
UPDATE_METHODS = ("apply", apply_gradients.name, update_all.name, clip.name, decay.name)

# Layers.
is_symbolic = _imported("backend.common.symbolic_scope", "in_symbolic_scope")
flatten_layers = Private("_flatten_layers", keras.Layer)
moments = Private("_moments", keras.layers.BatchNormalization)
table_from_tokens = Private("_lookup_table_from_tokens", _Lookup)
record_vocabulary_size = Private("_record_vocabulary_size", _Lookup)

# Callbacks.
batches_since_saving = Private("_batches_seen_since_last_saving")
last_batch_seen = Private("_last_batch_seen")
set_monitor_op = Private("_set_monitor_op", keras.callbacks.EarlyStopping)

# Saving.
WeightsStore = _imported("saving.saving_lib", "H5IOStore")
fits_in_memory = Private("is_memory_sufficient", sys.modules[WeightsStore.__module__])


def check() -> None:
    """Raises if Keras lacks one of the methods, since a hook on it would never run."""
    for each in globals().values():
        if isinstance(each, Private) and each.owner:
            each(each.owner)


def adapter_for(**arguments: Any) -> Any:
    """Checks the arguments of `fit` that concern its data, and returns what reads that."""
    return make_adapter(make_adapter.owner)(**arguments)


def resize(variable: Any, value: Any) -> None:
    """Assigns a value of any shape. With another shape, traces no longer see the variable."""
    if tuple(variable.shape) == tuple(value.shape):
        return variable.assign(value)  # type: ignore[no-any-return]
    held_shape.set(variable, tuple(value.shape))
    initialize(variable)(keras.ops.convert_to_tensor(value, variable.dtype))


def refuse_tf_checkpoints(variable: Any, refusal: Callable[[], Any]) -> None:
    if BACKEND == "tensorflow":
        to_tf_checkpoint.set(variable, refusal)


def layers_of(layer: Any) -> list[Any]:
    """Returns the layer and all layers inside it."""
    return list(flatten_layers(layer)())


def results_of(model: Any, logs: dict[str, Any]) -> dict[str, Any]:
    """Returns what Keras logs for an epoch whose last step has returned `logs`."""
    results = model.get_metrics_result()
    is_of_metrics = isinstance(logs, dict) and logs.keys() == results.keys()
    return dict(plain_logs(results if is_of_metrics else logs))


def is_keras_function(function: Any) -> bool:
    """Returns whether Keras made this train or test function without kps."""
    return getattr(function, "__module__", "") == EpochIterator.__module__ and (
        not hooks.linked(function)
    )


def scopes() -> dict[str, Any]:
    """Returns the scopes that this thread is in, such as a layer's casting or a stateless one."""
    return dict(_thread_state())


@contextlib.contextmanager
def in_scopes(found: dict[str, Any]) -> Iterator[None]:
    """Puts this thread in the given scopes alone, for a while."""
    state, before = _thread_state(), scopes()
    state.clear()
    state |= found
    try:
        yield
    finally:
        state.clear()
        state |= before


def global_seed() -> Any:
    """Returns the variable that `keras.random` draws from when it is given no seed."""
    if not _thread_state().get(key := "global_seed_generator"):
        before = random.getstate()  # Keras takes the seed from there, which scripts would notice.
        _thread_state()[key] = keras.random.SeedGenerator()
        random.setstate(before)
    return _thread_state()[key].state


def _thread_state() -> Any:
    return vars(_imported("backend.common.global_state", "GLOBAL_STATE_TRACKER"))


def unstacked(batches: list[Any]) -> Any:
    """Returns what a call of several steps on JAX takes in place of a stack of batches."""
    return _imported("trainers.data_adapters.data_adapter_utils", "PartialBatchList")(batches)


def stacked(batches: Iterator[Any], count: int, stack: Callable[..., Any]) -> Any:
    """Yields what each call of `count` steps takes on JAX."""
    utilities = "trainers.data_adapters.data_adapter_utils"
    return _imported(utilities, "super_batch_iterator")(batches, count, stack)
