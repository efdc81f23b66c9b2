"""The embedding layer whose rows live on the servers."""

import functools
import numbers
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kps.collectives.request import Tensor
from kps.engine import nvidia
from kps.engine.arrays import Array
from kps.engine.tables import LOOKUPS, CTable
from kps.errors import ConfigError
from kps.frontends import hooks
from kps.frontends.keras import internals
from kps.frontends.keras.backends import native
from kps.frontends.keras.optimizer import innermost
from kps.frontends.keras.tables import first_values, inputs, models, prefetching, rules, saving
from kps.frontends.keras.tables.keys import EXACT_BELOW, USE_INT64, has_int64
from kps.frontends.keras.tables.links import KerasTable, backend
from kps.frontends.optional import is_tf
from kps.runtime import encoding
from kps.tables.calls import Keys

_MOST_COUNT, _MOST_REPLICAS, _MOST_WIDTH = 2**30, 8, 2**20
_NARROW = (
    "The table %s takes 64-bit keys, but is given int32 in a trace, where kps cannot see whether "
    f"they have been cut.\n  {USE_INT64}"
)
_WHOLE_TABLE = {
    "embeddings_regularizer": "Penalise the rows that are looked up, with activity_regularizer.",
    "embeddings_constraint": "Constrain the layer's output.",
    "lora_rank": "A step costs only the rows that it uses, so train the table itself.",
    "lora_alpha": "A step costs only the rows that it uses, so train the table itself.",
    "quantization_config": "Quantize the layer that to_embedding() gives.",
}


