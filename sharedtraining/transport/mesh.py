"""A worker's connections to other workers: a server for those that send it shares, and a client for each owner."""

import ipaddress
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import zmq

from sharedtraining.transport.addresses import Address
from sharedtraining.transport.client import Client, DisconnectedError
from sharedtraining.transport.framing import Parts
from sharedtraining.transport.server import Peer, Server
from sharedtraining.transport.sockets import Endpoint, Keys

Owner = tuple[int, int]
"""An IP address as a number, and a port."""


class Mesh:
    """Raises OSError if it cannot listen. Nothing here waits: a message is queued until its connection stands.

    Attributes:
        broken: The owners whose connection has failed, each with whether it never stood. The caller empties it.
    """

    def __init__(self, coordinator: Endpoint, ip: str):
        self.server = Server(Address(ip, ip), coordinator.config, Keys(*[coordinator.client_keys] * 2))
        self.broken: dict[Owner, bool] = {}
        self._template = replace(coordinator, server_key=coordinator.client_keys[0])
        self._context, self._clients, self._counted = zmq.Context(), dict[Owner, Client](), 0
        self._deadlines: dict[Owner, float] = {}
        self._owner_of: dict[zmq.Socket, Owner] = {}

    def close(self) -> None:
        for client in self._clients.values():
            client.close(0)
        self._context.term()
        self.server.close()

    @property
    def sockets(self) -> list[zmq.Socket]:
        return [*self.server.sockets, *self._owner_of]

    def socket_to(self, owner: Owner) -> list[zmq.Socket]:
        return [self._clients[owner].sockets[0]] if owner in self._clients else []

    def send(self, owner: Owner, message: Sequence) -> None:
        if owner not in self._clients:
            endpoint = replace(self._template, host=str(ipaddress.IPv4Address(owner[0])), port=owner[1])
            self._clients[owner] = Client(endpoint, self._context, wait=False)
            self._owner_of |= dict.fromkeys(self._clients[owner].sockets, owner)
            self._deadlines[owner] = time.monotonic() + endpoint.config.connect_timeout
        self._clients[owner].send(message)

    def read(self, ready: Collection[zmq.Socket]) -> Iterator[tuple[Peer | None, Parts]]:
        """After a poll of `sockets`, the messages that have come. Those to the server have their sender."""
        if self.server.sockets[0] in ready:
            event = self.server.receive(0)
            if event and event[1] is not None:  # Of a worker that is gone, the coordinator will tell.
                yield event[0], event[1]
        for owner in {self._owner_of[socket] for socket in ready if socket in self._owner_of}:
            try:
                if message := self._clients[owner].read(ready):
                    yield None, message
            except DisconnectedError:
                self._drop(owner)

    def give_up_late_connections(self) -> None:
        """Call it only when a poll of all `sockets` has found nothing."""
        for owner, deadline in list(self._deadlines.items()):
            if self._clients[owner].is_connected:
                del self._deadlines[owner]
            elif time.monotonic() >= deadline:
                self._drop(owner)

    def take_traffic(self) -> int:
        """The bytes through the server since the last call. Over all workers, that is each byte between them once."""
        counted, self._counted = self._counted, self.server.sent + self.server.received
        return self._counted - counted

    def _drop(self, owner: Owner) -> None:
        client = self._clients.pop(owner)
        for socket in client.sockets:
            del self._owner_of[socket]
        client.close(0)
        self._deadlines.pop(owner, None)
        self.broken[owner] = not client.is_connected
