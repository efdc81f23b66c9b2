"""Which part of each exchange every process sums, and which processes hold tables."""

from collections import Counter
from collections.abc import Sequence

from kps.control.messages import Member

# Each of them needs a link to every worker of its host. More would only wait for memory.
_MOST_SUMMERS_ON_A_HOST = 16


def host_shares(n: int, k: int) -> tuple[float, float]:
    """The shares of one worker host and of one ps host, with `n` and `k` of them.

    These load all links equally (Jiang et al., OSDI 2020).
    """
    if n == 1:
        return 1.0, 0.0
    if k >= n:
        return 0.0, 1 / k
    whole = n * n + k * n - 2 * k
    return (n - k) / whole, 2 * (n - 1) / whole


def exchange_time(n: int, k: int) -> float:
    """The least time of an exchange, in units of its bytes over one link's rate."""
    return 0.0 if n == 1 else 1 + (n - 2) * host_shares(n, k)[0]


def shares(hosts: Sequence[int], workers: int) -> list[float]:
    """Each process's share, given each one's host. The first `workers` of them are workers.

    A ps task on a worker's host adds no link, so it gets nothing.
    """
    on_worker_host = Counter(hosts[:workers])
    on_ps_host = Counter(host for host in hosts[workers:] if host not in on_worker_host)
    of_worker_host, of_ps_host = host_shares(len(on_worker_host), len(on_ps_host))
    seen, own = Counter[int](), []
    for host in hosts[:workers]:
        seen[host] += 1
        summers = min(on_worker_host[host], _MOST_SUMMERS_ON_A_HOST)
        own.append(of_worker_host / summers if seen[host] <= summers else 0.0)
    return own + [
        of_ps_host / on_ps_host[host] if host in on_ps_host else 0.0 for host in hosts[workers:]
    ]


def holders(members: Sequence[Member], hosts: Sequence[int]) -> set[int]:
    """The ps tasks, or else one worker of each host. Every worker needs a link to each of them."""
    able = [i for i, member in enumerate(members) if member.type == "ps"]
    able = able or [i for i, member in enumerate(members) if member.works]
    able = [i for i in able if not members[i].leaving] or able
    if not members[able[0]].works:
        return set(able)
    firsts = {hosts[i]: i for i in reversed(able)}
    return set(firsts.values() if len(firsts) > 1 else able[:2])  # Two, for a second copy.
