"""`shard_state` for `torch.optim` and Optax, against one process."""

import copy
import pickle
import random
import threading
import time

import jax
import numpy as np
import optax
import pytest
import torch
from harness import elastic, own_loops
from torch import nn

import kps
from kps.runtime import session

STOCK = [
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS")
]


def torch_model(name):
    torch.manual_seed(0)
    if name == "SparseAdam":
        return nn.Sequential(nn.Embedding(30, 4, sparse=True))
    layers = nn.Embedding(30, 4), nn.Linear(4, 5, name != "Muon"), nn.Linear(5, 4, name != "Muon")
    return nn.Sequential(*layers).double()


def torch_steps(model, optimizer, ranks, steps=(0, 1, 2, 3)):
    for step in steps:
        optimizer.zero_grad()
        for rank in ranks:
            tokens = torch.arange(rank + step, 30, 3)
            (model(tokens).sub(1).square().mean() / len(ranks)).backward()
        optimizer.step()


def numbers(model, optimizer):
    state = optimizer.state_dict()["state"]
    values = [*model.parameters(), *(state[i][k] for i in sorted(state) for k in sorted(state[i]))]
    return np.hstack([torch.as_tensor(each).detach().flatten() for each in values])


def sharded(optimizer):
    return kps.DistributedOptimizer(optimizer, shard_state=True)


def test_every_optimizer_of_torch(pool):
    assert {"Adafactor", "Muon", "Adagrad", "SparseAdam"} <= set(STOCK)

    def train(wrap, ranks):
        found = {}
        for name in STOCK:
            model = torch_model(name)
            optimizer = wrap(getattr(torch.optim, name)(model.parameters(), 0.01))
            torch_steps(model, optimizer, ranks)
            found[name] = numbers(model, optimizer)
        return found

    for result in pool.run(lambda: train(sharded, [kps.rank()]), 3):
        for name, right in train(lambda optimizer: optimizer, range(3)).items():
            tolerance = 1e-6 if name == "SparseAdam" else 1e-9
            np.testing.assert_allclose(result[name], right, atol=tolerance, err_msg=name)


def test_a_state_dict_of_one_worker_is_whole_and_loads_on_others(pool, tmp_path):
    def train(wrap, ranks, steps, saves=False):
        model = torch_model("Adam")
        model[1].bias.requires_grad_(False)
        optimizer = wrap(torch.optim.AdamW(model[0].parameters(), 0.01, amsgrad=True))
        optimizer.add_param_group({"params": model[1:].parameters(), "lr": 0.03})
        if steps.start:
            saved = torch.load(tmp_path / "state.pt", mmap=True)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        for step in steps:
            torch_steps(model, optimizer, ranks, [step])
            if saves and step == 1:  # The others go on to their next step.
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(saved, tmp_path / "state.pt")
        held = sum(own["exp_avg"].numel() for own in optimizer.state.values())
        return numbers(model, copy.deepcopy(optimizer)), held

    first = pool.run(lambda: train(sharded, [kps.rank()], range(4), kps.rank() == 1), 3)
    second = pool.run(lambda: train(sharded, range(3), range(2, 4)), 2)
    right, whole = train(lambda optimizer: optimizer, range(3), range(4))
    for result, _ in [*first, *second, train(lambda optimizer: optimizer, range(3), range(2, 4))]:
        np.testing.assert_allclose(result, right, atol=1e-12)
    assert max(held for _, held in first) < 1.15 * whole / 3


def test_a_read_that_goes_past_torch_functions_gets_the_mean(pool):
    def run():
        optimizer = sharded(torch.optim.SGD([weight := nn.Parameter(torch.ones(5))], 0.1))
        (weight * kps.rank()).sum().backward()
        seen = torch.tensor(weight.grad).tolist()
        optimizer.step()
        return seen

    assert pool.run(run) == [[0.5] * 5] * 2


