"""The first part of every message between a Fanout and its Routes. `calls` uses DIRECT and multicast's tags too."""

import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from sharedtraining.transport.framing import Parts

HEAD = 2**32
"""In a bundle, the key of the head. A slice's key is its number."""


class Tag(IntEnum):
    DIRECT = auto()  # Between the coordinator and one worker, whatever the topology.
    INTRO = auto()  # `numbers`: a new worker's IP address and port, or 0; whether it has joined the multicast group.
    PLACE = auto()  # `numbers`: the arrangement, the rank, the count of workers, each owner's address and port.
    TURN = auto()  # The call for a dense share.
    SHARE = auto()  # To a slice's owner. `numbers`: the sender's rank, or none for a late share that is passed on.
    SHARES = auto()  # A bundle to the coordinator: a worker's head, and its shares.
    MERGED = auto()  # A bundle to the coordinator: a worker's head, its merged slice, its shares for absent owners.
    SLICES = auto()  # A bundle of merged slices, from their owner or in answer to LACKS.
    DOWN = auto()  # A bundle that ends the round: the coordinator's head, and any slices that it passes on.
    BROKEN = auto()  # `numbers`: the arrangement, an owner's address and port, whether the link to it never stood.
    STAND_IN = auto()  # From this round on, shares go to the coordinator. `numbers`: the slices that it lacks.
    LACKS = auto()  # `numbers`: the slices of a finished round that a worker still waits for.
    MISSES = auto()  # An owner's grace is over. `numbers`: the ranks whose shares it lacks.
    CLOSE = auto()  # The ruling on that. `numbers`: the ranks that are absent from this round.
    OVERDUE = auto()  # A bundle to the coordinator: an absent worker's head, and its shares.
    NEXT = auto()  # `numbers`: whether the receiver's overdue work is in this coming round, and the absent ranks.
    CAST = auto()  # A message went out by multicast. `numbers`: its count of datagrams, and for a request its caller.
    MISSED = auto()  # `numbers`: the datagrams that did not arrive.
    REPAIR = auto()  # `numbers`: which datagrams' contents the parts are.


class Envelope(NamedTuple):
    tag: Tag
    round: int = 0
    numbers: Sequence[int] = ()

    def around(self, parts: Sequence[np.ndarray] = ()) -> Parts:
        packed = struct.pack(f"<{2 + len(self.numbers)}Q", self.tag, self.round, *self.numbers)
        return [np.frombuffer(packed, np.uint8), *parts]


_TAGS = {int(tag): tag for tag in Tag}


def unwrap(message: Parts) -> tuple[Envelope, Parts]:
    tag, round_, *numbers = message[0].view("<u8").tolist()
    return Envelope(_TAGS[tag], round_, numbers), message[1:]


def bundle(tag: Tag, round_: int, pieces: Mapping[int, Parts], traffic: int = 0) -> Parts:
    """Several messages as one. `numbers`: the sender's `traffic` with other workers, then each key and its parts."""
    sizes = [number for key, parts in pieces.items() for number in (key, len(parts))]
    return Envelope(tag, round_, [traffic, *sizes]).around([part for parts in pieces.values() for part in parts])


def unbundle(envelope: Envelope, parts: Parts) -> dict[int, Parts]:
    pieces, start = {}, 0
    for key, size in zip(envelope.numbers[1::2], envelope.numbers[2::2], strict=True):
        pieces[key], start = parts[start : start + size], start + size
    return pieces
