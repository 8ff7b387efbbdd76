"""One seeded chaos run of training, and one of word2vec. The tests run a few seeds, and a benchmark many."""

import itertools
import logging.handlers
import re
import time
from unittest import mock

import numpy as np
from torch import nn

from sharedtraining import Listener, SharedTrainingMaster, TransportConfig
from sharedtraining.coordination.group import WorkerGroup
from sharedtraining.ml import Word2Vec
from sharedtraining.testing.chaos import Chaos
from sharedtraining.training.checkpoints import format
from tests.faults import Script, X, Y, pairs, shuffled_frame
from tests.support import frame, mlp, network
from tests.word2vec.topics import purity, sentences

EPOCHS, STEPS, WORKERS = 6, 22, 2
PORTS = range(30420, 30430)
TRANSPORT = TransportConfig(port=(PORTS[0], PORTS[-1]))


def train(spark, directory, seed, victims, strikes=2):
    """Checks that each example was counted once an epoch, the accuracy, and that no worker stayed away."""
    chaos = Chaos(seed, PORTS, ["loading", "round", "validation", "checkpoint", "last round"], victims, strikes)
    step, writes, validating = chaos.random.randrange(1, EPOCHS * STEPS), itertools.count(1), directory / "validating"
    fatal_write, write = chaos.random.randrange(1, EPOCHS), format.write

    class Strikes(Listener):
        uses_model = False

        def on_round(self, run):
            if run.step >= step:
                chaos.reach("round")
            if run.examples_done >= EPOCHS * len(X) - 32 * WORKERS:
                chaos.reach("last round")

    def writing(*arguments):
        if next(writes) >= fatal_write:
            chaos.reach("checkpoint")
        write(*arguments)

    def announce(batch):
        if not validating.exists():
            validating.touch()
            time.sleep(0.5)
        return batch

    script, master = Script(directory), SharedTrainingMaster(WORKERS, 32, transport=TRANSPORT)
    trained = network(spark, mlp(0, nn.BatchNorm1d(96)), master=master, step_fn=script)
    data, held_out = chaos.random.choice([pairs, shuffled_frame])(spark), frame(spark, X[:90], Y[:90])
    options = {"validation": held_out, "validation_transform": announce, "listeners": [Strikes()]}
    signs = {"loading": lambda: True, "validation": validating.exists}
    with chaos.watching(signs), mock.patch.object(format, "write", writing):
        stats = trained.fit(data, EPOCHS, checkpoint_dir=directory / "checkpoints", checkpoint_every=15, **options)
    script.check(trained.model, stats, EPOCHS)
    assert len(stats.validation_losses) == EPOCHS
    assert stats.examples_per_worker == [EPOCHS * len(X) // WORKERS] * WORKERS
    assert all(f"with {WORKERS} workers" in event.detail for event in stats.events if event.kind == "relaunched")
    assert chaos.done
    return chaos.done, stats


def word2vec(spark, directory, seed, victims):
    """Checks the vectors' quality, and that every launch had all workers."""
    chaos = Chaos(seed, PORTS, ["loading", "round", "last round"], victims)
    mode, share = chaos.random.choice(["averaging", "sharded"]), chaos.random.random()
    publish, log = WorkerGroup.publish, logging.handlers.BufferingHandler(1000)

    def publishing(group, *answer):
        done = float(re.search(r"(\d+)%", group._supervision.where())[1]) / 100
        for moment in ["round"] * (done >= 0.9 * share) + ["last round"] * (done >= 0.97):
            chaos.reach(moment)
        publish(group, *answer)

    text = spark.createDataFrame([(words,) for words in sentences()], ["text"])
    options = {"executionMode": mode, "snapshotSeconds": 0.05, "snapshotDir": directory, "transport": TRANSPORT}
    estimator = Word2Vec(inputCol="text", vectorSize=20, maxIter=6, numPartitions=WORKERS, **options)
    with (
        chaos.watching({"loading": lambda: True}),
        mock.patch.object(WorkerGroup, "publish", publishing),
        mock.patch.object(logging.getLogger("sharedtraining"), "handlers", [log]),
    ):
        rows = estimator.fit(text).getVectors().collect()
    relaunches = [record.getMessage() for record in log.buffer if "goes on" in record.getMessage()]
    assert purity([row.word for row in rows], np.array([row.vector for row in rows])) > 0.99
    assert all(f"with {WORKERS} workers" in message for message in relaunches)
    assert chaos.done
    return chaos.done, relaunches
