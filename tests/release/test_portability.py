"""The wheel also meets Pythons that were built on older systems than the one they run on."""

import contextlib
import os

from kps.status.stacks import Stacks


def test_stacks_are_taken_on_a_python_with_no_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with contextlib.closing(Stacks()) as stacks:
        assert b"test_stacks_are_taken" in stacks.take()
