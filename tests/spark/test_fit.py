import os
import signal
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from sharedtraining import (
    DataError,
    DataSet,
    Listener,
    MultiDataSet,
    ParameterAveragingTrainingMaster,
    Repartition,
    SharedTrainingMaster,
    SparkNetwork,
    TrainingError,
    TransportConfig,
)
from sharedtraining.spark.cluster import coordinator_address
from tests.support import Counter, accuracy, digits, frame, mlp, network, weights, with_ids

X, Y = digits()[0]


def pairs(spark, x=X, y=Y, partitions=3):
    return spark.sparkContext.parallelize(list(zip(x, y, strict=True)), partitions)


def datasets(spark, x=X, y=Y):
    cuts = [0, 1, 1000, 1003]
    return spark.sparkContext.parallelize(list(map(DataSet, np.split(x, cuts), np.split(y, cuts))), 7)


def idle(spark):
    spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
    return not spark.sparkContext.statusTracker().getActiveJobsIds()


@pytest.mark.parametrize("kind", [frame, pairs, datasets])
def test_sorted_data_of_each_kind_is_dealt_equally_and_trains(spark, tmp_path, kind):
    order, model = np.argsort(Y), Counter(tmp_path)
    master = SharedTrainingMaster(3, 32, steps_per_round=1)
    stats = network(spark, model, master=master).fit(kind(spark, with_ids(X[order]), Y[order]), epochs=6)
    assert model.counts().tolist() == [6] * 1400
    assert len(model.batches()) == 3
    assert not list(tmp_path.glob(f"seen-{os.getpid()}-*"))
    assert stats.examples_per_worker == [467 * 6, 467 * 6, 466 * 6]
    assert (stats.rounds, stats.restarts, len(stats.epoch_losses)) == (6 * 15, 0, 6)
    assert [plan.strategy for plan in stats.plans] == ["rounded gradients", "threshold updates"]
    assert stats.dense_bytes / stats.rounds > 5 * stats.history.spans[-1].bytes
    assert accuracy(model.inner) > 0.95


def test_paths_are_read_once_on_the_workers(spark, tmp_path):
    for label in range(10):
        x, y = X[label == Y], Y[label == Y]
        np.savez(tmp_path / f"{label}.npz", features=x, labels=y)
        pq.write_table(pa.table({"features": list(x), "label": y}), tmp_path / f"{label}.parquet")

    def loader(path):
        with open(f"{tmp_path}/readers", "a") as log:
            print(os.getpid(), file=log)
        with np.load(path) as arrays:
            return arrays["features"], arrays["labels"]

    npz = sorted(map(str, tmp_path.glob("*.npz")))
    trained = []
    for paths, load in [
        (npz, None),
        (list(tmp_path.glob("*.parquet")), None),
        (spark.sparkContext.parallelize(npz), loader),
    ]:
        trained.append(network(spark))
        assert trained[-1].fit_paths(paths, load, epochs=5).examples_per_worker == [3500, 3500]
        assert accuracy(trained[-1].model) > 0.95
    readers = (tmp_path / "readers").read_text().split()
    assert len(readers) == 10
    assert str(os.getpid()) not in readers
    assert torch.equal(weights(trained[0].model), weights(trained[2].model))


def test_multi_datasets_with_a_class_from_this_module(spark):
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = mlp()

        def forward(self, top, bottom):
            scores = self.inner(torch.cat([top, bottom], 1))
            return scores, scores[:, :1].tanh()

    data = [
        MultiDataSet([x[:, :32], x[:, 32:]], [y, 1.0 * (y == 0)])
        for x, y in zip(np.split(X, 7), np.split(Y, 7), strict=True)
    ]
    trained = network(spark, Halves(), loss=[nn.CrossEntropyLoss(), nn.MSELoss()])
    trained.fit(spark.sparkContext.parallelize(data), epochs=6)
    assert accuracy(trained.model.inner) > 0.93


@pytest.mark.parametrize("kind", [frame, pairs])
def test_the_same_seed_gives_identical_weights_in_whatever_order_rows_arrive(spark, kind):
    def run(order):
        trained = network(spark, mlp(0, nn.Dropout(0.2)))
        trained.fit(kind(spark, X[order], Y[order]).coalesce(1), epochs=2)
        return weights(trained.model)

    assert torch.equal(run(np.arange(1400)), run(np.random.default_rng(0).permutation(1400)))


def test_a_second_fit_continues_the_first(spark):
    data = frame(spark, X, Y)
    twice, once = network(spark, workers=1), network(spark, workers=1)
    for trained in (twice, once):
        trained.scheduler = torch.optim.lr_scheduler.ExponentialLR(trained.optimizer, 0.5)
    twice.fit(data)
    twice.fit(data)
    once.fit(data, epochs=2)
    assert torch.equal(weights(twice.model), weights(once.model))
    assert twice.optimizer.param_groups[0]["lr"] == 0.0025


@pytest.mark.parametrize("kind", [frame, pairs])
def test_fewer_examples_than_workers(spark, kind):
    trained = network(spark, mlp(0, nn.BatchNorm1d(96)), workers=3)
    assert trained.fit(kind(spark, X[:2], Y[:2]), epochs=2).examples_per_worker == [2, 2, 0]
    assert not torch.equal(trained.model[0].weight, mlp()[0].weight)


