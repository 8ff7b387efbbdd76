"""The coordinator's side of a round: merge what every worker sends, and get the result to all of them.

A worker sends a *head*, which only the coordinator reads, and one *share* of each *slice*. The shares of a slice are
merged by its owner. The round's answer is the coordinator's own head and the merged slices.

- In a star and under multicast there is one slice, and the coordinator owns it.
- In a mesh the workers own a slice each, as in all-reduce. An owner sends its merged slice to all workers and to the
  coordinator, whose link so carries one model's worth whatever their number.

When a mesh loses a worker or a link, the coordinator merges the slices that it lacks, until the workers are arranged
anew. Its version of a slice is the one that counts, so all workers get the same answer. `attendance` describes
rounds that go on without a worker that is late.
"""

import ipaddress
import itertools
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sharedtraining.transport import attendance, multicast
from sharedtraining.transport.addresses import route_to
from sharedtraining.transport.attendance import Node
from sharedtraining.transport.envelope import HEAD, Envelope, Tag, bundle, unbundle, unwrap
from sharedtraining.transport.framing import Parts
from sharedtraining.transport.server import Peer, Server
from sharedtraining.transport.sockets import Endpoint

log = logging.getLogger("sharedtraining")

# Every worker keeps a connection to every owner.
MOST_OWNERS = 32

Merge = Callable[[int, Iterable[Parts]], Parts]
"""Given a slice's number and its shares in order of rank, gives the merged slice."""
Poll = Callable[..., object]
"""Calls `receive`, perhaps with a timeout that it is given, and returns whether something came. It may raise."""


class Collected(NamedTuple):
    """A round's heads in order of rank, those of earlier rounds that have joined it, and its merged slices."""

    heads: list[Parts]
    late_heads: list[Parts]
    slices: list[Parts]


@dataclass(frozen=True)
class RouteEndpoint:
    """What a worker needs to open its Route."""

    endpoint: Endpoint
    topology: str
    multicast_key: bytes = field(repr=False)


