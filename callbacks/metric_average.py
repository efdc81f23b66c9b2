"""The callback that reports metrics over all workers' data."""

from typing import Any

import keras

from kps.collectives.tensors import push_pull
from kps.frontends.keras import fit, metrics
from kps.runtime import session


class MetricAverageCallback(keras.callbacks.Callback):
    """Makes the logs of each epoch, and the result of `evaluate`, cover all workers' data.

    Metric state is merged, so values are exact for unequal shards and for metrics such as AUC. The
    other callbacks see the merged values wherever this one stands in the list. Pass it on every
    worker.
    """

    merges_metrics = True

    def __init__(self) -> None:
        super().__init__()
        self._driver: fit.Driver | None = None

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._driver = fit.attach(model)
        if self._driver:
            self._driver.merges_metrics = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs and not (self._driver and self._driver.active) and not session.current().alone:
            # A custom loop is calling the hooks itself, and its logs are all that there is.
            logs.update(push_pull(metrics.plain(logs)))
