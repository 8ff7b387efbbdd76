"""Faults under real Spark. The tests are grouped by the session that they need."""

import gc
import os
import signal
import sys
import tempfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from sharedtraining import DataSet, Listener, SharedTrainingMaster, TrainingError, TransportConfig
from sharedtraining.testing.processes import python_workers
from tests import chaos
from tests.faults import Script, X, Y, events, freeze, kill, kill_executor, pairs, shuffled_frame, tag
from tests.support import accuracy, digits, frame, mlp, network, wait_until, weights

EPOCHS, STEPS = 5, 22


def fit(spark, script, data=shuffled_frame, workers=2, slot_timeout=30, **options):
    transport = TransportConfig(heartbeat_timeout=3, slot_timeout=slot_timeout)
    master = SharedTrainingMaster(workers, 32, transport=transport, adaptive=False)
    trained = network(spark, master=master, step_fn=script)
    stats = trained.fit(data(spark), EPOCHS, **options)
    script.check(trained.model, stats, EPOCHS)
    return stats


@pytest.fixture
def retrying(spark_with):
    return spark_with("local[2,2]", {"spark.driver.maxResultSize": "8m", "spark.io.encryption.enabled": "true"})


@pytest.mark.parametrize("seed", [1, 2])
def test_training_outlives_seeded_chaos(retrying, tmp_path, seed):
    chaos.train(retrying, tmp_path, seed, ["worker", "all workers"])


@pytest.mark.parametrize("seed", [0, 1])
def test_word2vec_outlives_seeded_chaos(retrying, tmp_path, seed):
    chaos.word2vec(retrying, tmp_path, seed, ["worker", "all workers"])


def test_a_relaunch_on_files_cut_otherwise_skips_no_row(retrying, tmp_path):
    class FewerCores(Listener):
        def on_start(self, run):
            retrying.conf.set("spark.sql.files.minPartitionNum", 3)

    np.savetxt(tmp_path / "rows.csv", np.column_stack([X, Y]), "%g", ",")
    script, settings = Script(tmp_path, [(1, 5, kill)] * 2), {"minPartitionNum": 4, "openCostInBytes": 1}
    for name, value in settings.items():
        retrying.conf.set(f"spark.sql.files.{name}", value)
    rows = retrying.read.csv(str(tmp_path / "rows.csv"), ", ".join(f"c{i} float" for i in range(65)) + ", label long")
    try:
        stats = network(retrying, step_fn=script).fit(rows, features=rows.columns[:-1], listeners=[FewerCores()])
    finally:
        for name in settings:
            retrying.conf.unset(f"spark.sql.files.{name}")
    assert ("relaunched", None) in events(stats)
    assert stats.epoch_losses == pytest.approx([tag(torch.arange(len(X))).mean().item()], abs=1e-10)


def test_a_cancelled_fit_ends_even_after_a_worker_was_lost(retrying, tmp_path):
    class Cancel(Listener):
        def on_round(self, run):
            if ("returned", 0) in events(run.stats) and not (tmp_path / "cancelled").exists():
                (tmp_path / "cancelled").touch()
                retrying.sparkContext.cancelAllJobs()

    trained = network(retrying, step_fn=Script(tmp_path, [(0, 2, kill)]))
    with pytest.raises(TrainingError, match="was cancelled"):
        trained.fit(pairs(retrying), 1000, listeners=[Cancel()])


def test_a_listeners_spark_job_runs_on_a_free_slot_and_is_refused_without_one(retrying):
    class Evaluate(Listener):
        def on_epoch(self, run):
            scores.append(trained.evaluate(held_out).accuracy)

    scores, (data, held_out) = [], (frame(retrying, *part) for part in digits())
    (trained := network(retrying, workers=1)).fit(data, listeners=[Evaluate()])
    assert scores == [pytest.approx(accuracy(trained.model))]
    with pytest.raises(TrainingError, match="hold every task slot"):
        (trained := network(retrying)).fit(data, listeners=[Evaluate()])


def test_training_outlives_max_failures(retrying, tmp_path):
    stats = fit(retrying, Script(tmp_path, [(1, 12, kill)] * 2))
    assert ("relaunched", None) in events(stats)


def test_a_worker_frozen_for_good_is_replaced(retrying, tmp_path):
    script = Script(tmp_path, [(1, 30, freeze)])
    stats = fit(retrying, script, slot_timeout=6)
    assert events(stats) == [("lost", 1), ("relaunched", None)]
    assert not psutil.wait_procs(
        [psutil.Process(pid) for pid in psutil.pids() if pid == int(script.marker(0).read_text())], 15
    )[1]


def test_training_goes_on_when_another_job_holds_a_slot(retrying, tmp_path):
    def hold(_):
        (tmp_path / "held").touch()
        while not (tmp_path / "released").exists():
            time.sleep(0.05)

    with ThreadPoolExecutor() as pool:
        pool.submit(retrying.sparkContext.parallelize([0], 1).foreach, hold)
        try:
            wait_until((tmp_path / "held").exists)
            stats = fit(retrying, Script(tmp_path), slot_timeout=2)
        finally:
            (tmp_path / "released").touch()
    assert stats.examples_per_worker == [1400 * EPOCHS]
    assert "only 1 of 2 workers" in stats.events[0].detail


