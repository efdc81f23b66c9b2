"""The `Trainer` and the `Evaluator` of `kps.replica.interface`, for dealt batches."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from kps.collectives import objects
from kps.errors import ConfigError
from kps.frontends.keras import internals, metrics
from kps.frontends.keras.backends import native
from kps.frontends.keras.dealt.feed import DealtFeed, Numbered
from kps.frontends.keras.dealt.meetings import DIFFERENT
from kps.frontends.keras.dealt.parts import ByRows
from kps.frontends.keras.dealt.steps import Steps
from kps.frontends.keras.run import Run
from kps.frontends.keras.trainer import KerasTrainer
from kps.replica import sync
from kps.replica.interface import Call, Logs
from kps.replica.state import state_of
from kps.runtime import session

_NO_MODE = (
    'An optimizer has mode="%s", but kps.distribute() deals each batch among workers that make '
    "their steps together.\n  Pass that mode to kps.distribute()."
)


class DealtTrainer(KerasTrainer):
    def __init__(self, run: Run, feed: Any, validate: Callable[[int], Logs]) -> None:
        super().__init__(run, feed, validate)
        self.deal: DealtFeed = feed
        self._steps = Steps(run, feed, trains=True)
        self._last: tuple[int, Logs] | None = None  # A batch's number and its logs.

    def prepare(self) -> None:
        self._run.callbacks.note_start()
        compiled = internals.compiled_metrics(self._model)
        is_new = compiled is not None and not compiled.built
        super().prepare()
        # On TensorFlow, Keras builds them in the first step, and so does not reset them before it.
        self._first_values = sync.snapshot(compiled.variables) if is_new else []

    def build(self) -> tuple[list[str], ...]:
        return ()

    @contextlib.contextmanager
    def epoch(self, number: int, done: int | None) -> Iterator[Iterator[Call]]:
        self._last = None
        if (number, done) == (self.deal.first_epoch, 0):
            sync.restore(self._first_values)
        native.set_training(self._model, True)
        yield self.deal.calls(number, done)
        native.set_training(self._model, False)

    def refresh(self) -> None:
        while not self._function or self._function is not self._model.train_function:
            self._wrap_optimizers()
            for strategy in (each for each in self._replica.strategies() if not each.in_step):
                raise self._job.fail(
                    ConfigError(_NO_MODE % ("local" if strategy.method else "async"))
                )
            super().refresh()
            self._steps.prepare()  # Taking the root's vocabulary drops the traces.
            if type(self._steps.way) is ByRows:
                self._steps.function = self._overlap
            elif self._overlap:
                self._steps.function = None
                for strategy in self._replica.strategies():
                    strategy.cannot_overlap("the step is made of pieces, or gathers its outputs")

    def take(self, batches: Iterator[Any]) -> Iterator[Any]:
        return batches

    def run_one(self, batch: Numbered) -> Logs | None:
        if (logs := self._steps.make(batch)) is not None:
            self._last = batch.number, logs
        return logs

    def merged_results(self, logs: Logs, batches: int) -> Logs | None:
        if not self._job.replay:
            _require_as_many(batches)
        self._steps.join(is_final=True)
        if not self._steps.sees_whole_batches:
            return self.results()
        # A worker that has joined late or has missed the last step lacks that step's logs.
        number, own = self._last or (-1, logs)
        reports = objects.survey("the last logs", (number, metrics.plain(self.results(own))))
        return max(reports.values(), key=lambda report: report[0])[1]

    def collect_metrics(self, batches: int, logs: Logs | None) -> Logs | None:
        self._steps.join()
        return logs if self._steps.sees_whole_batches else self.results()

    def confirm(self, has_exchanged: bool) -> None:
        pass

    def restart_logs(self) -> None:
        self._steps.restart()


class DealtEvaluator:
    """One is used for all of a fit's validations."""

    deals, is_stale = True, False

    def __init__(self, run: Run, feed: DealtFeed) -> None:
        self._feed, self._model, self._job = feed, run.model, session.current()
        self._state, self._steps = state_of(run.replica), Steps(run, feed, trains=False)

    @property
    def stop(self) -> bool:
        return bool(self._model.stop_evaluating)

    def begin(self, number: int) -> "DealtEvaluator":
        """Prepares for the pass of that number, from 0."""
        self._model.stop_evaluating = False
        self._calls = self._feed.calls(number, 0)
        self._held: list[Call] = []  # The call in hand, which a loss may interrupt.
        self._done, self._logs = 0, dict[str, Any]()
        native.set_training(self._model, False)
        return self

    def reset_metrics(self) -> None:
        self._model.reset_metrics()

    def build(self) -> None:
        self._model.make_test_function()
        self._steps.prepare()

    @contextlib.contextmanager
    def epoch(self) -> Iterator[Iterator[Call]]:
        """Goes on from the worker that has got furthest, if it is entered again after a loss."""
        self.build()
        if self._job.replay:
            reports = objects.survey("the progress of evaluation", (self._done, self._logs))
            leader = max(reports, key=lambda rank: (reports[rank][0], -rank))
            self._state.only("metrics", "seeds").sync_from(leader)
            self._done, self._logs = reports[leader]
        self._steps.restart()
        yield self._remaining()

    def run(self, batches: Iterator[Any]) -> Logs:
        self.build()  # A callback may have compiled again.
        logs: Logs = {}
        for batch in batches:
            logs = self._steps.make(batch) or {}
            self._done, self._logs = (
                batch.number + 1,
                metrics.plain(logs) if self._job.replay else logs,
            )
        return logs

    def end_epoch(self) -> None:
        pass

    def results(self, logs: Logs) -> Logs:
        return internals.results_of(self._model, logs or self._model.get_metrics_result())

    def merged_results(self, logs: Logs) -> Logs | None:
        _require_as_many(self._done)
        self._steps.join(is_final=True)
        own = self.results(self._logs if self._steps.sees_whole_batches else {})
        return objects.survey("the results", metrics.plain(own))[0]

    def _remaining(self) -> Iterator[Call]:
        while self._held or self._hold_next():
            call = self._held[0]
            if batches := [each for each in call.batches if each.number >= self._done]:
                yield call._replace(batches=iter(batches))
            self._held = []

    def _hold_next(self) -> bool:
        if call := next(self._calls, None):
            self._held = [call._replace(batches=list(call.batches))]  # type: ignore[arg-type]
        return bool(call)


def _require_as_many(batches: int) -> None:
    counts = objects.survey("the number of batches", batches)
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{count} on rank {rank}" for rank, count in counts.items())
        problem = f"they have read different numbers of batches: {found}"
        raise session.current().fail(ConfigError(DIFFERENT % problem))
