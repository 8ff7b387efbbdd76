"""A worker's side of a round: contribute, and wait for the answer. `fanout` describes heads, shares and slices."""

import contextlib
import ipaddress
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import zmq

from sharedtraining.transport.addresses import route_to
from sharedtraining.transport.attendance import Grace
from sharedtraining.transport.client import Client
from sharedtraining.transport.envelope import HEAD, Envelope, Tag, bundle, unbundle, unwrap
from sharedtraining.transport.fanout import Merge, RouteEndpoint
from sharedtraining.transport.framing import Parts
from sharedtraining.transport.mesh import Mesh, Owner
from sharedtraining.transport.multicast import Receiver
from sharedtraining.transport.server import Peer

_READABLE, _POLL_SECONDS = int(zmq.POLLIN), 0.1


@dataclass
class _Round:
    """What this worker has sent in a round, and what it has been sent.

    Attributes:
        arrived: By rank, the shares of the slice that it owns, and `senders` the connections over which they came.
        merged: The slices from their owners. `down` is the coordinator's answer, whose slices count before those.
        absent: The ranks that it does not wait for. `late` are shares from earlier rounds, for the slice that it owns.
        has_overdue_work: Whether this worker's own late work joins it.
    """

    head: Parts = field(default_factory=list)
    shares: Sequence[Parts] = ()
    is_sent: bool = False
    gathers: bool = True
    arrived: dict[int, Parts] = field(default_factory=dict)
    senders: list[Peer] = field(default_factory=list)
    merged: dict[int, Parts] = field(default_factory=dict)
    down: dict[int, Parts] = field(default_factory=dict)
    absent: set[int] = field(default_factory=set)
    late: list[Parts] = field(default_factory=list)
    is_closed: bool = False
    has_overdue_work: bool = False

    def lacking(self) -> list[int]:
        return [index for index in range(len(self.shares)) if index not in self.merged and index not in self.down]


