"""The callback that reports metrics over all workers' data."""

from typing import Any

from kps.collectives.tensors import push_pull
from kps.frontends.keras import metrics
from kps.frontends.keras.run import LoopCallback
from kps.runtime import session


class MetricAverageCallback(LoopCallback):
    """Makes the result of `evaluate` cover all workers' data. Pass it on every worker.

    Metric state is merged, so values are exact for unequal shards and for metrics such as AUC. Any
    other callback of kps's does the same, so the logs of `fit` are the whole job's without it.
    """

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs and not self.run and not session.current().alone:
            # A custom loop is calling the hooks itself, and its logs are all that there is.
            logs.update(push_pull(metrics.plain(logs)))
