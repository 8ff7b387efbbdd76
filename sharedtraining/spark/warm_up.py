"""Has the driver and the executors' Python processes load their code while Spark counts and shuffles a DataFrame."""

import contextlib
import gc
import os
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pyspark.sql import SparkSession

from sharedtraining.spark import cluster
from sharedtraining.spark.arrow import map_pickled
from sharedtraining.spark.background import background_job
from sharedtraining.spark.tasks import TRAINING_MODULES, import_modules

_warm_sessions: "weakref.WeakSet[SparkSession]" = weakref.WeakSet()


@contextlib.contextmanager
def warming_up(spark: SparkSession, workers: int) -> Iterator[None]:
    """For a session's first fit. Its errors are left for the fit to meet and explain."""
    with contextlib.ExitStack() as stack:
        if spark not in _warm_sessions:
            _warm_sessions.add(spark)
            stack.enter_context(ThreadPoolExecutor(1)).submit(_load_kernels)
            own_kernels = not cluster.is_local(spark)  # Otherwise they find the driver's in the cache.
            has_idle_cores = own_kernels or workers < (os.cpu_count() or 1)  # Without any, the job would only cost.
            reuses = cluster.setting(spark, "spark.python.worker.reuse", "true").lower() == "true"
            if workers and has_idle_cores and reuses:
                tasks = map_pickled(spark.range(workers, numPartitions=workers), lambda rows: _task(rows, own_kernels))
                stack.enter_context(background_job(spark, tasks.collect))
        yield


def _task(batches: Any, with_kernels: bool) -> list[None]:
    list(batches)  # Spark reuses a process only if its task has read all its input.
    _AfterTask(with_kernels)
    return []


class _AfterTask:
    """Garbage, which Spark's Python worker collects between two tasks.

    So the slot is free while the code loads. Unlike with a thread, the next task's own imports cannot cross these.
    """

    def __init__(self, with_kernels: bool):
        self._cycle, self._with_kernels = self, with_kernels
        gc.collect()  # Moves it to the oldest generation, which the rest of the task is unlikely to collect.

    def __del__(self) -> None:
        import_modules(*TRAINING_MODULES)
        if self._with_kernels:
            _load_kernels()


def _load_kernels() -> None:
    from sharedtraining.training.preload import load_kernels

    load_kernels()
