"""`kps.tables.calls.Backend` for JAX."""

from typing import Any

import jax
import jax.experimental
import jax.extend

from kps.collectives.request import Tensor
from kps.ops.jax import calls as native
from kps.ops.jax import internals
from kps.tables import calls
from kps.tables.calls import Call, Keys

trace = jax.extend.core.get_opaque_trace_state


def run(call: Call) -> Tensor:
    native.prepare()
    # Unless it has been told otherwise everywhere, JAX may cut an int64 to 32 bits.
    operands = [
        jax.lax.bitcast_convert_type(each, "int32") if each.dtype == "int64" else each
        for each in jax.lax.stop_gradient(list(call.operands))
    ]
    result = jax.ShapeDtypeStruct((call.size,), "float32")
    if is_on_host():
        options = {"target": "kps_tables", "results": (result,), "text": call.text}
        return internals.ordered_call(*operands, **options)[0]
    bare = call._replace(operands=())  # JAX keeps the callback, which must hold no tracer.
    return jax.experimental.io_callback(
        lambda *given: calls.run_on_arrays(bare._replace(operands=given)),
        result,
        *operands,
        ordered=True,
    )


def rows(keys: Keys, width: int, weight: Tensor) -> Tensor:
    bare = keys._replace(vector=None)

    @jax.custom_vjp
    def look_up(weight: Tensor, vector: Tensor) -> Tensor:
        call = calls.lookup(bare._replace(vector=vector), vector.size * width, weight)
        return run(call).reshape(-1, width)

    look_up.defvjp(
        lambda weight, vector: (look_up(weight, vector), vector),
        lambda vector, upstream: (run(calls.keep(bare._replace(vector=vector), upstream)), None),
    )
    return look_up(weight, keys.vector)


def opaque(function: Any) -> Any:
    return function


def is_on_host() -> bool:
    return bool(jax.default_backend() == "cpu")
