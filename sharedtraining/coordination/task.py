"""The shell of a worker's task: connects to the coordinator, runs the work, and reports what goes wrong."""

import contextlib
import errno
import socket
import sys
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sharedtraining.coordination.messages import (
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
from sharedtraining.coordination.watchdog import watched
from sharedtraining.errors import DataError, TrainingError
from sharedtraining.transport.client import DisconnectedError, UnreachableError
from sharedtraining.transport.codec import decode, encode
from sharedtraining.transport.fanout import RouteEndpoint
from sharedtraining.transport.route import Route

Kind = TypeVar("Kind", bound=Message)
Result = TypeVar("Result")

_HOST_TROUBLES = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.EROFS}


@dataclass(frozen=True)
class Launch:
    """One start of all workers' tasks. A worker of an earlier launch is turned away. Each task sets its `attempt`."""

    endpoint: RouteEndpoint
    number: int
    workers: int
    attempt: Attempt = field(default_factory=Attempt)


@dataclass(frozen=True)
class Unreachable:
    """The result of a task that could not connect to the coordinator."""

    cause: str


class Stopped(Exception):
    """Raised from any wait of a Connection, when the coordinator has said Stop."""


class Connection:
    """A worker's connection to the coordinator. Its waits raise DisconnectedError once that is gone.

    `interrupt` sees each message as it arrives, even within a round, and returns whether it has dealt with it.
    """

    def __init__(self, launch: Launch, index: int):
        self.launch, self.index = launch, index
        self.interrupt: Callable[[Message], bool] = lambda _: False
        self._inbox: deque[Message] = deque()
        self.route = Route(launch.endpoint, lambda parts: self._take(read(parts)))

    def send(self, message: Message) -> None:
        self.route.send(encode(message))

    def receive(self) -> Any:
        """The next message that was sent to this worker alone."""
        while not self._inbox:
            self.route.wait()
        if isinstance(message := self._inbox.popleft(), Stop):
            raise Stopped
        return message

    def contribute(
        self,
        head: Message,
        shares: Sequence[Any],
        kind: Any,
        merge: Merge,
        in_turn: bool = False,
        gathers: bool = True,
        grace: float | None = None,
    ) -> None:
        """Send this round's head, and a share of this `kind` for each of `route.slices`; see `Route.contribute`."""
        self.route.contribute(encode(head), list(map(encode, shares)), on_parts(merge, kind), in_turn, gathers, grace)

    def answer(self, head: type[Kind], kind: Any) -> tuple[Kind, list[Any]]:
        """Wait for the end of the round: the coordinator's head, and the slices."""
        parts, slices = self.route.answer()
        return decode(parts, head), [decode(own, kind) for own in slices]

    def _take(self, message: Message) -> None:
        if isinstance(message, Stop) and message.at_once:
            raise Stopped
        if not self.interrupt(message):
            self._inbox.append(message)


def run_task(launch: Launch, index: int, work: Callable[[Connection], Result]) -> Result | Unreachable | None:
    """Run `work` as worker `index`, and again on a new connection if the coordinator has dropped it.

    An error in the user's code or data goes to the coordinator and is not raised, as another attempt would only repeat
    it. A transient one is raised too, so that Spark tries again in a new process.
    """
    try:
        connection = Connection(launch, index)
    except UnreachableError as error:
        return Unreachable(str(error))
    while True:
        with connection.route, contextlib.suppress(DisconnectedError):
            with contextlib.suppress(Stopped):
                return _reporting_errors(work, connection)
            return None
        connection = Connection(launch, index)


def hold_slot(launch: Launch) -> None:
    """The whole task of a spare. It returns when the coordinator says so, or is gone."""
    with contextlib.suppress(ConnectionError, Stopped), (connection := Connection(launch, -1)).route:
        connection.send(Spare(launch.number))
        connection.receive()


def _reporting_errors(work: Callable[[Connection], Result], connection: Connection) -> Result:
    launch, index, host = connection.launch, connection.index, socket.gethostname()

    def report_stuck(seconds: float, stack: str) -> None:
        with contextlib.suppress(ConnectionError), (own := Connection(launch, index)).route:
            own.send(Stuck(index, host, seconds, stack))

    connection.send(Hello(launch.number, index, host, launch.attempt))
    connection.receive()  # Admitted.
    try:
        with watched(sys._getframe(), 2 * launch.endpoint.endpoint.config.heartbeat_timeout, report_stuck):
            return work(connection)
    except (Stopped, DisconnectedError):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, TrainingError) else f"{type(error).__name__}: {error}"
        connection.send(Failed(cause, traceback.format_exc(), isinstance(error, DataError), _is_transient(error)))
        if _is_transient(error):
            raise
        while True:  # The coordinator may still ask for this worker's weights, and then says Stop.
            connection.receive()


def _is_transient(error: BaseException | None) -> bool:
    """Whether the host, its GPU or another process is to blame, and not the code or the data."""
    if error is None:
        return False
    # Arrow reports the trouble of a remote store as a plain OSError without a number.
    is_of_host = type(error) is OSError and error.errno in (None, *_HOST_TROUBLES)
    is_of_gpu = isinstance(error, RuntimeError) and str(error).startswith("CUDA error")
    is_of_peer = isinstance(error, ConnectionError | TimeoutError | EOFError)
    return is_of_host or is_of_gpu or is_of_peer or _is_transient(error.__cause__)
