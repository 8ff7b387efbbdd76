"""The place in data that the coordinator reads itself, batch by batch, and sends to the workers a few steps ahead."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sharedtraining.coordination.group import WorkerGroup
from sharedtraining.data.dataset import DataSet, MultiDataSet
from sharedtraining.data.order import PARTS
from sharedtraining.data.portable import to_columns
from sharedtraining.data.rows import Form, Rows, as_dataset, count, flatten, to_rows
from sharedtraining.errors import DataError
from sharedtraining.training.coordinator.position import DataPosition
from sharedtraining.training.messages import Batches, Ready
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.state import Progress


@dataclass(frozen=True)
class Stream:
    """The user's iterable of batches. `prefetch` is the number of steps that are sent ahead of need."""

    batches: Iterable[Any]
    form: Form
    prefetch: int

    def rows(self, batch: Any) -> Rows:
        """A copy, as the batch may be sent after its iterable has used its memory again."""
        if isinstance(batch, tuple | list) and len(batch) != 2:
            batch = MultiDataSet(batch[:-1], batch[-1:]) if len(batch) > 2 else DataSet(*batch)
        elif isinstance(batch, Mapping) or hasattr(batch, "shape"):
            batch = DataSet(batch)
        return {key: column.copy() for key, column in to_rows(flatten(as_dataset(batch)), self.form).items()}


class StreamPosition(DataPosition):
    """The assignment's `steps` are those sent so far: an epoch's end is known only when the batches run out."""

    def __init__(self, progress: Progress, spec: TrainingSpec, stream: Stream):
        super().__init__(progress, spec, 1)
        self._stream = stream

    @property
    def epoch_is_complete(self) -> bool:
        return self._unread is None and super().epoch_is_complete

    def start(self, group: WorkerGroup, ready: Sequence[Ready]) -> int:
        self._group = group
        self.assign([0] * len(ready))
        dataset: Any = getattr(self._stream.batches, "dataset", None)
        return len(dataset) if hasattr(dataset, "__len__") else 0

    def assign(self, left: Sequence[int]) -> None:
        super().assign(left)
        self._unread: Iterator[Rows] | None = filter(count, map(self._stream.rows, self._stream.batches))
        self.read_ahead(1)
        if not self.assignment.steps:
            raise DataError(f"there are no batches for epoch {self.progress.epoch + 1}")

    def next_steps(self, rates: Mapping[int, float], most: int) -> list[int]:
        self._send_until(max(self.assignment.steps_done) + most)
        return super().next_steps(rates, most)

    def read_ahead(self, steps: int) -> None:
        self._send_until(max(self.assignment.steps_done) + 2 * steps + self._stream.prefetch)

    def _send_until(self, steps: int) -> None:
        assignment, workers = self.assignment, self._group.size
        read: dict[int, list[Rows]] = {}
        was_open = self._unread is not None
        while self._unread is not None and assignment.steps < steps:
            if batches := list(itertools.islice(self._unread, workers * self._accumulation)):
                read[assignment.steps] = batches
                assignment.steps += 1
            else:
                self._unread = None
        end = assignment.steps if was_open and self._unread is None else None
        for worker, member in self._group.active.items() if read or end else ():
            own = {step: list(map(to_columns, batches[worker::workers])) for step, batches in read.items()}
            self._group.send([member], Batches(self.epoch_number, own, end))

    def _scheduler_steps(self, parts_of_all_workers: int) -> int:
        steps = parts_of_all_workers // (PARTS * self._group.size)
        return self.assignment.scheduler_range[0] + self._scheduler_by_step * steps
