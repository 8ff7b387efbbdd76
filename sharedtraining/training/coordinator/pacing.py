"""Gives the workers equal time in a round, in place of equal work.

From each worker's recent speed it picks the time to compute in which a round trains the most examples a second, the
exchange included. A worker that needs longer gets a smaller *load*: fewer steps, or a smaller batch. If that does not
help, as when a step's time hardly depends on its batch, the worker *trails*: rounds do not wait for it, and its
updates join them late.
"""

import statistics
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from sharedtraining.data.order import PARTS
from sharedtraining.training.messages import WorkerStats

# Speeds are medians of this many rounds, so that a stall does not count. The pace is set twice as often.
_WINDOW = 8
# Unequal loads must promise this much, which noise does not.
_LEAST_GAIN = 1.08
_LEAST_LOAD, _LEAST_EXAMPLES = 1 / 8, 4
# A share of a round, and seconds. Going on without a worker costs about as much.
_GRACE, _LEAST_GRACE = 0.2, 0.01


@dataclass
class _Speed:
    """A worker's recent rounds as `(seconds for a whole step's parts, parts in a step)`.

    Attributes:
        whole: Those seconds when it last took whole steps.
        is_rigid: Whether smaller batches were tried, and saved it little time.
    """

    samples: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    whole: float = 0.0
    is_rigid: bool = False

    def step_seconds(self) -> float:
        """For a whole step, judged from the steps that it takes now."""
        parts = statistics.median_low(own for _, own in self.samples)
        seconds = statistics.median_low(took for took, own in self.samples if abs(own - parts) <= parts / 4)
        if parts >= PARTS:
            self.is_rigid &= 0.75 * self.whole < seconds < self.whole / 0.75  # Or else it had only slowed down.
            self.whole = seconds
        elif parts <= 0.8 * PARTS and seconds * parts > self.whole * (2 * PARTS + parts) / 3 > 0:
            self.is_rigid = True  # It has saved less than a third of what it should have.
        return seconds * parts / PARTS if self.is_rigid else seconds


class Pacer:
    """Serves one launch, whose whole steps have `step_size` examples.

    Attributes:
        loads: For each worker that does less, its share of a whole round's work.
        trailing: The workers that rounds should not wait for.
        slowness: For all of these, how many times longer than a round's time they would need.
    """

    def __init__(self, step_size: int):
        self.loads, self.slowness, self.trailing = dict[int, float](), dict[int, float](), set[int]()
        self._least_load = min(1.0, max(_LEAST_LOAD, _LEAST_EXAMPLES / step_size))
        self._speeds: dict[int, _Speed] = {}
        self._exchanges, self._spreads = deque[float](maxlen=_WINDOW), deque([0.0], 2 * _WINDOW)
        self._step = self._lead = 0.0
        self._rounds = 0

    def seconds(self, steps: int) -> float | None:
        """The most that a worker should compute in a round of this many steps; None until speeds are known."""
        return (1 + _GRACE / 2) * steps * self._step or None

    def grace(self, steps: int) -> float | None:
        """How long a round waits for its last workers. It allows for the usual spread between them."""
        if not self._step:
            return None
        spread = max(2 * statistics.median_high(self._spreads), steps * self._lead)
        return max(_LEAST_GRACE, _GRACE * (steps * self._step + statistics.median(self._exchanges))) + spread

    def rate(self, worker: int, steps: int) -> float:
        """The parts that it takes in an average round of this many steps."""
        return steps * PARTS * self.loads.get(worker, 1) / (self.slowness[worker] if worker in self.trailing else 1)

    def forget(self, worker: int) -> None:
        """It may come back on another host."""
        for known in (self._speeds, self.loads, self.slowness):
            known.pop(worker, None)
        self.trailing.discard(worker)

    def observe(self, on_time: Sequence[WorkerStats], late: Sequence[WorkerStats]) -> None:
        for own in (*late, *on_time):
            if own.examples:
                sample = own.busy_seconds * PARTS / own.parts, own.parts / own.steps
                self._speeds.setdefault(own.worker, _Speed()).samples.append(sample)
        if busy := [own.busy_seconds for own in on_time if own.examples and own.worker not in self.loads]:
            self._spreads.append(max(busy) - statistics.median_low(busy))
        if any(own.examples for own in on_time):
            self._exchanges.append(min(own.round_seconds for own in on_time))
            self._rounds += 1

    def set_pace(self, workers: Collection[int], steps: int, may_lend: bool) -> bool:
        """Returns whether it was due. Unless examples may be lent, all workers must take all of theirs anyway."""
        if self._rounds % (_WINDOW // 2):
            return False
        known = {w: own for w, own in self._speeds.items() if w in workers and len(own.samples) >= _WINDOW // 2}
        if not (needs := {worker: own.step_seconds() for worker, own in known.items()}):
            return False
        exchange = statistics.median(self._exchanges) / steps

        def plan(step: float) -> tuple[dict[int, float], set[int]]:
            """The loads and the trailing workers, if a step may take this long."""
            loads = {worker: step / need for worker, need in needs.items() if need > step}
            least = {worker: (1 if known[worker].is_rigid else self._least_load) / steps for worker in loads}
            trailing = {worker for worker, load in loads.items() if load < least[worker]}
            return {worker: max(load, least[worker]) for worker, load in loads.items()}, trailing

        def throughput(step: float) -> float:
            """A late update is stale, and counts half."""
            loads, trailing = plan(step)
            work = (step / needs[worker] / 2 if worker in trailing else loads.get(worker, 1) for worker in needs)
            return sum(work) / (step + exchange) if 2 * len(trailing) <= len(needs) else 0.0

        slowest = max(needs.values())
        best = max(throughput(own) for own in needs.values())
        self._step = slowest
        if may_lend and best > _LEAST_GAIN * throughput(slowest):  # Of those that are nearly as good, the most equal.
            self._step = max(own for own in needs.values() if throughput(own) > best / (1 + (_LEAST_GAIN - 1) / 4))
        before, (self.loads, self.trailing) = self.loads, plan(self._step)
        if self.loads.keys() - before.keys():  # Most of the spread was theirs.
            self._spreads = deque([0.0], 2 * _WINDOW)
        self.slowness = {worker: needs[worker] * own / self._step for worker, own in self.loads.items()}
        self._lead = self._step - min(self._step, statistics.median_low(needs.values()))
        for worker, own in known.items():
            own.is_rigid &= needs[worker] > 1.2 * min(needs.values())
        return True
