"""Returns freed memory to the system."""

import ctypes

from kps.owners.division import Division

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_LEAST_BYTES = 256 << 20  # With a smaller state, that would cost more time than it is worth.


def give_back(division: Division) -> None:
    """glibc keeps freed blocks of up to 32 MiB, and torch's aligned ones fit badly into those."""
    if _trim and sum(item.cost for item in division.items) >= _LEAST_BYTES:
        _trim(0)
