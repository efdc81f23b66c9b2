import itertools
import os
import sys
from pathlib import Path

from kps.checkpoint.files import CheckpointDirectory, Manifest
from kps.storage.directory import open_storage


def save(shelf, updates):
    manifest = Manifest(updates, 0, None, 1, updates, [], {}, [])
    shelf.add(manifest.new_name(), manifest, bytes([updates] * 2))


seen = set()
for moment in itertools.count():
    shelf = CheckpointDirectory(folder := f"{sys.argv[1]}/{moment}", open_storage(folder, None))
    save(shelf, 1), save(shelf, 2)
    if not (child := os.fork()):
        calls = itertools.count()

        def die(frame, event, function, calls=calls, moment=moment):
            touches = (
                getattr(function, "__module__", None) in ("posix", "io", "_io")
                or getattr(function, "__name__", "") == "write"
            )
            if event in ("c_call", "c_return") and touches and next(calls) == moment:
                os.kill(os.getpid(), 9)

        sys.setprofile(die)
        save(shelf, 3)
        sys.setprofile(None)
        os._exit(0)
    survived = os.waitpid(child, 0)[1] == 0
    for name in sorted(shelf.names()):
        with shelf.open(name) as (manifest, weights, _):
            assert weights.read_bytes() == bytes([manifest.updates] * 2)
    seen.add(manifest.updates)
    save(shelf, 4)
    assert len(list(Path(folder).rglob("*"))) == 6, "The killed save has left files."
    if survived:
        break
assert seen == {2, 3} and moment > 30, (seen, moment)
