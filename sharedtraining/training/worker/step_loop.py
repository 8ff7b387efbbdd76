"""A worker's side of the rounds. Every strategy, under Spark and under ParallelWrapper, runs this one loop."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from sharedtraining.coordination.task import Connection
from sharedtraining.data.dataset import DataSet
from sharedtraining.data.order import PARTS
from sharedtraining.data.rows import count
from sharedtraining.metrics.history import WORKER_PHASES
from sharedtraining.training.messages import Round, RoundOrder, Train, Update, WorkerStats
from sharedtraining.training.serialization import Packed
from sharedtraining.training.strategies.base import Work
from sharedtraining.training.strategies.choice import Payload
from sharedtraining.training.strategies.divergence_guard import STEPS_OVER_LIMIT
from sharedtraining.training.worker.batches import PartitionBatches, StepRows, StreamedBatches, seed_generators
from sharedtraining.training.worker.replica import Replica

_DATA, _COMPUTE, _ENCODE, _WAIT, _APPLY = range(len(WORKER_PHASES))


@dataclass(frozen=True)
class _Step:
    """A step's batches, ready for the model. Its `key` seeds its random numbers."""

    key: tuple[int, ...]
    batches: list[DataSet]
    examples: int
    rows: StepRows


class StepLoop:
    """Serves one connection.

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
        self._train, self._clock, route = train, time.perf_counter_ns(), self._connection.route
        self._source.start(train)
        order: RoundOrder | None = train.order
        while order is not None:
            if is_replay := route.is_behind:  # These rounds have gone on without this worker.
                self._replica.advance_scheduler(order.steps[0], train.validation_loss)
            else:
                self._take_steps(order)
                self._send_update(order)
                self._load(order, wait=False)  # While the round travels.
            answer, slices = self._connection.answer(Round, Payload)
            self._lap(_WAIT)
            gradients = self._replica.strategy_side.apply(order.config, slices, answer.note)
            del slices
            self._lap(_APPLY)
            if gradients is not None:
                self._replica.step_on(gradients, order.config)
                del gradients
                self._lap(_APPLY if is_replay else _COMPUTE)
            if answer.buffers is not None and answer.buffer_source != self._connection.index:
                self._replica.buffers.follow(answer.buffers.value())
            self._lap(_APPLY)
            order = answer.order

    def _pace(self, order: RoundOrder) -> tuple[int, int]:
        """This worker's steps in the round, and the parts in each. Only a lone step is cut short."""
        steps = order.loads.get(self._connection.index, 1) * order.config.steps
        return (round(steps), PARTS) if steps >= 1 else (1, max(1, round(steps * PARTS)))

    def _take_steps(self, order: RoundOrder) -> None:
        stats, own_steps, started = self.stats, min(self._pace(order)[0], len(order.steps)), time.perf_counter()
        for number in range(own_steps):
            step = self._load(order, wait=True)
            times = order.steps[number * len(order.steps) // own_steps]
            self._replica.advance_scheduler(times, self._train.validation_loss)
            if step is None:
                continue
            if step.batches:
                self._train_on(step, order)
            stats.steps, stats.parts = stats.steps + 1, stats.parts + step.rows.parts
            stats.done, stats.cursor, self._loaded = step.rows.done, step.rows.cursor, None
            stats.borrowed += step.rows.borrowed
            self._lap(_COMPUTE)
            if self._steps_over_limit >= STEPS_OVER_LIMIT:
                stats.is_over_limit, self._steps_over_limit = True, 0
                return
            if order.seconds is not None and time.perf_counter() - started > order.seconds:
                return

    def _train_on(self, step: _Step, order: RoundOrder) -> None:
        seed_generators(self._replica.device, *step.key)
        loss, stats = self._replica.train_on(step.batches, order.config), self.stats
        stats.examples += step.examples
        stats.loss_sum += loss.mean * loss.count
        stats.loss_count += loss.count
        stats.shape = loss.shape or stats.shape
        is_over = order.loss_limit is not None and loss.count and loss.mean > order.loss_limit
        self._steps_over_limit = self._steps_over_limit + 1 if is_over else 0

    def _load(self, order: RoundOrder, wait: bool) -> _Step | None:
        """The coming step's batches, which are kept until it is taken."""
        if self._loaded is None and (rows := self._source.take(self._pace(order)[1], wait)) is not None:
            epoch, objective = self._train.epoch, self._replica.objective
            key = (epoch.seed, epoch.number, len(epoch.cursors), *rows.key)
            if objective.feed.transform is not None:
                seed_generators(self._replica.device, *key, 0)
            batches = [objective.batch(batch) for batch in rows.batches]
            self._loaded = _Step(key, batches, sum(map(count, rows.batches)), rows)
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
        self._connection.contribute(head, shares, Payload, merge, replica.strategy.is_dense, grace=order.grace)
        self._lap(_WAIT)

    def _lap(self, phase: int) -> None:
        """Count the time since the last call towards this phase."""
        now = time.perf_counter_ns()
        self.stats.micros[phase] += (now - self._clock) // 1000
        self._clock = now
