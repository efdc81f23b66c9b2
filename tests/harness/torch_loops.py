"""Random PyTorch training loops, each of which can run on one worker or as one process.

`Loop.train(ranks)` does the work of those ranks. With all of them and no kps it is the oracle: one
process whose loss is the mean of the workers' losses.
"""

import contextlib
import dataclasses
import itertools
import random
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kps
import kps.compat.horovod.torch as hvd
from kps.compat.byteps.torch.parallel import DistributedDataParallel

WIDTH, ROWS, STEPS = 6, 4, 5
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, nesterov=True, foreach=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.02, eps=1e-3, weight_decay=0.1),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.01, eps=1e-2, weight_decay=0.01),
}


def _one_of(rng, **odds):
    return rng.choices(list(odds), list(odds.values()))[0]


@dataclasses.dataclass
class Loop:
    """The defaults are the plainest loop. `Loop.random` mixes the ingredients."""

    seed: int = 0
    workers: int = 2
    bucket_bytes: int = 200
    optimizer: str = "sgd"
    optimizers: int = 1
    wrapper: str = "kps"
    gradients: str = "backward"
    extra: str = "none"  # What is added to them by hand afterwards.
    passes: int = 1
    uneven: bool = False  # Whether workers skip some of those passes.
    no_sync: str = "none"
    branches: bool = False
    shared: bool = False
    checkpoint: str = "none"
    table: str = "none"
    norm: str = "none"
    freezes: bool = False
    scaler: bool = False
    synchronize: bool = False
    clip: str = "none"
    looks: str = "none"
    zero: str = "before"
    closure: bool = False
    compile: str = "none"
    fault: str = "none"
    shard_state: bool = False

    @classmethod
    def random(cls, seed):
        rng = random.Random(seed)

        def chance(p):
            return rng.random() < p

        loop = cls(
            seed,
            rng.choice([2, 2, 3]),
            rng.choice([1, 200, 1 << 20]),
            rng.choice(list(OPTIMIZERS)),
            rng.choice([1, 1, 2, 3]),
            _one_of(rng, kps=5, forward=2, horovod=1, parallel=1),
            _one_of(rng, backward=6, assigned=1, added=1, masters=1, masters_data=1),
            _one_of(rng, none=8, add=1, data=1, assign=1),
            rng.choice([1, 1, 2, 3]),
            chance(0.25),
            _one_of(rng, none=3, early=1, all=1),
            chance(0.4),
            chance(0.3),
            _one_of(rng, none=2, reentrant=1, plain=1),
            _one_of(rng, none=4, small=1, large=1),
            _one_of(rng, none=5, layer=2, horovod=1, torch=1),
            chance(0.15),
            chance(0.2),
            chance(0.2),
            _one_of(rng, none=4, norm=2, value=1, data=1, divide=1),
            _one_of(rng, none=5, first=1, all=1, loss=1),
            _one_of(rng, before=3, after=1, keep=1, model=1),
            chance(0.1),
            _one_of(rng, none=40, model=1, step=1, optimizer=1),
            _one_of(rng, none=30, rate=1, unwrapped=1, max_norm=1),
        )
        loop.shard_state = loop.wrapper == "kps" and chance(0.5)
        return loop.workable()

    def workable(self):
        """Leaves out what does not work in one process, or has no meaning there."""
        if self.norm in ("horovod", "torch"):  # The joined batch makes one forward pass.
            self.uneven = self.branches = False
        if self.gradients in ("assigned", "added") and self.checkpoint == "reentrant":
            self.checkpoint = "plain"
        if self.gradients != "backward":
            self.table, self.no_sync = "none", "none"
            self.wrapper = self.wrapper.replace("parallel", "kps")
        if self.gradients.startswith("masters") or self.compile == "step":
            self.freezes = False
        if self.table != "none":
            self.clip = "none" if self.clip != "divide" else self.clip
            self.scaler = self.closure = False
        if self.scaler:
            self.optimizers, self.uneven, self.closure, self.extra = 1, False, False, "none"
        if self.closure:
            self.optimizers = 1
        if self.wrapper == "parallel":
            self.synchronize = False
        if self.fault == "max_norm" and self.table == "none":
            self.fault = "none"
        if self.fault == "unwrapped":
            self.synchronize = self.scaler = False
        return self

    @property
    def may_be_refused(self):
        """Whether a worker can use a gradient before the others have finished it."""
        uses = self.clip != "none" or self.scaler or self.extra != "none" or self.looks != "none"
        is_late = self.gradients != "backward" or self.no_sync == "all"
        differs = self.uneven or (self.branches and is_late)
        # Rank 0 alone then waits for the mean, while the others scale or are in a collective.
        go_on = self.looks == "loss" or (self.looks == "first" and self.clip == "divide")
        waits_alone = go_on and (is_late or self.shard_state or self.extra != "none")
        is_unclear = (uses and differs) or waits_alone
        is_summed_by_hand = self.gradients in ("added", "assigned") and self.passes > 1 and differs
        return self.fault != "none" or is_summed_by_hand or (is_unclear and not self.synchronize)

    def train(self, ranks):
        """Returns all parameters and buffers."""
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            if self.compile != "none":
                stack.callback(torch.compiler.reset)
            run = _Run(self, list(ranks))
            for step in range(STEPS):
                run.step(step)
            values = [*run.model.state_dict().values(), *run.trained]
            return torch.cat([value.detach().double().flatten() for value in values]).numpy()


