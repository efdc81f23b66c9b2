import shutil
from types import SimpleNamespace

import pytest

from kps.control import journal
from kps.runtime import archive, encoding


class Owner:
    pass


@pytest.fixture
def kept():
    return archive.Archive(journal.Journal())


def add_fit(kept, owner, size):
    kept.add(*encoding.pieces(("results", bytes(size))))
    kept.count_fit(len(kept) - 1, owner, ("results", None))


def states(kept):
    return [kept.read(point)[1] is not None for point in range(len(kept))]


def test_latest_state_of_each_model_is_kept_whatever_its_size(kept, monkeypatch):
    monkeypatch.setattr(archive, "MOST_SUPERSEDED_BYTES", 250_000)
    teacher, student = Owner(), Owner()
    add_fit(kept, teacher, 900_000)
    for _ in range(3):
        add_fit(kept, student, 100_000)
    assert states(kept) == [True] * 4
    add_fit(kept, student, 100_000)
    assert states(kept) == [True, False, False, False, True]
    del teacher
    add_fit(kept, student, 100_000)
    assert states(kept) == [False] * 5 + [True]


@pytest.mark.parametrize(("free", "expected"), [(10**9, 6), (10**6, 2)])
def test_results_of_calls_are_kept_while_the_disk_has_room(kept, monkeypatch, free, expected):
    monkeypatch.setattr(archive, "ALWAYS_KEPT_BYTES", 150_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    for point in range(6):
        kept.add(*encoding.pieces(bytes(100_000)))
        kept.count_call(point)
    assert sum(kept.read(point) is not None for point in range(6)) == expected
    assert kept.read(5) == bytes(100_000)


def test_small_entries_leave_the_memory_once_they_are_many(monkeypatch):
    monkeypatch.setattr(journal, "_MOST_BYTES_IN_MEMORY", 1000)
    kept, entries = journal.Journal(), [bytes([value]) * 600 for value in range(5)]
    for entry in entries:
        kept.append(entry)
    assert [kept[point] for point in range(5)] == entries
    assert sum(isinstance(entry, bytes) for entry in kept._entries) == 2
