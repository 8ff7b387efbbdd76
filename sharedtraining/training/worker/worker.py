"""A worker: stores its partition, joins the coordinator, and does as that says until it is stopped."""

import contextlib
import functools
import pickle
import socket
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sharedtraining.coordination.messages import Message
from sharedtraining.coordination.task import Connection, Launch, Stopped, Unreachable, run_task
from sharedtraining.data.partition import Chunk, LocalPartition
from sharedtraining.data.scratch import DEFAULT_SCRATCH, Scratch
from sharedtraining.errors import TrainingError
from sharedtraining.model.objective import Objective
from sharedtraining.training.messages import (
    Average,
    Batches,
    Lend,
    Load,
    Loan,
    Prepare,
    Ready,
    Report,
    ReportRequest,
    Switch,
    Train,
    Validate,
)
from sharedtraining.training.serialization import Packed
from sharedtraining.training.state import TrainingState
from sharedtraining.training.strategies import snapshots
from sharedtraining.training.strategies.base import Strategy
from sharedtraining.training.worker.batches import PartitionBatches, StreamedBatches
from sharedtraining.training.worker.replica import Replica
from sharedtraining.training.worker.step_loop import StepLoop
from sharedtraining.training.worker.validation import validate


@dataclass(frozen=True)
class WorkerSetup:
    """What all workers of a fit are given. `pickled` holds the TrainingSpec and the Feeds, without any weights."""

    pickled: bytes
    strategy: Strategy
    batch_size: int


@dataclass(frozen=True)
class SharedTrainingResult:
    """What a worker's task returns. Weights go through the coordinator instead, clear of Spark's limit on results.

    Attributes:
        worker: The index of its partition.
        host: Where it ran, for `stats.hosts`.
        load_seconds: The time it took to store its data and build its model, for `stats.load_seconds`.
        checksum: Of its shared weights, which must equal the driver's before the user's model is changed.
    """

    worker: int
    host: str
    load_seconds: float
    checksum: int


def work(
    setup: WorkerSetup,
    launch: Launch,
    index: int,
    chunks: Iterable[Chunk] | None,
    scratch: Scratch = DEFAULT_SCRATCH,
    device: str = "cpu",
) -> SharedTrainingResult | Unreachable | None:
    """The whole task of worker `index`. The other arguments are a Worker's."""
    with contextlib.closing(Worker(setup, chunks, scratch, device)) as worker:
        return run_task(launch, index, worker.serve)


