"""`kps.Loop` against the same loop in one process with nothing of kps."""

import functools
import itertools
import sys

import jax
import numpy as np
import optax
import pytest
import torch
import torch.utils.checkpoint
from harness import own_loops
from harness.own_loops import Plain
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import kps

KINDS = ["plain", "words", "scaled", "accumulates", "DDP", "jax", "eager jax"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [1, 3])
def test_it_trains_the_model_of_one_process(pool, kind, n):
    results = pool.run(lambda: own_loops.train(kps.Loop, kind=kind), n)
    own_loops.check(results[0], kind=kind)
    assert all(np.array_equal(state, results[0][0]) for state, _ in results)


def test_a_loaders_processes_load_ahead(pool):
    own_loops.check(pool.run(lambda: own_loops.train(kps.Loop, workers=1), min_workers=1)[0])


def rows_and_model():
    torch.manual_seed(0)
    x, y = torch.randn(14, 4, 3).double(), torch.randint(3, [14, 4])
    return x, y.masked_fill(torch.rand(14, 4) < 0.4, -100), nn.Linear(3, 3).double()


def trained(make_loop, loss_of, data_of=lambda x, y: DataLoader(TensorDataset(x, y), 7)):
    x, y, model = rows_and_model()
    loop = make_loop(model, optimizer := torch.optim.SGD(model.parameters(), 0.5, momentum=0.5))
    for _ in range(2):
        for inputs, targets in loop.batches(data_of(x, y)):
            optimizer.zero_grad()
            loss_of(model(inputs), targets, model).backward()
            optimizer.step()
    return model.state_dict()


def entropy(scores, targets, **options):
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten(), **options)