def test_two_fits_at_once(retrying, tmp_path):
    with ThreadPoolExecutor() as pool:
        fits = [pool.submit(fit, retrying, Script(tmp_path), slot_timeout=5) for _ in range(2)]
        assert [done.result().examples for done in fits] == [1400 * EPOCHS] * 2


def test_a_32_mb_model_trains_under_a_result_limit_of_8_mb(retrying):
    model = nn.Sequential(nn.Linear(64, 2900), nn.ReLU(), nn.Linear(2900, 2900), nn.ReLU(), nn.Linear(2900, 10))
    trained, data = network(retrying, model, rate=1e-3), frame(retrying, *digits()[0])
    trained.fit(data)
    assert trained.optimizer.state[model[2].weight]["exp_avg"].any()
    assert trained.evaluate(data).accuracy > 0.8


def test_a_package_missing_on_the_executors_is_named(retrying, monkeypatch):
    package = types.ModuleType("only_on_the_driver")
    package.Net = type("Net", (nn.Linear,), {"__module__": package.__name__})
    monkeypatch.setitem(sys.modules, package.__name__, package)
    with pytest.raises(TrainingError, match=r"No module named 'only_on_the_driver'.*--py-files"):
        network(retrying, package.Net(64, 10)).fit(frame(retrying, *digits()[0]))


@pytest.mark.parametrize("error", [KeyboardInterrupt, TrainingError])
def test_the_progress_of_a_failed_fit_can_be_fetched(retrying, error):
    def step_fn(model, batch):
        if error is TrainingError and model[1].num_batches_tracked == 80:
            raise ValueError("my own bug")
        return nn.functional.cross_entropy(model(batch.features), batch.labels)

    class CtrlC(Listener):
        def on_round(self, run):
            if error is KeyboardInterrupt and run.step == 80:
                os.kill(os.getpid(), signal.SIGINT)

    trained = network(retrying, mlp(0, nn.BatchNorm1d(96)), step_fn=step_fn)
    before = weights(trained.model)
    with pytest.raises(error):
        trained.fit(frame(retrying, *digits()[0]), epochs=99, listeners=[CtrlC()])
    assert torch.equal(weights(trained.model), before)
    assert sum(span.steps for span in trained.recover().history.spans) == 80
    assert accuracy(trained.model) > 0.93
    assert trained.model[1].num_batches_tracked >= 80


def test_a_checkpoint_of_data_cut_otherwise_starts_its_epoch_again(retrying, tmp_path, caplog):
    data = frame(retrying, *digits()[0])
    network(retrying).fit(data, max_steps=5, checkpoint_dir=tmp_path)
    assert network(retrying, workers=1).fit(data, max_steps=6, checkpoint_dir=tmp_path).rounds == 1
    assert "starts again" not in caplog.text
    assert network(retrying).fit(data.coalesce(1), checkpoint_dir=tmp_path).examples == 1400
    assert "Epoch 1 starts again" in caplog.text


def test_twenty_fits_leave_nothing_behind(retrying, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    context, trained = retrying.sparkContext, network(retrying)
    x, y = (part[:64] for part in digits()[0])
    (tmp_path / "file").touch()
    runs = [
        lambda data=frame(retrying, x, y): trained.fit(data),  # noqa: B008
        lambda: trained.fit_paths(tmp_path / "file", lambda _: DataSet(x, y)),
    ]

    def resources():
        gc.collect()
        me = psutil.Process()
        workers = python_workers(daemon="warm_daemon")
        files = [*Path(context._temp_dir).iterdir(), *tmp_path.iterdir()]
        held = [
            threading.active_count(),
            me.num_threads(),
            me.num_fds(),
            len(files),
            len(context._jsc.getPersistentRDDs()),
        ]
        return [*held, *(max(process.info[key] for process in workers) for key in ("num_fds", "num_threads"))]

    for run in runs * 2:
        run()
    before = resources()
    for run in runs * 10:
        run()
    assert all(now <= then for now, then in zip(resources(), before, strict=True)), (resources(), before)


@pytest.fixture
def elastic(spark_with):
    settings = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.shuffleTracking.enabled": "true",
        "spark.dynamicAllocation.initialExecutors": "2",
        "spark.speculation": "true",
        "spark.speculation.task.duration.threshold": "1s",
        "spark.locality.wait": "0s",
    }
    return spark_with("local-cluster[2,1,1024]", settings)


def test_executors_killed_under_dynamic_allocation_and_speculation(elastic, tmp_path):
    """The second worker's executor holds shuffle files, so Spark starts another task for the first worker too."""
    stats = fit(elastic, Script(tmp_path, [(1, 30, kill_executor)]), slot_timeout=60)
    assert events(stats) == [("lost", 1), ("returned", 1)]


def test_training_outlives_seeded_chaos_among_executors(elastic, tmp_path):
    chaos.train(elastic, tmp_path, 4, ["executor"], strikes=1)