class Fanout:
    """Serves one launch of workers.

    Attributes:
        slices: Their number in the coming rounds.
        needs_arranging: Whether a mesh has lost a worker or a link, and the coordinator stands in for the owners.
    """

    def __init__(self, server: Server, topology: str):
        self._server, self.config = server, server.endpoint.config
        self.endpoint = RouteEndpoint(server.endpoint, topology, multicast.new_key())
        self.slices, self.needs_arranging = 1, False
        self._multicast: multicast.Sender | None = None
        self._addresses: dict[Peer, Sequence[int]] = {}
        self._listeners: set[Peer] = set()
        self._nodes: dict[Peer, Node] = {}
        self._owners: list[Peer] = []
        self._merged: dict[int, Parts] = {}
        self._published: Sequence[Parts] = []
        self._round, self._arranged, self._may_mesh, self._warned = 1, 0, topology == "mesh", False
        self._counted = (server.received, server.sent)
        self._between_workers = self._heard = 0
        self._is_closed = False

    def close(self) -> None:
        if self._multicast is not None:
            self._multicast.close()

    def take_traffic(self) -> tuple[int, int, int]:
        """Since the last call: the bytes that all workers have sent and received, and those on the driver's link."""
        (received, sent), self._counted = self._counted, (self._server.received, self._server.sent)
        up, down = self._counted[0] - received, self._counted[1] - sent
        direct, heard, self._between_workers, self._heard = self._between_workers, self._heard, 0, 0
        return up + direct, down + direct + heard * len(self._listeners), up + down + heard

    def send(self, peers: Iterable[Peer], message: Parts) -> None:
        self._server.send(peers, Envelope(Tag.DIRECT).around(message))

    def receive(self, timeout: float) -> tuple[Peer, Parts | None] | None:
        """As `Server.receive`, for direct messages. Any other is dealt with here, and gives no parts."""
        if (event := self._server.receive(timeout)) is None:
            return None
        peer, message = event
        if message is None:
            self._lose(peer)
            return event
        envelope, parts = unwrap(message)
        if envelope.tag is Tag.DIRECT:
            return peer, parts
        self._handle(peer, envelope, parts)
        return peer, []

    def arrange(self, peers: Sequence[Peer]) -> None:
        """Make these the workers of the coming rounds, ranked in this order. No round may be under way."""
        if list(peers) == list(self._nodes) and not self.needs_arranging:
            return
        owners = list(peers[:MOST_OWNERS]) if self._may_mesh and len(peers) > 1 else []
        if not self._addresses.keys() >= set(owners):
            owners = []
            if self.config.topology == "mesh":
                self._warn("a worker finds no free port to listen on")
        self._nodes, self._owners = {peer: Node(peer, rank) for rank, peer in enumerate(peers)}, owners
        self.slices, self.needs_arranging, self._arranged = len(owners) or 1, False, self._arranged + 1
        addresses = [number for owner in owners for number in self._addresses[owner]]
        for rank, peer in enumerate(peers):
            place = Envelope(Tag.PLACE, self._round, [self._arranged, rank, len(peers), *addresses])
            self._server.send([peer], place.around())

    @property
    def has_stragglers(self) -> bool:
        """After `collect`: whether another round must follow this one, for a worker that was late."""
        return any(node.is_absent or node.overdue for node in self._nodes.values())

    @property
    def absent(self) -> list[Peer]:
        return [peer for peer, node in self._nodes.items() if node.is_absent]

    def collect(self, poll: Poll, merge: Merge, in_turn: bool, grace: float | None) -> Collected:
        """With `in_turn`, the workers of a star send one after another, so that few shares are in memory at a time.

        Neither then nor under multicast does the `grace` apply.
        """
        nodes = list(self._nodes.values())
        late = [node.late for node in nodes if node.late]
        if self._owners:
            while any(map(self._is_awaited, nodes)):
                poll()
            for index in set(range(self.slices)) - self._merged.keys():
                shares = [own[index] for own in (*late, *(node.shares for node in nodes)) if index in own]
                self._merged[index] = merge(index, shares)
        else:
            if grace is not None and not in_turn and not self._listeners:
                self._wait_with_grace(poll, grace)
            shares_in_time = self._as_they_come(nodes, poll, in_turn)
            self._merged[0] = merge(0, itertools.chain((own[0] for own in late), shares_in_time))
        heads, slices = [node.head for node in nodes if node.head], [self._merged[i] for i in range(self.slices)]
        return Collected(heads, [own[HEAD] for own in late], slices)

    def wait_for_stragglers(self, poll: Poll, for_all: bool) -> None:
        """After `collect`: until the work has come of those that are too far behind, or of all."""
        most = 0 if for_all else attendance.MOST_ROUNDS_BEHIND
        while any(node.is_too_far_behind(self._round, most) for node in self._nodes.values()):
            poll()

    def publish(self, head: Parts, instead: Sequence[Parts] | None = None, trailing: Container[Peer] = ()) -> None:
        """End the round. Workers that asked not to gather the merged slices get these `instead`.

        Of the absent workers, the `trailing` ones stay so even once their work has come.
        """
        self._published = instead or [self._merged[index] for index in range(self.slices)]
        present, absent = [peer for peer, node in self._nodes.items() if node.is_present], self.absent
        slices, stood_in, had_stragglers = dict(enumerate(self._published)), self._absent_slices(), self.has_stragglers
        for peer, node in self._nodes.items():
            node.begin(self._round + 1, peer in trailing)
        if had_stragglers:
            self._announce_next()
        if self._owners and not self.needs_arranging:
            for index, owner in enumerate(self._owners if instead else ()):
                self._server.send([owner], bundle(Tag.DOWN, self._round, {HEAD: head, index: slices[index]}))
            answer = bundle(Tag.DOWN, self._round, {HEAD: head} | {index: slices[index] for index in stood_in})
            self._server.send(present[self.slices if instead else 0 :], answer)
            present = []
        if peers := present + absent:
            answer = bundle(Tag.DOWN, self._round, {HEAD: head} | slices)
            if listeners := [peer for peer in peers if peer in self._listeners]:
                self._cast(listeners, answer)
            self._server.send([peer for peer in peers if peer not in self._listeners], answer)
        self._round, self._merged, self._is_closed = self._round + 1, {}, False

    def _absent_slices(self) -> set[int]:
        return {rank for rank, owner in enumerate(self._owners) if self._nodes[owner].absent_since is not None}

    def _is_awaited(self, node: Node) -> bool:
        if not node.is_present or node.head is None:
            return node.is_present
        if self.needs_arranging:
            return not set(range(self.slices)) <= self._merged.keys() | node.shares.keys()
        return self._is_closed and not self._absent_slices() <= node.shares.keys()

    def _as_they_come(self, nodes: list[Node], poll: Poll, in_turn: bool) -> Iterator[Parts]:
        for rank, node in enumerate(nodes):
            if in_turn:  # The next one sends while this one is merged.
                turn = Envelope(Tag.TURN, self._round).around()
                self._server.send([own.peer for own in nodes[rank : rank + 2]], turn)
            while self._is_awaited(node):
                poll()
            if node.shares:
                yield node.shares.pop(0)

    def _wait_with_grace(self, poll: Poll, seconds: float) -> None:
        present = [node for node in self._nodes.values() if node.is_present]
        grace = attendance.Grace(seconds, len(present))
        while awaited := list(filter(self._is_awaited, present)):
            left = grace.seconds_left(len(awaited))
            if not poll(min(left, seconds)) and not left:
                self._close({node.rank for node in awaited})

    def _close(self, late: set[int]) -> None:
        for node in self._nodes.values():
            if node.rank in late:
                node.absent_since, node.last_answer = self._round, (self._round - 1, self._published)
        self._is_closed = True
        self._server.send(self._nodes, Envelope(Tag.CLOSE, self._round, sorted(late)).around())

    def _announce_next(self) -> None:
        """Tell all who is absent from the coming round, and give its owners the late shares that join it."""
        nodes, round_ = list(self._nodes.values()), self._round + 1
        absent = [node.rank for node in nodes if node.is_absent]
        for node in nodes:
            self._server.send([node.peer], Envelope(Tag.NEXT, round_, [bool(node.late), *absent]).around())
            for late in (own.late for own in nodes if own.late and node.is_present and node.rank < len(self._owners)):
                self._server.send([node.peer], Envelope(Tag.SHARE, round_).around(late[node.rank]))

    def _cast(self, listeners: list[Peer], answer: Parts) -> None:
        if self._multicast is None:
            interface = self.config.multicast_interface or route_to(self._server.endpoint.host)
            self._multicast = multicast.Sender(self.config, self.endpoint.multicast_key, interface)
        datagrams, size = self._multicast.send(self._round, answer)
        self._heard += size
        self._server.send(listeners, Envelope(Tag.CAST, self._round, [datagrams]).around())

    def _handle(self, peer: Peer, envelope: Envelope, parts: Parts) -> None:
        tag, is_current = envelope.tag, envelope.round == self._round
        if tag is Tag.INTRO:
            *address, listens = envelope.numbers
            if address[1]:
                self._addresses[peer] = address
            if listens:
                self._listeners.add(peer)
            elif self.endpoint.topology == "multicast":
                self._warn("a worker cannot join the multicast group")
        elif (node := self._nodes.get(peer)) is None:
            return
        elif tag is Tag.OVERDUE:
            node.overdue = unbundle(envelope, parts)
        elif tag in (Tag.MERGED, Tag.SHARES, Tag.MISSES) and is_current and node.is_present:
            self._take(node, envelope, parts)
        elif tag is Tag.BROKEN and envelope.numbers[0] == self._arranged:
            _, ip, port, never_connected = envelope.numbers
            if never_connected and [ip, port] in self._addresses.values():  # Its owner lives, so it is a firewall.
                self._may_mesh = False
                self._warn(f"a worker cannot reach another at {ipaddress.IPv4Address(ip)}:{port}")
            self._stand_in()
        elif tag is Tag.LACKS:
            if slices := dict([node.last_answer, (self._round - 1, self._published)]).get(envelope.round):
                self._server.send([peer], bundle(Tag.SLICES, envelope.round, {i: slices[i] for i in envelope.numbers}))
        elif tag is Tag.MISSED and envelope.round == self._round - 1 and self._multicast is not None:
            self._server.send([peer], self._multicast.repair(peer, envelope))
            self._listeners -= self._multicast.deaf

    def _take(self, node: Node, envelope: Envelope, parts: Parts) -> None:
        if envelope.tag is Tag.MISSES:
            node.missing = set(envelope.numbers)
        else:
            pieces, self._between_workers = unbundle(envelope, parts), self._between_workers + envelope.numbers[0]
            node.head = pieces.pop(HEAD)
            if envelope.tag is Tag.MERGED and node.rank in pieces:
                self._merged[node.rank] = pieces.pop(node.rank)
            node.shares |= pieces
        if not (self._is_closed or self.needs_arranging) and any(own.missing for own in self._nodes.values()):
            late = attendance.ruling([own for own in self._nodes.values() if own.is_present], self.slices)
            if late is not None:
                self._close(late)

    def _lose(self, peer: Peer) -> None:
        self._addresses.pop(peer, None)
        self._listeners.discard(peer)
        if peer in self._nodes:
            self._nodes[peer].alive = False
            self._stand_in()

    def _stand_in(self) -> None:
        if self._owners and not self.needs_arranging:
            self.needs_arranging, lacking = True, sorted(set(range(self.slices)) - self._merged.keys())
            self._server.send(self._nodes, Envelope(Tag.STAND_IN, self._round, lacking).around())

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "Training goes on over direct unicast connections to the coordinator where needed, as %s", reason
            )
