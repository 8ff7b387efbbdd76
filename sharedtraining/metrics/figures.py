"""The figures that a fit records. `stats` adds the ways to show them."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from sharedtraining.metrics.history import WORKER_PHASES, History

DRIVER_PHASES = ("count", "repartition", "broadcast", "map_partitions", "process_results")


@dataclass(frozen=True)
class Event:
    """Something that befell the workers, or was decided about them, `seconds` into the fit.

    `kind` is "lost", "returned" or "relaunched". In an adaptive fit it may be "resized", "slow", "recovered", "late",
    "lent" or "replanned".
    """

    seconds: float
    round: int
    kind: str
    worker: int | None
    detail: str


@dataclass(frozen=True)
class Plan:
    """What the workers exchange from this `step` on, how often, and why."""

    step: int
    strategy: str
    steps_per_round: int
    reason: str


@dataclass
class FitFigures:
    """The figures of one call of `fit`. Times are in seconds.

    Attributes:
        examples_per_worker: The examples that each worker trained on, over all epochs.
        rounds: The exchanges between the workers.
        epoch_losses: The mean training loss of each epoch, those before a resumed checkpoint included.
        validation_losses: The same on the validation data; `validation_accuracies` for classifiers, of this call.
        bytes_sent: By all workers; `bytes_received` by all workers. Both include weights at the start and in syncs.
        driver_bytes: Both ways on the driver's link.
        plans: Each strategy and number of steps in a round that the fit has used, in order.
        dense_bytes: What ring all-reduce of float32 gradients would have moved, both ways, for the same steps.
        events: Every loss, return and relaunch, and each decision of an adaptive fit.
        phase_seconds: The driver's time in each of DRIVER_PHASES.
        load_seconds: By worker, the time to spool its data and build its replica; `hosts` says where.
        history: Loss, bytes, steps, threshold, density, update scale and the workers' phases over time.
    """

    examples_per_worker: list[int] = field(default_factory=list)
    rounds: int = 0
    epoch_losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    validation_accuracies: list[float] = field(default_factory=list)
    bytes_sent: int = 0
    bytes_received: int = 0
    driver_bytes: int = 0
    dense_bytes: int = 0
    plans: list[Plan] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    phase_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(DRIVER_PHASES, 0.0))
    load_seconds: dict[int, float] = field(default_factory=dict)
    hosts: dict[int, str] = field(default_factory=dict)
    history: History = field(default_factory=History, repr=False)
    _started: float = field(default_factory=time.perf_counter, repr=False, compare=False)

    @property
    def examples(self) -> int:
        """The examples trained on, over all epochs."""
        return sum(self.examples_per_worker)

    @property
    def restarts(self) -> int:
        """How often a lost worker came back, alone or by a relaunch."""
        return sum(event.kind in ("returned", "relaunched") for event in self.events)

    @property
    def seconds(self) -> float:
        return sum(self.phase_seconds.values())

    @property
    def compression(self) -> float:
        """How many times fewer bytes moved than ring all-reduce would have. Zero for one worker, which needs none."""
        return self.dense_bytes / max(1, self.bytes_sent + self.bytes_received)

    @property
    def worker_seconds(self) -> dict[int, dict[str, float]]:
        """By worker, its time in each of WORKER_PHASES."""
        totals: dict[int, dict[str, float]] = {}
        for span in self.history.spans:
            for worker, seconds in span.worker_seconds.items():
                phases = totals.setdefault(worker, dict.fromkeys(WORKER_PHASES, 0.0))
                for phase, spent in zip(WORKER_PHASES, seconds.tolist(), strict=True):
                    phases[phase] += spent
        return dict(sorted(totals.items()))

    def clock(self) -> float:
        """The seconds since the fit began."""
        return time.perf_counter() - self._started

    def add_traffic(self, sent: int, received: int, through_driver: int) -> int:
        """Returns the workers' bytes, both ways."""
        self.driver_bytes += through_driver
        self.bytes_sent += sent
        self.bytes_received += received
        return sent + received

    def note_plan(self, step: int, strategy: str, steps_per_round: int, reason: str) -> None:
        """A plan that goes on only has its reason brought up to date."""
        if self.plans and (self.plans[-1].strategy, self.plans[-1].steps_per_round) == (strategy, steps_per_round):
            step = self.plans.pop().step
        self.plans.append(Plan(step, strategy, steps_per_round, reason))

    def note(self, kind: str, worker: int | None, detail: str) -> None:
        self.events.append(Event(self.clock(), self.rounds, kind, worker, detail))

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the time of the block to a phase of the driver."""
        started = self.clock()
        try:
            yield
        finally:
            self.phase_seconds[phase] += self.clock() - started
