"""Where a worker's batches come from: its own partition and what others lend it, or a stream from the coordinator."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np
import torch

from sharedtraining.data import portable
from sharedtraining.data.order import PARTS, EpochOrder, split_into_batches
from sharedtraining.data.partition import LocalPartition
from sharedtraining.data.rows import Rows, count, take
from sharedtraining.training.messages import Batches, Epoch, Lend, Loan, Train

_MOST_CHUNKS_IN_A_LOAN = 16


@dataclass(frozen=True)
class StepRows:
    """The batches of one optimizer step, which may be none.

    Attributes:
        key: Its place in the data, which seeds its random numbers.
        parts: The parts that it covers, of which some are `borrowed`.
        done, cursor: The worker's own parts that are used after it, and its cursor then.
    """

    batches: list[Rows]
    key: tuple[int, ...]
    parts: int
    done: int
    cursor: int = 0
    borrowed: int = 0


class PartitionBatches:
    """Serves one connection. It takes its own parts from the front, lends them from the back, and uses loans first."""

    def __init__(self, partition: LocalPartition, batch_size: int, worker: int):
        self._partition, self._batch_size, self._worker = partition, batch_size, worker
        self._train: Train | None = None
        self._loans: deque[tuple[Loan, Rows]] = deque()

    def order(self, epoch: Epoch) -> EpochOrder:
        return EpochOrder(self._partition.ids, epoch.seed, epoch.number, epoch.cursors, epoch.ranges)

    def start(self, train: Train) -> None:
        """Within an assignment, this worker knows its place better than the coordinator does."""
        if self._train is None or self._train.epoch != train.epoch:
            self._train, self._order, self._next, self._end = train, self.order(train.epoch), train.first, train.end

    def take(self, parts: int, wait: bool) -> StepRows | None:
        """The next step, of at most this many parts. None if the worker has none left."""
        pieces, borrowed, place = list[Rows](), 0, (self._worker, self._next)
        while self._loans and borrowed < parts:
            loan, rows = self._loans[0]
            place, size = (loan.lender, loan.first + loan.used), min(parts - borrowed, loan.left)
            pieces.append(take(rows, slice(*loan.offsets[[loan.used, loan.used + size]])))
            loan.used, borrowed = loan.used + size, borrowed + size
            if not loan.left:
                self._loans.popleft()
        first, self._next = self._next, min(self._end, self._next + parts - borrowed)
        if not (parts := borrowed + self._next - first):
            return None
        start, stop = self._offset(first), self._offset(self._next)
        if pieces := list(filter(count, pieces)):
            pieces += [self._partition.training.read(self._order.places(start, stop))] if start < stop else []
            rows = {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
            batches = [take(rows, own) for own in split_into_batches(np.arange(count(rows)), self._batch_size)]
        else:
            places = split_into_batches(self._order.places(start, stop), self._batch_size)
            batches = list(map(self._partition.training.read, places))
        step, within = divmod(place[1], PARTS)
        key = (place[0], step, within) if within else (place[0], step)
        return StepRows(batches, key, parts, self._next, self._order.cursor(stop), borrowed)

    def lend(self, request: Lend) -> Loan:
        """Give up the last of this worker's parts. It may give fewer than were asked for, or none."""
        loan = Loan(self._worker, request.borrower)
        if self._train is None or self._train.epoch.number != request.epoch or self._next >= self._end:
            return loan
        first = max(self._next, self._end - request.parts)
        offsets = np.array([self._offset(part) for part in range(first, self._end + 1)])
        too_many = offsets[-1] - offsets[:-2] > _MOST_CHUNKS_IN_A_LOAN * self._partition.training.chunk_rows
        first, offsets = first + int(too_many.sum()), offsets[too_many.sum() :]
        try:
            if offsets[0] < offsets[-1]:
                loan.rows = portable.to_columns(self._partition.training.read(self._order.places(*offsets[[0, -1]])))
        except TypeError as error:
            return msgspec.structs.replace(loan, refusal=str(error))
        loan.first, loan.offsets, self._end = first, offsets - offsets[0], first
        loan.cursors = list(map(self._order.cursor, offsets))
        return loan

    def borrow(self, loan: Loan) -> None:
        self._loans.append((loan, portable.from_columns(loan.rows) or {("features", None): np.empty(0)}))

    def _offset(self, part: int) -> int:
        assert self._train is not None
        return self._order.offset(part, self._train.steps, self._batch_size)


class StreamedBatches:
    """`wait_for_more` returns when any message has come."""

    def __init__(self, wait_for_more: Callable[[], None], worker: int):
        self._wait_for_more, self._worker, self._epoch, self._step = wait_for_more, worker, -1, 0
        self._arrived: dict[tuple[int, int], list[Rows]] = {}
        self._ends: dict[int, int] = {}

    def add(self, message: Batches) -> None:
        if message.end is not None:
            self._ends = {message.epoch: message.end}
        for step, batches in message.steps.items():
            self._arrived[message.epoch, step] = list(map(portable.from_columns, batches))

    def start(self, train: Train) -> None:
        if self._epoch != train.epoch.number:
            self._epoch, self._step = train.epoch.number, train.first // PARTS

    def take(self, parts: int, wait: bool) -> StepRows | None:
        """Always a whole step. None at the epoch's end, or if the step has not come and it is not to `wait`."""
        place = self._epoch, self._step
        while wait and place not in self._arrived and self._step < self._ends.get(self._epoch, self._step + 1):
            self._wait_for_more()
        if place not in self._arrived:
            return None
        self._step += 1
        return StepRows(self._arrived.pop(place), (self._worker, place[1]), PARTS, self._step * PARTS)


def seed_generators(device: str, *key: int, only_torch: bool = False) -> None:
    """Seed what dropout and transforms draw from. `torch.manual_seed` would take ten times as long."""
    seed = hash(key) & 0xFFFFFFFF
    if not only_torch:
        random.seed(seed)
        np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.startswith("cuda"):
        torch.cuda.manual_seed(seed)
