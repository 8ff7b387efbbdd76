"""Seeded chaos runs of training and of word2vec. The tests run a few seeds, and a benchmark many."""

import contextlib
import itertools
import logging.handlers
import random
import re
import threading
import time
from dataclasses import dataclass
from unittest import mock

import numpy as np
import psutil
from torch import nn

from sharedtraining import DataSet, Listener, SharedTrainingMaster, TransportConfig
from sharedtraining.coordination.group import WorkerGroup
from sharedtraining.ml import Word2Vec
from sharedtraining.testing import inprocess
from sharedtraining.testing.chaos import Chaos
from sharedtraining.testing.processes import Attempts
from sharedtraining.training.checkpoints import format
from sharedtraining.training.checkpoints.resume import Checkpoints
from sharedtraining.training.config import FitConfig
from sharedtraining.training.strategies.threshold_sharing import ThresholdSharing
from tests.faults import Script, X, Y, kill, pairs, shuffled_frame, worker_index
from tests.support import ROUNDED, UPDATES, frame, mlp, network, spec
from tests.word2vec.topics import purity, sentences

EPOCHS, STEPS, WORKERS = 6, 22, 2
PORTS = range(30420, 30430)
TRANSPORT = TransportConfig(port=(PORTS[0], PORTS[-1]))


def train(spark, directory, seed, victims, strikes=2):
    """Checks that each example was counted once an epoch, the accuracy, and that no fault shrank the fit."""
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
    if not master.is_adaptive(spark):
        assert stats.examples_per_worker == [EPOCHS * len(X) // WORKERS] * WORKERS
    assert all(f"with {WORKERS} workers" in event.detail for event in stats.events if event.kind == "relaunched")
    assert chaos.done
    return chaos.done, stats


@dataclass
class _Troubled(Script):
    """The slow worker changes every so often, and any may stall. Each attempt draws its own troubles."""

    seed: int = 0
    is_rigid: bool = False

    def __call__(self, model, batch):
        is_slow = random.Random(self.seed + int(time.time() / 1.5)).randrange(3) == worker_index()
        stalls = random.Random(hash((self.seed, worker_index(), self.steps))).random() < 0.04
        time.sleep((16 if self.is_rigid else batch.num_examples) * (12e-4 if is_slow else 2e-4) + 0.1 * stalls)
        return super().__call__(model, batch)


@contextlib.contextmanager
def _pausing(processes, draw):
    """Stops workers for a moment, and now and then kills one, in whatever part of a round they are."""
    is_over = threading.Event()

    def strike():
        for number in itertools.count():
            if is_over.wait(draw.uniform(0, 0.3)):
                return
            with contextlib.suppress(IndexError, psutil.NoSuchProcess):
                victim = psutil.Process(draw.choice([own for own in processes if own.is_alive()]).pid)
                victim.suspend()
                time.sleep(draw.uniform(0, 0.1))
                victim.kill() if number == 4 else victim.resume()

    striker = threading.Thread(target=strike)
    striker.start()
    try:
        yield
    finally:
        is_over.set()
        striker.join()


def stragglers(directory, seed):
    """An adaptive fit without Spark, in legs that each resume the last on any number of workers.

    Checks that each example was counted once an epoch, and the accuracy. Returns the kinds of its events.
    """
    draw, examples, kinds = random.Random(seed), 0, set()
    faults = [(draw.randrange(3), draw.randrange(10, 30), kill) for _ in range(3)]
    script = _Troubled(directory, faults, seed=seed, is_rigid=seed % 3 == 2)
    strategy = [ROUNDED, UPDATES, ThresholdSharing(steps_per_round=3)][seed // 2 % 3]
    transport = TransportConfig(["star", "mesh"][seed % 2], connect_timeout=5)
    for max_steps in (draw.randrange(30, 45), draw.randrange(70, 90), None):
        made = spec(mlp(0, nn.BatchNorm1d(96)), step_fn=script)
        checkpoints = Checkpoints(directory / "checkpoints", 25, made)
        settings = FitConfig(16, epochs=8, max_steps=max_steps, checkpoints=checkpoints, adaptive=True)
        options = {"strategy": strategy, "transport": transport, "validation": DataSet(X[:90], Y[:90])}
        with Attempts() as attempts, _pausing(attempts.processes, random.Random(seed)):
            stats = inprocess.train(made, DataSet(X, Y), draw.randrange(3, 6), settings, task=attempts, **options)
        examples, kinds = examples + stats.examples, kinds | {event.kind for event in stats.events}
    assert examples == 8 * len(X)
    script.check(made.model, stats, 8, stats.examples)
    return kinds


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
