"""The coordinator's state machine, with no socket and no sleep."""

import dataclasses

from kps.cluster.tasks import Address, Cluster, Task
from kps.control import messages
from kps.control.coordinator import Coordinator
from kps.control.messages import Join, Member, Refuse, Roster, Start, Waiting

TASKS = (Task("worker", 0, Address("a", 1)), Task("worker", 1), Task("ps", 0), Task("ps", 1))


class Scene:
    def __init__(self, tasks=TASKS[:2]):
        self.cluster = Cluster(tasks, tasks[0])
        self.coordinator = Coordinator(self.cluster, "1", forget_after=15)

    def join(self, who, index, now, kind="worker", roster="", sender=None, **fields):
        member = Member(kind, index, 0, 1, who, "here", "here", 1, who, True, False)
        member = dataclasses.replace(member, **fields)
        join = Join("1", self.cluster.digest(), member, kind == "ps", roster, machine=0)
        assert messages.decode(messages.encode(join)) == join
        return dict(self.coordinator.on_join(sender or who.encode(), join, now))


def test_the_job_starts_when_all_have_confirmed_one_roster():
    scene = Scene()
    assert scene.join("b", 1, 0) == {b"b": Waiting({"worker 0": ""})}
    roster = scene.join("a", 0, 1)[b"b"]
    assert [member.incarnation for member in roster.members] == ["a", "b"]
    assert isinstance(scene.join("b", 1, 2, roster=roster.id, sender=b"b2")[b"b2"], Waiting)
    start = Start(roster.id, [0, 0], 1)
    assert scene.join("a", 0, 2, roster=roster.id) == {b"a": start, b"b2": start}
    assert isinstance(scene.join("c", 1, 3)[b"c"], Refuse)


def test_a_task_that_falls_silent_is_missing_again():
    scene = Scene()
    scene.join("b", 1, 0)
    assert "died" in scene.join("a", 0, 16)[b"a"].missing["worker 1"]


def test_every_process_of_a_task_is_awaited():
    scene = Scene()
    scene.join("a", 0, 0)
    assert "1 of its 2" in scene.join("b1", 1, 0, slot=1, slots=2)[b"b1"].missing["worker 1"]
    roster = scene.join("b0", 1, 0, slots=2)[b"a"]
    assert [member.name for member in roster.members] == ["worker 0", "worker 1.0", "worker 1.1"]


def test_a_twin_keeps_the_job_from_starting():
    scene = Scene()
    scene.join("b", 1, 0)
    assert isinstance(scene.join("twin", 1, 0.1)[b"twin"], Waiting)
    scene.join("b", 1, 2)
    assert isinstance(scene.join("twin", 1, 2.1)[b"twin"], Refuse)
    assert "two processes claim to be worker 1" in scene.join("a", 0, 2.2)[b"a"].why


def test_a_restart_takes_the_place():
    scene = Scene()
    scene.join("b", 1, 2)
    roster = scene.join("a", 0, 2.2)[b"a"]
    scene.join("b", 1, 2.2, roster=roster.id)
    assert isinstance(scene.join("restart", 1, 3)[b"restart"], Waiting)
    assert isinstance(scene.join("a", 0, 3, roster=roster.id)[b"a"], Waiting)
    assert scene.join("restart", 1, 6)[b"a"].members[1].incarnation == "restart"


def test_servers_with_no_index_get_one_each():
    scene = Scene(TASKS)
    for now, who in enumerate("sts"):
        scene.join(who, 0, now, "ps")
    scene.join("a", 0, 3)
    roster = scene.join("b", 1, 3)[b"a"]
    assert isinstance(roster, Roster)
    assert [(m.incarnation, m.name) for m in roster.members[2:]] == [("s", "ps 0"), ("t", "ps 1")]
