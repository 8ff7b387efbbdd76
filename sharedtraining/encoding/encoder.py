"""Turns the residual of one flat buffer into a message, by a threshold policy."""

import numpy as np

from sharedtraining.encoding import sampling
from sharedtraining.encoding.buffers import Buffer, primitives
from sharedtraining.encoding.message import Message
from sharedtraining.encoding.thresholds import ResidualClipping, ThresholdAlgorithm

# Small tensors and small models cost little to send nearly whole, and accuracy depends on them most.
_SEGMENT_FLOOR = 64
_MESSAGE_FLOOR = 4096
# One magnitude describes about this share of a tensor best; more entries would add error.
BEST_DENSITY = 0.4
# Ties at the threshold, as after Adam's first step, could otherwise select a whole tensor.
_MOST_OVER_TARGET = 4
_TINY = np.finfo(np.float32).tiny


class Encoder:
    """Encodes `local - shared` in the segments between `bounds`, except those that are `skipped`.

    It holds both buffers, and the thresholds of the latest message.
    """

    def __init__(
        self,
        local: Buffer,
        shared: Buffer,
        bounds: np.ndarray,
        algorithm: ThresholdAlgorithm,
        skipped: np.ndarray | bool = False,
    ):
        self._local, self._shared, self._bounds, self._algorithm = local, shared, bounds, algorithm
        self._sizes, self._primitives = np.where(skipped, 0, np.diff(bounds)), primitives(local)
        self._floors = np.maximum(_SEGMENT_FLOOR / np.diff(bounds), _MESSAGE_FLOOR / len(local))
        self._prepare(1.0)
        self.thresholds = np.zeros(len(self._sizes), f"f{local.itemsize}")

    def encode(self, seed: int, factor: float = 1.0) -> Message:
        """The message for the present residual, valid until the next call. Neither buffer changes.

        `factor` multiplies every density. Raises FloatingPointError if the residual holds NaN or infinity.
        """
        if factor != self._factor:
            self._prepare(factor)

        def quantile(density: float) -> np.ndarray:
            if density not in self._samplings:
                sizes, ranks = sampling.sample_sizes(np.maximum(self._sizes, 1), self._densities(density))
                self._samplings[density] = sizes, ranks, np.empty(sizes.sum(), np.int64)
            (sizes, ranks, places), estimates = self._samplings[density], np.empty_like(self.thresholds)
            sampling.sample_places(self._bounds, sizes, seed, places)
            sampling.ranked(self._primitives.gather(self._local, self._shared, places), sizes, ranks, estimates)
            return estimates

        # A threshold above zero keeps entries that did not move out of the message.
        np.fmax(self._algorithm.choose(quantile, self.thresholds), _TINY, out=self.thresholds)
        self.thresholds[self._sizes == 0] = np.inf
        counts, magnitudes = np.empty(len(self._limits), np.uint32), np.empty(len(self._limits), np.float32)
        found = self._primitives.select(
            self._local, self._shared, self._bounds, self.thresholds, self._limits, self._entries, counts, magnitudes
        )
        if not np.isfinite(magnitudes).all():
            raise FloatingPointError("the update holds NaN or infinity")
        return Message(self._entries[:found], counts, magnitudes)

    def clip(self, clipping: ResidualClipping) -> None:
        """Limit the residual by moving the local buffer."""
        self._primitives.clip(self._local, self._shared, self._bounds, self.thresholds * clipping.multiple)

    def _prepare(self, factor: float) -> None:
        self._factor = factor
        self._samplings: dict[float, tuple[np.ndarray, ...]] = {}
        most = self._sizes * _MOST_OVER_TARGET * self._densities(self._algorithm.max_density)
        self._limits = np.ceil(most).astype(int)
        self._entries = np.empty(np.minimum(self._limits, self._sizes).sum(), np.uint32)

    def _densities(self, density: float) -> np.ndarray:
        return np.minimum(np.maximum(density, self._floors) * self._factor, max(density, BEST_DENSITY))