class Route:
    """Raises UnreachableError when made, and DisconnectedError from any wait once the coordinator is gone.

    `on_direct` is given each direct message as it arrives, even within a round. It may raise.

    Attributes:
        is_behind: Whether rounds go on without this worker. It then only takes their answers, and contributes nothing.
    """

    def __init__(self, endpoint: RouteEndpoint, on_direct: Callable[[Parts], None]):
        self._key, self._on_direct = endpoint.multicast_key, on_direct
        self._coordinator = Client(endpoint.endpoint)
        self._mesh: Mesh | None = None
        self._group: Receiver | None = None
        self._owners: list[Owner] = []
        self._rounds: defaultdict[int, _Round] = defaultdict(_Round)  # Another worker may be a round ahead.
        self._stand_in: Envelope | None = None
        self.is_behind = False
        self._arrangement = self._rank = self._workers = self._round = self._turn = 0
        ip = route_to(endpoint.endpoint.host)
        with contextlib.suppress(OSError):  # The coordinator then serves the workers directly.
            if endpoint.topology == "mesh":
                self._mesh = Mesh(endpoint.endpoint, ip)
            elif endpoint.topology == "multicast":
                self._group = Receiver(endpoint.endpoint.config, ip)
                self._group.inbox(self._key)
        port, listens = self._mesh.server.endpoint.port if self._mesh else 0, self._group and self._group.has_joined
        self._tell(Envelope(Tag.INTRO, numbers=[int(ipaddress.IPv4Address(ip)), port, bool(listens)]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for end in (self._coordinator, self._mesh, self._group):
            if end is not None:
                end.close()

    @property
    def slices(self) -> int:
        """Their number in the coming round."""
        return len(self._owners) or 1

    def send(self, message: Parts) -> None:
        self._coordinator.send(Envelope(Tag.DIRECT).around(message))

    def contribute(
        self, head: Parts, shares: Sequence[Parts], merge: Merge, in_turn: bool, gathers: bool, grace: float | None
    ) -> None:
        """Send this round's head and shares on their way. An owner also waits for its slice's shares, and merges them.

        Unless the workers `gather` the merged slices, those go only to the coordinator, which answers with others.
        """
        now, rank, mesh = self._rounds[self._round], self._rank, self._mesh
        now.head, now.shares, now.gathers = head, shares, gathers
        while grace is not None and (ready := _poll(self._coordinator.sockets, 0)):  # It may have closed the round.
            if message := self._coordinator.read(ready):
                self._from_coordinator(message)
        if mesh and self._owners and not self._stand_in and rank not in now.absent:
            # Each worker starts with the owner after it, so that they do not all send to the same one at once.
            for index in sorted(set(range(self.slices)) - {rank} - now.absent, key=lambda i: (i - rank) % self.slices):
                mesh.send(self._owners[index], Envelope(Tag.SHARE, self._round, [rank]).around(shares[index]))
            if rank < self.slices:
                now.arrived[rank] = shares[rank]
                self._await_shares(mesh, now, grace)
            if not self._stand_in and rank not in now.absent:
                present = (now.arrived.pop(own) for own in range(self._workers) if own not in now.absent)
                own = {rank: merge(rank, itertools.chain(now.late, present))} if rank < self.slices else {}
                self._send_merged(mesh, own)
                self._pass_on(own if gathers else {})
                return
        while in_turn and not self._owners and self._turn < self._round:
            self.wait()
        self._send_overdue() if rank in now.absent else self._send_shares()

    def answer(self) -> tuple[Parts, list[Parts]]:
        """Wait for this round's answer: the coordinator's head, and the slices."""
        now = self._rounds[self._round]
        while (lacking := now.lacking()) or not now.down:
            if self._mesh and lacking and lacking[0] < len(self._owners):
                self.wait(self._mesh.socket_to(self._owners[lacking[0]]))
            else:
                self.wait(self._coordinator.sockets[1:] if self._mesh and not lacking else ())
        del self._rounds[self._round]
        self._round, slices = self._round + 1, now.merged | now.down
        self.is_behind = self.is_behind and not self._rounds[self._round].has_overdue_work
        return slices.pop(HEAD), [slices[index] for index in range(len(slices))]

    def wait(self, expected: Sequence[zmq.Socket] = (), seconds: float = _POLL_SECONDS) -> None:
        """Deal with whatever comes next. A poll costs time for each socket, so it tries the `expected` ones first."""
        if self._mesh is None and self._group is None:
            self._from_coordinator(self._coordinator.receive())
            return
        ready = _poll([self._coordinator.sockets[0], *expected], seconds) if expected else {}
        if not ready:
            others = self._mesh.sockets if self._mesh else [self._group.socket.fileno()] if self._group else []
            ready = _poll([*self._coordinator.sockets, *others], 0 if expected else seconds)
        if self._group is not None:
            self._group.drain()
        if self._mesh is not None:
            if not ready:
                self._mesh.give_up_late_connections()
            self._from_workers(self._mesh, ready)
        if message := self._coordinator.read(ready):
            self._from_coordinator(message)

    def _await_shares(self, mesh: Mesh, now: _Round, seconds: float | None) -> None:
        """Until all present workers' have come. Once it has reported some as missing, it also needs the ruling."""
        grace, has_reported = Grace(seconds, self._workers - len(now.absent)), False
        while not self._stand_in and self._rank not in now.absent:
            missing = [rank for rank in range(self._workers) if rank not in now.arrived and rank not in now.absent]
            if not missing and (now.is_closed or not has_reported):
                return
            left = _POLL_SECONDS if has_reported or now.is_closed else grace.seconds_left(len(missing))
            before = len(now.arrived)
            self.wait(mesh.server.sockets, min(left, _POLL_SECONDS))
            if not left and len(now.arrived) == before:
                self._tell(Envelope(Tag.MISSES, self._round, missing))
                has_reported = True

    def _from_workers(self, mesh: Mesh, ready: dict) -> None:
        for sender, message in mesh.read(ready):
            envelope, parts = unwrap(message)
            if envelope.round >= self._round and sender is not None:
                self._rounds[envelope.round].arrived[envelope.numbers[0]] = parts
                self._rounds[envelope.round].senders.append(sender)
            elif envelope.round == self._round:
                self._rounds[envelope.round].merged |= unbundle(envelope, parts)
        while mesh.broken:
            owner, never_connected = mesh.broken.popitem()
            if owner in self._owners:
                self._tell(Envelope(Tag.BROKEN, numbers=[self._arrangement, *owner, never_connected]))

    def _from_coordinator(self, message: Parts) -> None:
        envelope, parts = unwrap(message)
        match envelope.tag:
            case Tag.DIRECT:
                self._on_direct(parts)
            case Tag.DOWN if envelope.round >= self._round:
                now = self._rounds[envelope.round]
                now.down = unbundle(envelope, parts)
                if not now.gathers and not self._stand_in and self._rank in now.down:
                    self._pass_on({self._rank: now.down[self._rank]})
            case Tag.SLICES if envelope.round == self._round:
                self._rounds[self._round].merged |= unbundle(envelope, parts)
            case Tag.CLOSE:
                now = self._rounds[envelope.round]
                now.absent, now.is_closed = now.absent | set(envelope.numbers), True
                if now.is_sent and self._rank in now.absent:
                    self._send_overdue()
                elif now.is_sent and envelope.numbers and self._mesh and self._owners:  # It owns no slice.
                    self._send_merged(self._mesh, {})
            case Tag.NEXT:
                now = self._rounds[envelope.round]
                now.has_overdue_work, now.absent = bool(envelope.numbers[0]), set(envelope.numbers[1:])
            case Tag.SHARE:
                self._rounds[envelope.round].late.append(parts)
            case Tag.TURN:
                self._turn = envelope.round
            case Tag.PLACE:
                self._arrangement, self._rank, self._workers, *numbers = envelope.numbers
                self._owners, self._stand_in = list(zip(numbers[::2], numbers[1::2], strict=True)), None
                if not self._rounds[self._round].down:  # Otherwise the last round's slices are still on their way.
                    self._round = envelope.round
            case Tag.STAND_IN:
                self._stand_in, now = envelope, self._rounds[self._round]
                if now.down and now.lacking():
                    self._tell(Envelope(Tag.LACKS, self._round, now.lacking()))
                elif now.is_sent and not now.down and envelope.round == self._round:
                    self._send_shares()
            case Tag.CAST | Tag.REPAIR if self._group is not None:
                outcome = self._group.complete(self._key, envelope, parts)
                self._tell(outcome) if isinstance(outcome, Envelope) else self._from_coordinator(outcome)

    def _pass_on(self, slices: dict[int, Parts]) -> None:
        """As an owner, keep the merged slice and send it to the other workers."""
        if slices and self._mesh is not None:
            now = self._rounds[self._round]
            now.merged |= slices
            self._mesh.server.send(now.senders, bundle(Tag.SLICES, self._round, slices))

    def _send_merged(self, mesh: Mesh, own: dict[int, Parts]) -> None:
        now = self._rounds[self._round]
        pieces = {HEAD: now.head} | own | {index: now.shares[index] for index in now.absent if index < self.slices}
        self._coordinator.send(bundle(Tag.MERGED, self._round, pieces, mesh.take_traffic()))
        now.is_sent = True

    def _send_overdue(self) -> None:
        now = self._rounds[self._round]
        self._coordinator.send(bundle(Tag.OVERDUE, self._round, {HEAD: now.head} | dict(enumerate(now.shares))))
        now.is_sent, self.is_behind = False, True

    def _send_shares(self) -> None:
        now, wanted = self._rounds[self._round], self._stand_in
        now.is_sent = True
        indices = wanted.numbers if wanted and wanted.round == self._round else range(len(now.shares))
        self._coordinator.send(bundle(Tag.SHARES, self._round, {HEAD: now.head} | {i: now.shares[i] for i in indices}))

    def _tell(self, envelope: Envelope) -> None:
        self._coordinator.send(envelope.around())


def _poll(sockets: Sequence, seconds: float) -> dict:
    return dict(zmq.zmq_poll([(socket, _READABLE) for socket in sockets], math.ceil(1000 * seconds)))
