"""The connecting end: one connection, which either lasts or raises."""

import math
import time
from collections.abc import Container, Sequence
from typing import Self

import numpy as np
import zmq

from sharedtraining.transport.framing import Parts, receive_parts, send_frames, to_frames
from sharedtraining.transport.sockets import Endpoint, open_socket


class UnreachableError(ConnectionError):
    """No server with the endpoint's key answered in time."""


class DisconnectedError(ConnectionError):
    """The server closed, died or stopped answering heartbeats."""


class Client:
    """Connects when made, or raises UnreachableError. Used from one thread.

    Unless it is lent a `context`, it has an I/O thread of its own. One that does not `wait` for the connection queues
    what is sent, and `read` notes when it `is_connected`.
    """

    def __init__(self, endpoint: Endpoint, context: zmq.Context | None = None, wait: bool = True):
        self._address = f"ipc://{endpoint.path}" if endpoint.path else f"tcp://{endpoint.host}:{endpoint.port}"
        self._own_context = context is None
        self._context = context = context or zmq.Context()
        self._socket = open_socket(context, zmq.DEALER, endpoint.config)
        if not endpoint.path:
            self._socket.curve_serverkey = endpoint.server_key
            self._socket.curve_publickey, self._socket.curve_secretkey = endpoint.client_keys
        self._events = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self.sockets = (self._socket, self._events)
        self._polled = [(socket, int(zmq.POLLIN)) for socket in self.sockets]
        self.is_connected = False
        try:
            self._socket.connect(self._address)
            if wait:
                self._await_handshake(endpoint.config.connect_timeout)
        except BaseException:
            self.close(0)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, linger: float = 0.2) -> None:
        """Give queued messages `linger` seconds, then end the connection."""
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._events.close(0)
            self._socket.close(round(1000 * linger))
            if self._own_context:
                self._context.term()

    def send(self, parts: Sequence[np.ndarray]) -> None:
        """Queue a message."""
        send_frames(self._socket, to_frames(parts))

    def receive(self, deadline: float | None = None) -> Parts:
        """Wait for a message while the server answers heartbeats; then raise DisconnectedError.

        Raises TimeoutError at the `deadline`, a value of `time.monotonic`.
        """
        while True:
            wait = -1 if deadline is None else max(0, math.ceil(1000 * (deadline - time.monotonic())))
            if not (ready := dict(zmq.zmq_poll(self._polled, wait))):
                raise TimeoutError(f"no answer from {self._address} in time")
            if parts := self.read(ready):
                return parts

    def read(self, ready: Container[object]) -> Parts:
        """For a caller that polls `sockets` itself: a message, or no parts if there is none, or DisconnectedError."""
        if self._socket in ready:
            return receive_parts(self._socket)[0]  # The server's probes have no parts.
        if self._events in ready:
            was_connected = self.is_connected
            self._read_event()
            if was_connected:
                raise DisconnectedError(f"lost the connection to {self._address}")
        return []

    def _await_handshake(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not self.is_connected:
            if (wait := deadline - time.monotonic()) <= 0 or not self._events.poll(round(1000 * wait)):
                raise UnreachableError(f"no answer from {self._address} within {timeout:g} s")
            self._read_event()

    def _read_event(self) -> None:
        event = np.frombuffer(self._events.recv_multipart()[0], np.uint16, 1)[0]
        self.is_connected |= bool(event == zmq.EVENT_HANDSHAKE_SUCCEEDED)
