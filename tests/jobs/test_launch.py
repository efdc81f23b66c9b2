"""`kps.launch`, from a script's process and from a real Jupyter kernel."""

import os
import queue
import re
import signal
import sys
import tempfile
import threading
import time

import cloudpickle
import numpy as np
import pytest
from harness.tasks import PATIENCE, ROOT, environment, is_running, until

import kps


@pytest.fixture(autouse=True)
def by_value(monkeypatch):
    """As for a function of `__main__`. Without Keras here, the workers load none."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    monkeypatch.delitem(sys.modules, "keras", raising=False)


def test_results_come_back_by_rank_with_settings_and_servers(capsys, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "not even JSON")
    scale = np.arange(100_000.0)

    def run(offset):
        print(f"\N{SNOWMAN} {kps.rank()}")
        total = kps.push_pull(scale * kps.rank(), op="sum")[1] + offset
        return kps.rank(), total, kps.runtime.session.settings().stall_timeout

    results = kps.launch(run, 10, workers=3, servers=1, stall_timeout="1m")
    assert results == [(rank, 13, 60) for rank in range(3)]
    shown = capsys.readouterr()
    lines = ["[worker 1] \N{SNOWMAN} 1", "[worker 2] \N{SNOWMAN} 2", "\N{SNOWMAN} 0"]
    assert sorted(shown.out.splitlines()) == lines
    assert re.search("ps 0 is done; it summed [1-9]", shown.err)
    assert kps.launch(kps.size, workers=1) == [1]


def test_first_exception_comes_back_with_its_traceback():
    class OddError(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def fail_on_one(error):
        if kps.rank() == 1:
            raise error()
        kps.barrier()

    with pytest.raises(KeyError, match="column") as caught:
        kps.launch(fail_on_one, lambda: KeyError("column"), workers=3)
    assert re.search(
        r"On worker 1:.*in fail_on_one\n +raise error", str(caught.value.__cause__), re.S
    )
    with pytest.raises(OddError, match="ab"):
        kps.launch(fail_on_one, lambda: OddError("a", "b"), workers=2)
    with pytest.raises(RuntimeError, match="KeyError: <unlocked"):
        kps.launch(fail_on_one, lambda: KeyError(threading.Lock()), workers=2)


def test_result_that_cannot_be_opened_is_kept(monkeypatch, tmp_path):
    class Unopenable:
        def __reduce__(self):
            return int, ("a long run's result",)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ValueError, match="is kept for pickle"):
        kps.launch(Unopenable, workers=1)
    assert [b"a long run's result" in path.read_bytes() for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize("end", [lambda: os.kill(os.getpid(), signal.SIGKILL), sys.exit])
def test_worker_that_ends_is_an_error_unless_it_is_killed_and_the_job_may_go_on(end):
    def run(goes_on):
        if kps.rank() == kps.size() - 1:
            end()
        return kps.push_pull(1, op="sum") if goes_on else 0

    with pytest.raises(kps.PeerLostError):
        kps.launch(run, False, workers=2)
    if end is sys.exit:
        with pytest.raises(kps.PeerLostError, match="worker 2 has ended without the kps call"):
            kps.launch(run, True, workers=3, min_workers=2)
    else:
        assert kps.launch(run, True, workers=3, min_workers=2) == [2, 2]


def test_what_cannot_work_is_named():
    lock = threading.Lock()

    def helper():
        return lock

    for call, kind, words in [
        (lambda: kps.launch(lambda: helper(), workers=2), TypeError, "copy `lock`, a lock,"),
        (lambda: kps.launch(print, 1, lock, workers=2), TypeError, "argument 2"),
        (lambda: kps.launch(None, workers=2), TypeError, "takes a function"),
        (lambda: kps.launch(print, workers="2"), ValueError, "workers must be"),
        (lambda: kps.launch(print, workers=2, stal_timeout=3), kps.ConfigError, "stall_timeout"),
        (lambda: kps.launch(lambda: threading.Lock(), workers=1), TypeError, "bring back"),
    ]:
        with pytest.raises(kind, match=words):
            call()


class Kernel:
    def __init__(self, folder):
        from jupyter_client.manager import start_new_kernel

        self.manager, self.client = start_new_kernel(env=environment(), cwd=folder)
        self.text = ""

    def start(self, code):
        self._id, self.text, self.error = self.client.execute(code), "", None

    def read_until(self, words=None):
        """Or else until the cell has ended."""
        deadline = time.monotonic() + PATIENCE
        while not (words and words in self.text):
            try:
                message = self.client.get_iopub_msg(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise AssertionError(f"The cell hangs:\n{self.text}") from None
            content = message["content"]
            self.text += content.get("text", "")
            if "ename" in content:
                self.error = content["ename"]
                self.text += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            is_own = message["parent_header"].get("msg_id") == self._id
            if is_own and content.get("execution_state") == "idle":
                assert not words, self.text
                break
        return self.text

    def run(self, code, error=None):
        self.start(code)
        self.read_until()
        assert self.error == error, self.text
        return self.text


@pytest.fixture
def kernel(tmp_path):
    made = Kernel(tmp_path)
    yield made
    made.client.stop_channels()
    made.manager.shutdown_kernel(now=True)


LINGER = """
import kps, os, time
def linger():
    pids = kps.allgather_object(os.getpid())
    if kps.rank() == 0:
        print("half a line:", *pids, "so far", end="")
    time.sleep(1000)
kps.launch(linger, workers=2)
"""


def lingering(kernel):
    kernel.start(LINGER)
    pids = re.search(r"half a line: (\d+) (\d+)", kernel.read_until("so far")).groups()
    assert all(map(is_running, pids))
    return pids


def test_in_a_kernel_output_is_live_and_nothing_outlives_an_interrupt_or_the_kernel(kernel):
    pids = lingering(kernel)
    kernel.manager.interrupt_kernel()
    kernel.read_until()
    assert kernel.error == "KeyboardInterrupt" and not any(map(is_running, pids))

    kernel.run("def divide():\n    return 1 / kps.rank()")
    shown = kernel.run("kps.launch(divide, workers=2)", "ZeroDivisionError")
    assert "On worker 0" in shown and "return 1 / kps.rank()" in shown

    pids = lingering(kernel)
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, pids)), "the workers' end", 10)


AFTER_TENSORFLOW = """
import tensorflow as tf

@keras.saving.register_keras_serializable()
class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x

@tf.function
def clipped(x):
    if x > 1:  # AutoGraph needs this cell's source.
        x = 1.0
    return x

kps.init()
keras.mixed_precision.set_global_policy("mixed_bfloat16")
given = keras.Sequential([keras.Input((1,)), Twice()])

def never_registered(y, predicted):
    return predicted

def again():
    class Inner(keras.layers.Identity):
        pass

    own = float(given(np.ones((1, 1)))[0, 0]) * kps.rank()
    given.add(Inner())
    given.compile(loss=never_registered)
    return given, float(clipped(kps.push_pull(tf.constant(own), op="sum"))), Twice().compute_dtype

(back, *rest), _ = kps.launch(again, workers=2)
print("RESULT", type(back.layers[0]) is Twice, *rest)
"""


def test_notebook_example_and_a_launch_after_it_has_used_tensorflow(kernel):
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    nbformat.validate(notebook)
    shown = "".join(kernel.run(cell.source) for cell in notebook.cells if cell.cell_type == "code")
    assert "\nEpoch 8/8" in shown and "\r" in shown
    assert float(re.search("Test accuracy: (.*)", shown)[1]) > 0.93
    assert "RESULT True 1.0 bfloat16" in kernel.run(AFTER_TENSORFLOW)
