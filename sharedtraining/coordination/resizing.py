"""Fits a launch to the task slots that there are: it gives up on workers that get none, and takes up those that come.

While a launch is smaller than wanted, a second job asks for the missing slots, which under dynamic allocation also asks
for executors. Its tasks are *spares*: they load the workers' code, report, and hold their slot for the next launch.
A launch costs a shuffle, so each choice is weighed against the time that the last one took.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from sharedtraining.coordination.group import WorkerGroup
from sharedtraining.coordination.task import Launch

# Longer than Spark holds a task back in the hope of a slot nearer to its data.
_LEAST_PATIENCE = 4.0
# Executors come in bunches.
_SETTLE_SECONDS = 1.5
_RELEASE_SECONDS = 1.5


class Resizer:
    """`start_spares` starts a spare for each of a launch's workers. `seconds_left` is the work's, at its present pace.

    Attributes:
        next_size: Set when it has ended a launch, for this `reason`.
    """

    def __init__(
        self,
        wanted: int,
        start_spares: Callable[[Launch], contextlib.AbstractContextManager[Future[Any]]],
        seconds_left: Callable[[], float],
    ):
        self._wanted, self._start_spares, self._seconds_left = wanted, start_spares, seconds_left
        self.next_size, self.reason = 0, ""

    @contextlib.contextmanager
    def watching(self, group: WorkerGroup, launch: Launch, started: float) -> Iterator[None]:
        """For the length of a launch that began at this value of `time.monotonic`."""
        self._group, self._launch, self._started, self.next_size = group, launch, started, 0
        self._cost, self._is_running = 0.0, False
        self._job: Future[Any] | None = None
        group.should_end = self._should_end
        with contextlib.ExitStack() as self._stack:
            try:
                yield
            finally:
                self._release_spares()

    def _should_end(self, is_idle: bool) -> bool:
        if self.next_size:
            return True
        group, now = self._group, time.monotonic()
        if not self._is_running and (group.active or (group.present and not self._cost)):
            self._cost, self._is_running = now - self._started, bool(group.active)
        slots = min(self._wanted, group.present + len(group.spares))
        has_settled = bool(group.spares) and (
            slots == self._wanted or now - max(group.spares.values()) > _SETTLE_SECONDS
        )
        if group.present < group.size:
            # To shrink and grow again takes two launches. And a spare may hold the slot that a lost worker needs.
            patience = max(_LEAST_PATIENCE, self._cost * (1 + self._is_running))
            if has_settled or (is_idle and group.present and now - group.vacant_since > patience):
                self.next_size, self.reason = slots, f"{slots} task slots are free for {self._wanted} workers"
        elif group.size < self._wanted and self._job is None:
            self._job = self._stack.enter_context(
                self._start_spares(replace(self._launch, workers=self._wanted - group.size))
            )
        elif group.spares and self._is_running:
            left = self._seconds_left()
            if has_settled and left * (1 - group.size / slots) > self._cost:
                self.next_size, self.reason = slots, f"{slots - group.size} more task slots came free"
            elif left * (1 - group.size / self._wanted) <= self._cost:
                group.dismiss_spares()
        return bool(self.next_size)

    def _release_spares(self) -> None:
        """Let those that run return by themselves, as Spark would kill their processes, with the loaded code."""
        deadline = time.monotonic() + _RELEASE_SECONDS * bool(self._group.spares)
        self._group.dismiss_spares()
        while self._job is not None and not self._job.done() and time.monotonic() < deadline:
            self._group.poll(0.01)
