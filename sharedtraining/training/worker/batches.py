"""Where a worker's batches come from: its own partition, or a stream from the coordinator."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from sharedtraining.data.order import EpochOrder
from sharedtraining.data.partition import LocalPartition
from sharedtraining.data.rows import Rows
from sharedtraining.training.messages import Batches, Epoch, Train


@dataclass(frozen=True)
class StepRows:
    """The batches of one optimizer step, which may be none, and the worker's cursor after it."""

    batches: list[Rows]
    cursor: int = 0


class PartitionBatches:
    def __init__(self, partition: LocalPartition, batch_size: int):
        self._partition, self._batch_size = partition, batch_size
        self._epoch: Epoch | None = None

    def order(self, epoch: Epoch) -> EpochOrder:
        if epoch != self._epoch:
            self._epoch, self._order = epoch, EpochOrder(self._partition.ids, epoch.seed, epoch.number, epoch.cursors)
        return self._order

    def rows(self, train: Train, step: int, wait: bool) -> StepRows | None:
        places, cursor = self.order(train.epoch).step(step, train.steps, self._batch_size)
        return StepRows([self._partition.training.read(index) for index in places], cursor)


class StreamedBatches:
    """`wait_for_more` returns when any message has come."""

    def __init__(self, wait_for_more: Callable[[], None]):
        self._wait_for_more = wait_for_more
        self._arrived: dict[tuple[int, int], StepRows] = {}
        self._ends: dict[int, int] = {}

    def take(self, message: Batches) -> None:
        if message.end is not None:
            self._ends = {message.epoch: message.end}
        for step, batches in message.steps.items():
            rows = [{(field, slot): column for field, slot, column in batch} for batch in batches]
            self._arrived[message.epoch, step] = StepRows(rows)

    def rows(self, train: Train, step: int, wait: bool) -> StepRows | None:
        """Each step's are given once. Unless told to `wait`, None for those that have not come."""
        while wait and (train.epoch.number, step) not in self._arrived:
            if step >= self._ends.get(train.epoch.number, step + 1):
                return StepRows([])
            self._wait_for_more()
        return self._arrived.pop((train.epoch.number, step), None)


def seed_generators(device: str, *key: int, only_torch: bool = False) -> None:
    """Seed what dropout and transforms draw from. `torch.manual_seed` would take ten times as long."""
    seed = hash(key) & 0xFFFFFFFF
    if not only_torch:
        random.seed(seed)
        np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.startswith("cuda"):
        torch.cuda.manual_seed(seed)