class _Model(nn.Module):
    def __init__(self, loop, is_worker):
        super().__init__()
        torch.manual_seed(loop.seed)
        self.loop = loop
        self.stem, self.idle = nn.Linear(WIDTH, WIDTH), nn.Linear(2, 2)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(2))
        norms = {"none": nn.Identity, "layer": nn.LayerNorm}
        synchronized = {"horovod": hvd.SyncBatchNorm, "torch": nn.SyncBatchNorm}
        norms |= synchronized if is_worker else dict.fromkeys(synchronized, nn.BatchNorm1d)
        self.norm = norms[loop.norm](WIDTH, bias=loop.seed % 2 == 0)
        if loop.table != "none":
            rows, bound = 12 if loop.table == "small" else 9000, 1.0 * (loop.fault == "max_norm")
            self.table = nn.Embedding(rows, WIDTH, sparse=True, max_norm=bound or None)

    def forward(self, x, blocks, head):
        hidden = self.norm(self.stem(x))
        if self.loop.table != "none":  # The factor gives some used rows a gradient of zero.
            rows = self.table((x[:, 0].abs() * 5).long() % 12)
            hidden = hidden + rows * (x[:, 1:2] > 0)
        for number in blocks:

            def block(given, layer=self.blocks[number]):
                return given + layer(given).tanh()

            if self.loop.checkpoint == "none":
                hidden = block(hidden)
            else:
                hidden = checkpoint(block, hidden, use_reentrant=self.loop.checkpoint != "plain")
        return self.heads[head](hidden)


