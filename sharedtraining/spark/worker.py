"""The object that is broadcast to the executors and run on each partition."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from pyspark.sql import SparkSession

from sharedtraining.coordination.task import Launch, Unreachable, run_task
from sharedtraining.data.partition import Chunk
from sharedtraining.spark import cluster
from sharedtraining.spark.tasks import TRAINING_MODULES, TaskSettings, task_index, with_attempt

if TYPE_CHECKING:  # A task imports torch only once the coordinator has admitted it.
    from sharedtraining.training.worker.worker import SharedTrainingResult, Worker, WorkerSetup


@dataclass(frozen=True)
class SharedTrainingWorker:
    """Holds the model's structure, and the coordinator's address and keys. The weights come from the coordinator."""

    pickled_setup: bytes
    launch: Launch
    settings: TaskSettings

    @classmethod
    def of(cls, setup: "WorkerSetup", launch: Launch, settings: TaskSettings) -> Self:
        return cls(pickle.dumps(setup), launch, settings)

    def train(self, chunks: Iterable[Chunk]) -> "SharedTrainingResult | Unreachable | None":
        """Train on one partition, inside its Spark task."""
        with contextlib.ExitStack() as stack:
            worker = functools.cache(lambda: stack.enter_context(self._started(chunks)))
            return run_task(with_attempt(self.launch), task_index(), lambda connection: worker().serve(connection))

    @contextlib.contextmanager
    def _started(self, chunks: Iterable[Chunk]) -> Iterator["Worker"]:
        with self.settings.torch_task(*TRAINING_MODULES) as device:
            from sharedtraining.training.worker.worker import Worker

            setup = pickle.loads(self.pickled_setup)
            with contextlib.closing(Worker(setup, chunks, self.settings.scratch(), device)) as worker:
                yield worker


@contextlib.contextmanager
def broadcast(spark: SparkSession, worker: SharedTrainingWorker) -> Iterator[Callable[[Iterable[Chunk]], object]]:
    """The task that runs the worker. Spark Connect has no broadcasts, so there the worker travels in the task."""
    if cluster.is_connect(spark):
        yield worker.train
        return
    shared = spark.sparkContext.broadcast(worker)
    try:
        yield lambda chunks: shared.value.train(chunks)
    finally:
        shared.destroy()
