"""The training masters: repartition, broadcast a worker, `mapPartitions`, process the results."""

import abc
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from pyspark.sql import SparkSession

from sharedtraining.coordination.launches import Job, run_launches
from sharedtraining.coordination.resizing import Resizer
from sharedtraining.coordination.task import Launch
from sharedtraining.encoding.thresholds import ResidualClipping, TargetSparsityThreshold, ThresholdAlgorithm
from sharedtraining.errors import require_count
from sharedtraining.spark import cluster, sizing
from sharedtraining.spark.background import background_job
from sharedtraining.spark.layout import Layout, laid_out
from sharedtraining.spark.listener_jobs import refusing_starved_jobs
from sharedtraining.spark.repartition import Repartition, Repartitioner
from sharedtraining.spark.sources import FrameSource, Source
from sharedtraining.spark.tasks import TaskSettings
from sharedtraining.spark.warm_up import warming_up
from sharedtraining.spark.worker import SharedTrainingWorker, broadcast
from sharedtraining.training.coordinator.coordinator import Coordinator
from sharedtraining.training.strategies.averaging import ParameterAveraging
from sharedtraining.training.strategies.base import Strategy
from sharedtraining.training.strategies.gradient_exchange import GradientExchange
from sharedtraining.training.strategies.threshold_sharing import ThresholdSharing
from sharedtraining.transport.config import TransportConfig
from sharedtraining.transport.server import Server


@dataclass(frozen=True)
class TrainingMaster(abc.ABC):
    """What all masters share.

    Attributes:
        num_workers: By default one for each task slot that the cluster is set up for, or fewer for little data.
        batch_size_per_worker: The most examples in one worker's batch.
        seed: Decides the order of the examples, and dropout.
        repartition: When to divide the examples equally. Otherwise each partition is one worker's share.
        repartitioner: Takes the place of the equal division.
        transport: Network settings.
    """

    num_workers: int | None = None
    batch_size_per_worker: int = 64
    seed: int = 0
    _: KW_ONLY
    repartition: Repartition = Repartition.ALWAYS
    repartitioner: Repartitioner | None = None
    transport: TransportConfig = field(default_factory=TransportConfig)

    def __post_init__(self) -> None:
        if self.num_workers is not None:
            require_count("num_workers", self.num_workers)
        require_count("batch_size_per_worker", self.batch_size_per_worker)
        require_count("seed", self.seed, least=0)
        object.__setattr__(self, "repartition", Repartition(self.repartition))
        if not isinstance(self.transport, TransportConfig):
            raise TypeError(f"transport must be a TransportConfig, not {self.transport!r}")
        if not (self.repartitioner is None or callable(self.repartitioner)):
            raise TypeError("repartitioner must be a function of (data, min_per_worker, num_workers)")

    @abc.abstractmethod
    def strategy(self) -> Strategy:
        """What the workers send each other."""

    def is_adaptive(self, spark: SparkSession) -> bool:
        """Whether timings may change who trains on what, and how much is sent."""
        return False

    def execute_training(
        self, spark: SparkSession, source: Source, validation: Source | None, coordinator: Coordinator
    ) -> None:
        """Repartition, broadcast a worker, run it in `mapPartitions`, and process the results into the user's model."""
        timing, settings = coordinator.stats.timing, TaskSettings.of(spark)

        @contextlib.contextmanager
        def start(launch: Launch) -> Iterator[Job]:
            """There is a second launch only if workers are lost for good, or the free slots change."""
            with contextlib.ExitStack() as stack:
                with timing("repartition"):
                    map_partitions = (layout if launch.number == 1 else layout.recounted()).repartition(launch.workers)
                with timing("broadcast"):
                    worker = SharedTrainingWorker.of(coordinator.setup, launch, settings)
                    train = stack.enter_context(broadcast(spark, worker))
                starved: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
                if coordinator.config.listeners:
                    starved = refusing_starved_jobs(spark, launch.workers, self.transport.slot_timeout)
                with timing("map_partitions"), background_job(spark, lambda: map_partitions(train)) as job, starved:
                    yield job

        with contextlib.ExitStack() as stack:
            server = stack.enter_context(Server(cluster.coordinator_address(spark, self.transport), self.transport))
            with timing("count"):
                step_size, busy = coordinator.position.step_size, cluster.busy_slots(spark)
                layout = stack.enter_context(self.lay_out(spark, source, validation, step_size, warms_up=True))
            coordinator.position.describe_data(layout.largest_share, layout.fingerprint)
            workers, resizer = layout.workers, None
            if coordinator.config.adaptive:
                spares = functools.partial(sizing.spares, spark, isinstance(layout.source, FrameSource))
                resizer = Resizer(workers, spares, coordinator.seconds_left)
                if (workers := sizing.free_slots(spark, workers, busy)) < layout.workers:
                    coordinator.starting_short(workers, layout.workers)
            results = run_launches(coordinator, server, workers, start, resizer)
        with timing("process_results"):
            coordinator.commit(results)

    @contextlib.contextmanager
    def lay_out(
        self, spark: SparkSession, source: Source, validation: Source | None, step_size: int, warms_up: bool = False
    ) -> Iterator[Layout]:
        """Count the data and plan its shares, for workers whose steps have `step_size` examples."""
        workers = sizing.wanted_workers(spark, self.num_workers, self.is_adaptive(spark))

        def workers_for(examples: int) -> int:
            return workers if self.num_workers else sizing.fitted_to_data(workers, examples, step_size)

        with contextlib.ExitStack() as stack:
            if self.is_adaptive(spark):
                stack.enter_context(sizing.steady_partitions(spark, workers))
            if warms_up:  # An RDD is counted by the very processes that would be loading.
                stack.enter_context(warming_up(spark, workers if isinstance(source, FrameSource) else 0))
            how = self.batch_size_per_worker, self.repartition, self.repartitioner, workers_for
            yield stack.enter_context(laid_out(source, validation, workers, *how))


