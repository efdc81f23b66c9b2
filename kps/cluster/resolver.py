"""The public view of the launch environment."""

import dataclasses
import os
from typing import Any

from kps import config
from kps.cluster import nesting, ranked
from kps.cluster.byteps import from_byteps
from kps.cluster.tasks import WORKER_TYPES, Cluster
from kps.cluster.tf_config import from_spec, from_tf_config
from kps.cluster.variables import Variables
from kps.config import LAUNCHER_PREFIX
from kps.errors import ConfigError

SLOT_VARIABLE, SLOTS_VARIABLE = LAUNCHER_PREFIX + "SLOT", LAUNCHER_PREFIX + "SLOTS"


class ClusterResolver:
    """Says which tasks a job has, and which of them this process is. Get one from `from_env`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @classmethod
    def from_env(cls) -> "ClusterResolver":
        """Reads TF_CONFIG, or else the variables of another launcher that kps knows.

        With none of them, or with KPS_ALONE=1, the result is a job of one.

        Raises:
            ConfigError: The environment is malformed.
        """
        env = Variables(config.environment())
        if asks_to_be_alone(env):
            return cls(Cluster())
        cluster = from_tf_config(os.environ.get("TF_CONFIG", ""))
        if cluster.me.type != "evaluator" and not nesting.is_under_kps_run(env):
            if not cluster.alone:
                cluster = nesting.combine(cluster, env)
            elif (launched := _from_launcher(env)) and launched.tasks:
                cluster = launched
        if (slots := env.number(SLOTS_VARIABLE, default=1, least=1)) > 1:
            if cluster.slots > 1:
                raise ConfigError(
                    f"Both `kps run` and another launcher start several processes for "
                    f"{cluster.me.name}. Use only one of them, or pass --per-host 1."
                )
            cluster = dataclasses.replace(
                cluster, slot=env.number(SLOT_VARIABLE, below=slots), slots=slots
            )
        return cls(cluster)

    @property
    def task_type(self) -> str:
        """`"chief"`, `"master"`, `"worker"`, `"ps"`, `"evaluator"` or `"scheduler"`."""
        return self._cluster.me.type

    @property
    def task_id(self) -> int:
        """This task's index among those of its type."""
        return self._cluster.me.index

    @property
    def workers(self) -> list[str]:
        """The `host:port` of the workers that the launcher names, in rank order."""
        return self._addresses(*WORKER_TYPES)

    @property
    def servers(self) -> list[str]:
        """The `host:port` of the ps tasks that the launcher names."""
        return self._addresses("ps")

    def cluster_spec(self) -> dict[str, list[str]]:
        """Addresses by task type, as `tf.train.ClusterSpec` takes them."""
        return {kind: found for kind in (*WORKER_TYPES, "ps") if (found := self._addresses(kind))}

    def _addresses(self, *types: str) -> list[str]:
        return [str(t.address) for t in self._cluster.tasks if t.type in types and t.address]

    def __repr__(self) -> str:
        return f"<kps.ClusterResolver: {self._cluster.me.name} of {self.cluster_spec()}>"


def asks_to_be_alone(env: Variables) -> bool:
    return env.switch("KPS_ALONE")


def _from_launcher(env: Variables) -> Cluster | None:
    # A launcher comes before those that it may be running inside.
    return (
        from_byteps(env)
        or (env.text("TORCHELASTIC_RUN_ID") and ranked.from_torchrun(env))
        or ranked.from_mpirun(env)
        or ranked.from_mpich(env)
        or ranked.from_slurm(env)
        or ranked.from_trainer(env)
        or ranked.from_torchrun(env)
    )


def resolve(resolver: Any = None) -> Cluster:
    """The cluster that a kps or TensorFlow resolver describes, or else the environment."""
    if resolver is None:
        resolver = ClusterResolver.from_env()
    if isinstance(resolver, ClusterResolver):
        return resolver._cluster
    if not hasattr(resolver, "cluster_spec"):
        raise ConfigError(f"kps.init() takes a cluster resolver, but got {resolver!r}.")
    spec = resolver.cluster_spec()  # Some resolvers learn their own task only in this call.
    return from_spec(
        spec.as_dict() if hasattr(spec, "as_dict") else spec,
        resolver.task_type or None,
        resolver.task_id,
        type(resolver).__name__,
    )