@pytest.mark.parametrize("shard_state", [False, True])
def test_fused_state_keeps_the_layout_of_its_parameter(pool, tmp_path, shard_state):
    def make():
        torch.manual_seed(0)
        layers = [nn.Conv2d(4, 4, 3, padding=1, bias=False) for _ in range(6)]
        model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        return model, torch.optim.Adam(model.parameters(), 0.01, fused=True)

    def train(model, optimizer, batches):
        for x in batches:
            optimizer.zero_grad()
            model(x).sub(1).square().mean().backward()
            optimizer.step()

    def run(last):
        model, optimizer = make()
        kps.DistributedOptimizer(optimizer, shard_state=shard_state)
        loop = kps.Loop(model, optimizer, backup=tmp_path / "run")
        for epoch in loop.epochs(2):
            if epoch == last:
                return elastic.await_checkpoints()
            train(model, optimizer, loop.batches(batches))
            if kps.rank() == 0:
                torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
            with torch.no_grad():
                assert len(list(loop.batches(batches))) == 3

    batches = list(torch.randn(3, 6, 4, 3, 3, generator=torch.Generator().manual_seed(0)))
    pool.run(lambda: run(1))
    pool.run(lambda: run(None))
    assert "Resuming after 3 steps" in pool.logs[0]
    train(*(right := make()), 3 * batches)
    for each, state in zip(loaded := make(), torch.load(tmp_path / "saved.pt"), strict=True):
        each.load_state_dict(state)
    train(*loaded, batches)
    np.testing.assert_allclose(numbers(*loaded), numbers(*right), atol=1e-4)


def swap_a_group(model, optimizer):
    optimizer.param_groups.pop()
    optimizer.add_param_group({"params": nn.Linear(2, 2).parameters()})


def reverse_the_groups(model, optimizer):
    optimizer.param_groups.reverse()
    optimizer.state_dict()


def add_a_view(model, optimizer):
    optimizer.add_param_group({"params": nn.Parameter(model[1].weight.data.t())})


def assign_whole_state(model, optimizer):
    optimizer.state[model[0].weight]["exp_avg"] = torch.zeros_like(model[0].weight)
    torch_steps(model, optimizer, [0])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (swap_a_group, "must keep their places"),
        (reverse_the_groups, "must keep their places"),
        (add_a_view, "share their memory"),
        (assign_whole_state, "another shape"),
    ],
)
def test_a_change_that_the_owners_cannot_follow_is_refused(pool, change, words):
    def run():
        model = torch_model("Adam")
        groups = [{"params": layer.parameters()} for layer in model]
        torch_steps(model, optimizer := sharded(torch.optim.Adam(groups, fused=True)), [0])
        change(model, optimizer)

    pool.fail(run, kps.ConfigError, words)


def test_what_torch_cannot_do_is_refused(pool):
    def different_loads(broadcasts=False):
        model = torch_model("Adam")
        optimizer = sharded(torch.optim.Adam(model.parameters()))
        torch_steps(
            other := copy.deepcopy(model), plain := torch.optim.Adam(other.parameters()), [0]
        )
        if kps.rank() == 0:
            optimizer.load_state_dict(plain.state_dict())
        if broadcasts:
            kps.broadcast_variables(optimizer)
        torch_steps(model, optimizer, [0])

    def uneven():
        model = torch_model("Adam")
        torch_steps(
            model, sharded(torch.optim.Adam(model.parameters())), [0], range(2 + kps.rank())
        )
        kps.shutdown()

    lbfgs = lambda: sharded(torch.optim.LBFGS(torch_model("").parameters()))  # noqa: E731
    pool.fail(lbfgs, kps.ConfigError, "cannot be combined with LBFGS")
    pool.fail(different_loads, kps.MismatchError, "as loaded from file")
    pool.fail(lambda: different_loads(True), kps.ConfigError, "Load the same file on every worker")
    line_search = lambda: sharded(optax.lbfgs()).init([np.ones(3, "float32")])  # noqa: E731
    pool.fail(line_search, kps.ConfigError, "as a line search does")
    pool.fail(uneven, kps.KpsError, "finished")


def lora(inner):
    labels = lambda tree: {name: "off" if name == "table" else "on" for name in tree}  # noqa: E731
    return optax.multi_transform({"on": inner, "off": optax.set_to_zero()}, labels)


TRANSFORMATIONS = {
    "clipped": lambda: optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(0.01), optax.ema(0.5)
    ),
    "lamb": lambda: optax.lamb(0.01),
    "adafactor": lambda: optax.adafactor(0.01, min_dim_size_to_factor=2),
    "muon": lambda: optax.contrib.muon(0.01),
    "accumulation": lambda: optax.MultiSteps(optax.apply_if_finite(optax.adam(0.01), 3), 2),
    "frozen": lambda: lora(optax.inject_hyperparams(optax.novograd)(0.01)),
    "schedule-free": lambda: optax.contrib.schedule_free_adamw(0.01),
    "prodigy": optax.contrib.prodigy,
    "noisy": lambda: optax.noisy_sgd(0.01, key=0),
}


