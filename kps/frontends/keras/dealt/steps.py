"""Deals one batch, and makes this worker's part of its step."""

import contextlib
import functools
import time
from typing import Any

import keras

from kps.collectives import arrays
from kps.dealing.setting import Dealing
from kps.engine.library import Absence, Op
from kps.errors import ConfigError, PeerLostError
from kps.frontends import guard, hooks
from kps.frontends.keras import internals, merge_rules, metrics, step
from kps.frontends.keras.backends import native as keras_native
from kps.frontends.keras.dealt import parts, probing
from kps.frontends.keras.dealt.backends import native
from kps.frontends.keras.dealt.feed import DealtFeed, Numbered
from kps.frontends.keras.dealt.meetings import Meetings
from kps.frontends.keras.dealt.pieces import ByPieces
from kps.frontends.keras.replica import RNN_STATE
from kps.frontends.keras.run import Run
from kps.frontends.keras.sharded.slots import part_of
from kps.ops.checkers import checked_by_caller
from kps.replica import sync
from kps.replica.interface import Logs, Phase
from kps.replica.state import Kind, state_of
from kps.runtime import session
from kps.training import boundaries

_SECONDS_BETWEEN_LOGS = 0.1  # For a progress bar.
_NO_PIECES = (
    "micro_batch_size needs a step that can be added up from pieces, but %s.\n  Leave "
    "micro_batch_size out, and kps computes that on the whole batch."
)
_NO_TABLES = "Under kps.distribute(), a ShardedEmbedding cannot be combined with %s.\n  %s"
_IDLE = (
    "A batch has only %d %s, so %d of the %d workers have nothing to do and must be sent the new "
    "weights after each step. Use %s."
)


