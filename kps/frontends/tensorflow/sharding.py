"""A worker's part of a `tf.data.Dataset`."""

from typing import Any

import tensorflow as tf

from kps.collectives import objects
from kps.collectives.identity import ByIdentity
from kps.errors import ConfigError
from kps.frontends.shards import KERAS_LOADERS, check_same
from kps.frontends.tensorflow import datasets, ranks, reshuffling
from kps.runtime import session

_following: ByIdentity[bool] = ByIdentity()


def shard(dataset: Any) -> Any:
    if session.current().alone:
        return dataset
    _check_dataset(dataset)
    return reshuffling.cut_first(dataset, _cut)


def follows_membership(dataset: Any) -> bool:
    steps = list(datasets.steps_of(dataset))  # Those inside the shard are hidden from this.
    is_cached = any(datasets.kind_of(step) in ("Cache", "Snapshot") for step in steps)
    return any(map(_following.get, steps)) and not is_cached


def _cut(dataset: Any) -> Any:
    job = session.current()
    if not job.replay:
        return dataset.shard(job.size, job.rank)
    cut = ranks.variable(job)
    # The variable is read each time that the data is begun. This hides its length.
    part = tf.data.Dataset.range(1).flat_map(lambda _: dataset.shard(cut[1], cut[0]))
    _following.setdefault(part, True)
    return part


def _check_dataset(dataset: Any) -> None:
    if session.current().forked:  # Its parent has compared the data, or will.
        return
    seeds = []
    unordered = dataset.options().deterministic is False
    for step in datasets.steps_of(dataset):
        if datasets.kind_of(step) in ("Shuffle", "ShuffleAndRepeat", "Random"):
            seeds.append((int(step._seed), int(step._seed2)))
        unordered |= getattr(step, "_deterministic", None) == "false"
    reports = objects.survey("kps.shard", (seeds, unordered)).values()
    if any(theirs != seeds or (0, 0) in theirs for theirs, _ in reports):
        raise ConfigError(
            "This dataset is shuffled differently on each worker, so its shards would overlap and "
            "miss examples.\n  Shard first and shuffle after, as in kps.shard(dataset).shuffle(n), "
            "or give the shuffle the same seed everywhere. Dataset.list_files shuffles unless you "
            f"pass shuffle=False. {KERAS_LOADERS}"
        )
    if session.current().replay and reshuffling.is_reshuffled(dataset):
        raise ConfigError(
            "This dataset is shuffled anew in each epoch, which KPS_MIN_WORKERS does not allow "
            "before the shard.\n  Shard first and shuffle after: kps.shard(dataset).shuffle(n)."
        )
    if any(theirs for _, theirs in reports):
        raise ConfigError(
            "This dataset has deterministic=False, so its order differs between workers and its "
            "shards would overlap.\n  Shard before that step."
        )
    check_same(datasets.source_fingerprints(dataset), "dataset's sources")
