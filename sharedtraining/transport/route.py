"""A worker's side of a round: contribute, and wait for the answer. `fanout` describes heads, shares and slices."""

import contextlib
import ipaddress
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import zmq

from sharedtraining.transport.addresses import route_to
from sharedtraining.transport.client import Client
from sharedtraining.transport.envelope import HEAD, Envelope, Tag, bundle, unbundle, unwrap
from sharedtraining.transport.fanout import Merge, RouteEndpoint
from sharedtraining.transport.framing import Parts
from sharedtraining.transport.mesh import Mesh, Owner
from sharedtraining.transport.multicast import Receiver
from sharedtraining.transport.server import Peer

_READABLE, _POLL_MILLISECONDS = int(zmq.POLLIN), 100


@dataclass
class _Round:
    """What this worker has sent in a round, and what it has been sent.

    Attributes:
        arrived: By rank, the shares of the slice that it owns, and `senders` the connections over which they came.
        merged: The slices from their owners. `down` is the coordinator's answer, whose slices count before those.
    """

    head: Parts = field(default_factory=list)
    shares: Sequence[Parts] = ()
    is_sent: bool = False
    gathers: bool = True
    arrived: dict[int, Parts] = field(default_factory=dict)
    senders: list[Peer] = field(default_factory=list)
    merged: dict[int, Parts] = field(default_factory=dict)
    down: dict[int, Parts] = field(default_factory=dict)

    def lacking(self) -> list[int]:
        return [index for index in range(len(self.shares)) if index not in self.merged and index not in self.down]


class Route:
    """Raises UnreachableError when made, and DisconnectedError from any wait once the coordinator is gone.

    `on_direct` is given each direct message as it arrives, even within a round. It may raise.
    """

    def __init__(self, endpoint: RouteEndpoint, on_direct: Callable[[Parts], None]):
        self._key, self._on_direct = endpoint.multicast_key, on_direct
        self._coordinator = Client(endpoint.endpoint)
        self._mesh: Mesh | None = None
        self._group: Receiver | None = None
        self._owners: list[Owner] = []
        self._rounds: defaultdict[int, _Round] = defaultdict(_Round)  # Another worker may be a round ahead.
        self._stand_in: Envelope | None = None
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

    def contribute(self, head: Parts, shares: Sequence[Parts], merge: Merge, in_turn: bool, gathers: bool) -> None:
        """Send this round's head and shares on their way. An owner also waits for its slice's shares, and merges them.

        Unless the workers `gather` the merged slices, those go only to the coordinator, which answers with others.
        """
        now, rank, mesh = self._rounds[self._round], self._rank, self._mesh
        now.head, now.shares, now.gathers = head, shares, gathers
        if mesh and self._owners and not self._stand_in:
            # Each worker starts with the owner after it, so that they do not all send to the same one at once.
            for index in sorted(set(range(self.slices)) - {rank}, key=lambda own: (own - rank) % self.slices):
                mesh.send(self._owners[index], Envelope(Tag.SHARE, self._round, [rank]).around(shares[index]))
            while rank < self.slices and len(now.arrived) < self._workers - 1 and not self._stand_in:
                self.wait(mesh.server.sockets)
            if not self._stand_in:
                own = {}
                if rank < self.slices:
                    now.arrived[rank] = shares[rank]
                    own[rank] = merge(rank, map(now.arrived.pop, range(self._workers)))
                self._coordinator.send(bundle(Tag.MERGED, self._round, {HEAD: head} | own, mesh.take_traffic()))
                now.is_sent = True
                self._pass_on(own if gathers else {})
                return
        while in_turn and not self._owners and self._turn < self._round:
            self.wait()
        self._send_shares()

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
        return slices[HEAD], [slices[index] for index in range(len(now.shares))]

    def wait(self, expected: Sequence[zmq.Socket] = ()) -> None:
        """Deal with whatever comes next. A poll costs time for each socket, so it tries the `expected` ones first."""
        if self._mesh is None and self._group is None:
            self._from_coordinator(self._coordinator.receive())
            return
        ready = _poll([self._coordinator.sockets[0], *expected]) if expected else {}
        others = self._mesh.sockets if self._mesh else [self._group.socket.fileno()] if self._group else []
        ready = ready or _poll([*self._coordinator.sockets, *others])
        if self._group is not None:
            self._group.drain()
        if self._mesh is not None:
            if not ready:
                self._mesh.give_up_late_connections()
            self._from_workers(self._mesh, ready)
        if message := self._coordinator.read(ready):
            self._from_coordinator(message)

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
            case Tag.DOWN if envelope.round == self._round:
                now = self._rounds[self._round]
                now.down = unbundle(envelope, parts)
                if not now.gathers and not self._stand_in and self._rank in now.down:
                    self._pass_on({self._rank: now.down[self._rank]})
            case Tag.SLICES if envelope.round == self._round:
                self._rounds[self._round].merged |= unbundle(envelope, parts)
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
                elif now.is_sent and not now.down:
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

    def _send_shares(self) -> None:
        now, wanted = self._rounds[self._round], self._stand_in
        indices = wanted.numbers if wanted and wanted.round == self._round else range(len(now.shares))
        self._coordinator.send(bundle(Tag.SHARES, self._round, {HEAD: now.head} | {i: now.shares[i] for i in indices}))

    def _tell(self, envelope: Envelope) -> None:
        self._coordinator.send(envelope.around())


def _poll(sockets: Sequence) -> dict:
    return dict(zmq.zmq_poll([(socket, _READABLE) for socket in sockets], _POLL_MILLISECONDS))
