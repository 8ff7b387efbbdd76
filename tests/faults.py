"""Faults scripted at a chosen worker and step, and a check that every example was counted once an epoch."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from tests.support import accuracy, digits, wait_until, with_ids

X, Y = with_ids(digits()[0][0]), digits()[0][1]


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def suspend(process):
    """Freeze another process. Its threads run on after the signal is sent, until one is scheduled to take it."""
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)


def kill_executor():
    next(parent for parent in psutil.Process().parents() if parent.name() == "java").kill()
    kill()


def worker_index():
    if "WORKER_INDEX" in os.environ:
        return int(os.environ["WORKER_INDEX"])
    from pyspark import TaskContext

    return TaskContext.get().partitionId()


def tag(ids):
    return 1 + torch.sin(ids.double() ** 2) / 10


@dataclass
class Script:
    """A step_fn. Each of `faults`, `(worker, step of an attempt, action)`, fires once; they fire in their order.

    It trains by cross-entropy but reports as its loss a tag of the examples' ids. So an epoch's mean loss equals the
    mean tag of all examples only if the rounds that the coordinator accepted held each of them exactly once.
    """

    directory: Path
    faults: tuple = ()
    steps: int = 0

    def __call__(self, model, batch):
        self.steps += 1
        for number, (worker, step, action) in enumerate(self.faults):
            if (worker, step) == (worker_index(), self.steps) and not self.marker(number).exists():
                self.marker(number).write_text(str(os.getpid()))
                action()
                break
        loss = torch.nn.functional.cross_entropy(model(batch.features[:, 1:]), batch.labels)
        return (loss - loss.detach()).double() + tag(batch.features[:, 0]).mean()

    def marker(self, number):
        return self.directory / f"fired-{number}"

    def check(self, model, stats, epochs, examples=None):
        """The replicas agreed, or `fit` would have raised."""
        assert all(self.marker(number).exists() for number in range(len(self.faults)))
        assert stats.examples == (epochs * len(X) if examples is None else examples)
        assert stats.epoch_losses == pytest.approx([tag(torch.arange(len(X))).mean().item()] * epochs, abs=1e-10)
        assert accuracy(model) > 0.93


def events(stats):
    """Without the decisions that follow the clock."""
    return [(event.kind, event.worker) for event in stats.events if event.kind in ("lost", "returned", "relaunched")]


def pairs(spark):
    return spark.sparkContext.parallelize(list(zip(X, Y, strict=True)), 3)


def shuffled_frame(spark):
    """Its rows reach the trainer in an order that differs between attempts."""
    from tests.support import frame

    return frame(spark, np.array(X), Y).repartition(3)
