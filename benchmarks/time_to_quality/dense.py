"""Dense training in one process: the quality to reach, and the yardstick for step efficiency.

Run as a program, it checks that each workload's rate is the best among its doubles and halves.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from benchmarks.common.tables import header, row
from benchmarks.time_to_quality.workloads import WORKLOADS, Workload
from sharedtraining.data.order import EpochOrder

SHARES = (0.3, 0.5, 0.75, 1.0, 1.25)
"""The lengths of the dense runs, as shares of the workload's steps."""


def batches(work: Workload, workers: int, seed: int) -> Iterator[list[np.ndarray]]:
    """For each step, each worker's examples: the very ones that our workers take."""
    shares = [np.arange(worker, work.steps * work.joined_batch, workers) for worker in range(workers)]
    for epoch in itertools.count():
        orders = [ids[EpochOrder(ids, seed, epoch).step(0, 1, len(ids))[0][0]] for ids in shares]
        yield from map(list, zip(*(np.split(order, work.steps) for order in orders), strict=True))


def train(work: Workload, workers: int, share: float = 1.0, seed: int = 0) -> torch.nn.Module:
    """As DistributedDataParallel would, for this share of the steps, with a whole schedule of that length."""
    steps, (x, y) = round(share * work.total_steps), map(torch.from_numpy, work.data()[0])
    model, optimizers, schedulers = work.build(seed, steps)
    # Only BatchNorm tells the workers' batches from one joined batch, which is faster.
    apart = any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())
    for each in itertools.islice(batches(work, workers, seed), steps):
        for batch in each if apart else [np.concatenate(each)]:
            (work.loss(model(x[batch]), y[batch]) * (len(batch) / work.joined_batch)).backward()
        for stepper in [*optimizers, *schedulers]:
            stepper.step()
        model.zero_grad()
    return model


def efficiency(loss: float, dense_losses: dict[float, float]) -> float:
    """The share of the steps in which dense training reaches this loss, on a line between two of its runs.

    Beyond the shortest and the longest run, it is that run's share, which flatters only a trainer that is far behind.
    """
    if not math.isfinite(loss):
        return min(dense_losses)
    # A run that is longer and no better, as after a second pass over clicks, is no yardstick.
    shares = [
        own for own in sorted(dense_losses) if all(dense_losses[own] < v for k, v in dense_losses.items() if k < own)
    ]
    return math.exp(np.interp(-loss, [-dense_losses[own] for own in shares], np.log(shares)))


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    header("Workload", "Rate", "Loss at half of it", "At the rate", "At twice it")
    for work in map(WORKLOADS.get, names):
        rates = (work.rate / 2, work.rate, work.rate * 2)
        row(work.name, work.rate, *(f"{work.held_out_loss(train(replace(work, rate=own), 8)):.4f}" for own in rates))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", dest="names", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    main(**vars(parser.parse_args()))
