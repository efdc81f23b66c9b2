"""What a worker that comes to a running job does with a table is right, or is refused."""

import json

from harness.elastic import said
from harness.tasks import KPS, script, warm_script


def test_writes_are_skipped_only_if_made_and_stale_rows_are_never_read(site, tmp_path):
    cluster, end = site.cluster(worker=2, ps=1), tmp_path / "end"

    def start(index, *steps):
        command = script("write_and_rejoin", end, json.dumps(steps))
        return site.task(cluster, "worker", index, command, KPS_MIN_WORKERS=1)

    site.task(cluster, "ps", 0, [*KPS, "server"], KPS_MIN_WORKERS=1)
    chief = start(0, "compare", [1, 2], "compare")
    start(1, "compare", [3], "compare").succeeds()
    start(1, "read", "compare", [1, 2], [3], "compare").succeeds()
    unwritten, unread = "No other worker is known to have written", "cannot read the rows"
    start(1, "compare", [4], "compare").fails(unwritten, "'items'")
    start(1, "compare", "compare", [3]).fails("DONE", unwritten)
    start(1, "compare", [3], "read").fails(unread)
    start(1, "compare", "read", "compare").fails(unread)
    start(1, "compare", "compare", "read").fails(unread)
    end.touch()
    chief.succeeds()


def test_results_of_the_whole_job_are_handed_on_and_a_plain_predict_is_refused(site, tmp_path):
    cluster, command = (
        site.cluster(worker=2, ps=1),
        warm_script("predict_and_rejoin", tmp_path / "end"),
    )
    site.task(cluster, "ps", 0, [*KPS, "server"], KPS_MIN_WORKERS=1)
    chief, first = (site.task(cluster, "worker", i, command, KPS_MIN_WORKERS=1) for i in range(2))
    first.succeeds()
    late = site.task(cluster, "worker", 1, command, KPS_MIN_WORKERS=1)
    late.fails("cannot read the rows", "kps.predict")
    assert said(late, "results") == said(chief, "results") != []
    (tmp_path / "end").touch()
    chief.succeeds()
