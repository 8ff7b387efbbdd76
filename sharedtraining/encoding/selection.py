"""Kernels over flat weight buffers: find the large entries of a residual, and add entries back.

The residual is `local - shared` and is never stored. A buffer is cut at `bounds` into segments of one tensor.
An entry is a uint32: its position in the buffer times two, plus one if it is negative.
"""

import numpy as np

from sharedtraining.encoding.intrinsics import BLOCK, block_mask, prefetch, trailing_zeros
from sharedtraining.jit import kernel

_LOOKAHEAD = 48
_SCAN_AHEAD = 1024


def gather(local: np.ndarray, shared: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The residual at these places."""
    out = np.empty(len(places), local.dtype)
    _gather(local, shared, places, out)
    return out


@kernel
def _gather(local: np.ndarray, shared: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(places)):
        out[i] = local[np.uint64(places[i])] - shared[np.uint64(places[i])]


@kernel
def select(
    local: np.ndarray,
    shared: np.ndarray,
    bounds: np.ndarray,
    thresholds: np.ndarray,
    limits: np.ndarray,
    entries: np.ndarray,
    counts: np.ndarray,
    magnitudes: np.ndarray,
) -> int:
    """Write each segment's entries at or over its threshold, their counts and mean sizes; return the total.

    A segment stops at its limit. NaN counts as over, so it shows in the magnitude.
    """
    found = np.uint64(0)
    for segment in range(len(thresholds)):
        threshold, stop = thresholds[segment], bounds[segment + 1]
        first, total = found, 0.0
        full = first + np.uint64(limits[segment])
        for start in range(bounds[segment], stop, BLOCK):
            if start + BLOCK <= stop:
                ahead = np.uint64(start + _SCAN_AHEAD)
                for line in range(0, BLOCK, 16):
                    prefetch(local, ahead + np.uint64(line))
                    prefetch(shared, ahead + np.uint64(line))
                mask = block_mask(local, shared, start, threshold)
            else:
                mask = np.uint64(0)
                for i in range(stop - start):
                    mask |= np.uint64(not abs(local[start + i] - shared[start + i]) < threshold) << np.uint64(i)
            while mask and found < full:
                at = np.uint64(start) + trailing_zeros(mask)
                mask &= mask - np.uint64(1)
                value = local[at] - shared[at]
                entries[found] = at << np.uint64(1) | np.uint64(value < 0)
                found += np.uint64(1)
                total += abs(value)
            if found >= full:
                break
        counts[segment] = found - first
        magnitudes[segment] = total / max(int(counts[segment]), 1)
    return np.int64(found)  # type: ignore[return-value]


@kernel
def add(target: np.ndarray, entries: np.ndarray, counts: np.ndarray, magnitudes: np.ndarray, scale: float) -> None:
    """Move `target` by `scale * magnitudes[segment]` at each entry, in the direction of its sign."""
    signed = np.empty(2, target.dtype)
    start, last = 0, len(entries) - 1
    for segment in range(len(counts)):
        signed[0] = scale * magnitudes[segment]
        signed[1] = -signed[0]
        for i in range(start, start + counts[segment]):
            prefetch(target, np.uint64(entries[np.uint64(min(i + _LOOKAHEAD, last))]) >> np.uint64(1))
            entry = np.uint64(entries[np.uint64(i)])
            target[entry >> np.uint64(1)] += signed[entry & np.uint64(1)]
        start += counts[segment]


@kernel
def clip(local: np.ndarray, shared: np.ndarray, bounds: np.ndarray, limits: np.ndarray) -> None:
    """Move `local` so that each segment's residual lies within its limit."""
    for segment in range(len(limits)):
        for at in range(bounds[segment], bounds[segment + 1]):
            local[at] = min(max(local[at], shared[at] - limits[segment]), shared[at] + limits[segment])