class Steps:
    """The steps of one `fit` or `evaluate`, or of a fit's validations.

    Attributes:
        function: Runs in place of the model's train or test function, if set.
    """

    def __init__(self, run: Run, feed: DealtFeed, trains: bool) -> None:
        self._run, self._feed, self._trains = run, feed, trains
        self._model, self._replica, self._job = run.model, run.replica, session.current()
        self._dealing: Dealing = self._job.dealing
        self.function: Any = None
        self.way: parts.Way
        each_step, speeds = feed.listens or bool(self._job.replay), self._dealing.speeds
        self._meetings = Meetings(feed.noisy, each_step, speeds if trains else None)
        self._shows_logs = feed.listens or run.hooks.params.get("verbose") in (1, "auto")
        self._logs: Logs = {}
        self._logs_are_due = 0.0
        self._plain: Any = None

    @property
    def sees_whole_batches(self) -> bool:
        return not self.way.sums

    def prepare(self) -> None:
        """Chooses the way, and traces the step, if the model has a new train or test function."""
        if (function := self._models_function()) is self._plain:
            return
        hooked, first = step.of(function), self._feed.first
        assert hooked
        form = keras.tree.map_structure(lambda x: x is None, first.take(0, 1))
        signature = f"{form} {[weight.trainable for weight in self._model.weights]}"
        if is_new := signature not in hooked.ways:
            hooked.ways[signature] = self._choose(hooked)
        self._hooked, self.way = hooked, hooked.ways[signature]
        hooked.way = self.way
        self._plain, self._feed.wanted = function, self._wanted
        guard.supervise(self._model.weights)
        if is_new and (not self._job.alone or self.way.sums or self._run.backup):
            self._trace()
            guard.supervise(self._model.weights)  # Also those that the trace has made.
        self._find_variables()
        self.restart()

    def restart(self) -> None:
        """Called when the metrics hold the whole job's state, as after a reset."""
        self._meetings.restart()
        self._replica.runner.find_variables_again()
        if self.way.sums:
            self.way.sums.forget()
        self._logs_are_due = 0.0

    def make(self, given: Numbered) -> Logs | None:
        """Makes a step wholly or not at all. Returns None if another worker has stopped."""
        self._job.check()
        self._hooked.way = self.way  # A callback may have evaluated other data.
        if any(each.built for each in self._unbuilt):
            self._find_variables()
        before = self._snapshot()

        def build(optimizer: Any, plain: Any, *args: Any, **kwargs: Any) -> None:
            plain(*args, **kwargs)
            before.extend(sync.snapshot([v for v in optimizer.variables if not part_of(v)]))

        try:
            with contextlib.ExitStack() as stack:
                # Where nothing is traced in advance, a custom step builds its own optimizers.
                for each in self._unbuilt if internals.BACKEND == "torch" else ():
                    stack.enter_context(hooks.around(each, "build", functools.partial(build, each)))
                return self._make(given, before)
        except PeerLostError:
            sync.restore(before)
            self.restart()
            raise

    def join(self, is_final: bool = False) -> bool:
        """Gives every worker the whole job's metrics. Returns False if another has stopped."""
        return self._meetings.hold(self.way.sums, is_final)

    def _make(self, given: Numbered, before: sync.Snapshot) -> Logs | None:
        job, way, batch = self._job, self.way, given.batch
        if not batch.rows:
            raise ValueError(f"Batch {given.number} has no rows.")
        start, stop, workers = self._deal(batch.rows)
        if workers < job.size and not self.join():
            return None
        if workers < job.size:  # The join has changed them.
            before[:] = self._snapshot()
        cancelled, logs = job.counters().cancelled, {}
        # Where each owns a part of the optimizer's state, no worker may sit out an update.
        needs_all = workers < job.size and self._trains and bool(self._replica.sharded())
        if needs_all and not isinstance(way, ByPieces):
            logs = self._call(parts.converted(batch.take(0, batch.rows)))
        elif start < stop or needs_all:
            if way.sums:
                way.sums.begin_step(before[: len(self._marked)])
            logs = way.make(parts.Share(batch, start, stop, workers, given.seed), self._call)
        if job.counters().cancelled > cancelled:
            sync.restore(before[: len(self._marked)])
            if way.sums:
                way.sums.drop_step()
            return None
        if workers < job.size and not needs_all:
            logs = self._tell_idle_workers(logs, given.number)
        self._meetings.count_step(batch, given.number, -(-batch.rows // way.unit))
        if self._meetings.is_due and (way.sums or not job.alone) and self.join():
            return self._joined_logs() if way.sums else logs
        return self._logs if way.sums else logs

    def _call(self, argument: Any) -> Any:
        job, function = self._job, self.function or self._plain
        with job.explaining(*keras_native.ERRORS), checked_by_caller():
            result = self._replica.runner.call(function, self._trains, iter([argument]))
            job.settle()
        job.check()
        return result

    def _deal(self, rows: int) -> tuple[int, int, int]:
        """Returns this worker's first row, the row after its last, and how many have rows."""
        job, unit, speeds = self._job, self.way.unit, self._dealing.speeds
        speeds.follow(job.generation.number if job.generation else 0, job.size)
        counts = speeds.cut(-(-rows // unit))
        first = sum(counts[: job.rank])
        start, stop = (min(rows, unit * each) for each in (first, first + counts[job.rank]))
        return start, stop, len(counts) - counts.count(0)

    def _wanted(self, rows: int) -> tuple[int, int]:
        return self.way.wanted(*self._deal(rows)[:2], rows)

    def _tell_idle_workers(self, logs: Logs, number: int) -> Logs:
        """The workers with no row wait in this barrier, and so the others exchange without them."""
        job, sums = self._job, self.way.sums
        if self._trains:
            self._replica.finish_update()
        if sums and len(own := sums.own()):
            sums.take(arrays.exchange(Op.SUM, [own], title="the logs of a short batch")[0])
        shared = metrics.plain(logs) if job.rank == 0 and not sums else {}
        logs = boundaries.barrier(Phase.STEP, shared, Absence.GO_ON)[0]
        kinds = [Kind.TRAINED] if self._trains else []
        state_of(self._replica).only(*kinds, "metrics", "seeds").sync_from(0)
        if self._trains and not number and job.rank == 0:
            used = self._deal(self._feed.first.rows)[2]
            unit, fix = (
                ("pieces", "a smaller micro_batch_size")
                if self.way.unit > 1
                else ("rows", "a larger batch_size")
            )
            session.warn_once(_IDLE % (used, unit, job.size - used, job.size, fix))
        return logs

    def _joined_logs(self) -> Logs:
        if self._feed.listens or (self._shows_logs and time.monotonic() > self._logs_are_due):
            self._logs = self._model.get_metrics_result()
            self._logs_are_due = time.monotonic() + _SECONDS_BETWEEN_LOGS
        return self._logs

    def _models_function(self) -> Any:
        return self._model.train_function if self._trains else self._model.test_function

    def _choose(self, hooked: step.Step) -> parts.Way:
        job, size = self._job, self._dealing.micro_batch_size
        if job.alone and not size:
            return parts.Way(hooked)
        two_rows = functools.partial(parts.with_rows, self._feed.first)
        obstacle, numbers = probing.of_step(self._model, self._trains, two_rows)
        if self._replica.tables() and (obstacle or size or job.replay):
            what = "KPS_MIN_WORKERS" if job.replay else "micro_batch_size" if size else "this step"
            fix = "Use kps.shard, kps.DistributedOptimizer and the broadcast callback instead."
            cause = f"{what}, in which {obstacle}" if what == "this step" else what
            raise job.fail(ConfigError(_NO_TABLES % (cause, fix)))
        if size and self._trains and (aggregated := self._replica.aggregated()):
            obstacle = obstacle or f"it updates {aggregated[0].path} from the rows of each batch"
        if size and obstacle and self._trains:
            raise job.fail(ConfigError(_NO_PIECES % obstacle))
        if obstacle:
            return parts.Way(hooked) if job.alone else parts.ByCalls(hooked)
        return ByPieces(hooked, size, numbers) if size else parts.ByRows(hooked)

    def _trace(self) -> None:
        """Creates all variables now, since this worker may have no row or be sent a state."""
        first, runner = self._feed.first, self._replica.runner

        def traced(argument: Any) -> Any:
            return runner.call(self._plain, self._trains, iter([argument]))

        share = parts.Share(first, 0, max(first.rows // self._job.size, 1), 1, 0)
        for part in self.way.examples(share):
            try:
                self._run.build(native.spec_of(part), traced)
            except (TypeError, ValueError):  # The model may need the number of rows as a constant.
                self._run.build(part, traced)

    def _find_variables(self) -> None:
        model, replica = self._model, self._replica
        own = [
            v for metric in merge_rules.metrics_of(model) for v in merge_rules.variables_of(metric)
        ]
        self._marked = own + (replica.seeds() if isinstance(self.way, parts.ByCalls) else [])
        trained = [*replica.weights(), *replica.optimizer_state()] if self._trains else []
        stateful = [v for v in model.variables if v.name == RNN_STATE]
        optimizers = replica.optimizers() if self._trains and self._job.replay else []
        self._unbuilt = [each for each in optimizers if not each.built]
        self._kept = self._marked + (trained + stateful if self._job.replay else [])
        self._copy = native.copier(self._kept) if self.way.sums or not self._job.alone else list

    def _snapshot(self) -> sync.Snapshot:
        """Has what a cancelled step changes, and then whatever else a lost worker would spoil."""
        return list(zip(self._kept, self._copy(), strict=False))
