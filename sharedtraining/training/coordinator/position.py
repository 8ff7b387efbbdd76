"""Keeps the place in the data up to date: which steps each worker has taken, and how far the scheduler should be."""

import copy
import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from sharedtraining.coordination.group import WorkerGroup
from sharedtraining.data.order import PARTS, steps_for
from sharedtraining.errors import DataError
from sharedtraining.training.coordinator.backlog import Backlog
from sharedtraining.training.messages import Epoch, Ready, WorkerStats
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.state import Assignment, Progress

log = logging.getLogger("sharedtraining")


class DataPosition:
    """All that it knows is in `progress`, from a copy of which any number of workers can go on.

    A scheduler by step follows the share of the epoch that is done. Undisturbed, it steps once for each step. When a
    worker is away or their number changes, the epoch takes more steps, and the scheduler still ends as it would have.
    """

    def __init__(self, progress: Progress, spec: TrainingSpec, batch_size: int):
        self.progress = copy.deepcopy(progress)
        self._scheduler_by_step = spec.scheduler_interval == "step"
        self._batch_size, self._accumulation = batch_size, spec.accumulation_steps
        self.step_size, self.backlog = batch_size * spec.accumulation_steps, Backlog(Assignment([]))

    @property
    def assignment(self) -> Assignment:
        return self.progress.assignments[-1]

    @property
    def epoch_is_complete(self) -> bool:
        return self.backlog.is_empty

    @property
    def epoch_number(self) -> int:
        """Counted over this network's earlier fits too."""
        return self.progress.earlier_epochs + self.progress.epoch

    def epoch(self, before_present: bool = True) -> Epoch:
        """The order of the examples that were unused before the present assignment, or that are unused now."""
        progress = self.progress
        assignments = progress.assignments[:-1] if before_present else progress.assignments
        ranges = [(len(own.cursors), *used) for own in assignments for used in own.ranges]
        return Epoch(progress.seed, self.epoch_number, [own.cursors[:] for own in assignments], ranges)

    def describe_data(self, largest_share: int, numbering: str) -> None:
        """Fix the scheduler's pace, unless a checkpoint has, and forget cursors that refer to other ids."""
        progress = self.progress
        progress.steps_per_epoch = progress.steps_per_epoch or self._steps_for(largest_share)
        if progress.numbering != numbering:
            self._repeat_epoch()
        progress.numbering = numbering

    def is_other_data(self, ready: Sequence[Ready]) -> bool:
        return self.progress.data not in ("", _fingerprint(own.data for own in ready))

    def start(self, group: WorkerGroup, ready: Sequence[Ready]) -> int:
        """Begin with a launch's workers. Returns the examples of an epoch, or 0 if that is not known."""
        if not (examples := sum(own.examples for own in ready)):
            raise DataError("the training data is empty")
        progress, ids = self.progress, _fingerprint(own.ids for own in ready)
        if progress.ids not in ("", ids):
            self._repeat_epoch()
        progress.data, progress.ids = _fingerprint(own.data for own in ready), ids
        shape = len(ready), self.step_size
        if not progress.examples:
            self.assign([own.examples for own in ready])
        elif (len(self.assignment.steps_done), self.assignment.step_size) != shape or not self.assignment.is_even:
            self.assign([own.left for own in ready])
        else:
            self.backlog = Backlog(self.assignment)
        return examples

    def assign(self, left: Sequence[int]) -> None:
        """Plan the rest of the epoch for workers that have these numbers of unused examples."""
        progress, steps = self.progress, self._steps_for(max(left))
        first = last = progress.scheduler_steps
        if self._scheduler_by_step and steps:
            last += progress.steps_per_epoch - first % progress.steps_per_epoch
        elif progress.examples:  # Only parts without any examples were left.
            progress.scheduler_steps = self.assignment.scheduler_range[1]
        zeros, used = [0] * len(left), [own for own in progress.assignments if any(own.cursors) or own.ranges]
        progress.assignments = [*used, Assignment(zeros, zeros[:], steps, self.step_size, (first, last))]
        self.backlog = Backlog(self.assignment)

    def next_steps(self, rates: Mapping[int, float], most: int) -> list[int]:
        """For each of the next steps, up to `most`: how often the scheduler has stepped.

        `rates` has the workers that take them, each with its parts in a step.
        """
        pairs = [(self.backlog.left(worker), rate) for worker, rate in rates.items()]
        steps = range(min(most, max((math.ceil(left / rate) for left, rate in pairs), default=0)))
        ahead = (int(sum(min(step * rate, left) for left, rate in pairs)) for step in steps)
        return [self._scheduler_steps(self.backlog.total_done + parts) for parts in ahead]

    def record(self, stats: Sequence[WorkerStats], steps: int) -> None:
        """Count a round of this many steps."""
        progress = self.progress
        for own in stats:
            self.backlog.record(own)
            progress.examples += own.examples
            progress.loss_sum += own.loss_sum
            progress.loss_count += own.loss_count
        progress.steps += steps
        progress.scheduler_steps = self._scheduler_steps(self.backlog.total_done)

    def read_ahead(self, steps: int) -> None:
        """Called while the workers take this many steps. Workers that hold their own data need nothing."""

    def close_epoch(self) -> None:
        self.progress.epoch_losses.append(self.progress.mean_loss)
        self.progress.epoch += 1
        self.progress.scheduler_steps += not self._scheduler_by_step
        self._forget_epoch()

    def _repeat_epoch(self) -> None:
        """The cursors no longer say which examples are used. To skip none, all are used again."""
        if self.progress.examples:
            log.warning("Epoch %d starts again, as the data or its partitions have changed", self.progress.epoch + 1)
        self._forget_epoch()

    def _forget_epoch(self) -> None:
        progress = self.progress
        progress.assignments, progress.examples, progress.loss_sum, progress.loss_count = [], 0, 0.0, 0.0

    def _steps_for(self, examples: int) -> int:
        return steps_for(examples, self._batch_size, self._accumulation)

    def _scheduler_steps(self, parts_of_all_workers: int) -> int:
        (first, last), assignment = self.assignment.scheduler_range, self.assignment
        return first + (last - first) * parts_of_all_workers // (PARTS * assignment.steps * len(assignment.steps_done))


def _fingerprint(terms: Iterable[int]) -> str:
    return f"{sum(terms) % 2**64:016x}"
