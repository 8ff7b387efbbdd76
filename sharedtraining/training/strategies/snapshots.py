"""The mean of the workers' weights where each keeps a residual, as a round of its own that changes nothing."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from sharedtraining.training.flat import FlatWeights
from sharedtraining.training.serialization import Packed
from sharedtraining.training.strategies import means
from sharedtraining.training.strategies.base import Merger, RoundConfig


def shares_of(local: FlatWeights, examples: int, slices: int) -> list[Packed]:
    return means.shares_of(means.by_buffer(local.buffers), examples, slices)


def merge(merger: Merger, config: RoundConfig, index: int, shares: Iterable[Packed | None]) -> Packed:
    """A slice of the mean, and by flat buffer what its owner holds back, as a start and the values from there."""
    held = {}
    for buffer, values in merger.held_back(config.slices, index).items():
        if len(places := np.flatnonzero(values.numpy())):
            held[buffer] = int(places[0]), values[places[0] : places[-1] + 1].bfloat16()
    mean = means.MeanMerger().merge(config, index, filter(None, shares))
    return Packed.of((mean and mean.value(), held))


def joined(shared: FlatWeights, slices: Sequence[Packed]) -> dict[str, torch.Tensor]:
    """The trained tensors on the CPU. If no worker has trained yet, they are the `shared` ones."""
    buffers, parts = [own.to("cpu", copy=True) for own in shared.buffers], [own.value() for own in slices]
    means.assign(means.by_buffer(buffers), [mean and Packed.of(mean) for mean, _ in parts])
    for buffer, (start, values) in (pair for _, held in parts for pair in held.items()):
        buffers[buffer][start : start + len(values)] += values
    return shared.views_of(buffers)
