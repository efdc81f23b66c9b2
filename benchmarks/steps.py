"""Contestants on PyTorch and JAX: an exchange, or with a variant that begins "step", a whole step.

The model has the workload's shapes and almost no compute, which could only hide the exchange. Its
gradients are the workload's arrays, so after one step from zero the weights are their sum.
"""

import functools
import itertools
from typing import Any

import numpy as np

from benchmarks import systems, workloads
from benchmarks.systems import Exchange

_UNITS = 7


def _torch_step(arrays: list[Any], size: int, wrap_model: Any, wrap_optimizer: Any) -> Exchange:
    import torch

    slopes = list(map(torch.from_numpy, arrays))

    class Linear(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(map(torch.zeros_like, slopes))

        def forward(self) -> Any:
            return -sum(w.ravel() @ s.ravel() for w, s in zip(self.weights, slopes, strict=True))

    plain = Linear()
    model = wrap_model(plain)
    optimizer = wrap_optimizer(torch.optim.SGD(plain.parameters(), lr=size))

    def step() -> list[Any]:
        optimizer.zero_grad()
        model().backward()
        optimizer.step()
        return [weight.detach() for weight in plain.weights]

    return step


def _sharded_step(arrays: list[Any], size: int) -> Exchange:
    """FSDP2, with several units, as a model has one for each block."""
    import torch
    from torch.distributed.fsdp import fully_shard

    class Unit(torch.nn.Module):
        def __init__(self, own: list[Any]) -> None:
            super().__init__()
            self.slopes = [torch.from_numpy(array).ravel() for array in own]
            self.weights = torch.nn.ParameterList(map(torch.zeros_like, self.slopes))

        def forward(self, total: Any) -> Any:
            return total - sum(w @ s for w, s in zip(self.weights, self.slopes, strict=True))

    cuts = np.linspace(0, len(arrays), _UNITS + 1).astype(int)
    model = torch.nn.Sequential(*(Unit(arrays[a:b]) for a, b in itertools.pairwise(cuts)))
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=size)

    def step() -> Any:
        optimizer.zero_grad()
        model(torch.zeros(())).backward()
        optimizer.step()
        return (weight.detach().full_tensor() for weight in model.parameters())  # Only if checked.

    return step


def _keras_step(arrays: list[Any], rank: int, size: int, wrap_optimizer: Any) -> Exchange:
    import jax.numpy as jnp
    import keras

    class Linear(keras.Model):
        def build(self, _: Any) -> None:
            self.own = [self.add_weight(array.shape, "zeros") for array in arrays]

        def call(self, factors: Any) -> Any:
            def term(weight: Any) -> Any:
                pattern = (jnp.arange(weight.size) % workloads.PERIOD).reshape(weight.shape)
                slopes = jnp.abs(jnp.multiply.outer(factors, pattern))
                return jnp.tensordot(slopes, weight, weight.ndim)

            return -sum(term(weight.value) for weight in self.own)

    model, factors = Linear(), np.array([rank + 1], "float32")
    model.build(None)
    model.compile(wrap_optimizer(keras.optimizers.SGD(float(size))), lambda _, output: output)

    def step() -> list[Any]:
        model.train_on_batch(factors, factors)
        return list(model.own)

    return step


class KpsOnTorch(systems.Kps):
    """An exchange is the optimizer's, in place like Gloo's. `push_pull` makes new tensors."""

    def prepare(self, arrays: list[Any], variant: str) -> Exchange:
        import torch

        from kps.collectives.gradients import Options
        from kps.frontends.torch import internals
        from kps.frontends.torch.reducer import Group
        from kps.frontends.torch.reports import Own, Point
        from kps.frontends.torch.variables import Variable

        if variant == "step":
            return _torch_step(arrays, self.kps.size(), lambda m: m, self.kps.DistributedOptimizer)
        tensors = list(map(torch.from_numpy, arrays))
        if variant != "exchange":
            return functools.partial(self.kps.push_pull, tensors, op="sum")
        group = Group(Options())
        for tensor in tensors:
            parameter = torch.nn.Parameter(torch.empty_like(tensor))
            parameter.grad = tensor.mul_(self.kps.size())  # So that the mean is the sum.
            group.adopt([Variable(parameter, "weight")])

        def exchange() -> list[Any]:
            with internals.as_plain_tensors():
                for weight in group.weights:
                    weight.own = Own.BACKWARD
                group.reducer.meet(Point.STEP, [group])
            group.land()
            for weight in group.weights:
                weight.release()
            return tensors

        return exchange


class DistributedDataParallel(systems.Gloo):
    """The variant of a step ends with the size of its buckets, in MiB."""

    def prepare(self, arrays: list[Any], variant: str) -> Exchange:
        from torch.nn.parallel import DistributedDataParallel as Wrapper

        if variant == "sharded":
            return _sharded_step(arrays, self.distributed.get_world_size())
        if not variant.startswith("step"):
            return super().prepare(arrays, variant or "1")
        wrap = functools.partial(
            Wrapper, bucket_cap_mb=int(variant.split()[1]), gradient_as_bucket_view=True
        )
        return _torch_step(arrays, self.distributed.get_world_size(), wrap, lambda o: o)


class KpsAsGloo(DistributedDataParallel):
    """The same code on the "kps" back end."""

    def __init__(self, rank: int, cluster: dict[str, list[str]]) -> None:
        import torch.distributed as distributed

        import kps.torch  # noqa: F401

        self._job = systems.Kps(rank, cluster)
        distributed.init_process_group("kps")
        self.distributed = distributed

    def close(self) -> None:
        self.distributed.destroy_process_group()
        self._job.close()


class KpsOnJax(systems.Kps):
    def prepare(self, arrays: list[Any], variant: str) -> Exchange:
        import jax

        if variant == "step":
            kps = self.kps
            return _keras_step(arrays, kps.rank(), kps.size(), kps.DistributedOptimizer)
        if variant == "empty":
            return _jitted(self.without_exchange, jax.device_put(arrays))
        return _jitted(lambda own: self.kps.push_pull(own, op="sum"), jax.device_put(arrays))


class DataParallel(systems.System):
    """Keras's, over JAX's Gloo. An exchange gets the tensors apart, or as one flat buffer."""

    def __init__(self, rank: int, cluster: dict[str, list[str]]) -> None:
        import jax

        workers = cluster["worker"]
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            workers[0], len(workers), rank, cluster_detection_method="deactivate"
        )
        self._barrier = self.prepare([np.zeros(1, "float32")], "")

    def prepare(self, arrays: list[Any], variant: str) -> Exchange:
        import jax
        import keras

        if variant == "step":
            keras.distribution.set_distribution(keras.distribution.DataParallel())
            return _keras_step(arrays, jax.process_index(), jax.process_count(), lambda o: o)
        mesh, each = jax.sharding.Mesh(jax.devices(), "workers"), jax.P("workers")
        own = [systems.flat(arrays)] if variant == "flat" else arrays
        placed = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, each), own)
        total = functools.partial(jax.lax.psum, axis_name="workers")
        return _jitted(jax.shard_map(total, mesh=mesh, in_specs=each, out_specs=jax.P()), placed)

    def barrier(self) -> None:
        self._barrier()


def _jitted(function: Any, tensors: list[Any]) -> Exchange:
    import jax

    compiled = jax.jit(function)
    return lambda: list(jax.block_until_ready(compiled(tensors)))