LOSSES = {
    "class weights": lambda s, t, _: entropy(s, t, weight=torch.tensor([1, 5, 9.0]).double()),
    "smoothing": lambda s, t, _: entropy(s, t, label_smoothing=0.1) / 4,
    "a mask by hand": lambda s, t, _: (s[..., 0] ** 2 * (t >= 0)).sum() / (t >= 0).sum(),
    "a selection": lambda s, t, _: (s**2)[t >= 0].mean(),
    "a selection's error": lambda s, t, _: F.mse_loss(s[..., 0][t >= 0], t[t >= 0].double()),
    "a sum over its rows": lambda s, t, _: entropy(s, t, reduction="sum") / len(s),
    "a penalty": lambda s, t, m: entropy(s, t) + 0.1 * sum(p.pow(2).sum() for p in m.parameters()),
    "a mask's mean": lambda s, t, _: (s[..., 0] ** 2 * (t >= 0)).mean() / (t >= 0).double().mean(),
    "two divisors": lambda s, t, _: s.square().sum() / 12 / len(s),
    "a list": lambda s, t, _: sum([entropy(s, t), entropy(s * 2, t)]) / 2,
    "a learned factor": lambda s, t, m: entropy(s, t) * (-m.bias[0]).exp() + m.bias[0] / 2,
    "two means": lambda s, t, _: s.square().mean() + s.abs().mean(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_each_worker_counts_by_what_its_loss_is_a_mean_over(pool, loss):
    assert_close(
        pool.run(lambda: trained(kps.Loop, LOSSES[loss]), 3)[0], trained(Plain, LOSSES[loss])
    )


def test_gradients_cross_between_uneven_parts(pool):
    def contrastive(join, scores, *_):
        rows = join(scores.flatten(1))
        return (rows @ rows.T).logsumexp(1).mean()

    ours, right = (functools.partial(contrastive, join) for join in (kps.allgather, lambda x: x))
    assert_close(pool.run(lambda: trained(kps.Loop, ours), 3)[0], trained(Plain, right))


@pytest.mark.parametrize("compiled", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_gradients_cross_between_uneven_parts_in_jax(pool, compiled):
    x = np.random.default_rng(0).normal(size=(7, 3)).astype("float32")

    def train(make_loop, wrap, total):
        def loss(w, rows):
            return (((rows @ w) - total((rows @ w).sum()) / 7 - rows[:, 0]) ** 2).mean()

        @compiled
        def step(w, rows):
            return w + optimizer.update(jax.grad(loss)(w, rows), optimizer.init(w))[0]

        optimizer, state = wrap(optax.sgd(0.1)), {"w": jax.numpy.ones(3)}
        for (rows,) in make_loop(state).batches([(x,)] * 3):
            state["w"] = step(state["w"], rows)
        return np.asarray(state["w"])

    total = functools.partial(kps.push_pull, op="sum")
    ours = pool.run(lambda: train(kps.Loop, kps.DistributedOptimizer, total), 3)[0]
    np.testing.assert_allclose(ours, train(Plain, lambda o: o, lambda v: v), atol=1e-6)


GUARDED = {
    "not": LOSSES["a mask by hand"],
    "clamp": lambda s, t, _: (s[..., 0] ** 2 * (t >= 0)).sum() / (t >= 0).sum().clamp(min=1),
    "max": lambda s, t, _: entropy(s, t, reduction="sum") / max(1, (t >= 0).sum().item()),
    "where": lambda s, t, _: s[..., 0].where(t >= 0, 0).sum() / max(1, (t >= 0).sum().item()),
    "a mean": LOSSES["a mask's mean"],
}


@pytest.mark.parametrize("guard", GUARDED)
def test_a_part_with_no_target_counts_for_nothing(pool, guard):
    def data_of(x, y):
        return [(x[:4], (y[:4] % 3).masked_fill(torch.arange(4)[:, None] < 2, -100))]

    run = functools.partial(trained, loss_of=GUARDED[guard], data_of=data_of)
    assert_close(pool.run(lambda: run(kps.Loop))[0], run(Plain))


@pytest.mark.parametrize("by", ["its rows", "a constant", "nothing"])
def test_equal_parts_do_not_hide_a_sum(pool, by):
    def loss_of(scores, *_):
        mean, total = scores.square().mean(), scores.square().sum() / 99
        return {"its rows": total / len(scores), "a constant": total}.get(by, mean * len(scores))

    run = functools.partial(trained, loss_of=loss_of, data_of=lambda x, y: [(x, y)] * 3)
    if by == "its rows":
        assert_close(pool.run(lambda: run(kps.Loop))[0], run(Plain))
    else:
        pool.fail(lambda: run(kps.Loop), kps.ConfigError, "divided by a constant")


def test_a_compiled_loss_needs_its_count(pool):
    def run(make_loop, weighs=True):
        x, y, model = rows_and_model()
        loop = make_loop(model, optimizer := torch.optim.SGD(model.parameters(), 0.5))
        compiled = torch.compile(
            lambda x, y: entropy(model(x), y), backend="aot_eager", fullgraph=True
        )
        for inputs, targets in loop.batches([(x, y)]):
            loss = compiled(inputs, targets)
            loop.weigh((targets >= 0).sum()) if weighs else None
            loss.backward()
            optimizer.step()
        return model.state_dict()

    assert_close(pool.run(lambda: run(kps.Loop))[0], run(Plain))
    pool.fail(lambda: run(kps.Loop, False), kps.ConfigError, "CompiledFunction", "loop.weigh")


def test_gradients_by_hand_and_a_root_of_joined_sums(pool):
    def run(make_loop, total):
        x, y, model = rows_and_model()
        loop = make_loop(model, optimizer := torch.optim.SGD(model.parameters(), 0.5))
        for inputs, targets in loop.batches([(x, y)] * 4):
            if loop.batch % 2:
                loop.weigh(1)
                loss = (total(model(inputs).square().sum()) / total(len(inputs))).sqrt()
            else:
                loss = entropy(model(inputs), targets)
            model.weight.grad, model.bias.grad = torch.autograd.grad(loss, model.parameters())
            optimizer.step()
        return model.state_dict()

    total = functools.partial(kps.push_pull, op="sum")
    assert_close(pool.run(lambda: run(kps.Loop, total), 3)[0], run(Plain, lambda own: own))


@pytest.mark.parametrize("trains", [False, True])
def test_each_logged_number_counts_by_what_it_is_a_mean_over(pool, trains):
    def numbers(model, inputs, targets):
        scores = model(inputs)
        loss = entropy(scores, targets, weight=torch.tensor([1, 5, 9.0]).double())
        hits = (scores.argmax(-1) == targets)[targets >= 0].double()
        own = {"nll": loss.item(), "twice_the_loss": 2 * loss.item(), "size": scores.abs().mean()}
        return loss, own, hits

    def data():
        x, y, model = rows_and_model()
        y[:5] = -100
        return x, y, model

    def run():
        x, y, model = data()
        for inputs, targets in (loop := kps.Loop(model)).batches([(x, y)]):
            with torch.set_grad_enabled(trains):
                loss, own, hits = numbers(model, inputs, targets)
            loop.log(**own)
            loop.log(len(hits), accuracy=hits.mean())
            torch.autograd.grad(loss, model.weight) if trains else None
        torch.jit.script(nn.CrossEntropyLoss())
        return loop.logs

    x, y, model = data()
    _, right, hits = numbers(model, x, y)
    right |= {"size": right["size"].item(), "accuracy": hits.mean().item()}
    assert pool.run(run, 3)[2] == pytest.approx(right, abs=1e-12)


@pytest.mark.parametrize("kept", [0, 1])
def test_a_jax_state_that_the_loop_does_not_hold_is_refused(pool, tmp_path, kept):
    def run():
        optimizer = kps.DistributedOptimizer(optax.adam(0.1))
        state = {"w": jax.numpy.ones(3)}
        moments = optimizer.init(state["w"])
        for _ in kps.Loop(state, backup=tmp_path).batches([np.ones(4)]):
            updates, moments = optimizer.update(state["w"], moments)
            state.update({"w": state["w"] + updates} if kept else {})

    pool.fail(run, kps.ConfigError, "state.update(new)")


def time_major(rows):
    inputs, targets = torch.utils.data.default_collate(rows)
    return inputs.transpose(0, 1), targets.T


def flat(rows):
    return [torch.cat(each)[None] for each in zip(*rows, strict=True)]


DATA = {
    "a list": lambda x, y: [(x[:9], y[:9]), (x[9:], y[9:])],
    "a generator": lambda x, y: ((x[i::2], y[i::2]) for i in range(2)),
    "time first": lambda x, y: DataLoader(TensorDataset(x, y), 4, collate_fn=time_major),
    "joined end to end": lambda x, y: DataLoader(TensorDataset(x, y), 7, collate_fn=flat),
    "weighted": lambda x, y: DataLoader(
        TensorDataset(x, y), 5, sampler=torch.utils.data.WeightedRandomSampler(range(14), 20)
    ),
}


@pytest.mark.parametrize("data", DATA)
def test_each_kind_of_data_is_cut_by_its_rows(pool, data):
    run = functools.partial(trained, loss_of=lambda s, t, _: entropy(s, t), data_of=DATA[data])
    assert_close(pool.run(lambda: run(kps.Loop), 3)[0], run(Plain))


@pytest.mark.parametrize("how", ["break", "islice", "next"])
def test_a_script_may_leave_its_loops(pool, how):
    def run(make_loop):
        x, y, model = rows_and_model()
        loop = make_loop(model, optimizer := torch.optim.SGD(model.parameters(), 0.5))
        for epoch in loop.epochs(9):
            batches = iter(loop.batches(DataLoader(TensorDataset(x, y), 4)))
            batches = {
                "islice": itertools.islice(batches, 2),
                "next": map(next, [batches] * 2),
            }.get(how, batches)
            for number, (inputs, targets) in enumerate(batches):
                optimizer.zero_grad()
                entropy(model(inputs), targets).backward()
                optimizer.step()
                if number == 1:
                    break
            if epoch == 2:
                break
        return model.state_dict()

    assert_close(pool.run(lambda: run(kps.Loop), min_workers=1)[0], run(Plain))


def mistaken(mistake):
    x, y, model = rows_and_model()
    if mistake == "an unseeded split":
        x = x[torch.randperm(14, generator=torch.Generator().manual_seed(kps.rank()))]
    rows, optimizer = TensorDataset(x, y), torch.optim.SGD(model.parameters(), 0.5)
    sampler = torch.utils.data.DistributedSampler(rows, 2, 0) if mistake == "a sampler" else None
    scheduler, totals = torch.optim.lr_scheduler.StepLR(optimizer, 9), {"loss": 0.0}
    state = {
        "no model": [optimizer],
        "no optimizer": [model],
        "own totals": [model, optimizer, totals],
        "own totals, and a last batch of one": [model, optimizer, totals],
    }
    size = 13 if "batch of one" in mistake else 4
    loop = kps.Loop(*state.get(mistake, [model, optimizer]))
    for number, (inputs, targets) in enumerate(
        loop.batches(DataLoader(rows, size, sampler=sampler))
    ):
        loss = entropy(
            scores := model(inputs), targets, reduction="sum" if "sum" in mistake else "mean"
        )
        loss = {
            "two counts": loss + scores.square().mean(),
            "a sum by batch_size": loss / 4,
            "a root": loss.sqrt(),
            "a stack": torch.stack([loss, loss]).mean(),
            "a ratio": loss / scores.mean(),
        }.get(mistake, loss)
        if mistake == "a hidden loss":
            loss = torch.utils.checkpoint.checkpoint(entropy, scores, targets, use_reentrant=True)
        loss.backward()
        totals["loss"] += loss.item()
        if mistake != "enumerate" or number % 2:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step() if mistake == "no scheduler" else None
        loop.weigh(99) if mistake == "a late weigh" else None
        if mistake == "an own break" and kps.rank():
            break
    kps.push_pull(totals["loss"])


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("an unseeded split", "torch.manual_seed"),
        ("a sampler", "DistributedSampler"),
        ("no model", "Pass its whole module"),
        ("no optimizer", "SGD that kps.Loop was not given"),
        ("no scheduler", "StepLR that kps.Loop was not given"),
        ("own totals", "loss differs"),
        ("own totals, and a last batch of one", "loss differs"),
        ("a root", "SqrtBackward"),
        ("a stack", "a stack of numbers"),
        ("a ratio", "DivBackward"),
        ("a hidden loss", "CheckpointFunction"),
        ("a sum", "is a sum over"),
        ("a sum by batch_size", "divided by 4"),
        ("two counts", "means over different things"),
        ("enumerate", "loop.batch"),
        ("a late weigh", "before the gradients"),
        ("an own break", "has left its loop"),
        ("a total of parts", "loop.log"),
    ],
)
def test_what_would_give_another_model_is_refused(pool, mistake, cause):
    elastic = (
        {"min_workers": 2} if mistake in ("no scheduler", "enumerate", "a total of parts") else {}
    )
    pool.fail(lambda: mistaken(mistake), kps.KpsError, cause, **elastic)


def test_optax_and_pytrees_need_no_loop_and_no_tensorflow(pool):
    x = np.random.default_rng(0).normal(size=(6, 300)).astype("float32")

    def train(optimizer, params, rows):
        @jax.jit
        def step(params, state):
            gradients = jax.grad(lambda p: ((rows @ p["w"][0] - 1) ** 2).mean())(params)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        state = optimizer.init(params)
        for _ in range(3):
            params, state = step(params, state)
        return np.asarray(params["w"][0])

    def run():
        params = kps.broadcast_variables({"w": (jax.numpy.full((300, 2), 0.01 * kps.rank()),)}, 1)
        result = train(kps.DistributedOptimizer(optax.lamb(0.1)), params, x[kps.rank() :: 2])
        assert "tensorflow" not in sys.modules
        return result

    right = train(optax.lamb(0.1), {"w": (jax.numpy.full((300, 2), 0.01),)}, x)
    np.testing.assert_allclose(pool.run(run), [right] * 2, atol=1e-6)
