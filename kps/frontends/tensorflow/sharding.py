"""A worker's part of a `tf.data.Dataset`."""

from typing import Any

from kps.collectives import objects
from kps.errors import ConfigError
from kps.frontends import shards
from kps.frontends.tensorflow import datasets, reshuffling
from kps.runtime import session


def shard(dataset: Any) -> Any:
    job = session.current()
    if job.alone:
        return shards.remembered(dataset, dataset, datasets.source_fingerprints(dataset))
    _check_dataset(dataset)
    looks = shards.check_same(datasets.source_arrays(dataset), "dataset's sources")

    def cut(whole: Any) -> Any:
        _check_cores(whole)
        return shards.remembered(whole.shard(job.size, job.rank), whole, looks)

    return reshuffling.cut_first(dataset, cut)


def _check_cores(dataset: Any) -> None:
    cores = datasets.cores_behind(dataset)
    if (
        cores
        and not session.current().forked
        and {*objects.survey("kps.shard", cores).values()} != {cores}
    ):
        raise ConfigError(
            "This dataset interleaves as many sources as a worker has cores, and the workers have "
            "different numbers, so its shards would overlap.\n  Pass a cycle_length, or shard "
            "before that step."
        )


def _check_dataset(dataset: Any) -> None:
    if session.current().forked:  # Its parent has compared the data, or will.
        return
    seeds, unordered = datasets.seeds_in(dataset), dataset.options().deterministic is False
    unordered |= any(
        getattr(s, "_deterministic", "") == "false" for s in datasets.steps_of(dataset)
    )
    reports = objects.survey("kps.shard", (seeds, unordered)).values()
    if any(theirs != seeds or (0, 0) in theirs for theirs, _ in reports):
        raise ConfigError(
            "This dataset is shuffled differently on each worker, so its shards would overlap and "
            "miss examples.\n  Shard first and shuffle after, as in kps.shard(dataset).shuffle(n), "
            "or give the shuffle the same seed everywhere. Dataset.list_files shuffles unless you "
            f"pass shuffle=False. {shards.KERAS_LOADERS}"
        )
    if any(theirs for _, theirs in reports):
        raise ConfigError(
            "This dataset has deterministic=False, so its order differs between workers and its "
            "shards would overlap.\n  Shard before that step."
        )