@keras.saving.register_keras_serializable("kps")
class ShardedEmbedding(keras.layers.Layer):
    """`keras.layers.Embedding`, with its rows spread over the job's servers.

    Those are the ps tasks, or else the workers' hosts, or in a job of one this process. A step
    fetches only the rows that it uses, and the servers apply the optimizer to them.

    Args:
        input_dim: Keys are 0 to this less one. With None, any int64 is a key.
        output_dim: The length of a row.
        embeddings_initializer: A uniform, normal or constant one. A key that has no row yet reads
            as the value that its row would begin with.
        mask_zero: Whether the key 0 is padding.
        weights: A matrix to begin with.
        optimizer: A Keras SGD, Adagrad, Adam or Ftrl for the rows. By default the model's.
        min_count: A key gets its row once training has seen it this often.
        max_rows: Beyond this many, the rows that training has not used for longest are dropped.
        replicas: On how many servers each row is kept.
    """

    def __init__(
        self,
        input_dim: int | None,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        *,
        mask_zero: bool = False,
        weights: Any = None,
        optimizer: Any = None,
        min_count: int = 1,
        max_rows: int | None = None,
        replicas: int = 1,
        **kwargs: Any,
    ) -> None:
        for name, fix in _WHOLE_TABLE.items():
            if kwargs.pop(name, None) is not None:
                raise ValueError(f"A ShardedEmbedding has no {name}, which needs all rows. {fix}")
        kwargs.pop("input_length", None)
        super().__init__(**kwargs)
        self.input_dim = None if input_dim is None else _whole("input_dim", input_dim, 2**63 - 1)
        self.max_rows = None if max_rows is None else _whole("max_rows", max_rows, 2**63 - 1)
        self.output_dim = _whole("output_dim", output_dim, _MOST_WIDTH)
        self.min_count = _whole("min_count", min_count, _MOST_COUNT)
        self.replicas = _whole("replicas", replicas, _MOST_REPLICAS)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.mask_zero = self.supports_masking = bool(mask_zero)
        self.autocast = False
        self.supports_jit = internals.BACKEND != "tensorflow" or not nvidia.may_have_gpu()
        self._check_types()
        _install()
        table = hooks.link(self, KerasTable(self._spec()))
        if optimizer is not None:
            table.optimizer = innermost(keras.optimizers.get(optimizer))
            rules.rule_of(table.optimizer, table.label)
            rate = internals.learning_rate(table.optimizer)
            is_schedule = isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
            table.rate = rate if is_schedule else float(_array(table.optimizer.learning_rate))
        if weights is not None:
            self.set_weights(
                weights if isinstance(weights, list) and len(weights) == 1 else [weights]
            )

    @property
    def _table(self) -> KerasTable:
        return hooks.linked(self)  # type: ignore[no-any-return]

    def build(self, input_shape: Any = None) -> None:
        if not self.weights:
            options = {"dtype": "float32", "autocast": False, "name": "rows"}
            self.stand_in = self.add_weight(shape=(LOOKUPS,), initializer="zeros", **options)
            hooks.link(self.stand_in, self._table)
            self.built = True

    @backend.opaque
    def call(self, inputs: Tensor) -> Tensor:
        if is_tf(inputs, "RaggedTensor"):
            return inputs.with_flat_values(self.call(inputs.flat_values))
        dtype = keras.backend.standardize_dtype(inputs.dtype)
        self._check_keys(dtype)
        wanted = "int64" if dtype != "int32" and has_int64() else "int32"
        if dtype in EXACT_BELOW:  # The engine refuses the lowest integer, and says why.
            is_whole = ops.equal(inputs, ops.floor(inputs))
            inputs = ops.where(is_whole, inputs, ops.cast(-np.inf, dtype))
        vector = ops.reshape(ops.cast(inputs, wanted), (-1,))
        itemsize = native.backend.spec(vector).itemsize
        keys = Keys(self._table.handle, vector, itemsize, EXACT_BELOW.get(dtype, 0))
        rows = prefetching.rows_for(keys, self.output_dim, ops.convert_to_tensor(self.stand_in))
        shaped = ops.reshape(rows, (*ops.shape(inputs), self.output_dim))
        return ops.cast(shaped, self.compute_dtype)

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape, self.output_dim)

    def compute_output_spec(self, inputs: Any) -> Any:
        self._table.calls += 1
        ragged = {"ragged": True} if getattr(inputs, "ragged", False) else {}
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, self.compute_dtype, **ragged)

    def read_rows(self, keys: Any) -> Array:
        """Returns the rows of these keys, as an array with one more dimension. It makes none."""
        checked = self._checked(keys)
        return self._table.read(checked.ravel()).reshape(*checked.shape, self.output_dim)

    def write_rows(self, keys: Any, rows: Any) -> None:
        """Sets the rows of these keys, for all workers, whatever `min_count` is.

        Any worker may call it alone. The others see the rows after their next collective with it.

        Raises:
            ConfigError: The rows that were written since the last update do not fit `max_rows`.
        """
        checked, values = self._checked(keys), _array(rows)
        if values.shape != (*checked.shape, self.output_dim) or values.dtype.kind in "OSUc":
            raise ValueError(
                f"For keys of shape {checked.shape}, rows must be numbers of shape "
                f"{(*checked.shape, self.output_dim)}, but are {values.dtype} {values.shape}."
            )
        self._table.write(checked.ravel(), values.reshape(-1, self.output_dim))

    def iter_rows(self, batch_size: int = 65536) -> Iterator[tuple[Array, Array]]:
        """Yields all keys that have a row, and those rows, in batches and in any order."""
        size = _whole("batch_size", batch_size, 2**63 - 1)

        def batches() -> Iterator[tuple[Array, Array]]:
            held: list[tuple[Array, Array]] = []
            for block in self._table.stored():
                held.append(block)
                if (count := sum(len(keys) for keys, _ in held)) >= size:
                    keys, rows = map(np.concatenate, zip(*held, strict=True))
                    end = count - count % size
                    yield from (
                        (keys[i : i + size], rows[i : i + size]) for i in range(0, end, size)
                    )
                    held = [(keys[end:], rows[end:])]
            keys, rows = map(np.concatenate, zip(*held, strict=True))
            if len(keys):
                yield keys, rows

        return batches()

    def count_rows(self) -> int:
        """Returns how many keys have a row."""
        return self._table.count()

    def to_embedding(self) -> Any:
        """Returns a plain `keras.layers.Embedding` with the same rows, which must fit here."""
        if self.input_dim is None:
            raise ValueError(
                f"The table {self._table.label} takes any key, and a plain Embedding only 0 to "
                "input_dim less one. Get its keys and rows from iter_rows()."
            )
        options = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy}
        options |= {"mask_zero": self.mask_zero, "activity_regularizer": self.activity_regularizer}
        plain = keras.layers.Embedding(self.input_dim, self.output_dim, "zeros", **options)
        plain.build()
        plain.set_weights([self._table.read(np.arange(self.input_dim, dtype="int64"))])
        plain.embeddings_initializer = self.embeddings_initializer
        return plain

    def get_weights(self) -> list[Array]:
        return list(self.to_embedding().get_weights())

    def set_weights(self, weights: Any) -> None:
        """Sets all rows from a list of one matrix, as `Embedding` does."""
        if len(weights) != 1 or self.input_dim is None:
            raise ValueError(
                "That takes one matrix, and a table with an input_dim. Use write_rows."
            )
        if (shape := tuple(np.shape(weights[0]))) != (self.input_dim, self.output_dim):
            wanted = self.input_dim, self.output_dim
            raise ValueError(f"The table {self._table.label} has shape {wanted}, but got {shape}.")
        self.build()
        self.write_rows(np.arange(self.input_dim), weights[0])

    def save_own_variables(self, store: Any) -> None:
        saving.save(self._table, store)

    def load_own_variables(self, store: Any) -> None:
        saving.load(self._table, store)

    def get_config(self) -> dict[str, Any]:
        names = ("input_dim", "output_dim", "mask_zero", "min_count", "max_rows", "replicas")
        optimizer = self._table.optimizer
        return (
            dict(super().get_config())
            | {name: getattr(self, name) for name in names}
            | {
                "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
                "optimizer": optimizer and keras.optimizers.serialize(optimizer),
            }
        )

    def _spec(self) -> CTable:
        return CTable(
            input_dim=self.input_dim or 0,
            max_rows=self.max_rows or 0,
            width=self.output_dim,
            min_count=self.min_count,
            replicas=self.replicas,
            name=self.name.encode()[:63].decode(errors="ignore").encode(),
            **first_values.fields_of(self.embeddings_initializer, self.input_dim, self.output_dim),
        )

    def _check_types(self) -> None:
        if self.variable_dtype != "float32":
            raise ValueError(
                f"A ShardedEmbedding's rows are float32, but its dtype is {self.variable_dtype}. "
                'Pass dtype="float32", or a mixed precision.'
            )
        if not has_int64() and not (self.input_dim and self.input_dim <= 2**31):
            raise ConfigError(
                f"On {internals.BACKEND}, Keras cuts integers to 32 bits, so different keys would "
                'get the same row.\n  Call keras.config.set_x64_mode("explicit_x64") first, or '
                "pass an input_dim of up to 2**31."
            )

    def _check_keys(self, dtype: str) -> None:
        if dtype == "string":
            raise TypeError(
                f"The table {self._table.label} takes integers, but is given strings. Put a "
                "keras.layers.Hashing or StringLookup before it."
            )
        if inputs.are_from_script():
            self._table.before_read()
            if dtype == "int32" and self._table.key_count > 2**31 and not inputs.are_checked():
                raise ValueError(_NARROW % self._table.label)

    def _checked(self, keys: Any) -> Array:
        given = _array(keys)
        if given.size and given.dtype.kind not in "iu":
            raise TypeError(f"Keys must be integers that fit int64, but are {given.dtype}.")
        checked = given.astype("int64")
        if self.input_dim and (wrong := checked[(checked < 0) | (checked >= self.input_dim)]).size:
            raise ValueError(
                f"The table {self._table.label} was given the key {wrong[0]}, but its keys are 0 "
                f"to {self.input_dim - 1}."
            )
        return checked


@functools.cache
def _install() -> None:
    """Patches Keras when the first table is made, so that other scripts are left alone."""
    for module in (inputs, models, saving):
        module.install()


def _array(value: Any) -> Array:
    is_native = ops.is_tensor(value) or isinstance(value, keras.Variable)
    return encoding.to_array(value) if is_native else np.asarray(value)


def _whole(name: str, value: Any, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not 0 < int(value) <= most
    ):
        limit = f" to {most}" if most < 2**62 else ""
        raise ValueError(f"{name} must be a whole number from 1{limit}, but is {value!r}.")
    return int(value)
