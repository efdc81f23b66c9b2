"""Random scripts under `kps.distribute()`, with kills and resumes, against plain Keras."""

import contextlib

import keras
import pytest
from harness import elastic, one_line, parts, programs
from harness.tasks import until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("scripts")))


def in_pool(pool, script, workers, backup=None, stops=False):
    def stop():
        elastic.await_checkpoints()
        raise InterruptedError

    def on_worker():
        script.distribute()
        callbacks = (
            [keras.callbacks.BackupAndRestore(backup, 1, delete_checkpoint=False)] if backup else []
        )
        with contextlib.suppress(InterruptedError):
            return one_line.run(script, callbacks + [one_line.After(script.fault_at, stop)] * stops)

    on_worker.resets = False  # That would drop TensorFlow's kernels, which take long to make again.
    results = pool.run(on_worker, workers, transport=script.program.transport)
    program = script.program
    if program.step == "plain" and program.outputs[0].loss in programs.LOSSES:
        assert one_line.UNDIVIDED not in pool.logs[0], pool.logs[0]
    for log in pool.logs:
        assert not [word for word in ("drifted", "cannot", "differ") if word in log], log
    return results


def with_a_kill(site, script):
    victim, options = f"worker {script.victim}", {"seed": script.program.seed}
    own = {victim: {"dies": True}}
    job = elastic.Job(site, 3, 2, options=options, own=own, script=["one_line_program"])
    job[victim].wait()
    if elastic.said(job[victim], "dying") and script.fault == "return":
        job.start(victim, returns=True)
    others = [task for name, task in job.tasks.items() if name != victim]
    for task in others:
        assert "drifted" not in task.succeeds()
    # One that returns too late to take part may fail, or get the final state.
    with contextlib.suppress(AssertionError):
        until(lambda: job[victim].popen.poll() is not None, "the victim's end", 3)
    return [outcome for task in job.tasks.values() for outcome in elastic.said(task, "outcome")]


def test_script_is_like_plain_keras(pool, site, tmp_path, seed):
    print(script := one_line.generate(seed))
    if script.fault == "resume":
        in_pool(pool, script, script.workers, str(tmp_path), stops=True)
        results = in_pool(pool, script, script.resumed_on, str(tmp_path))
    elif script.fault == "none":
        results = in_pool(pool, script, script.workers)
    else:
        results = with_a_kill(site, script)
    parts.assert_like(results, one_line.run(script, traces=False), 1e-4)
