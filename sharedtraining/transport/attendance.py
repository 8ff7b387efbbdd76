"""Which workers a round waits for, and what becomes of the work of one that it did not wait for.

A round may have a *grace*. Once half of the workers have sent their shares and no more has come for that long, the
round is closed and the others are *absent*. The coordinator merges an absent owner's slice, and sends an absent worker
every answer whole. When that worker has finished, it sends the coordinator its head and shares. They join the next
round, all slices or none, and the worker is present again.

In a star the coordinator keeps the time. In a mesh the owners do: each names the ranks that it misses and waits for the
ruling, so that all slices are merged from the same workers.
"""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from sharedtraining.transport.framing import Parts
from sharedtraining.transport.server import Peer

MOST_ROUNDS_BEHIND = 32
"""The bound on staleness. A worker that is this far behind is waited for."""


@dataclass
class Node:
    """The coordinator's record of a worker, with the head and the shares that it has sent in this round.

    Attributes:
        absent_since: The round whose work it has not sent yet. `last_answer` is the round before that, and its slices.
        missing: The ranks whose shares it lacked when its grace was over.
        overdue: Its late head and shares, for the next round. Those that are `late` are part of this one.
    """

    peer: Peer
    rank: int
    alive: bool = True
    head: Parts | None = None
    shares: dict[int, Parts] = field(default_factory=dict)
    absent_since: int | None = None
    last_answer: tuple[int, Sequence[Parts]] = (0, ())
    missing: set[int] | None = None
    overdue: dict[int, Parts] = field(default_factory=dict)
    late: dict[int, Parts] = field(default_factory=dict)

    @property
    def is_present(self) -> bool:
        return self.alive and self.absent_since is None

    @property
    def is_absent(self) -> bool:
        return self.alive and self.absent_since is not None

    @property
    def has_reported(self) -> bool:
        return self.head is not None or self.missing is not None

    def is_too_far_behind(self, round_: int, most: int) -> bool:
        return self.alive and self.absent_since is not None and not self.overdue and round_ - self.absent_since >= most

    def begin(self, round_: int, stays_absent: bool) -> None:
        """Enter the next round."""
        self.head, self.shares, self.missing, self.late, self.overdue = None, {}, None, self.overdue, {}
        if self.late:
            self.absent_since, self.last_answer = round_ if stays_absent else None, (0, ())


class Grace:
    """A timer that runs while at most half of the `expected` are missing, and starts anew when one of them comes."""

    def __init__(self, seconds: float | None, expected: int):
        self._seconds, self._most, self._missing, self._end = seconds, expected // 2, -1, math.inf

    def seconds_left(self, missing: int) -> float:
        if self._seconds is not None and missing != self._missing and missing <= self._most:
            self._missing, self._end = missing, time.monotonic() + self._seconds
        return max(0.0, self._end - time.monotonic())


def ruling(present: Collection[Node], owners: int) -> set[int] | None:
    """The ranks that no owner has heard from, which may be none. None while it is too early to say."""
    reports = [node.missing or set() for node in present if node.rank < owners and node.has_reported]
    if not any(reports):
        return None
    silent = {node.rank for node in present if not node.has_reported}
    late = silent.intersection(*reports)
    return None if late and any(rank < owners for rank in silent - late) else late
