"""Estimates thresholds from a sample of the residual. Segments are as in `selection`."""

import numpy as np

from sharedtraining.jit import kernel

# A sample expected to hold this many entries over the threshold sets the density to within about a fifth.
_SAMPLED_HITS = 24
_LARGE_TENSOR_SAMPLING = 512


def sample_sizes(lengths: np.ndarray, densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each segment, how many entries to sample, and the rank of the one that gives its threshold."""
    sizes = np.minimum(lengths, np.maximum(_SAMPLED_HITS / densities, lengths // _LARGE_TENSOR_SAMPLING)).astype(
        np.int64
    )
    return sizes, np.maximum(1, np.rint(sizes * densities)).astype(np.int64)


@kernel
def sample_places(bounds: np.ndarray, sizes: np.ndarray, seed: int, out: np.ndarray) -> None:
    """For each segment, one position drawn from `seed` in each of `sizes[segment]` equal strata."""
    state, filled = np.uint64(seed) * np.uint64(0x9E3779B97F4A7C15), 0
    for segment in range(len(sizes)):
        size = bounds[segment + 1] - bounds[segment]
        stride = size / sizes[segment]
        for i in range(sizes[segment]):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            place = min(int((i + np.int64(state >> np.uint64(40)) / (1 << 24)) * stride), size - 1)
            out[filled + i] = bounds[segment] + place
        filled += sizes[segment]


@kernel
def ranked(samples: np.ndarray, sizes: np.ndarray, ranks: np.ndarray, out: np.ndarray) -> None:
    """For each segment's sample, the absolute value of that rank. It ends at the root of a min-heap, built in place."""
    filled = 0
    for segment in range(len(sizes)):
        heap, rank = samples[filled : filled + sizes[segment]], ranks[segment]
        for i in range(len(heap)):
            value = abs(heap[i])
            if i < rank:
                at = i
                while at > 0 and heap[(at - 1) >> 1] > value:
                    heap[at] = heap[(at - 1) >> 1]
                    at = (at - 1) >> 1
                heap[at] = value
            elif value > heap[0]:
                at = 0
                while 2 * at + 1 < rank:
                    child = 2 * at + 1
                    child += child + 1 < rank and heap[child + 1] < heap[child]
                    if heap[child] >= value:
                        break
                    heap[at] = heap[child]
                    at = child
                heap[at] = value
        out[segment] = heap[0]
        filled += sizes[segment]
