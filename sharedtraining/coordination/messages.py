"""The base class of all messages between the coordinator and its workers, and those that every kind of work needs."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from sharedtraining.transport import codec, fanout
from sharedtraining.transport.framing import Parts

Merge = Callable[[int, Iterable[Any]], Any]
"""Given a slice's number and every worker's share of it, gives the merged slice. It must use up the shares."""


class Message(msgspec.Struct, tag=True, array_like=True):
    """Each direct subclass is one kind of message, and is known on the wire by its name."""


class Attempt(msgspec.Struct, array_like=True, frozen=True):
    """Spark's `id` of a task, which grows with each one, and its `number` within one submission of a stage."""

    id: int = 0
    number: int = 0


class Hello(Message):
    """A worker's first message."""

    launch: int
    worker: int
    host: str
    attempt: Attempt = Attempt()


class Spare(Message):
    """The first message of a task that only holds a slot, for a launch that is to grow."""

    launch: int


class Admitted(Message):
    """The partition is this worker's. Only now does it load its code, which for a needless copy would waste seconds."""


class Stuck(Message):
    """A worker has been inside one call for this long. It comes over a connection of its own."""

    worker: int
    host: str
    seconds: float
    stack: str


class Stop(Message):
    """The work is done, or is no longer this worker's. Unless `at_once`, it first finishes its round."""

    at_once: bool


class Failed(Message):
    """A worker cannot go on. If the cause `is_transient`, another attempt at its task may do better."""

    cause: str
    trace: str
    is_data_error: bool
    is_transient: bool


def read(parts: Parts) -> Any:
    """The message in these parts, of whichever kind."""
    return codec.decode(parts, _union(*Message.__subclasses__()))


def on_parts(merge: Merge, kind: Any) -> fanout.Merge:
    """The same merge for the transport, where shares of this kind are still encoded."""
    return lambda index, shares: codec.encode(merge(index, (codec.decode(parts, kind) for parts in shares)))


@functools.cache
def _union(*kinds: type) -> Any:
    return functools.reduce(operator.or_, kinds)
