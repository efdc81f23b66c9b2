"""`kps run` on one machine."""

import contextlib
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from harness.tasks import KPS, is_running, script, until

from kps.runtime import cores

# Prints its own process id and a child's, and stays.
LINGER = script("linger")


def pids_in(output):
    return [list(map(int, pair)) for pair in re.findall(r"PIDS (\d+) (\d+)", output)]


def test_script_gets_its_arguments_and_a_share_of_the_threads(site, tmp_path):
    path = tmp_path / "my train.py"
    shutil.copy(script("show_arguments")[-1], path)
    arguments = ["-n", "5", "two words", "--", "--help"]
    output = site.start([*KPS, "run", "-n", 2, "--servers", 2, path, *arguments]).succeeds()
    threads = cores.share(2, children=True)
    for rank in range(2):
        assert f"[worker {rank}] {arguments} {threads} {rank}\n" in output
        assert f"[ps {rank}]     kps: ps {rank} is done; it summed 1000" in output


def test_any_command(site):
    output = site.start(
        [*KPS, "run", "-n", 1, "--servers", 1, "sh", "-c", "echo $TF_CONFIG"]
    ).succeeds()
    assert '[worker 0] {"cluster"' in output


@pytest.mark.parametrize(
    ("failure", "status", "last_line"),
    [
        ("exit", 7, "it exited with status 7"),
        ("kill", 137, "it was killed by SIGKILL"),
        ("raise", 1, "it exited with status 1"),
        ("finish", 1, "it ended before the others were done"),
    ],
)
def test_the_first_failure_is_named_even_if_it_is_the_last_to_exit(
    site, failure, status, last_line
):
    fail = script("fail_on_rank_one", failure)
    launcher = site.start([*KPS, "run", "-n", 3, "--servers", 1, *fail])
    assert launcher.wait() == status, launcher.output
    assert launcher.output.endswith(f"kps run: worker 1 failed first: {last_line}.\n")


@pytest.mark.parametrize(("blames", "culprit"), [("110", 1), ("101", 1), ("100", 0)])
def test_blame_is_followed_to_its_end_unless_it_goes_round(site, tmp_path, blames, culprit):
    launcher = site.start([*KPS, "run", "-n", 3, *script("pass_the_blame", blames, tmp_path)])
    assert launcher.wait() == 10 + culprit, launcher.output


def test_failure_before_init_ends_the_tasks_that_wait(site):
    fail = script("fail_before_init")
    launcher = site.start([*KPS, "run", "-n", 2, "--servers", 1, *fail])
    assert launcher.wait(60) == 3
    assert "worker 1 failed first" in launcher.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_launcher(site, number):
    launcher = site.start([*KPS, "run", "-n", 2, *LINGER])
    until(lambda: launcher.output.count("ready") == 2, "both workers")
    launcher.signal(number)
    assert launcher.wait() == (-9 if number == signal.SIGKILL else 128 + number)
    pids = [pid for pair in pids_in(launcher.output) for pid in pair]
    assert len(pids) == 4
    until(lambda: not any(map(is_running, pids)), "all processes to end", 30)


@pytest.mark.parametrize(
    ("arguments", "mention"),
    [
        (["-n", "0", "true"], "1 or more"),
        (["-n", "2"], "Nothing to run"),
        (["-n", "2", "absent.py"], "absent.py does not exist"),
        (["-n", "2", "no-such-command"], "neither"),
    ],
)
def test_bad_command_lines(site, arguments, mention):
    assert "Traceback" not in site.start([*KPS, "run", *arguments]).fails(mention)


@pytest.mark.parametrize(("how", "status"), [("exit", 7), ("kill", 0)])
def test_one_finished_worker_excuses_losses_but_no_errors(site, how, status):
    fail = script("fail_after_one_has_finished", how)
    launcher = site.start([*KPS, "run", "-n", 3, "--min-workers", 1, *fail])
    assert launcher.wait() == status, launcher.output
    assert ("failed first" in launcher.output) == bool(status)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8"])
def test_output_in_any_encoding_passes_unchanged(site, tmp_path, encoding):
    say = ["printf", r"caf\351 \342\224\201\n"]
    command = ["sh", "-c", '"$@" >out', "-", *KPS, "run", "-n", 1, *say]
    site.start(command, cwd=tmp_path, PYTHONIOENCODING=encoding).succeeds()
    assert (tmp_path / "out").read_bytes() == b"[worker 0] caf\xe9 \xe2\x94\x81\n"


@pytest.mark.parametrize("streams", [">&-", "<&- >&- 2>&-", ">/dev/full 2>&1", "2>&1 | true"])
def test_job_runs_and_restarts_with_nowhere_to_write(site, tmp_path, streams):
    job = [*KPS, "run", "-n", 1, "--max-restarts", 1, "sh", "-c", "echo ran | tee -a runs; exit 7"]
    command = ["bash", "-o", "pipefail", "-c", f'"$@" {streams}', "-", *job]
    launcher = site.start(command, cwd=tmp_path, PYTHONUNBUFFERED="")
    assert launcher.wait() == 7 and "Error" not in launcher.output, launcher.output
    assert (tmp_path / "runs").read_text() == "ran\n" * 2


def test_signal_with_no_name(site):
    launcher = site.start([*KPS, "run", "-n", 1, "sh", "-c", "kill -40 $$"])
    assert launcher.wait() == 168 and "killed by signal 40" in launcher.output, launcher.output


@pytest.fixture
def small_cgroup():
    """A group within this process's own, with 32 MiB."""
    own = re.search(r":(memory|):(.*)", Path("/proc/self/cgroup").read_text())
    group = Path(f"/sys/fs/cgroup/{own[1]}{own[2]}/kps-test-{os.getpid()}")
    limits = ["limit_in_bytes", "swappiness"] if own[1] else ["max", "swap.max"]
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            for name, value in zip(limits, (32 << 20, 0), strict=True):
                (group / f"memory.{name}").write_text(str(value))
        except OSError:
            pytest.skip("Needs the right to make a memory cgroup.")
        yield group


@pytest.mark.parametrize("where", [["-n", 2], ["-H", "localhost:2"]], ids=["local", "agent"])
def test_kill_for_want_of_memory_is_named(site, need, small_cgroup, where):
    need("-n" in where or shutil.which("ssh"), "openssh-client")
    launcher = site.start([*KPS, "run", *where, *script("fill_memory", small_cgroup)])
    assert launcher.wait() == 137, launcher.output
    assert "worker 1 failed first: it ran out of memory" in launcher.output.splitlines()[-1]