def optax_steps(optimizer, ranks, state=None, steps=4):
    draw = np.random.default_rng(0)
    shapes = {"table": (30, 4), "kernel": (4, 5), "bias": (5,), "scale": ()}
    params = {name: draw.normal(size=shape).astype("float32") for name, shape in shapes.items()}

    def loss(p):
        rows = (p["table"][rank::3] @ p["kernel"] + p["bias"] for rank in ranks)
        return sum(((jax.numpy.tanh(each) * p["scale"] - 1) ** 2).mean() for each in rows) / len(
            ranks
        )

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params) if state is None else state(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def flat(tree):
    leaves = [
        x for x in jax.tree.leaves(tree) if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    ]
    return np.hstack([np.ravel(leaf).astype(float) for leaf in leaves])


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_optax(pool, name):
    def run():
        params, state = optax_steps(optimizer := sharded(TRANSFORMATIONS[name]()), [kps.rank()])
        return flat([params, optimizer.whole_state(state)]), len(flat(state))

    right = optax_steps(TRANSFORMATIONS[name](), range(3))
    results = pool.run(run, 3)
    for result, _ in results:
        np.testing.assert_allclose(result, flat(right), rtol=2e-4, atol=2e-5)
    if name in ("clipped", "lamb", "accumulation"):
        assert max(held for _, held in results) < 1.15 * len(flat(right[1])) / 3


def test_a_whole_optax_state_is_divided_again_and_a_part_does_not_travel(pool):
    whole = optax_steps(optax.adam(0.01), range(3))[1]

    def run():
        optimizer = sharded(optax.adam(0.01))
        params, state = optax_steps(
            optimizer, [kps.rank()], lambda p: optimizer.sharded_state(whole, p)
        )
        with pytest.raises(kps.ConfigError, match="whole_state"):
            pickle.dumps(state)
        with pytest.raises(kps.ConfigError, match="given a whole one"):
            optimizer.update(params, whole, params)
        leaves, structure = jax.tree.flatten(state)
        theirs = kps.allgather_object([np.asarray(leaf) for leaf in leaves])[kps.rank() - 1]
        with pytest.raises(kps.ConfigError, match="another's"):
            optimizer.update(params, structure.unflatten(theirs), params)
        with pytest.raises(kps.ConfigError, match="several whole parameters"):
            sharded(optax.flatten(optax.adam(0.01))).init(params)
        return flat(params)

    right = flat(optax_steps(optax.adam(0.01), range(3), lambda _: whole)[0])
    np.testing.assert_allclose(pool.run(run, 3)[0], right, atol=1e-5)


@pytest.mark.parametrize("kind", ["accumulates", "scaled", "jax"])
def test_a_loop_fails_at_random_moments_and_goes_on(pool, tmp_path, kind):
    def run():
        job, is_over, draw = session.current(), threading.Event(), random.Random(kps.rank())

        def disturb():
            while not is_over.wait(draw.uniform(0.05, 0.8)):
                with (engine := job.engine).held() as is_open:
                    if is_open and job.replay.in_fit:
                        engine.abort(kps.PeerLostError("The link is lost."))

        (thread := threading.Thread(target=disturb)).start()
        options = {"kind": kind, "epochs": 5, "shards": True, "backup": tmp_path, "save_every": 4}
        try:
            result = own_loops.train(kps.Loop, lambda *_: time.sleep(0.005), **options)
        finally:
            is_over.set()
            thread.join()
        return result, job.generation.number

    for result, generations in pool.run(run, 3, min_workers=3):
        own_loops.check(result, kind=kind, epochs=5)
        assert generations > 2


@pytest.mark.parametrize("kind", ["scaled", "jax"])
def test_a_loop_resumes_with_or_without_sharding(pool, tmp_path, kind):
    for epochs, (workers, shards) in enumerate([(3, True), (2, True), (2, False), (3, True)], 1):
        options = {"kind": kind, "backup": tmp_path, "epochs": epochs, "shards": shards}
        result = pool.run(lambda o=options: own_loops.train(kps.Loop, **o), workers)[0]
        assert (f"Resuming after {7 * epochs - 7} steps" in pool.logs[0]) == (epochs > 1)
    own_loops.check(result, kind=kind, epochs=4)
