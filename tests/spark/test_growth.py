"""Adaptive fits on slots that another job holds at first, and the default number of workers."""

import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from sharedtraining import Listener, SharedTrainingMaster
from sharedtraining.spark import cluster, sizing
from tests.faults import Script, X, Y, pairs
from tests.support import digits, frame, network, wait_until


@contextlib.contextmanager
def holding(spark, directory, slots):
    def hold(slot):
        (directory / f"held-{slot}").touch()
        wait_until((directory / "free").exists)

    with ThreadPoolExecutor() as pool:
        pool.submit(spark.sparkContext.parallelize(range(slots), slots).foreach, hold)
        try:
            wait_until(lambda: len(list(directory.glob("held-*"))) == slots)
            yield
        finally:
            (directory / "free").touch()


@dataclass
class SlowUntilGrown(Script):
    """With so much time left, growing is worth a launch."""

    def __call__(self, model, batch):
        time.sleep(0.3 * (not (self.directory / "grown").exists()))
        return super().__call__(model, batch)


def from_files(spark, directory):
    np.savetxt(directory / "rows.csv", np.column_stack([X, Y]), "%g", ",")
    rows = spark.read.csv(str(directory / "rows.csv"), ", ".join(f"c{i} float" for i in range(65)) + ", label long")
    return rows.selectExpr(f"array({','.join(rows.columns[:-1])}) as features", "label")


@pytest.mark.parametrize(("data", "is_told"), [(from_files, True), (lambda spark, _: pairs(spark), False)])
def test_a_fit_starts_on_the_free_slot_and_takes_up_the_others_when_they_come(
    spark, tmp_path, data, is_told, monkeypatch
):
    """Under Spark Connect it is not told which slots are busy, and finds out by waiting."""
    if not is_told:
        monkeypatch.setattr(cluster, "busy_slots", lambda _: 0)

    class Free(Listener):
        def on_round(self, run):
            (tmp_path / ("grown" if len(run.stats.examples_per_worker) > 1 else "free")).touch()

        def on_epoch(self, run):
            if run.epoch == 7:  # It goes on asking for the other two, though a listener's job would be refused.
                time.sleep(0.7)
                assert len(spark.sparkContext.statusTracker().getActiveJobsIds()) == 2

    script = SlowUntilGrown(tmp_path)
    trained = network(spark, master=SharedTrainingMaster(6, 16, adaptive=True), step_fn=script)
    with holding(spark, tmp_path, 3):
        stats = trained.fit(data(spark, tmp_path), 8, listeners=[Free()])
    script.check(trained.model, stats, 8)
    sizes = [int(event.detail.split()[1]) for event in stats.events if event.kind == "resized"]
    assert (sizes[: 2 - is_told], sizes[-1], stats.restarts) == ([1] if is_told else [4, 1], 4, 0)
    wait_until(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())


def test_partitions_stay_as_they_are_cut_until_the_last_fit_has_ended(spark):
    key = "spark.sql.leafNodeDefaultParallelism"
    with sizing.steady_partitions(spark, 6):
        with sizing.steady_partitions(spark, 9):
            assert spark.sql("select * from range(99)").rdd.getNumPartitions() == 6
        assert spark.conf.get(key) == "6"
    assert spark.conf.get(key, None) is None


def test_little_data_gets_fewer_workers_by_default_and_the_choice_is_logged(spark, caplog):
    data = frame(spark, *digits()[0])
    with caplog.at_level(logging.INFO, "sharedtraining"):
        stats = network(spark, master=SharedTrainingMaster(batch_size_per_worker=14)).fit(data)
    assert len(stats.examples_per_worker) == 3
    assert "Training on 3 workers, with a joined batch of 42" in caplog.text
    assert network(spark, master=SharedTrainingMaster(batch_size_per_worker=14)).steps_per_epoch(data) == 34


ELASTIC = {"spark.dynamicAllocation.enabled": "true", "spark.executor.cores": "4"}
GPUS = {"spark.executor.resource.gpu.amount": "2", "spark.task.resource.gpu.amount": "1"}


@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        (ELASTIC, 16),
        (ELASTIC | {"spark.dynamicAllocation.maxExecutors": "5"}, 20),
        (ELASTIC | {"spark.dynamicAllocation.maxExecutors": "5"} | GPUS, 10),
        ({"spark.executor.instances": "3", "spark.executor.cores": "8", "spark.task.cpus": "2"}, 12),
        ({"spark.cores.max": "7"}, 7),
    ],
)
def test_the_default_goes_by_what_the_cluster_is_set_up_for(settings, workers, monkeypatch):
    settings = settings | {"spark.master": "yarn"}
    monkeypatch.setattr(cluster, "setting", lambda _, key, default="": settings.get(key, default))
    monkeypatch.setattr(cluster, "slots", lambda *_, **__: 1)
    assert sizing.wanted_workers(None, None, may_grow=True) == workers
