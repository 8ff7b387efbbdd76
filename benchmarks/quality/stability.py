"""Ill-conditioned linear regression by SGD with momentum, at rates up to dense training's limit.

With one output the model is so small that it is sent nearly whole. With 400 it is compressed as large models are.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from benchmarks.common.tables import header, row
from benchmarks.common.tasks import Task, decay, ill_conditioned, sgd
from benchmarks.quality.dense import total_steps, train_dense
from sharedtraining import DataSet, TrainingError, testing

SHARES = (0.2, 0.6, 0.8, 0.95)


def regression(outputs: int, share: float) -> Task:
    """At this share of the rate beyond which even exact gradients diverge: 2 (1 + momentum) / top curvature."""
    inputs = np.pad(ill_conditioned(outputs)[0][0], [(0, 0), (0, 1)], constant_values=1)
    curvature = np.linalg.eigvalsh(2 * inputs.T @ inputs / len(inputs))[-1] / outputs
    data, model = functools.partial(ill_conditioned, outputs), functools.partial(torch.nn.Linear, 200, outputs)
    return Task(data, model, sgd(float(share * 3.8 / curvature)), 16, "loss", torch.nn.MSELoss)


def compare(outputs: int, workers: int, share: float) -> tuple[float, float, float]:
    """The held-out loss of dense training and of ours, and our saving in bytes."""
    torch.set_num_threads(1)
    task, epochs = regression(outputs, share), math.ceil(workers / 8)
    dense = task.quality(train_dense(task, workers, epochs, 0))
    model, optimizer = task.build(0)
    schedule = {"scheduler": decay(optimizer, total_steps(task, workers, epochs)), "scheduler_interval": "step"}
    options = {"workers": workers, "batch_size": task.batch_size, "loss": task.loss(), "optimizer": optimizer}
    try:
        stats = testing.fit(model, DataSet(*task.data()[0]), epochs, **options, **schedule)
    except TrainingError:
        return dense, math.inf, math.nan
    return dense, task.quality(model), stats.compression


def main(workers: list[int]) -> None:
    print("Held-out loss, dense / ours (fewer bytes); the noise floor is 0.01")
    header("Outputs", "Workers", *(f"{share:.0%} of the limit" for share in SHARES))
    cases = list(itertools.product(workers, (1, 400)))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        runs = [[pool.submit(compare, outputs, count, share) for share in SHARES] for count, outputs in cases]
        for (count, outputs), cells in zip(cases, runs, strict=True):
            row(outputs, count, *("{:.3g} / {:.3g} ({:.0f}x)".format(*cell.result()) for cell in cells))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="+", type=int, default=[4, 16])
    main(**vars(parser.parse_args()))