class Worker:
    """Trains on `chunks`, which it stores in `scratch`; without any, on what the coordinator sends.

    It keeps its data and its model over several connections.
    """

    def __init__(self, setup: WorkerSetup, chunks: Iterable[Chunk] | None, scratch: Scratch, device: str):
        self._setup, self._partition, self._chunks, self._device = setup, LocalPartition(scratch), chunks, device
        self._load_seconds: float | None = None

    def close(self) -> None:
        self._partition.close()

    def serve(self, connection: Connection) -> SharedTrainingResult | None:
        """Follow the coordinator over one connection. A worker that was never sent the weights has no result."""
        self._connection, self._stream = connection, StreamedBatches(connection.route.wait, connection.index)
        self._own_batches = PartitionBatches(self._partition, self._setup.batch_size, connection.index)
        self._loop: StepLoop | None = None
        self._mean: dict[str, Tensor] = {}
        connection.interrupt = self._interrupt
        with contextlib.suppress(Stopped):
            while True:
                match connection.receive():
                    case Prepare(epoch):
                        self._prepare()
                        partition = self._partition
                        examples = len(partition.ids)
                        left = len(self._own_batches.order(epoch)) if epoch.cursors else examples
                        connection.send(Ready(examples, left, len(partition.held_out), *partition.fingerprints))
                    case Load() as load:
                        self._load(load, is_first=self._loop is None)
                        del load  # It holds a copy of the model.
                        source = self._stream if self._chunks is None else self._own_batches
                        self._loop = self._loop or StepLoop(connection, self._replica, source)
                        self._loop.last_examples, self._mean = 0, {}
                    case Switch(choice, tensors):
                        self._replica.switch(
                            choice.applied_to(self._setup.strategy), tensors.value() if tensors else None
                        )
                    case Average() as average:
                        self._average(average)
                    case Train() as train if self._loop is not None:
                        self._mean = {}
                        self._loop.run(train)
                    case ReportRequest() as request:
                        self._report(request)
                    case Validate(tensors):
                        with self._replica.evaluating_with(self._mean | tensors.value()):
                            connection.send(validate(self._validator, self._partition, self._setup.batch_size))
        if self._loop is None or self._load_seconds is None:
            return None
        checksum = self._replica.checksum()
        return SharedTrainingResult(connection.index, socket.gethostname(), self._load_seconds, checksum)

    def _interrupt(self, message: Message) -> bool:
        """Deal at once with the messages that cannot wait for the end of a round."""
        if isinstance(message, Batches):
            self._stream.add(message)
        elif isinstance(message, Lend):
            self._connection.send(self._own_batches.lend(message))
        elif isinstance(message, Loan):
            self._own_batches.borrow(message)
        elif isinstance(message, ReportRequest) and message.is_urgent:
            self._report(message)
        else:
            return False
        return True

    def _prepare(self) -> None:
        if self._load_seconds is not None:
            return
        started = time.perf_counter()
        try:
            spec, feed, validation_feed = pickle.loads(self._setup.pickled)
        except (ImportError, AttributeError) as error:
            raise TrainingError(
                f"cannot load the model or one of your functions: {error}. "
                "Install that package on the executors, or ship it with --py-files"
            ) from error
        self._replica = Replica(spec, feed, self._device)
        self._validator = Objective(spec.model, spec.loss, spec.step_fn, validation_feed or feed, self._device, True)
        self._partition.fill(_from_spark(self._chunks or ()))
        self._load_seconds = time.perf_counter() - started
        if feed.transform is not None:
            self._check_transform(shared_with_validation=validation_feed is None)

    def _check_transform(self, shared_with_validation: bool) -> None:
        objective, partition, size = self._replica.objective, self._partition, self._setup.batch_size
        if len(partition.training):
            rows = partition.training.read(np.arange(min(size, len(partition.training))))
            objective.feed.require_weights_stay_with_rows(rows, objective.floats)
        if len(partition.held_out) and shared_with_validation:
            rows = partition.held_out.read(partition.held_out_order[:size])
            if objective.feed.is_random(rows, objective.floats):
                raise TrainingError(
                    "the transform is random, and would distort the validation data. Pass a validation_transform "
                    "without the random part; for none at all, validation_transform=lambda batch: batch"
                )

    def _load(self, load: Load, is_first: bool) -> None:
        state, strategy = TrainingState.from_plain(load.state.value()), load.strategy.applied_to(self._setup.strategy)
        self._replica.load(load.tensors.value(), state, load.trained, strategy)
        if is_first and len(unusual := self._partition.unusual):
            usual = np.arange(len(unusual), min(len(self._partition.training), self._setup.batch_size))
            self._replica.objective.rehearse(self._partition.training.read(np.append(unusual, usual)))

    def _average(self, average: Average) -> None:
        assert self._loop is not None
        replica, config, examples = self._replica, average.config, self._loop.last_examples
        shares = snapshots.shares_of(replica.local, examples, config.slices) if examples else [None] * config.slices
        merge = functools.partial(snapshots.merge, replica.merger, config)
        self._connection.contribute(average, shares, Packed | None, merge, in_turn=True)
        self._mean = snapshots.joined(replica.shared, self._connection.answer(Average, Packed)[1])

    def _report(self, request: ReportRequest) -> None:
        replica = self._replica
        tensors = dict(replica.local.views if request.weights else {}) | replica.other_changed_tensors()
        state = Packed.of(replica.state().to_plain()) if request.state else None
        self._connection.send(Report(replica.checksum(), Packed.of(tensors), state))


def _from_spark(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """The stream of chunks breaks when an executor with shuffle files dies. Another attempt may then do better."""
    try:
        yield from chunks
    except OSError as error:
        raise ConnectionError(f"the stream of data broke: {error}") from error
