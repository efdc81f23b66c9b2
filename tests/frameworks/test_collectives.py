"""The collectives on JAX arrays and torch tensors."""

import sys
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import kps

WAYS = {
    "jax": (jnp.asarray, lambda function: function),
    "jit": (jnp.asarray, jax.jit),
    "torch": (torch.tensor, lambda function: function),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_answers_in_kind(pool, way):
    def exchange():
        make, wrap = WAYS[way]
        own = np.arange(6, dtype="float32").reshape(3, 2) * (kps.rank() + 1)

        @wrap
        def calls(x, whole):
            reduced = [kps.push_pull(x, op=op) for op in ("mean", "sum", "min", "max")]
            nest = kps.push_pull({"b": whole, "a": (x.T,)}, op="sum")
            return [*reduced, nest["a"][0], nest["b"], kps.broadcast(x > 4, 1), kps.allgather(x)]

        results = calls(make(own), make(np.int32(kps.rank() + 1)))
        assert {type(each) for each in results} == {type(make(own))}
        assert "tensorflow" not in sys.modules
        return list(map(np.asarray, results))

    x = np.arange(6, dtype="float32").reshape(3, 2)
    expected = [2 * x, 6 * x, x, 3 * x, 6 * x.T, np.int32(6), x > 2, np.vstack([x, 2 * x, 3 * x])]
    for results in pool.run(exchange, 3, servers=1, transport="tcp"):
        for result, right in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, right, strict=True)


@pytest.mark.parametrize("way", WAYS)
def test_gradients(pool, way):
    def gradient():
        make, wrap = WAYS[way]
        weights = make(np.arange(4, dtype="float32") + kps.rank())

        def loss(x):
            parts = kps.push_pull(x[0]), kps.broadcast(x[1], 1), kps.allgather(x[2])
            return sum((part * weights[: len(part)]).sum() for part in parts)

        x = make(np.ones((3, 2), "float32"))
        if way == "torch":
            return torch.autograd.grad(loss(x.requires_grad_()), x)[0].tolist()
        return wrap(jax.grad(loss))(x).tolist()

    assert pool.run(gradient) == [[[0.5, 1.5], [0, 0], [1, 3]], [[0.5, 1.5], [1, 3], [5, 7]]]


def test_sixteen_bit_floats_and_unequal_lengths(pool):
    def exchange():
        rank, found = kps.rank(), []
        for dtype in ("float16", "bfloat16"):
            own = jnp.full(3, 60_000 if dtype == "float16" else rank + 1, dtype)
            found.append(jax.jit(kps.push_pull)(own))
            found.append(kps.push_pull(torch.full([3], rank + 1.0).to(getattr(torch, dtype))))
            assert {str(each.dtype).removeprefix("torch.") for each in found[-2:]} == {dtype}
        found += [kps.allgather(torch.ones(rank, 2)), kps.allgather(jnp.arange(rank + 1))]
        return [each.tolist() for each in found]

    expected = [[60_000] * 3, *[[1.5] * 3] * 3, [[1, 1]], [0, 0, 1]]
    assert pool.run(exchange) == [expected] * 2


def test_compiled_calls_keep_their_order_though_unused_and_in_loops(pool):
    def exchange():
        @jax.jit
        def step(x):
            unused = kps.push_pull(jnp.ones(5))
            x = jax.lax.fori_loop(0, 3, lambda _, x: kps.push_pull(x, op="sum"), x)
            return x + 0 * unused[0] if kps.rank() else x

        pending = [step(jnp.float32(kps.rank() + i)) for i in range(20)]
        return kps.allgather_object("after"), list(map(float, pending))

    assert pool.run(exchange) == [(["after"] * 2, [4 * (2 * i + 1) for i in range(20)])] * 2