class _Run:
    def __init__(self, loop, ranks):
        self.loop, self.ranks, self.is_worker = loop, ranks, len(ranks) == 1
        self.model = self.forward = _Model(loop, self.is_worker)
        self.dense = [p for name, p in self.model.named_parameters() if "table" not in name]
        self.trained = self.dense
        if loop.gradients.startswith("masters"):
            self.trained = [
                p.detach().clone().requires_grad_(loop.seed % 2 == 0) for p in self.dense
            ]
        make, count = OPTIMIZERS[loop.optimizer], loop.optimizers
        ends = [i * len(self.trained) // count for i in range(count + 1)]
        self.optimizers = [make(self.trained[a:b]) for a, b in itertools.pairwise(ends)]
        if loop.table != "none":
            self.optimizers.append(
                torch.optim.SparseAdam(self.model.table.parameters(), 0.05, eps=1e-3)
            )
        self.pausers = self._wrap() if self.is_worker else []
        self.schedules = [torch.optim.lr_scheduler.StepLR(o, 2, 0.5) for o in self.optimizers]
        self.scaler = torch.amp.GradScaler("cpu", 64, enabled=loop.scaler)
        if loop.compile != "none" and self.is_worker:
            name = {"model": "forward", "step": "step", "optimizer": "_update"}[loop.compile]
            setattr(self, name, torch.compile(getattr(self, name), backend="aot_eager"))

    def _wrap(self):
        loop, optimizers = self.loop, self.optimizers
        if loop.fault == "unwrapped":
            optimizers = optimizers[1:]
        elif loop.wrapper == "parallel":
            self.forward = DistributedDataParallel(self.model, broadcast_buffers=False)
            return [self.forward]
        if loop.wrapper == "horovod":
            passes = loop.passes if loop.no_sync == "early" else 1
            return [
                hvd.DistributedOptimizer(o, backward_passes_per_step=passes) for o in optimizers
            ]
        overlap = "forward" if loop.wrapper == "forward" else "backward"
        return [
            kps.DistributedOptimizer(each, overlap=overlap, shard_state=loop.shard_state)
            for each in optimizers
        ]

    def step(self, step):
        loop = self.loop
        if loop.freezes:
            self.model.blocks[1].requires_grad_(step % 3 != 1)
        if loop.closure:
            self.optimizers[0].step(lambda: self._compute(step))
        else:
            self._compute(step)
            self._update()
        if loop.zero == "after":
            self._zero()
        for schedule in self.schedules:
            schedule.step()
        if loop.fault == "rate":
            self.optimizers[0].param_groups[0]["lr"] *= 0.5 ** self.ranks[-1]
        if self.trained is not self.dense:
            for parameter, master in zip(self.dense, self.trained, strict=True):
                parameter.data.copy_(master.data)

    def _update(self):
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()

    def _zero(self):
        if self.loop.zero == "model" or self.trained is not self.dense:
            self.model.zero_grad()
        if self.loop.zero != "model" or self.trained is not self.dense:
            for optimizer in self.optimizers:
                optimizer.zero_grad(set_to_none=self.loop.zero != "keep")

    def _compute(self, step):
        loop = self.loop
        if loop.zero != "after":
            self._zero()
        for number in range(loop.passes):
            pauses = loop.no_sync == "all" or (loop.no_sync == "early" and number < loop.passes - 1)
            with contextlib.ExitStack() as stack:
                for pauser in self.pausers if pauses else ():
                    stack.enter_context(pauser.no_sync())
                self._pass(step, number)
        if self.trained is not self.dense:
            self._copy_to_masters()
        self._synchronize()
        self._add_by_hand(step)
        self._look()
        if loop.scaler and loop.clip != "none":
            self.scaler.unscale_(self.optimizers[0])
        self._clip()

    def _synchronize(self):
        for optimizer in self.pausers if self.loop.synchronize else ():
            optimizer.synchronize()

    def _plan(self, step, number, rank):
        """The batch of one worker's pass, and its way through the model."""
        loop = self.loop
        rng = random.Random(f"{loop.seed} {step} {number} {rank}")
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        skips = loop.uneven and (rng.random() < 0.3 if step != 2 else (number, rank) == (0, 1))
        blocks = sorted(rng.sample(range(3), rng.randint(1, 3))) if loop.branches else [0, 1, 2]
        return types.SimpleNamespace(
            x=torch.randn(ROWS, WIDTH, generator=generator),
            skips=skips,
            way=(blocks + blocks[:1] * loop.shared, rng.randrange(2) * loop.branches),
            overflows=loop.scaler and (step, number, rank) == (1, 0, 1),
        )

    def _pass(self, step, number):
        loop = self.loop
        plans = [self._plan(step, number, rank) for rank in self.ranks]
        if not (plans := [plan for plan in plans if not plan.skips]):
            return
        if loop.norm in ("horovod", "torch"):
            outputs = self.forward(torch.cat([p.x for p in plans]), *plans[0].way).split(ROWS)
        else:
            outputs = [self.forward(plan.x, *plan.way) for plan in plans]
        losses = (
            (output - p.x[:, :1] * p.x[:, 1:2]).square().mean() * (torch.inf if p.overflows else 1)
            for output, p in zip(outputs, plans, strict=True)
        )
        loss = self.scaler.scale(sum(losses) / len(self.ranks) / loop.passes)
        if loop.gradients not in ("assigned", "added"):
            return loss.backward()
        wanted = [p for p in self.dense if p.requires_grad]
        gradients = torch.autograd.grad(loss, wanted, allow_unused=True)
        for parameter, gradient in zip(wanted, gradients, strict=True):
            if gradient is None:
                continue
            if parameter.grad is None:
                parameter.grad = gradient
            elif loop.gradients == "added":
                parameter.grad += gradient
            else:
                parameter.grad = parameter.grad + gradient

    def _copy_to_masters(self):
        for parameter, master in zip(self.dense, self.trained, strict=True):
            if parameter.grad is None:
                continue
            if self.loop.gradients == "masters":
                master.grad = parameter.grad.clone()
                continue
            if master.grad is None:
                master.grad = torch.empty_like(master)
            master.grad.data.copy_(parameter.grad.data)

    def _add_by_hand(self, step):
        """A term that each worker computes from its own data."""
        if self.loop.extra == "none":
            return
        term = sum(self._plan(step, 9, rank).x.mean() for rank in self.ranks) / len(self.ranks)
        for parameter in self.trained[::3]:
            if parameter.grad is None:
                continue
            if self.loop.extra == "add":
                parameter.grad.add_(parameter.detach(), alpha=float(term))
            elif self.loop.extra == "data":
                parameter.grad.data += term
            else:
                parameter.grad = parameter.grad + term
        self._synchronize()

    def _look(self):
        looks = self.loop.looks
        if looks == "all" or (looks != "none" and self.ranks == [0]):
            sum(p.grad.norm() for p in self.trained if p.grad is not None)
        if looks == "loss" and self.is_worker:
            kps.push_pull(torch.ones(()))

    def _clip(self):
        if self.loop.clip == "none":  # With shard_state, even a look at `grad` sends the mean.
            return
        clip, present = self.loop.clip, [p for p in self.trained if p.grad is not None]
        if clip == "norm":
            nn.utils.clip_grad_norm_(self.trained, 0.3)
        elif clip == "value" and present:
            nn.utils.clip_grad_value_(self.trained, 0.05)
        for parameter in present:
            if clip == "data":
                parameter.grad.data.clamp_(-0.05, 0.05)
            elif clip == "divide":
                parameter.grad /= 3
