"""The coordinator's view of the workers of one launch: who is present, who is ready, and who has been lost."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from sharedtraining.coordination.messages import (
    Admitted,
    Attempt,
    Failed,
    Hello,
    Merge,
    Message,
    Spare,
    Stop,
    Stuck,
    on_parts,
    read,
)
from sharedtraining.errors import DataError, TrainingError, WorkerTraceback
from sharedtraining.transport.codec import decode, encode
from sharedtraining.transport.fanout import Fanout
from sharedtraining.transport.server import Peer

log = logging.getLogger("sharedtraining")

Kind = TypeVar("Kind", bound=Message)

_POLL_SECONDS = 0.05


class LaunchEnded(Exception):
    """This launch cannot finish the work, but another may."""


@dataclass
class Member:
    """One attempt at one partition's task.

    Attributes:
        ready: Its answer to the welcome, which says that it has loaded its data.
        failure: What it reported before it gave up on this attempt.
        is_last_attempt: Whether Spark takes its partition for done, and so will not try it again.
    """

    peer: Peer
    worker: int
    host: str
    attempt: Attempt
    ready: Any = None
    failure: Failed | None = None
    is_last_attempt: bool = False
    inbox: deque[Message] = field(default_factory=deque)


class Supervision(Protocol):
    def where(self) -> str:
        """How far the work has come, for errors."""

    def worker_lost(self, member: Member) -> None:
        """Called within any wait of the group. It may raise, to end the launch or the fit."""


class WorkerGroup:
    """The first connection for a partition holds it, and is sent the `welcome`. A later one, such as a speculative
    copy, hears nothing until the holder is lost. A lost connection is never heard again, even if its process wakes up.

    Attributes:
        active: By worker, the members that take part in rounds.
        job: Ends when every task has returned, or when whatever runs them gives up.
        is_short_for_good: Whether a worker was lost that Spark will not try again.
        spares: The tasks that hold a slot for a larger launch, each with the time when it came.
        should_end: Told whether the workers are idle, may end the launch for a reason of its own.
        interrupt: Sees each message of a ready member as it arrives, and returns whether it has dealt with it.
    """

    def __init__(
        self, fanout: Fanout, job: Future[Any], launch: int, size: int, welcome: Message, supervision: Supervision
    ):
        self.fanout, self.job, self.size = fanout, job, size
        self.active: dict[int, Member] = {}
        self.spares: dict[Peer, float] = {}
        self.should_end: Callable[[bool], bool] = lambda _: False
        self._takes_spares = True
        self.interrupt: Callable[[Member, Message], bool] = lambda *_: False
        self._launch, self._welcome, self._supervision = launch, welcome, supervision
        self._attempts: list[list[Member]] = [[] for _ in range(size)]
        self._members: dict[Peer, Member] = {}
        self.vacant_since = math.inf  # Until a first worker shows, Spark is still preparing the data.
        self._dismissed, self._deadline, self.is_short_for_good = False, math.inf, False

    @property
    def present(self) -> int:
        """The partitions that have a running task."""
        return sum(map(bool, self._attempts))

    @property
    def has_ended(self) -> bool:
        """Whether the job is over, or a partition has been without a task for too long."""
        overdue = time.monotonic() - self.vacant_since > self.fanout.config.slot_timeout
        is_short = self.is_short_for_good or (overdue and self.present < self.size)
        return self.job.done() or is_short or self.should_end(False)

    def newcomers(self) -> list[Member]:
        """The members that are ready and not yet active."""
        holders = (attempts[0] for attempts in self._attempts if attempts) if len(self.active) < self.size else ()
        return [member for member in holders if member.ready is not None and member.worker not in self.active]

    def activate(self, members: Iterable[Member]) -> None:
        joining = {member.worker: member for member in members if member.peer in self._members}
        self.active = dict(sorted((self.active | joining).items()))

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Serve the workers until the condition holds, or raise LaunchEnded."""
        while not condition():
            if not self.poll() and (self.has_ended or self.should_end(True)):
                raise LaunchEnded

    def send(self, members: Iterable[Member], message: Message) -> None:
        self.fanout.send([member.peer for member in members], encode(message))

    def receive(self, member: Member, kind: type[Kind]) -> Kind | None:
        """The member's next message of this kind. Waits as long as the member lives; None once it is lost."""
        while member.inbox or (member.peer in self._members and time.monotonic() < self._deadline):
            if not member.inbox:
                self.poll()
            elif isinstance(message := member.inbox.popleft(), kind):  # After an error, another kind may come first.
                return message
        return None

    def begin_rounds(self) -> None:
        """Make the active members the workers of the coming rounds. They must all be between rounds."""
        self.fanout.arrange([member.peer for member in self.active.values()])

    def collect(
        self, head: type[Kind], share: Any, merge: Merge, in_turn: bool = False, grace: float | None = None
    ) -> tuple[list[Kind], list[Kind], Iterator[Any]]:
        """This round's heads in order of rank, the late ones that have joined it, and its merged slices.

        `merge` serves the slices that no worker merges.
        """
        heads, late, slices = self.fanout.collect(self.poll, on_parts(merge, share), in_turn, grace)
        decoded = (decode(parts, share) for parts in slices)
        return [decode(parts, head) for parts in heads], [decode(parts, head) for parts in late], decoded

    def present_in_round(self) -> list[int]:
        """The active workers that the round has waited for."""
        absent = self.fanout.absent
        return [worker for worker, member in self.active.items() if member.peer not in absent]

    def publish(self, head: Message, instead: Sequence[Any] | None = None, trailing: Iterable[int] = ()) -> None:
        """End the round; see `Fanout.publish`."""
        peers = [self.active[worker].peer for worker in trailing if worker in self.active]
        self.fanout.publish(encode(head), None if instead is None else list(map(encode, instead)), peers)

    def give_up(self, seconds: float) -> None:
        """The fit has failed. Wait for messages only this much longer, and take no note of further failures."""
        self._dismissed, self._deadline = True, time.monotonic() + seconds

    def dismiss(self, at_once: bool) -> None:
        """Stop the workers, and from now on whoever arrives for a partition that has none.

        Unless `at_once`, the tasks' results still matter. Speculative copies are then left waiting, since Spark would
        take the empty result of one that finished first.
        """
        self._dismissed = True
        self.send([member for own in self._attempts for member in (own if at_once else own[:1])], Stop(at_once))

    def dismiss_spares(self) -> None:
        """And from now on each one that comes."""
        self.fanout.send(self.spares, encode(Stop(at_once=True)))
        self.spares, self._takes_spares = {}, False

    def poll(self, timeout: float = _POLL_SECONDS) -> bool:
        """Handle one event, if one comes in time. Raises the error of a worker that has failed."""
        if (event := self.fanout.receive(timeout)) is None:
            return False
        peer, parts = event
        member = self._members.get(peer)
        if parts is None and member is not None:
            self._lose(member)
        elif parts is None:
            self.spares.pop(peer, None)
        elif parts:
            self._handle(peer, member, read(parts))
        return True

    def _handle(self, peer: Peer, member: Member | None, message: Message) -> None:
        if isinstance(message, Hello):
            self._greet(Member(peer, message.worker, message.host, message.attempt), message.launch)
        elif isinstance(message, Spare) and message.launch == self._launch and self._takes_spares:
            self.spares[peer] = time.monotonic()
        elif isinstance(message, Spare):
            self.fanout.send([peer], encode(Stop(at_once=True)))
        elif isinstance(message, Stuck):
            words = "Worker %d on %s has been in one call for %.0f s (%s):\n%s"
            log.warning(words, message.worker, message.host, message.seconds, self._supervision.where(), message.stack)
        elif member is None:
            return
        elif isinstance(message, Failed):
            member.failure = message
            if not (message.is_transient or self._dismissed):
                raise error_of(message, f"(worker {member.worker} on {member.host}, {self._supervision.where()})")
        elif member.ready is None:
            member.ready = message
        elif not self.interrupt(member, message):
            member.inbox.append(message)

    def _greet(self, member: Member, launch: int) -> None:
        if launch != self._launch or (self._dismissed and not any(self._attempts[member.worker : member.worker + 1])):
            self.send([member], Stop(at_once=True))
            return
        if member.worker >= self.size:
            raise DataError(
                "the data has more partitions than when it was counted; cache it, or let it be repartitioned"
            )
        self._members[member.peer] = member
        self._attempts[member.worker].append(member)
        if len(self._attempts[member.worker]) == 1:
            self.vacant_since = time.monotonic()
            self._admit([member])
        self._free_slots()

    def _admit(self, members: list[Member]) -> None:
        self.send(members, Admitted())
        self.send(members, self._welcome)

    def _free_slots(self) -> None:
        """Send away the copies that may hold the slot of a missing worker.

        When an executor dies with its shuffle files, Spark submits the stage again with a task for every partition,
        also those whose first task still runs. Such a copy returns at once, and leaves the first one running. A
        speculative copy, whose number is never 0, must stay: its return would have the first one killed.
        """
        for attempts in self._attempts if self.present < self.size else ():
            for copy in [m for m in attempts[1:] if m.attempt.number == 0 and m.attempt.id > attempts[0].attempt.id]:
                self.send([copy], Stop(at_once=True))
                attempts[0].is_last_attempt = True
                attempts.remove(copy)
                del self._members[copy.peer]

    def _lose(self, member: Member) -> None:
        attempts = self._attempts[member.worker]
        was_holder, was_complete = attempts[0] is member, self.present == self.size
        del self._members[member.peer]
        attempts.remove(member)
        if was_holder and not self._dismissed:
            self.active.pop(member.worker, None)
            if was_complete:
                self.vacant_since = time.monotonic()
            self.is_short_for_good |= member.is_last_attempt
            self._admit(attempts[:1])
            self._free_slots()
            self._supervision.worker_lost(member)


def error_of(failure: Failed, context: str) -> TrainingError:
    """A worker's error for the driver, with the worker's traceback as its cause."""
    error = (DataError if failure.is_data_error else TrainingError)(f"{failure.cause} {context}")
    error.__cause__ = WorkerTraceback(f"\n{failure.trace}")
    return error