@pytest.mark.parametrize("way", WAYS)
def test_shapes_that_differ_are_named(pool, way):
    def exchange():
        make, wrap = WAYS[way]
        wrap(kps.push_pull)(make(np.ones(3 + kps.rank(), "float32")))
        kps.barrier()

    pool.fail(exchange, (kps.MismatchError, jax.errors.JaxRuntimeError), "(3,)", "(4,)")


def test_python_numbers_ordered_dicts_and_vmap_in_jax(pool):
    def exchange():
        with pytest.raises(NotImplementedError, match="whole batch"):
            jax.vmap(kps.push_pull)(jnp.ones(2))
        pairs = [("a", jnp.float32(1)), ("b", jnp.float32(2))][:: 1 - 2 * kps.rank()]
        means = kps.push_pull(OrderedDict(pairs))
        return float(jax.grad(kps.push_pull)(1.0)), float(means["a"]), float(means["b"])

    assert pool.run(exchange) == [(1, 1, 2)] * 2


@pytest.mark.parametrize("way", WAYS)
def test_alltoall_and_reducescatter_with_their_gradients(pool, way):
    x = np.arange(3 * 6, dtype="float32").reshape(3, 6, 1)

    def run():
        (make, wrap), rank = WAYS[way], kps.rank()

        def loss(own):
            swapped, part = kps.alltoall(own), kps.reducescatter(own[:4], op="sum")
            return (swapped * make(-x[rank])).sum() + part.sum() * (rank + 1), (swapped, part)

        if way == "torch":
            total, results = loss(own := torch.tensor(x[rank], requires_grad=True))
            total.backward()
            gradient, results = own.grad, [each.detach() for each in results]
        else:
            gradient, results = wrap(jax.grad(loss, has_aux=True))(make(x[rank]))
        uneven = kps.alltoall(make(x[rank]), [0, 1, 5])
        return list(map(np.asarray, [*results, gradient, uneven]))

    swapped = x.reshape(3, 3, 2).transpose(1, 0, 2).reshape(x.shape)
    for rank, results in enumerate(pool.run(run, 3)):
        part = np.array_split(x.sum(0)[:4], 3)[rank]
        gradient = np.c_[[1, 1, 2, 3, 0, 0]] - swapped[rank]
        uneven = np.split(x, [0, 1], axis=1)[rank].reshape(-1, 1)
        for result, right in zip(results, [swapped[rank], part, gradient, uneven], strict=True):
            np.testing.assert_array_equal(result, right)


@pytest.mark.parametrize("length", [0, 1])
def test_torch_tensor_with_a_stride_of_zero_can_be_kept_and_sent(pool, length):
    def exchange():
        from kps.ops.torch.exchange import bytes_of

        own = torch.ones(1).as_strided((length,), (0,))
        return len(bytes_of(own)), [each.tolist() for each in kps.allgather_object(own)]

    assert pool.run(exchange) == [(4 * length, [[1.0] * length] * 2)] * 2


@pytest.mark.parametrize("way", WAYS)
def test_a_group_computes_what_a_job_of_its_members_does(pool, way):
    def run(ranks=None):
        (make, wrap), group = WAYS[way], ranks and kps.group(ranks)
        if group and kps.rank() not in group:
            return None
        place, root = (group.rank(), ranks[1]) if group else (kps.rank(), 1)

        def loss(x):
            calls = kps.push_pull, kps.allgather, kps.alltoall, kps.reducescatter
            parts = [*(call(x, group=group) for call in calls), kps.broadcast(x, root, group=group)]
            return sum((part**2 * (i + place + 1)).sum() for i, part in enumerate(parts))

        x = make(np.arange(8, dtype="float32").reshape(4, 2) + place)
        if way == "torch":
            return loss(x).tolist(), torch.autograd.grad(loss(x.requires_grad_()), x)[0].tolist()
        return [each.tolist() for each in wrap(jax.value_and_grad(loss))(x)]

    first, second = pool.run(run)
    assert pool.run(lambda: run([0, 2]), 3, transport="tcp") == [first, None, second]
