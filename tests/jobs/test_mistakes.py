"""The commonest mistakes end with a short message that says what to change."""

import pytest
from harness.tasks import KPS, ROOT, script, warm_script

CALLBACK = "Pass kps.callbacks.BroadcastGlobalVariablesCallback(0) to fit"
RANK = "`if kps.rank() == 0` must hold no collective, and no fit or evaluate with a kps callback"


def last_lines(task, count):
    return "\n".join(task.fails().splitlines()[-count:])


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["no callback"], CALLBACK),
        (["evaluate"], RANK),
        (["evaluate", "and more"], RANK),
        (["collective"], RANK),
        (["collective", "and more"], RANK),
    ],
    ids=["no callback", "evaluate", "evaluate, then fit", "collective", "collective, then fit"],
)
def test_on_rank_zero(site, arguments, advice):
    tasks = site.job(site.cluster(worker=2), warm_script("make_a_mistake", *arguments))
    assert advice in last_lines(tasks["worker 0"], 3)


def test_under_the_launcher(site):
    command = [*KPS, "run", "-n", 2, *script("make_a_mistake", "no callback")]
    launcher = site.start(command, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    ending = last_lines(launcher, 3)
    assert ending.startswith("kps run: MismatchError: ") and CALLBACK in ending


@pytest.mark.parametrize("least", [1, 2])
def test_job_that_may_lose_workers_does_not_go_on_without_one_that_has_finished(site, least):
    command = warm_script("make_a_mistake", "collective")
    tasks = site.job(site.cluster(worker=2), command, KPS_MIN_WORKERS=least)
    tasks["worker 0"].fails(RANK, "The script of worker 1 has ended without the kps call")
