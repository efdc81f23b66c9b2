"""One process's membership of a job, from joining to leaving."""

import contextlib
import ctypes
import dataclasses
import itertools
import json
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from kps.cluster.tasks import SERVING_TYPES, WORKER_TYPES, Cluster
from kps.config import Settings
from kps.control import endpoints
from kps.control.membership import Membership
from kps.control.messages import Generation, Proposal, Status
from kps.control.presence import Presence
from kps.engine import library, rdma, tables
from kps.engine.engine import Engine, Plan
from kps.engine.library import STATS, CStats, State
from kps.errors import ConfigError, KpsError, PeerLostError, TerminatedError
from kps.log import logger
from kps.runtime import files, launcher, planning, regrouping
from kps.runtime.control_plane import ControlPlane
from kps.runtime.own_step import OwnStep
from kps.runtime.signals import TERMINATED_STATUS, Termination
from kps.status.monitor import Monitor
from kps.status.picture import Picture, listed
from kps.storage import parts
from kps.version import VERSION

T = TypeVar("T")

# A newcomer that cannot connect holds up the job each time that it tries.
_MOST_FAILED_JOINS = 2
# For each framework that runs steps in the background: waits for those that it has been given.
SETTLERS: list[Callable[[], None]] = []


class Replay(Protocol):
    """What a job needs from `kps.runtime.replay.ReplayLog`."""

    junior: bool

    @property
    def in_fit(self) -> bool: ...

    def run(self, title: str, action: Callable[[], T], *, root: int | None = None) -> T: ...

    def run_alone(self, action: Callable[[], T]) -> T: ...

    def run_in_group(self, key: str, action: Callable[[], T]) -> T: ...


class Unfinished(Protocol):
    def land(self) -> None:
        """Completes what it has left in flight."""


class Attendant(Protocol):
    """What a job needs from `kps.owners.asking.Attendant`."""

    def attend(self) -> None: ...

    def attend_to_the_end(self) -> None: ...


