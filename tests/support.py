"""Small real data and models that many tests use."""

import copy
import functools
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from sharedtraining import SharedTrainingMaster, SparkNetwork
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.strategies.gradient_exchange import GradientExchange
from sharedtraining.training.strategies.threshold_sharing import ThresholdSharing

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests/stored/v1"
DIGITS_CSV = ROOT / "examples/digits/digits.csv"
needs_gpu = pytest.mark.gpu
# The default chooses between these two. Updates take over after eight steps.
UPDATES, ROUNDED = ThresholdSharing(steps_per_round=1), GradientExchange(rounded=True)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.002)


@functools.cache
def digits():
    """1,400 training and 397 test examples, as `(x, y)` each."""
    table = np.random.default_rng(0).permutation(np.loadtxt(DIGITS_CSV, delimiter=",", skiprows=1))
    x, y = (table[:, :-1] / 16).astype(np.float32), table[:, -1].astype(np.int64)
    return (x[:1400], y[:1400]), (x[1400:], y[1400:])


def frame(spark, x, y):
    return table_frame(spark, features=list(x), label=y)


def table_frame(spark, **columns):
    import pyarrow as pa

    spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
    return spark.createDataFrame(pa.table(columns).to_pandas())


def mlp(seed=0, *middle):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 96), *middle, nn.ReLU(), nn.Linear(96, 10))


def wide_mlp(width=512, outputs=10, *middle):
    """At this width it has 300,000 parameters, enough to be sent at the default density. `mlp` sends 40% of its own."""
    torch.manual_seed(0)
    layers = [nn.Linear(64, width), *middle, nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def spec(model=None, optimizer=None, loss=None, **options):
    model = model or mlp()
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    return TrainingSpec(model, loss or nn.CrossEntropyLoss(), optimizer, **options)


def network(spark, model=None, workers=2, batch_size=32, loss=None, rate=0.01, master=None, **options):
    model = model or mlp()
    master = master or SharedTrainingMaster(workers, batch_size)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    return SparkNetwork(spark, model, loss=loss or nn.CrossEntropyLoss(), optimizer=optimizer, master=master, **options)


def accuracy(model):
    x, y = digits()[1]
    with torch.no_grad():
        return (copy.deepcopy(model).eval()(torch.from_numpy(x)).argmax(1).numpy() == y).mean()


def weights(model):
    return torch.cat([tensor.detach().double().flatten() for tensor in model.state_dict().values()])


class Counter(nn.Module):
    """Notes the id in column 0 of every example it is trained on, in a file of its own for each process or thread."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.inner = str(directory), mlp()

    def forward(self, x):
        if self.training:
            import os
            import threading

            with open(f"{self.directory}/seen-{os.getpid()}-{threading.get_ident()}", "a") as file:
                print(*x[:, 0].long().tolist(), file=file)
        return self.inner(x[:, 1:])

    def batches(self):
        """For each process or thread, its batches of ids."""
        files = sorted(Path(self.directory).glob("seen-*"))
        return [[list(map(int, line.split())) for line in file.read_text().splitlines()] for file in files]

    def counts(self):
        return np.bincount([i for own in self.batches() for batch in own for i in batch])


def with_ids(x):
    return np.column_stack([np.arange(len(x), dtype=np.float32), x])
