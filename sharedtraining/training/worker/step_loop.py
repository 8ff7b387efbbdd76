"""A worker's side of the rounds. Every strategy, under Spark and under ParallelWrapper, runs this one loop."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from sharedtraining.coordination.task import Connection
from sharedtraining.data.dataset import DataSet
from sharedtraining.data.rows import count
from sharedtraining.metrics.history import WORKER_PHASES
from sharedtraining.training.messages import Round, RoundOrder, Train, Update, WorkerStats
from sharedtraining.training.serialization import Packed
from sharedtraining.training.strategies.base import Work
from sharedtraining.training.strategies.choice import Payload
from sharedtraining.training.strategies.divergence_guard import STEPS_OVER_LIMIT
from sharedtraining.training.worker.batches import PartitionBatches, StreamedBatches, seed_generators
from sharedtraining.training.worker.replica import Replica

_DATA, _COMPUTE, _ENCODE, _WAIT, _APPLY = range(len(WORKER_PHASES))


@dataclass(frozen=True)
class _Step:
    """A step's batches, ready for the model. Its `key` is the place in the data, and seeds its random numbers."""

    key: tuple[int, ...]
    batches: list[DataSet]
    examples: int
    cursor: int


class StepLoop:
    """It does not know its place in the data: each Train says where to go on.

    Attributes:
        stats: Go with the next Update.
        last_examples: Of its latest round that had any, which is its weight in a snapshot.
    """

    def __init__(self, connection: Connection, replica: Replica, source: PartitionBatches | StreamedBatches):
        self._connection, self._replica, self._source = connection, replica, source
        self.stats = WorkerStats(connection.index, [0] * len(WORKER_PHASES))
        self._loaded: _Step | None = None
        self.last_examples = self._steps_over_limit = 0

    def run(self, train: Train) -> None:
        """Take part in rounds until the coordinator orders no further one."""
        self._train, self._step, self._clock = train, train.first_step, time.perf_counter_ns()
        order: RoundOrder | None = train.order
        while order is not None:
            self._take_steps(order)
            self._send_update(order)
            self._load(wait=False)  # While the round travels.
            answer, slices = self._connection.answer(Round, Payload)
            self._lap(_WAIT)
            gradients = self._replica.strategy_side.apply(order.config, slices, answer.note)
            del slices
            self._lap(_APPLY)
            if gradients is not None:
                self._replica.step_on(gradients, order.config)
                del gradients
                self._lap(_COMPUTE)
            if answer.buffers is not None and order.buffer_source != self._connection.index:
                self._replica.buffers.follow(answer.buffers.value())
            self._lap(_APPLY)
            order = answer.order

    def _take_steps(self, order: RoundOrder) -> None:
        for times in order.steps:
            step, stats = self._load(wait=True), self.stats
            self._replica.advance_scheduler(times, self._train.validation_loss)
            if step is not None and step.batches:
                seed_generators(self._replica.device, *step.key)
                loss = self._replica.train_on(step.batches, order.config)
                stats.examples += step.examples
                stats.loss_sum += loss.mean * loss.count
                stats.loss_count += loss.count
                stats.cursor, stats.shape = step.cursor, loss.shape or stats.shape
                is_over = order.loss_limit is not None and loss.count and loss.mean > order.loss_limit
                self._steps_over_limit = self._steps_over_limit + 1 if is_over else 0
            stats.steps += 1
            self._step, self._loaded = self._step + 1, None
            self._lap(_COMPUTE)
            if self._steps_over_limit >= STEPS_OVER_LIMIT:
                stats.is_over_limit, self._steps_over_limit = True, 0
                return

    def _load(self, wait: bool) -> _Step | None:
        """The coming step's batches, which are kept until it is taken."""
        epoch, objective = self._train.epoch, self._replica.objective
        key = (epoch.seed, epoch.number, len(epoch.cursors), self._connection.index, self._step)
        if self._loaded is None or self._loaded.key != key:
            self._loaded = None
            if (rows := self._source.rows(self._train, self._step, wait)) is not None:
                if objective.feed.transform is not None:
                    seed_generators(self._replica.device, *key, 0)
                batches = [objective.batch(batch) for batch in rows.batches]
                self._loaded = _Step(key, batches, sum(map(count, rows.batches)), rows.cursor)
        self._lap(_DATA)
        return self._loaded

    def _send_update(self, order: RoundOrder) -> None:
        """Send what the steps since the last Update gave."""
        stats, replica, side, config = self.stats, self._replica, self._replica.strategy_side, order.config
        shares, note = [None] * config.slices, None
        if stats.examples:
            shares, note = side.shares(config, Work(stats.worker, stats.examples, stats.loss_count)), side.note
            self.last_examples = stats.examples
        replica.clear_gradients()
        is_source = order.buffer_source == stats.worker
        buffers = Packed.of(replica.buffers.lead()) if is_source else None
        backup = Packed.of(replica.buffers.unwatched()) if is_source and order.backup else None
        stats.threshold, stats.density, stats.trains_more = side.threshold, side.density, replica.trains_more()
        self._lap(_ENCODE)
        self.stats = WorkerStats(stats.worker, [0] * len(WORKER_PHASES))

        def merge(index: int, given: Iterable[Payload]) -> Payload:
            self._lap(_WAIT)
            merged = replica.merger.merge(config, index, filter(None, given))
            self._lap(_ENCODE)
            return merged

        head = Update(stats, note, buffers, backup)
        self._connection.contribute(head, shares, Payload, merge, in_turn=replica.strategy.is_dense)
        self._lap(_WAIT)

    def _lap(self, phase: int) -> None:
        """Count the time since the last call towards this phase."""
        now = time.perf_counter_ns()
        self.stats.micros[phase] += (now - self._clock) // 1000
        self._clock = now
