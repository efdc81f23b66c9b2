"""Plain PyTorch scripts that cannot give one process's result must stop, and say why."""

import collections
import gc
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from harness.tasks import KPS, SCRIPTS
from torch import nn
from torch.utils import data as utils

import kps
import kps.compat.horovod.torch as hvd


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.LayerNorm(4), nn.Linear(4, 1))


def loss_of(model, step, rank=None):
    generator = torch.Generator().manual_seed(100 * step + (kps.rank() if rank is None else rank))
    return (model(x := torch.randn(8, 4, generator=generator)) - x[:, :1]).square().mean()


def train(model, optimizer, steps, after=lambda step, loss: None):
    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model, step)).backward()
        optimizer.step()
        after(step, loss)


def wrapped(parameters):
    return kps.DistributedOptimizer(torch.optim.SGD(parameters, 0.05))


def ending(function):
    """For `pool.run`: the message of the error that the script or its end gives, if any."""

    def run():
        try:
            function()
            gc.collect()
            kps.shutdown()
        except kps.MismatchError as error:
            return str(error)

    return run


@pytest.mark.parametrize("cause", ["rate", "by hand", "unwrapped"])
def test_drift_is_noticed_within_100_steps(pool, cause):
    def run():
        model, steps = network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        def after(step, loss):
            steps.append(step)
            if cause == "rate" and step == 7:
                optimizer.param_groups[0]["lr"] = loss.item() / 50
            if cause == "by hand" and step == 7 and kps.rank():
                model[0].weight.data[2, 1] += 1e-3

        with pytest.raises(kps.MismatchError) as caught:
            train(
                model,
                optimizer if cause == "unwrapped" else kps.DistributedOptimizer(optimizer),
                200,
                after,
            )
        return len(steps), str(caught.value)

    for steps, message in pool.run(run):
        assert steps <= 100
        assert {"rate": "learning rates", "by hand": "by hand", "unwrapped": "not wrapped"}[
            cause
        ] in message


@pytest.mark.parametrize("loads_its_best", [False, True])
def test_drift_is_noticed_at_the_end_also_of_a_model_that_is_gone(pool, loads_its_best):
    def run():
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.05)
        train(model, optimizer, 3)
        if loads_its_best:
            model.load_state_dict(network().state_dict())

    assert "not wrapped" in pool.run(ending(run))[0]


def test_what_is_no_drift(pool):
    def run():
        model, own = network(), network()
        optimizer = wrapped(model.parameters())
        local = torch.optim.SGD([{"params": own.parameters(), "kps_local": True}], 0.1)

        def after(step, _):
            train(own, local, 1)
            attack = torch.full([4], float(kps.rank()), requires_grad=True)
            attack.sum().backward()
            torch.optim.SGD([attack], 0.1).step()
            if kps.rank() and step == 3:  # As on a processor that rounds in another way.
                model[0].weight.data *= 1 + 2**-22

        train(model, optimizer, 102, after)
        first, second = kps.allgather_object(model[0].weight)
        assert first.equal(second)
        if kps.rank() == 0:
            train(probe := nn.Linear(4, 1), torch.optim.SGD(probe.parameters(), 0.1), 101)
            for parameter in model.parameters():  # As when it swaps in a moving average.
                parameter.data.mul_(0.5)

    assert pool.run(ending(run)) == [None, None]


def test_forgotten_wrapper_fails_the_job_and_a_long_ending_does_not(site):
    command = [*KPS, "run", "-n", 2, SCRIPTS / "torch_ending.py"]
    forgets = site.start([*command, "forgets"])
    outlasts = site.start([*command, "outlasts"], KPS_STALL_TIMEOUT=20)
    assert forgets.wait() == 1 and "not wrapped" in forgets.output
    assert "the others have ended" in outlasts.succeeds()


@pytest.mark.parametrize("named", [False, True])
def test_parameters_in_another_order_on_each_worker(pool, named):
    def run():
        listed = list((model := network()).named_parameters())
        if kps.rank():
            listed[3], listed[5] = listed[5], listed[3]  # Two biases, which both start at zero.
        train(model, wrapped(listed if named else [p for _, p in listed]), 1)

    pool.fail(run, kps.MismatchError, "different orders")


@pytest.mark.parametrize("where", ["before backward", "after backward"])
def test_a_step_that_only_one_worker_skips(pool, where):
    def run():
        optimizer = wrapped((model := network()).parameters())
        for step in range(4):
            optimizer.zero_grad()
            skips = step == 1 + kps.rank()
            if not (skips and where == "before backward"):
                loss_of(model, step).backward()
            if not skips:
                optimizer.step()

    pool.fail(run, kps.MismatchError, "zero_grad")


