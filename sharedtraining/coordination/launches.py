"""The launch loop: starts a task for each worker, and starts them all again until the work is done."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from sharedtraining.coordination.group import LaunchEnded, Member, Supervision, WorkerGroup, error_of
from sharedtraining.coordination.messages import Message
from sharedtraining.coordination.resizing import Resizer
from sharedtraining.coordination.task import Launch, Unreachable
from sharedtraining.errors import JobCancelled, TrainingError
from sharedtraining.transport.fanout import Fanout
from sharedtraining.transport.server import Server

log = logging.getLogger("sharedtraining")

Job = Future[list[Any]]
Start = Callable[[Launch], contextlib.AbstractContextManager[Job]]
"""Starts a launch's tasks, and gives the future of their results. Leaving the context ends those that still run."""

_DEATHS_IN_PLACE = 4
_RESULT_SECONDS = 5.0


class Leader(Supervision, Protocol):
    """The driver's side of some work. It outlives any launch."""

    def topology(self, workers: int) -> str:
        """The one that suits this many workers, unless the user names one."""

    def welcome(self) -> Message:
        """What each worker of the coming launch is sent first."""

    def lead(self, group: WorkerGroup) -> None:
        """Work to the end, or raise LaunchEnded after keeping what the next launch needs."""

    def progress(self, worker: int) -> int:
        """Any number that grows while that worker's work advances."""

    def relaunching(self, workers: int, reason: str, is_resized: bool) -> None:
        """Another launch follows, of this many workers: after a fault, unless it `is_resized` to the free slots."""


def run_launches(
    leader: Leader, server: Server, workers: int, start: Start, resizer: Resizer | None = None
) -> list[Any]:
    """Returns the results of the last launch's tasks; none if those did not all end in time."""
    supervisor, number = _Supervisor(leader), 0
    while True:
        number, supervisor.has_lost_any, started = number + 1, False, time.monotonic()
        with (
            contextlib.closing(Fanout(server, server.endpoint.config.topology or leader.topology(workers))) as fanout,
            start(launch := Launch(fanout.endpoint, number, workers)) as job,
        ):
            group = supervisor.group = WorkerGroup(fanout, job, number, workers, leader.welcome(), supervisor)
            try:
                with resizer.watching(group, launch, started) if resizer else contextlib.nullcontext():
                    leader.lead(group)
                return _results(group)
            except LaunchEnded as ending:
                workers, reason = supervisor.next_launch(str(ending))
                if is_resized := bool(resizer and resizer.next_size):
                    workers, reason = resizer.next_size, resizer.reason  # type: ignore[union-attr]
            finally:
                group.dismiss(at_once=True)
        leader.relaunching(workers, reason, is_resized)


def as_job(tasks: Sequence[Future[Any]]) -> contextlib.AbstractContextManager[Job]:
    """For a `Start` whose tasks run in a pool of threads or processes."""

    def results() -> list[Any]:
        try:
            return [task.result() for task in tasks]
        except Exception as error:
            raise TrainingError(f"a worker process failed: {error}") from error

    waiter = ThreadPoolExecutor(1)
    job = waiter.submit(results)
    waiter.shutdown(wait=False)
    return contextlib.nullcontext(job)


class _Supervisor:
    """Stands between the group and the leader, to tell a fault that passes from one that would recur for ever."""

    group: WorkerGroup

    def __init__(self, leader: Leader):
        self._leader, self.where, self.has_lost_any = leader, leader.where, False
        self._deaths: dict[int, tuple[int, int]] = {}

    def worker_lost(self, member: Member) -> None:
        self.has_lost_any, progress = True, self._leader.progress(member.worker)
        last_progress, deaths = self._deaths.get(member.worker, (progress, 0))
        deaths = deaths + 1 if progress == last_progress else 1
        self._deaths[member.worker] = progress, deaths
        if deaths == _DEATHS_IN_PLACE:
            place = f"at the same place in its data (last on {member.host}, {self.where()})"
            if member.failure is not None:
                raise error_of(member.failure, f"(worker {member.worker} failed {deaths} times {place})")
            advice = "Look for a crash in native code, or a kill for memory, in the executor's log"
            with contextlib.suppress(TimeoutError):
                advice = str(self.group.job.exception(timeout=1) or advice)
            raise TrainingError(f"worker {member.worker} died {deaths} times {place}. {advice}")
        self._leader.worker_lost(member)

    def next_launch(self, reason: str) -> tuple[int, str]:
        """Its number of workers, and why it is needed. Raises if it would fail as the last one did."""
        group = self.group
        if group.job.done() and isinstance(error := group.job.exception(), JobCancelled):
            raise error
        if group.job.done() and not self.has_lost_any:
            results = group.job.result()  # Raises the job's own error.
            if results and all(isinstance(result, Unreachable) for result in results):
                raise TrainingError(
                    f"the workers cannot reach the coordinator in the driver: {results[0].cause}. In TransportConfig, "
                    "set controller_address or network_mask to an address that executors reach, and an open port"
                )
        if reason or group.job.done():
            return group.size, reason or "the job ended early"
        if group.is_short_for_good:
            return group.size, "Spark would not have tried a lost worker again"
        return group.present or group.size, f"only {group.present} of {group.size} workers are running"


def _results(group: WorkerGroup) -> list[Any]:
    """Stop the workers and wait briefly for their results. A missing or frozen one does not delay the end."""
    deadline = time.monotonic() + (_RESULT_SECONDS if group.present == group.size else 0)
    group.dismiss(at_once=False)
    while not group.job.done() and time.monotonic() < deadline:
        group.poll(0.005)
    results = group.job.result() if group.job.done() and group.job.exception() is None else []
    return [result for result in results if result is not None and not isinstance(result, Unreachable)]
