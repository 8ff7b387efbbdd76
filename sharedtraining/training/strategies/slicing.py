"""Cuts a flat buffer into slices for the threshold codec, and encodes the sum of a slice's messages again."""

from collections.abc import Collection, Iterable

import numpy as np

from sharedtraining.encoding.encoder import BEST_DENSITY, Encoder
from sharedtraining.encoding.intrinsics import BLOCK
from sharedtraining.encoding.message import Message
from sharedtraining.encoding.thresholds import TargetSparsityThreshold
from sharedtraining.training.flat import FlatWeights


class Slicing:
    """A segment is the part of a tensor that lies in one slice. Tables go by rows, so they count for nothing here.

    Attributes:
        bounds: Where the segments start and end in the buffer. `edges` has the first segment of each slice.
        tensors: For each segment, the place of its tensor among all of the model's; `skipped` whether that is a table.
    """

    def __init__(self, like: FlatWeights, buffer: int, tables: Collection[str], slices: int):
        whole, names = like.bounds[buffer], list(like.segments[buffer])
        is_table = np.array([name in tables for name in names])
        ends = np.cumsum(np.where(is_table, 0, np.diff(whole)))
        counts = ends[-1] * np.arange(1, slices) // slices // BLOCK * BLOCK
        within = np.searchsorted(ends, counts)
        cuts = np.where(counts > 0, whole[within + 1] - (ends[within] - counts), 0)
        self.bounds = np.union1d(whole, cuts)
        self.edges = np.searchsorted(self.bounds, [0, *cuts, whole[-1]])
        owners = np.searchsorted(whole, self.bounds[:-1], "right") - 1
        self.tensors, self.skipped = owners + list(like.views).index(names[0]), is_table[owners]
        self._ranges = [slice(first, last) for first, last in zip(self.edges, self.edges[1:], strict=False)]
        self._bounds = [self.bounds[own.start : own.stop + 1] for own in self._ranges]

    def segments(self, index: int) -> slice:
        return self._ranges[index]

    def bounds_of(self, index: int) -> np.ndarray:
        return self._bounds[index]

    def to_bytes(self, message: Message) -> list[np.ndarray]:
        """A message for the whole buffer, as one for each slice."""
        return [own.to_bytes(bounds) for own, bounds in zip(message.split(self.edges), self._bounds, strict=True)]

    def from_bytes(self, wire: np.ndarray, index: int) -> Message:
        return Message.from_bytes(wire, self._bounds[index])


class Recompressor:
    """Merges one slice's messages into one of bounded size, and holds the rest for later rounds.

    `held` is as long as the buffer, but only the slice's pages are ever touched.
    """

    def __init__(self, size: int, dtype: str, slicing: Slicing, index: int, density: float):
        self.held, self._slicing, self._index = np.zeros(size, dtype), slicing, index
        algorithm, skipped = (
            TargetSparsityThreshold(min(density, BEST_DENSITY)),
            slicing.skipped[slicing.segments(index)],
        )
        self._encoder = Encoder(self.held, np.zeros(size, dtype), slicing.bounds_of(index), algorithm, skipped)

    def merge(
        self, wires: Iterable[tuple[np.ndarray, float]], scales: np.ndarray, seed: int, factor: float
    ) -> np.ndarray:
        """The sum of the messages, each times its weight and its tensors' `scales`, at `factor` times the density."""
        own_scales = scales[self._slicing.tensors[self._slicing.segments(self._index)]]
        for wire, weight in wires:
            self._slicing.from_bytes(wire, self._index).add_to(self.held, own_scales * np.float32(weight))
        merged = self._encoder.encode(seed, factor)
        merged.add_to(self.held, -1.0)
        return merged.to_bytes(self._slicing.bounds_of(self._index))
