"""How many workers a fit wants, and the second job with which a smaller launch asks for more."""

import contextlib
import logging
import math
import threading
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch
from pyspark.sql import SparkSession

from sharedtraining.coordination.launches import Job
from sharedtraining.coordination.task import Launch, hold_slot
from sharedtraining.spark import cluster
from sharedtraining.spark.arrow import map_pickled
from sharedtraining.spark.background import background_job
from sharedtraining.spark.listener_jobs import allow_waiting
from sharedtraining.spark.tasks import TRAINING_MODULES, import_modules

log = logging.getLogger("sharedtraining")

# With fewer steps an epoch, the joined batch is so large a part of the data that more workers only cost quality.
_LEAST_STEPS_AN_EPOCH = 32
_WORKERS_WITHOUT_A_LIMIT = 16
_PARALLELISM = ("spark.sql.leafNodeDefaultParallelism", "spark.sql.adaptive.coalescePartitions.minPartitionNum")

_pins: Counter[tuple[int, str]] = Counter()
_pins_lock = threading.Lock()


def wanted_workers(spark: SparkSession, asked: int | None, may_grow: bool) -> int:
    """Before the data is counted. By default, one for each slot that the cluster has or may get, or for each GPU."""
    if asked is not None:
        return asked if may_grow else cluster.workers(spark, asked)
    enough = 0 if cluster.is_elastic(spark) else math.inf  # An idle elastic cluster has none to wait for.
    slots = cluster.slots(spark, enough if may_grow else None)
    if cluster.is_local_thread_pool(spark) and torch.cuda.device_count():
        return min(slots, torch.cuda.device_count())
    if not may_grow:
        return slots
    if not cluster.is_elastic(spark):
        return max(slots, cluster.configured_slots(spark))
    if most := cluster.setting(spark, "spark.dynamicAllocation.maxExecutors"):
        return max(slots, int(most) * cluster.slots_per_executor(spark))
    return max(slots, _WORKERS_WITHOUT_A_LIMIT)


def fitted_to_data(workers: int, examples: int, step_size: int) -> int:
    """The default number of workers, once the data is counted."""
    chosen = min(workers, max(2, examples // (step_size * _LEAST_STEPS_AN_EPOCH)))
    words = "Training on %d workers, with a joined batch of %d, for %d examples and %d task slots"
    log.info(words, chosen, chosen * step_size, examples, workers)
    return chosen


def free_slots(spark: SparkSession, wanted: int, busy_before: int) -> int:
    """How many workers to start with. Tasks beyond those that ran before the fit are its own, and end at once."""
    return max(1, min(wanted, cluster.slots(spark, enough=wanted) - min(busy_before, cluster.busy_slots(spark))))


def spares(spark: SparkSession, like_frame: bool, launch: Launch) -> contextlib.AbstractContextManager[Job]:
    """Spark keeps the Python processes of DataFrames and of RDDs apart, so they must be of the fit's own kind."""

    def task(rows: Any) -> list[None]:
        list(rows)  # Spark reuses a process only if its task has read all its input.
        import_modules(*TRAINING_MODULES)
        hold_slot(launch)
        return []

    if like_frame:
        tasks: Any = map_pickled(spark.range(0, launch.workers, 1, launch.workers), task)
    else:
        tasks = spark.sparkContext.parallelize([], launch.workers).mapPartitions(task)

    def run() -> list[Any]:
        allow_waiting(spark)
        return tasks.collect()

    return background_job(spark, run)


@contextlib.contextmanager
def steady_partitions(spark: SparkSession, workers: int) -> Iterator[None]:
    """Spark cuts a DataFrame by the cores of the moment, so a cluster that grows would renumber the examples.

    Within this, it goes by the present cores, or by the `workers` if those are more. The user's own settings stay.
    """
    if cluster.is_connect(spark):
        cores = int(cluster.slots(spark) * Fraction(cluster.setting(spark, "spark.task.cpus", "1")))
    else:
        cores = spark.sparkContext.defaultParallelism
    with _pins_lock:  # Another fit of this session may have set them already.
        own = [(id(spark), key) for key in _PARALLELISM if _pins[id(spark), key] or not spark.conf.get(key, None)]
        for pin in own:
            if not _pins[pin]:
                spark.conf.set(pin[1], max(cores, workers))
            _pins[pin] += 1
    try:
        yield
    finally:
        with _pins_lock:
            for pin in own:
                _pins[pin] -= 1
                if not _pins[pin]:
                    spark.conf.unset(pin[1])
