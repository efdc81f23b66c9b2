"""The loops of `fit` and `evaluate`, for any front end.

They call the script's callbacks in the order in which Keras does. What the workers settle with each
other in between is in `kps.training.protocol`.
"""

from kps.engine.library import Absence
from kps.replica.interface import Evaluator, Hooks, Logs, Phase, Replica, Trainer
from kps.replica.state import state_of
from kps.training import boundaries
from kps.training.protocol import FitProtocol, outside_fit, present_root


def fit(trainer: Trainer, hooks: Hooks, protocol: FitProtocol, epochs: range) -> None:
    """Trains for these epochs, or from where a checkpoint or the running job has got to."""
    replica = protocol.replica
    logs: Logs = {}
    epoch_logs: Logs | None = None
    try:
        hooks.on_train_begin()
        trainer.prepare()
        first = protocol.resume() or trainer.first_epoch or epochs.start
        for epoch in range(first, epochs.stop):
            trainer.reset_metrics()
            protocol.begin_epoch(epoch)
            hooks.on_epoch_begin(epoch)
            done, trained = protocol.start_epoch(), None
            while trained is None:  # A worker whose batches are over may take over a lost one's.
                with trainer.epoch(epoch, done) as calls:
                    for call in calls:
                        protocol.begin_step()
                        hooks.on_train_batch_begin(call.first)
                        if (made := protocol.step(call.batches)) is None:
                            break
                        hooks.on_train_batch_end(call.last, logs := made)
                        if protocol.stops():
                            break
                trained, done = protocol.finish_training(logs), protocol.batches
            epoch_logs = protocol.share_logs(trained | trainer.validate(epoch))
            hooks.on_epoch_end(epoch, epoch_logs)
            protocol.end_epoch(is_last=epoch + 1 == epochs.stop)
            if replica.stop:
                break
        if epochs.stop > 0:
            protocol.finalize_weights()
        protocol.begin_end()
        hooks.on_train_end(epoch_logs)
        protocol.end(epochs.stop)
    except Exception as error:
        protocol.abandon(error)
        raise
    finally:
        protocol.close()


def evaluate(evaluator: Evaluator, hooks: Hooks, replica: Replica, root: int) -> Logs:
    """Evaluates the root's weights on every worker's data."""
    hooks.on_test_begin()
    evaluator.reset_metrics()
    evaluator.build()
    phase, state = Phase.EVALUATE, state_of(replica)
    outside_fit(phase, lambda: boundaries.agree(state, phase, present_root(root), None))
    return _test(evaluator, hooks, None)


def validate(evaluator: Evaluator, hooks: Hooks, protocol: FitProtocol) -> Logs:
    """Evaluates within a fit, whose workers have the same weights already."""
    hooks.on_test_begin()
    evaluator.reset_metrics()
    return _test(evaluator, hooks, protocol)


def _test(evaluator: Evaluator, hooks: Hooks, protocol: FitProtocol | None) -> Logs:
    logs: Logs = {}
    phase = Phase.VALIDATED if protocol else Phase.EVALUATED

    def make_steps() -> None:
        nonlocal logs
        with evaluator.epoch() as calls:
            for call in calls:
                hooks.on_test_batch_begin(call.first)
                logs = evaluator.run(call.batches)
                hooks.on_test_batch_end(call.last, logs)
                if evaluator.stop:
                    break

    def finish() -> Logs | None:
        if evaluator.deals:  # Such steps need all workers, so after a loss they go on from here.
            make_steps()
        while evaluator.is_stale:
            evaluator.reset_metrics()
            make_steps()
        boundaries.barrier(phase, None, Absence.GO_ON)
        return evaluator.merged_results(logs)

    if not evaluator.deals:
        make_steps()
    together = protocol.together if protocol else outside_fit
    results = together(phase, finish) or evaluator.results(logs)
    evaluator.end_epoch()
    hooks.on_test_end(results)
    return results