def test_optimizers_stepped_in_another_order(pool):
    def run():
        model = network()
        optimizers = [wrapped(layer.parameters()) for layer in model[::3]]
        loss_of(model, 0).backward()
        optimizers[kps.rank()].step()

    pool.fail(run, kps.MismatchError, "Rank 0 steps optimizer 1, but rank 1 steps optimizer 2")


def test_a_hook_may_mask_a_gradient_but_not_clip_it(pool):
    def run(hook):
        optimizer = wrapped((model := network()).parameters())
        model[0].weight.register_hook(hook)
        train(model, optimizer, 2)
        return (model[0].weight != network()[0].weight).tolist()

    assert pool.run(lambda: run(lambda g: g * torch.eye(4)))[0] == torch.eye(4).bool().tolist()
    assert pool.run(lambda: run(lambda g: g.clamp(-99, 99))) == pool.run(lambda: run(lambda g: g))

    def in_place(gradient):
        gradient.data.clamp_(-1e-3, 1e-3)

    for hook in (
        in_place,
        lambda g: g.clamp(-1e-3, 1e-3),
        lambda g: g * (g.abs() == g.abs().max()),
    ):
        pool.fail(lambda h=hook: run(h), kps.ConfigError, "A hook on parameter 0 clips")


def test_a_hook_that_hides_a_nan_is_refused_when_it_meets_one(pool):
    def run():
        optimizer = wrapped([parameter := nn.Parameter(torch.zeros(2))])
        parameter.register_hook(torch.nan_to_num)
        for slope in (1.0, float("nan")):
            (parameter * slope).sum().backward()
            optimizer.step()

    pool.fail(run, kps.ConfigError, "not linear")


def test_reads_that_torch_does_not_tell_of_see_the_mean(pool):
    def run():
        optimizer = wrapped([parameter := nn.Parameter(torch.zeros(2))])
        time.sleep(0.2 * kps.rank())
        (parameter * (1 + 2 * kps.rank())).sum().backward()
        seen = torch.Tensor(parameter.grad).clone(), torch.asarray(parameter.grad, copy=True)
        optimizer.step()
        return [each.tolist() for each in seen]

    assert pool.run(run) == [[[2, 2], [2, 2]]] * 2


@pytest.mark.parametrize("between", ["clip", "assign", "another pass", "leftover", "by hand"])
def test_a_sum_is_one_whenever_it_is_read(pool, between):
    def run(ranks=None):
        parameters = list((model := network()).parameters())
        optimizer = torch.optim.SGD(parameters, 0.01)
        optimizer = optimizer if ranks else hvd.DistributedOptimizer(optimizer, op=hvd.Sum)

        def loss(step):
            return sum(loss_of(model, step, rank) for rank in ranks or [None])

        for step in range(3):
            if between == "by hand":
                for each, own in zip(
                    parameters, torch.autograd.grad(loss(step), parameters), strict=True
                ):
                    each.grad = own
            else:
                loss(step).backward()
            if between == "clip":
                nn.utils.clip_grad_value_(parameters, 0.3)
            for each in parameters if between == "assign" else ():
                each.grad = each.grad / 3
            if between == "another pass" and parameters[0].grad.any():
                loss(step + 9).backward()
            optimizer.step()
            if between not in ("leftover", "by hand"):
                optimizer.zero_grad(set_to_none=step == 0)
        return nn.utils.parameters_to_vector(parameters).detach().numpy()

    for weights in pool.run(run):
        np.testing.assert_allclose(weights, run([0, 1]), atol=1e-6)


def test_dropped_models_are_freed(pool):
    def run():
        train(model := network(), wrapped(model.parameters()), 2)
        weight, model = weakref.ref(model[0].weight), None
        for _ in range(3):
            gc.collect()
        return weight() is None

    assert pool.run(run) == [True, True]


@pytest.mark.parametrize("through_data", [False, True])
def test_drift_is_noticed_at_the_end_though_each_step_clamps_the_weights(pool, through_data):
    def run():
        optimizer = wrapped((model := network()).parameters())

        @torch.no_grad()
        def after(step, loss):
            optimizer.param_groups[0]["lr"] = loss.item() / 50
            for each in model.parameters():
                (each.data if through_data else each).mul_(0.99).clamp_(-0.5, 0.5)

        train(model, optimizer, 5, after)

    assert "weights of rank 1 differ" in pool.run(ending(run))[0]


def test_kept_gradients_and_hooks_after_accumulation_see_the_mean(pool):
    def run():
        model, seen = network(), []
        model[3].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item()))
        own = torch.autograd.grad(loss_of(model, 0), [model[0].weight, model[3].bias])
        optimizer = wrapped(model.parameters())
        loss_of(model, 0).backward()
        kept = model[0].weight.grad
        optimizer.zero_grad()
        torch.testing.assert_close([kept.clone(), torch.tensor(seen)], list(kps.push_pull(own)))

    pool.run(run)


