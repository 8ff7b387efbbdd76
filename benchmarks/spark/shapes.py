"""Models of unusual shapes through `fit` on local[2], against two plain processes that exchange nothing."""

import argparse
import functools
import itertools
import time
from statistics import median

import numpy as np
import torch
from pyspark.sql import SparkSession
from torch import nn

from benchmarks.common.local_spark import session
from benchmarks.common.tables import header, row, spread
from benchmarks.common.tasks import adam, mlp
from sharedtraining import DataSet, Listener, SparkNetwork
from sharedtraining.testing.processes import FORKS

BATCH = 64


def tiny_tensors() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 16), *(m for _ in range(150) for m in (nn.Linear(16, 16), nn.LayerNorm(16))))


def embedding(sparse: bool) -> nn.Module:
    return nn.Sequential(nn.EmbeddingBag(1_000_000, 32, sparse=sparse), nn.Linear(32, 10))


def pixels(rows: int) -> np.ndarray:
    return np.random.default_rng(0).random((rows, 784), np.float32)


def ids(rows: int) -> np.ndarray:
    return (1e6 ** np.random.default_rng(0).random((rows, 20))).astype(np.int64) * 7919 % 1_000_000


SHAPES = {
    "tiny": ("602 tiny tensors", tiny_tensors, adam(1e-4), pixels, 60),
    "sparse": (
        "Sparse embedding, SGD",
        functools.partial(embedding, True),
        functools.partial(torch.optim.SGD, lr=0.1),
        ids,
        300,
    ),
    "embedding": ("Dense embedding, Adam", functools.partial(embedding, False), adam(1e-3), ids, 30),
    "large": ("Wide MLP, Adam", functools.partial(mlp, 9700), adam(1e-5), pixels, 10),
}


class Clock(Listener):
    def __init__(self):
        self.times = []

    def on_round(self, run) -> None:
        self.times.append((time.perf_counter(), run.step))


def step_seconds(times: list[float]) -> float:
    return median(later - earlier for earlier, later in itertools.pairwise(times))


def plain(shape: str) -> float:
    _, build, optimize, features, steps = SHAPES[shape]
    model, times = build(), []
    optimizer = optimize(model.parameters())
    for x in torch.from_numpy(features(steps * BATCH)).split(BATCH):
        nn.functional.cross_entropy(model(x), torch.arange(BATCH) % 10).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return step_seconds(times)


def ours(spark: SparkSession, shape: str) -> tuple[float, float, float]:
    """The seconds of a step and of the rest of the fit, and the compression."""
    _, build, optimize, features, steps = SHAPES[shape]
    parts = np.split(features(2 * steps * BATCH), 2)
    data = spark.sparkContext.parallelize([DataSet(x, np.arange(len(x)) % 10) for x in parts], 2)
    model, clock, started = build(), Clock(), time.perf_counter()
    network = SparkNetwork(spark, model, loss=nn.CrossEntropyLoss(), optimizer=optimize(model.parameters()))
    stats = network.fit(data, listeners=[clock])
    step = median((b - a) / (last - first) for (a, first), (b, last) in itertools.pairwise(clock.times))
    return step, time.perf_counter() - started - steps * step, stats.compression


def apart(shape: str) -> float:
    with FORKS.Pool(2) as pool:
        return max(pool.map(plain, [shape] * 2))


def main(shapes: list[str], repeats: int) -> None:
    header("Model", "Parameters", "Plain step, ms", "Our step, ms", "Rest of the fit, s", "Fewer bytes")
    with session() as spark:
        ours(spark, "tiny")  # Starts the Python workers.
        for shape in shapes:
            alone, step, rest, saved = zip(*((apart(shape), *ours(spark, shape)) for _ in range(repeats)), strict=True)
            with torch.device("meta"):
                size = sum(parameter.numel() for parameter in SHAPES[shape][1]().parameters())
            times = spread(alone, 1e3), spread(step, 1e3), f"{median(rest):.1f}"
            row(SHAPES[shape][0], f"{size:,}", *times, f"{median(saved):.0f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=3)
    main(**vars(parser.parse_args()))
