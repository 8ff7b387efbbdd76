"""What an adaptive fit does about slow and stalled workers, and its record of that in the events."""

from collections.abc import Sequence

from sharedtraining.coordination.group import WorkerGroup
from sharedtraining.data.order import PARTS
from sharedtraining.metrics.stats import TrainingStats
from sharedtraining.training.coordinator.lending import Lending
from sharedtraining.training.coordinator.pacing import Pacer
from sharedtraining.training.coordinator.position import DataPosition
from sharedtraining.training.messages import WorkerStats

_NOTABLE_CHANGE = 1.5


class Stragglers:
    """Serves one launch. Unless it is `adaptive`, all workers keep whole loads and their own examples."""

    def __init__(self, group: WorkerGroup, position: DataPosition, stats: TrainingStats, adaptive: bool):
        self._group, self._stats, self._adaptive = group, stats, adaptive and group.size > 1
        self.pacer, self.lending = Pacer(position.step_size), Lending(group, position, stats)
        self._noted: dict[int, tuple[float, bool]] = {}

    def rates(self, steps: int) -> dict[int, float]:
        """The parts that each active worker takes in a round of this many steps."""
        return {worker: self.pacer.rate(worker, steps) for worker in self._group.active}

    def observe(self, on_time: Sequence[WorkerStats], late: Sequence[WorkerStats], steps: int) -> None:
        if not self._adaptive:
            return
        self.pacer.observe(on_time, late)
        for own in late:
            if own.worker not in self.pacer.trailing:
                self._note("late", own.worker, f"took {own.busy_seconds:.3g} s, so its update joined a later round")
        if self.pacer.set_pace(self._group.active, steps, self.lending.is_possible):
            self._note_pace()

    def level(self, steps: int) -> None:
        if self._adaptive:
            self.lending.level(self.rates(steps))

    def _note_pace(self) -> None:
        for worker in self._group.active:
            rate, trails = self.pacer.rate(worker, 1) / PARTS, worker in self.pacer.trailing
            before, trailed = self._noted.get(worker, (1.0, False))
            if trails != trailed or max(rate / before, before / rate) > _NOTABLE_CHANGE or rate == 1 > before:
                self._noted[worker] = rate, trails
                if rate == 1:
                    self._note("recovered", worker, "takes a whole share again")
                else:
                    self._note("slow", worker, f"takes {rate:.0%} of a share" + ", and is not waited for" * trails)

    def _note(self, kind: str, worker: int, words: str) -> None:
        if member := self._group.active.get(worker):
            self._stats.note(kind, worker, f"on {member.host} {words}")