@pytest.mark.parametrize("filled_by", ["backward", "backward into data", "copy_"])
def test_gradients_that_are_views_of_one_buffer(pool, filled_by):
    def run(ranks=None):
        parameters = list((model := network()).parameters())
        optimizer = torch.optim.SGD(parameters, 0.05) if ranks else wrapped(parameters)
        flat = torch.zeros(sum(sizes := [each.numel() for each in parameters]))
        for parameter, part in zip(parameters, flat.split(sizes), strict=True):
            if filled_by == "backward into data":
                parameter.grad = torch.zeros_like(parameter)
                parameter.grad.data = part.view_as(parameter)
            else:
                parameter.grad = part.view_as(parameter)
        for step in range(4):
            loss = torch.stack([loss_of(model, step, rank) for rank in ranks or [None]]).mean()
            if filled_by == "copy_":
                flat.copy_(nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters)))
                nn.utils.clip_grad_norm_(parameters, 0.1)
            else:
                flat.zero_()
                loss.backward()
                flat.mul_(0.1 / flat.norm())
            optimizer.step()
        return nn.utils.parameters_to_vector(parameters).detach().numpy()

    for weights in pool.run(run):
        np.testing.assert_allclose(weights, run([0, 1]), atol=1e-6)


def test_batch_statistics_of_two_layers_are_never_mixed(pool):
    def run():
        layers = nn.ModuleList(hvd.SyncBatchNorm(4) for _ in range(2))
        wrapped(layers.parameters())
        layers[kps.rank()](torch.randn(3, 4))

    pool.fail(run, kps.MismatchError, "SyncBatchNorm with parameter 2")


@pytest.mark.parametrize("wraps", [True, False])
def test_plain_loop_is_refused_where_workers_may_be_lost(pool, wraps):
    def run():
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
        train(model, kps.DistributedOptimizer(optimizer) if wraps else optimizer, 1)

    pool.fail(run, kps.ConfigError, "KPS_MIN_WORKERS", "lost worker's rows", min_workers=1)


def test_data_is_not_divided_twice_by_a_sampler(pool):
    def run():
        part = kps.shard(utils.TensorDataset(torch.arange(8)))
        utils.DistributedSampler(part, kps.size(), kps.rank())

    pool.fail(run, kps.ConfigError, "a DistributedSampler divides it again")


def test_hugging_face_trainer_with_shards_is_refused(site, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", SCRIPTS / "hugging_face_trainer.py", tmp_path]
    job = site.start(command, HF_HUB_OFFLINE=1, HF_HUB_DISABLE_TELEMETRY=1, GLOO_SOCKET_IFNAME="lo")
    assert job.wait() != 0
    assert "ConfigError: kps.shard has divided the data" in job.output


def test_objects_keep_the_types_of_their_tensors(pool):
    def made():
        import jax.numpy as jnp

        torch.manual_seed(0)
        return {
            "state": nn.BatchNorm1d(2).state_dict(),
            "brain": torch.ones(2, 3).bfloat16().T,
            "rest": [torch.tensor(True), torch.zeros(0, 2), torch.tensor([1j]).conj()],
            "sparse": torch.eye(3).to_sparse(),
            "parameter": nn.Parameter(torch.ones(1)),
            "others": (jnp.ones(2, "bfloat16"), np.ones(1)),
        }

    def run():
        for got in (kps.broadcast_object(made(), 1), *kps.allgather_object(made())):
            assert repr(got) == repr(made())
            assert type(got["state"]) is collections.OrderedDict
            nn.BatchNorm1d(2).load_state_dict(got["state"])

    pool.run(run)


def test_buffers_of_a_torch_module_in_a_keras_model(pool):
    x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")

    def buffers(rank, wrap=lambda optimizer: optimizer, callbacks=()):
        import keras

        module = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
        module.register_buffer("code", torch.full([2], 1.0 + rank, dtype=torch.bfloat16))
        model = keras.Sequential([keras.Input((4,)), keras.layers.TorchModuleWrapper(module)])
        model.compile(wrap(keras.optimizers.SGD(0.01)), "mse")
        model.test_on_batch(x, x[:, :1])  # Keras builds with a pass that changes the statistics.
        module[0].reset_running_stats()
        model.fit(x[rank::2], x[rank::2, :1], 4, shuffle=False, verbose=0, callbacks=callbacks)
        return {name: value.tolist() for name, value in module.named_buffers()}

    def run():
        start = kps.callbacks.BroadcastGlobalVariablesCallback(0)
        return buffers(kps.rank(), kps.DistributedOptimizer, [start])

    first, second = pool.run(run)
    assert first == second and first["code"] == [1, 1]
    means = [buffers(rank)["0.running_mean"] for rank in range(2)]
    np.testing.assert_allclose(first["0.running_mean"], np.mean(means, 0), atol=1e-6)
