import functools
import threading

import kps
from kps.checkpoint.files import CheckpointDirectory
from kps.checkpoint.writer import Writer
from kps.storage.directory import open_storage


def test_writes_that_wait_give_way_and_a_hung_one_is_named(plain_pool, tmp_path):
    def work():
        writer = Writer(CheckpointDirectory("/runs/7", open_storage(str(tmp_path))))
        gate, last, done = threading.Event(), threading.Event(), []

        def write(number):
            gate.wait(60)
            done.append(number)
            if number == 4:
                last.set()
            return f"checkpoint {number}"

        for number in range(5):
            writer.start(functools.partial(write, number))
        assert "/runs/7: a write has not ended after 0.5 s" in writer.finish()
        assert writer.failure(), "A job whose write hangs would train on with no checkpoint."
        gate.set()
        last.wait(60)
        assert (writer.finish(), writer.saved, done) == ("", "checkpoint 4", [0, 4])
        kps.shutdown()

    plain_pool.run(work, 1, stall_timeout=0.5)
