"""Ends the wait of a Spark job that a listener starts while the fit's own tasks hold every slot."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from pyspark.sql import SparkSession

from sharedtraining.errors import TrainingError
from sharedtraining.spark import cluster

_CHECK_SECONDS = 0.5
_TAG = "sharedtraining-listener-"


def refusing_starved_jobs(
    spark: SparkSession, workers: int, slot_timeout: float
) -> contextlib.AbstractContextManager[None]:
    """Within it, this thread's jobs are cancelled if no slot is left for them. If executors may come, it waits.

    Call it before the workers start: under Spark Connect, counting the slots takes a job.
    """
    if cluster.is_connect(spark) and (cluster.is_elastic(spark) or cluster.slots(spark) > workers):
        return contextlib.nullcontext()
    return _watching(spark, workers, slot_timeout)


def allow_waiting(spark: SparkSession) -> None:
    """For a thread that has inherited the watch, but whose jobs are meant to wait for slots."""
    for tag in () if cluster.is_connect(spark) else spark.sparkContext.getJobTags():
        if tag.startswith(_TAG):
            spark.sparkContext.removeJobTag(tag)


@contextlib.contextmanager
def _watching(spark: SparkSession, workers: int, slot_timeout: float) -> Iterator[None]:
    tag, is_over, was_cancelled = _TAG + uuid.uuid4().hex, threading.Event(), threading.Event()
    patience = slot_timeout if cluster.is_elastic(spark) else 0.0
    context: Any = None if cluster.is_connect(spark) else spark.sparkContext

    def is_starved() -> bool:
        tracker = context.statusTracker()
        jobs = set(context._jsc.sc().statusTracker().getJobIdsForTag(tag)) & set(tracker.getActiveJobsIds())
        return bool(jobs) and cluster.slots(spark) <= workers

    def watch() -> None:
        fed = time.monotonic()
        while not is_over.wait(_CHECK_SECONDS):
            if context is None:
                if spark.interruptTag(tag):
                    was_cancelled.set()
            elif not is_starved():
                fed = time.monotonic()
            elif time.monotonic() - fed > patience:
                was_cancelled.set()
                context.cancelJobsWithTag(tag)

    watcher = threading.Thread(target=watch, name=tag, daemon=True)
    spark.addTag(tag) if context is None else context.addJobTag(tag)
    watcher.start()
    try:
        yield
    except Exception as error:
        is_over.set()
        watcher.join()
        if was_cancelled.is_set() and "cancel" in str(error).lower():
            raise TrainingError(
                f"a listener started a Spark job, which would wait for ever: the fit's {workers} workers hold every "
                "task slot. Pass validation data to fit, run the model on the driver, or lower num_workers"
            ) from error
        raise
    finally:
        is_over.set()
        watcher.join()
        spark.removeTag(tag) if context is None else context.removeJobTag(tag)