@dataclass(frozen=True, kw_only=True)
class SharedTrainingMaster(TrainingMaster):
    """Trains with threshold-encoded sharing of updates, or with rounded gradients where the link has room for those.

    Setting `threshold_algorithm`, `residual_post_processor` or a number of `steps_per_round` asks for updates.

    Attributes:
        threshold_algorithm: Chooses which entries of an update are sent.
        residual_post_processor: Limits what is held back. By default nothing is ever discarded.
        compression: False averages whole gradients at every step, as DistributedDataParallel does.
        steps_per_round: The optimizer steps between two exchanges of updates; "auto" weighs a round's cost.
        adaptive: Whether the fit follows the clock: it measures that cost, gives slow workers less to do, does not wait
            for a stalled one, and grows with the free slots. Without, equal runs give equal weights. By default it is
            on, unless the master is `local[...]`.
    """

    threshold_algorithm: ThresholdAlgorithm = field(default_factory=TargetSparsityThreshold)
    residual_post_processor: ResidualClipping | None = None
    compression: bool = True
    steps_per_round: int | Literal["auto"] = "auto"
    adaptive: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps_per_round != "auto":
            require_count('steps_per_round, unless it is "auto",', self.steps_per_round)
        if not isinstance(self.adaptive, bool | None):
            raise TypeError(f"adaptive must be True, False or None, not {self.adaptive!r}")
        if isinstance(self.threshold_algorithm, type) or not isinstance(self.threshold_algorithm, ThresholdAlgorithm):
            raise TypeError(
                f"threshold_algorithm must be a policy such as AdaptiveThreshold(), not {self.threshold_algorithm!r}. "
                "To send whole gradients, pass compression=False"
            )
        if not isinstance(self.residual_post_processor, ResidualClipping | None):
            raise TypeError("residual_post_processor must be a ResidualClipping or None")

    def strategy(self) -> Strategy:
        if not self.compression:
            return GradientExchange()
        return ThresholdSharing(self.threshold_algorithm, self.residual_post_processor, self.steps_per_round)

    def is_adaptive(self, spark: SparkSession) -> bool:
        return not cluster.is_local_thread_pool(spark) if self.adaptive is None else self.adaptive


@dataclass(frozen=True)
class ParameterAveragingTrainingMaster(TrainingMaster):
    """Trains each worker alone, and averages weights and buffers every few steps and at the end of each epoch.

    Attributes:
        averaging_frequency: The optimizer steps between two averages.
        average_optimizer_state: Whether momentum and the like are averaged too.
    """

    averaging_frequency: int = 5
    average_optimizer_state: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("averaging_frequency", self.averaging_frequency)

    def strategy(self) -> Strategy:
        return ParameterAveraging(self.averaging_frequency, self.average_optimizer_state)