class Job:
    """Joins when it is made. A job of one opens no socket and loads no engine.

    Attributes:
        id: The same on all its tasks, in every generation. Empty if there are no others.
        ip: The address that its data port listens on.
        first_size: The number of workers when this one came, or 0 before that.
        size_known_to_script: What `kps.size()` has last returned outside `fit`, or 0.
        places: By rank, each worker's number on its machine, and how many that has.
        presence: Only where membership may change.
        replay: Likewise, and only on a worker.
        forked: Whether this is a child process of the member, forked or not.
        generation: None on a process that has found the job running, until it is let in.
        has_gpus: Whether the machine of any worker that began the job may have a GPU.
        on_change: Called whenever `rank` and `size` may have changed.
        abandoned_fit: Ends a fit on all workers, once the script has caught its exception here.
        dealing: What `kps.distribute()` has asked for, if the script has called it.
        own_step: The step of a `kps.Loop` whose body the script is in.
        has_dealt_rows: Whether such a loop has finished a pass.
        has_repeated_rows: Whether a step of such a loop has been whole, as in `OwnStep`.
        attendant: Only where an optimizer's state is sharded.
        unfinished: Whatever may have work in flight when the script ends.
    """

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self.settings = settings
        self.role = "worker" if cluster.me.type in WORKER_TYPES else cluster.me.type
        self.serves = self.role in SERVING_TYPES
        self.id, self.name = "", cluster.me.name
        self.rank, self.size, self.local_rank, self.local_size = 0, 1, 0, 1
        self.first_size = self.size_known_to_script = 0
        self.places = [(0, 1)]
        self.failure_raised = False
        self.forked = self.has_gpus = False
        self.termination = Termination()
        self.presence: Presence | None = None
        self.replay: Replay | None = None
        self.generation: Generation | None = None
        self.on_change: list[Callable[[], None]] = []
        self.warnings: set[str] = set()
        self.unfinished: weakref.WeakSet[Unfinished] = weakref.WeakSet()
        self.abandoned_fit: Callable[[], None] | None = None
        self.dealing: Any = None
        self.attendant: Attendant | None = None
        self.optimizer_numbers = itertools.count(1)
        self._cluster = cluster
        self._engine: Engine | None = None
        self.own_step: OwnStep | None = None
        self.has_dealt_rows = self.has_repeated_rows = self._has_groups = False
        self._plan: Plan | None = None
        self._monitor: Monitor | None = None
        self._earlier = CStats()  # The totals of earlier generations.
        self._failed_joins: int | None = 0  # None once it has been connected.
        self._has_joined = False  # Whether the latest regrouping made all of this task's links.
        self._hands_over = False  # Whether that was to take its tables off it.
        self._resources = contextlib.ExitStack()
        if not cluster.alone:
            try:
                self._join()
            except BaseException:
                self._close()
                raise

    @property
    def alone(self) -> bool:
        """Whether collectives have nobody to talk to, now and later."""
        return self.size == 1 and not self.presence

    @property
    def engine(self) -> Engine:
        self.refuse_child()
        assert self._engine
        return self._engine

    @property
    def plan(self) -> Plan:
        assert self._plan
        return self._plan

    @property
    def task_names(self) -> list[str]:
        """The names of this generation's processes, by the engine's numbers."""
        return [peer.name for peer in self._plan.peers] if self._plan else []

    @property
    def is_junior(self) -> bool:
        """Whether this worker joined later than rank 0. It has missed epochs, so has no say."""
        return bool(self.replay and self.replay.junior)

    def together(
        self, title: str, action: Callable[[], T], root: int | None = None, group: str = ""
    ) -> T:
        """Does a collective `action`, and again after a loss if the job may go on.

        Args:
            group: The key of a group, if only its members do this.
        """
        self.end_abandoned_fit()
        self.settle()
        if not self.replay:
            return action()
        if group:
            return self.replay.run_in_group(group, action)
        return self.replay.run(title, action, root=root)

    def attend(self) -> None:
        """Hands this worker's part of any sharded state to those that save it. All call this."""
        if self.attendant and not self.alone:
            self.together("saving sharded state", self.attendant.attend)

    def stay_for_groups(self) -> None:
        """Keeps this worker until all have finished, since it may sum or relay for their groups."""
        self._has_groups = True

    def end_abandoned_fit(self) -> None:
        """Called before each eager collective, and when the script ends with no exception."""
        if (end := self.abandoned_fit) and not self.forked:
            self.abandoned_fit = None
            if not self.failure_raised:
                end()

    def settle(self) -> None:
        """Waits for the steps that a framework is running in the background."""
        for settle in () if self.forked else SETTLERS:
            settle()

    def refuse_sum_of_parts(self) -> None:
        """Called before a sum or a mean that the script has asked for."""
        if self.has_repeated_rows and not self.own_step:
            raise ConfigError(
                "With shard_state, every worker has computed all of a batch that has fewer rows "
                "than there are workers, so a sum or mean after loop.batches may count those rows "
                "too often.\n  Pass each step's value to loop.log and read loop.logs, or drop that "
                "batch. For what does not come from the rows, use kps.allgather."
            )
        if self.has_dealt_rows and self.replay and not self.own_step:
            raise ConfigError(
                "Under KPS_MIN_WORKERS, a sum or mean after loop.batches would lack the rows of "
                "any worker that was lost meanwhile.\n  Pass each step's value to loop.log, and "
                "read loop.logs. For what does not come from the rows, use kps.allgather."
            )

    def refuse_in_whole_step(self, what: str) -> None:
        if self.own_step and self.own_step.is_whole:
            raise ConfigError(
                "With shard_state, every worker computes all of a batch that has fewer rows than "
                f"there are workers, so {what} would repeat those rows.\n  Drop that batch."
            )

    def refuse_child(self) -> None:
        if self.forked:
            raise ConfigError(
                f"This process is a spawned or forked child of {self.name}, and cannot take part "
                "in exchanges; only its parent can.\n  Keep collectives and training under "
                '`if __name__ == "__main__":`, and out of data loaders.'
            )

    def _join(self) -> None:
        control = self._open()
        control.monitor.between = lambda: Picture(
            "starting", f"it waits for {listed(control.rendezvous.awaited())}"
        )
        found = control.rendezvous.join(self._member)
        self.id = found.job if isinstance(found, Status) else found.generation.id
        control.monitor.between = self._picture_with_no_engine
        if isinstance(found, Status):
            self._wait_outside(found)
        else:
            self._begin(found)

    def _open(self) -> ControlPlane:
        """Opens all ports of this process."""
        cluster, settings = self._cluster, self.settings
        if cluster.dynamic and not settings.min_workers:
            raise ConfigError(
                "TF_CONFIG lists only part of the workers, as TFJob's dynamic workers do. Set "
                f"KPS_MIN_WORKERS on {self.name} and all others, to say how many must be there."
            )
        tasks, is_first = len(cluster.tasks) * cluster.slots, cluster.me == cluster.coordinator
        files.make_room(tasks, warns=is_first, threads=settings.threads or 1)
        version = f"{VERSION} (wire {library.load().kps_wire_version()})"
        self._control = control = ControlPlane(cluster, settings, version, self._resources)
        self._monitor = control.monitor
        self.ip, host = endpoints.for_data(cluster, settings)
        control.monitor.export(self.ip)
        self._engine = planning.open_engine(cluster, settings, self.ip)
        address = str(control.sockets.own_address(self.ip, host)) if settings.min_workers else ""
        self._member = planning.member(cluster, settings, self._engine, host, address)
        return control

    def _wait_outside(self, found: Status) -> None:
        """Makes this process a candidate for the job that it has found running."""
        self.name, self.generation = self._member.name, None
        self.local_rank, self.local_size = planning.listed_place(self._cluster)
        self.engine.close()
        self._engine = None
        self.presence = self._control.stay_in_touch(self.id, self._member, found)
        logger.info("%s has found the job running, and will join it.", self.name)

    def _begin(self, first: Proposal) -> None:
        """Connects this process to the other members of the job's first generation."""
        cluster, settings = self._cluster, self.settings
        self._member = next(m for m in first.members if m.incarnation == self._member.incarnation)
        places = planning.local_places(first)
        if settings.min_workers > len(places):
            raise ConfigError(
                f"KPS_MIN_WORKERS is {settings.min_workers}, but the job has {len(places)} workers."
            )
        self.local_rank, self.local_size = places.get(self._member.name, (0, 1))
        if first.generation.former and cluster.me.address:  # The late ones need their GPUs.
            self.local_rank, self.local_size = planning.listed_place(cluster)
        self.has_gpus = any(member.gpu for member in first.members)
        if settings.min_workers:
            kept = dict.fromkeys(places) if first.generation.former else places
            self.presence = self._control.stay_in_touch(self.id, self._member, first)
            self.presence.journal.append(json.dumps([kept, self.has_gpus]).encode())
        plan = self._adopt(first)
        self.engine.wait_until(State.RUNNING)
        if self.presence:
            self.presence.await_contacts(settings.peer_timeout)
        else:
            self._control.stop_admitting()
        if plan.me == 0 and plan.tls_key:
            logger.info("Data between hosts is encrypted.")
        if plan.me == 0 and plan.rdma and not self.engine.failure():
            logger.info("Data between hosts goes through %s.", rdma.device(self.ip))
        elif plan.me == 0 and settings.rdma and not plan.rdma:
            logger.info("All tasks are on one host, so they share memory and need no RDMA.")
        with contextlib.suppress(*([PeerLostError] if self.presence else [])):  # It regroups later.
            self.check()
        self._failed_joins = None
        logger.debug("%s joined, and sums %.1f%%.", self.name, 100 * plan.peers[plan.me].share)

    def _adopt(self, formed: Proposal) -> Plan:
        self._plan = plan = planning.plan(formed, self._member, self._control.keys)
        files.make_room(len(plan.peers), threads=plan.threads)
        self.engine.join(plan, self.settings)
        self.count_steps_from(self._earlier.steps)
        assert self._monitor
        self._monitor.follow(self.engine, plan)
        self.name, self.rank, self.size = plan.peers[plan.me].name, plan.me, plan.workers
        self.first_size = self.first_size or self.size
        self.generation, self.failure_raised = formed.generation, False
        self.places = list(planning.local_places(formed).values())
        for follow in self.on_change:
            follow()
        return plan

    @property
    def listed_workers(self) -> int:
        """How many workers the launcher has named, whether or not they have come."""
        return self._cluster.slots * sum(task.type in WORKER_TYPES for task in self._cluster.tasks)

    def count_steps_from(self, steps: int) -> None:
        """Says how many the job had made before this generation."""
        self._earlier.steps = steps
        self.engine.set_earlier_steps(steps)

    def _picture_with_no_engine(self) -> Picture:
        number = self.generation.number if self.generation else 0
        if not (presence := self.presence):
            return Picture("ending" if self._failed_joins is None else "starting", "", number)
        if not number:
            return Picture("running", f"only {self.name} answered, which is still joining it")
        return Picture("regrouping", presence.watch(Membership.obstacle, 0), number)

    def regroup(self, cause: str, unless: Callable[[Membership], object] = lambda _: False) -> bool:
        """Moves on to the next generation, whose engine may have failed again by then.

        Returns:
            False if `unless` came true before there was one.
        """
        assert self.presence
        fresh = planning.open_engine(self._cluster, self.settings, self.ip)
        with contextlib.ExitStack() as closing:
            closing.callback(fresh.close)
            self._hands_over = leaving = self.termination.requested
            member = dataclasses.replace(
                self._member, leaving=leaving, port=fresh.port, local_name=fresh.local_name
            )
            last = self._engine
            tasks = range(len(self.task_names))
            doubted = [task for task in tasks if last and last.doubts(task)]
            with self.presence.membership() as membership:
                before = membership.formed
                membership.wait(member, doubted, self._has_joined)
            formed = regrouping.next_generation(
                self.presence, before, member, cause, self.settings, self.termination, unless
            )
            if not formed:
                return False
            self._earlier = self.counters()
            closing.pop_all()
            if last:
                closing.callback(last.close)
                fresh.inherit(last)
            self._engine = fresh
            self._adopt(formed)
        # Or glibc would keep the pages of each closed engine, scattered among its arenas.
        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)
        disturbed = False
        while not self.engine.reaches(State.RUNNING, 0.05):
            if not disturbed and (disturbed := self.presence.watch(Membership.is_disturbed, 0)):
                self.engine.abort(PeerLostError("A task was lost while the others regrouped."))
        self._has_joined = not self.engine.failure()
        if self._failed_joins is not None and not disturbed:
            failure = self.engine.failure()
            self._failed_joins = self._failed_joins + 1 if failure else None
            if failure and self._failed_joins == _MOST_FAILED_JOINS:
                raise ConfigError(f"{self.name} cannot join the running job: {failure[0]}")
        return True

    def check(self) -> None:
        """Raises the job's first error, if it has one."""
        failure = self._engine.failure() if self._engine and not self.forked else None
        if not failure:
            return
        error, culprit = failure
        self.failure_raised = True
        assert self._monitor
        self._monitor.conclude()
        if isinstance(error, TerminatedError):
            logger.info("%s", error)
            raise SystemExit(TERMINATED_STATUS) from None
        if not (self.presence and isinstance(error, PeerLostError)):
            peers = self._plan.peers if self._plan else ()
            name = peers[culprit].name if 0 <= culprit < len(peers) else ""
            launcher.blame(self.name, name, f"{type(error).__name__}: {error}")
        raise error from None

    @contextlib.contextmanager
    def explaining(self, *kinds: type[Exception]) -> Iterator[None]:
        """Turns errors of these kinds into the job's first error, if it has one."""
        try:
            yield
        except kinds:
            self.check()
            raise

    def fail(self, error: KpsError) -> KpsError:
        """Ends this generation on every task with `error`, which it returns for raising."""
        if self._engine and self._monitor:
            self.engine.abort(error)
            self.engine.wait_until(State.CLOSED)
            self._monitor.conclude()
            self.failure_raised = True
        return error

    def host_counts(self) -> tuple[int, int]:
        """Returns how many hosts have workers, and how many others have ps tasks."""
        assert self._plan
        hosts = [peer.host for peer in self._plan.peers if not peer.name.startswith("scheduler")]
        with_workers = set(hosts[: self.size])
        return len(with_workers), len(set(hosts) - with_workers)

    def counters(self) -> CStats:
        now = self._engine.stats() if self._engine and not self.forked else CStats()
        if not self.presence:
            return now
        return CStats(*(getattr(now, name) + getattr(self._earlier, name) for name in STATS))

    def after_fork(self) -> None:
        self.forked = True
        self.termination.release()
        if self._monitor:
            self._monitor = None
            self._control.disown()

    def serve(self) -> None:
        """Sums and holds tables, as a ps task does, until the workers have finished."""
        self.termination.defer()
        parts.take_chores(self)
        try:
            while not self._serve_generation():
                pass
            summed, held = self.counters().bytes_served, tables.rows_here()
            hint = "" if summed else " A ps task helps only on a host that has no worker."
            hint = hint if held is None else f" It held {held} rows of tables."
            logger.info("%s is done; it summed %d bytes.%s", self.name, summed, hint)
            self._control.set_last_word(has_succeeded=True)
        finally:
            self.termination.release()
            if self.presence:
                self.presence.leave(0)
            self._close()

    def _serve_generation(self) -> bool:
        """Returns whether it was the last."""
        while self._engine and not self._engine.reaches(State.CLOSED):
            if self.presence:
                self.presence.check()
            if self.termination.requested and self.presence:
                if tables.rows_here() is None:
                    self.fail(PeerLostError(f"{self._engine.who} has left on a SIGTERM."))
                elif not self._hands_over:
                    self.fail(PeerLostError(f"{self._engine.who} has been told to end (SIGTERM)."))
            elif self.termination.requested:  # The workers may need it until they have saved.
                self._engine.give_notice()
        try:
            self.check()
            if self._engine:
                return True
            cause = ""
        except PeerLostError as error:
            if self.termination.requested and (tables.rows_here() is None or not self.presence):
                raise SystemExit(TERMINATED_STATUS) from None
            if not self.presence:
                raise
            cause = str(error)
        try:
            self.regroup(cause)
        except regrouping.OrphanedError as error:
            logger.warning("%s\n  It waits for them to come back, or to start afresh.", error)
            self._close()
            self.termination.release()
            self._join()
            self.termination.defer()
        return False

    def leave(self, crash: BaseException | None = None) -> None:
        """Leaves the job. With `crash`, tells the other tasks that this one has failed."""
        if self.forked:
            return
        engine, presence = self._engine, self.presence
        finished = not crash and not (self.replay and self.replay.in_fit) and self.generation
        if self._monitor:
            self._control.set_last_word(has_succeeded=False)
        try:
            if not crash:
                self.settle()
            if presence:
                presence.leave(max(presence.point, 1) if finished else 0)
            if not engine:
                return
            if crash:
                summary = f"{type(crash).__name__}: {crash}".strip(": \n").splitlines()[0][:300]
                engine.abort(PeerLostError(f"{engine.who} failed with {summary}"))
            elif not finished:
                engine.abort(PeerLostError(f"{engine.who} has left the job."))
            if self._has_groups:
                engine.stay_for_groups()
            engine.leave()
            engine.wait_until(State.CLOSED)
            if self._monitor:
                self._monitor.conclude()
            self.settle()  # After a crash, steps that were under way have failed by now.
            if presence and finished and self._cluster.me == self._cluster.tasks[0]:
                # Schedulers take this task's end for the job's, though it may not be rank 0.
                presence.watch(lambda m: not m.has_elders(), self.settings.stall_timeout)
            if not self.failure_raised:
                with contextlib.suppress(*([PeerLostError] if presence else [])):
                    self.check()
            failure = engine.failure()
            is_borne = not failure or (presence and isinstance(failure[0], PeerLostError))
            self._control.set_last_word(has_succeeded=bool(finished and is_borne))
        finally:
            self._close()

    def _close(self) -> None:
        engine, self._engine, self.presence, self._monitor = self._engine, None, None, None
        if engine:
            engine.close()
        self._resources.close()