def test_workers_default_to_the_slots_and_more_are_cut_down(spark, caplog):
    data = frame(spark, X, Y)
    assert len(network(spark, workers=None, batch_size=8).fit(data).examples_per_worker) == 4
    assert not caplog.messages
    greedy = network(spark, workers=9)
    assert greedy.steps_per_epoch(data) == greedy.fit(data).rounds == 11
    assert "4 workers, not 9" in caplog.text


@pytest.mark.parametrize("as_frame", [False, True])
def test_partitions_are_kept_when_asked(spark, as_frame):
    rows = [(x.tolist(), int(y)) for x, y in zip(X, Y, strict=True)]
    data = spark.sparkContext.parallelize([rows[:100], [], rows[100:]], 3).flatMap(iter)
    data = spark.createDataFrame(data, "features array<float>, label int") if as_frame else data

    def shares(workers, mode):
        trained = network(spark, master=SharedTrainingMaster(workers, repartition=mode))
        stats = trained.fit(data)
        assert sum(span.steps for span in stats.history.spans) == trained.steps_per_epoch(data)
        return stats.examples_per_worker

    assert shares(4, Repartition.NEVER) == shares(3, Repartition.NUM_PARTITIONS_DIFFERS) == [100, 0, 1300]
    assert shares(2, Repartition.NEVER) == [100, 1300]
    assert shares(2, Repartition.NUM_PARTITIONS_DIFFERS) == [700, 700]


def test_a_repartitioner_is_given_the_minimum_per_worker(spark):
    calls = []

    def repartitioner(data, min_per_worker, workers):
        calls.append((min_per_worker, workers))
        return data.coalesce(1)

    data = spark.sparkContext.parallelize(list(map(DataSet, np.split(X, 140), np.split(Y, 140))))
    stats = network(spark, master=SharedTrainingMaster(2, 50, repartitioner=repartitioner)).fit(data)
    assert (calls, stats.examples_per_worker) == ([(5, 2)], [1400])


def test_threads_follow_task_cpus_and_the_hub_stays_on_loopback(spark):
    def step_fn(model, batch):
        assert torch.get_num_threads() == 1
        return nn.functional.cross_entropy(model(batch.features), batch.labels)

    assert network(spark, step_fn=step_fn).fit(frame(spark, X, Y)).examples == 1400
    assert coordinator_address(spark, TransportConfig()).bind == "127.0.0.1"


def test_errors_are_clear_and_leave_the_model_and_no_job(spark):
    trained, data = network(spark), frame(spark, X, Y)
    cases = [
        (frame(spark, X[:, :60], Y), TrainingError, "shapes cannot be multiplied"),
        (frame(spark, X, Y + 1), DataError, "column 'label' holds 10"),
        (data.where("label < 0"), DataError, "empty"),
        (spark.sparkContext.emptyRDD(), DataError, "empty"),
        (data.drop("label"), DataError, "no column 'label'"),
        (spark.sparkContext.parallelize(["text"]), DataError, "^expected a DataSet.*'text'$"),
        (spark.sparkContext.range(3).map(lambda n: 1 / n), TrainingError, "ZeroDivisionError: division by zero$"),
        ([(X, Y)], TypeError, "DataFrame, an RDD"),
    ]
    for bad, error, message in cases:
        with pytest.raises(error, match=message):
            trained.fit(bad)
        assert idle(spark)
    assert torch.equal(weights(trained.model), weights(mlp()))


def test_ctrl_c_leaves_the_model_and_nothing_running(spark):
    class Interrupt(Listener):
        def on_round(self, run):
            if run.step == 5:
                os.kill(os.getpid(), signal.SIGINT)

    trained, data, threads = network(spark), frame(spark, X, Y), threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        trained.fit(data, epochs=10_000, listeners=[Interrupt()])
    assert torch.equal(weights(trained.model), weights(mlp()))
    assert idle(spark)
    assert threading.active_count() <= threads
    assert trained.fit(data).examples == 1400


@pytest.mark.parametrize(
    "settings",
    [{"num_workers": 0}, {"batch_size_per_worker": 1.5}, {"threshold_algorithm": None}, {"transport": "star"}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        SharedTrainingMaster(**settings)


def test_averaging_every_step_equals_one_process_and_resumes_from_a_checkpoint(spark, tmp_path):
    def averaged(epochs):
        model = mlp()
        master = ParameterAveragingTrainingMaster(3, 34, averaging_frequency=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        trained = SparkNetwork(spark, model, loss=nn.CrossEntropyLoss(), optimizer=optimizer, master=master)
        return model, trained.fit(frame(spark, X[:101], Y[:101]), epochs, checkpoint_dir=tmp_path)

    plain = mlp()
    for _ in range(5):
        plain.zero_grad()
        nn.functional.cross_entropy(plain(torch.from_numpy(X[:101])), torch.from_numpy(Y[:101])).backward()
        torch.optim.SGD(plain.parameters(), 0.5).step()
    averaged(3)
    model, stats = averaged(5)
    assert stats.examples_per_worker == [68, 68, 66]
    torch.testing.assert_close(weights(model), weights(plain), atol=1e-6, rtol=0)
