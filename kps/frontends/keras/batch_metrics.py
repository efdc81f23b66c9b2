"""Metric functions that return one number for a whole batch, and so are joined as losses are."""

import contextlib
import functools
from typing import Any

import keras

from kps.collectives.request import Tensor
from kps.frontends import hooks
from kps.frontends.keras import internals, merge_rules
from kps.frontends.keras.backends import native
from kps.frontends.keras.loss_log import LossLog


def watch(
    model: Any, log: LossLog, rows: Tensor, analyses: dict[str, Any], stack: contextlib.ExitStack
) -> None:
    """Records each such value of one step, with the count that it is a mean over."""

    def record(metric: Any, plain: Any, *labels_and_outputs: Any, **options: Any) -> Any:
        value = plain(*labels_and_outputs, **options)
        if not keras.ops.is_tensor(value) or native.backend.spec(value).shape != ():
            return value

        def alone(data: Any, reach: Any) -> None:
            reach([plain(*data, **options)])

        key = f"{id(metric)} {native.signature(labels_and_outputs)}"
        if key not in analyses:
            analyses[key] = native.Analysis(alone, labels_and_outputs, 1, model)
        ((count, is_known),) = analyses[key].counts(labels_and_outputs, rows)
        if not is_known:
            merge_rules.doubt(metric)
        log.beside(metric).record(0, rows, value, [] if count is None else [(count, 1, value)])
        return value

    def watch_all() -> None:
        for metric in merge_rules.own_functions(model):
            stack.enter_context(
                internals.metric_function.around(metric, functools.partial(record, metric))
            )

    if (compiled := internals.compiled_metrics(model)) is not None:
        hooks.once_built(compiled, stack, watch_all)
