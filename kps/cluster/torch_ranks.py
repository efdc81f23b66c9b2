"""`RANK` and its kin, which kps sets for scripts and trainers that were written for torchrun."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kps import config

_TORCHS_PORT = "29500"


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    node: int | None = None

    @classmethod
    def among(cls, hosts: Sequence[str], rank: int) -> "Place":
        """`hosts` has each worker's."""
        own, node = hosts[rank], list(dict.fromkeys(hosts)).index(hosts[rank])
        return cls(rank, len(hosts), hosts[:rank].count(own), hosts.count(own), node)


def variables(place: Place, host: str, outer: Mapping[str, str], port: str = "") -> dict[str, str]:
    """`config.environment` hides them again, so that kps does not take them for a launcher's.

    Args:
        host: That of rank 0.
        outer: The environment that they are added to.
    """
    node = place.rank // place.local_size if place.node is None else place.node
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    own = dict(zip(names, map(str, place._replace(node=node)), strict=True))
    own |= {"MASTER_ADDR": host, "MASTER_PORT": port or outer.get("MASTER_PORT") or _TORCHS_PORT}
    changes = {name: [outer.get(name), value] for name, value in own.items()}
    changes["TORCHELASTIC_RUN_ID"] = [outer.get("TORCHELASTIC_RUN_ID")] * 2
    return own | {config.OWN_VARIABLES: json.dumps(changes)}
