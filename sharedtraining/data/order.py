"""Which examples a worker takes in which step, and how a position within an epoch is recorded.

Every example has a stable id, and with N workers it belongs to worker `id % N`. An epoch orders examples by a key,
a one-to-one mix of seed, epoch and id. So one number for each worker records a position: its *cursor*, below which
all of its keys are used. When the worker count changes within an epoch, the cursors of the earlier
*assignment* of examples to workers tell any new worker which of its examples are left.

A worker's order is cut into near-equal steps, and each step into PARTS. A slow worker takes fewer parts at a time, and
lends its last ones to others. What those have used of them is recorded as *ranges* of keys.
"""

import math
from collections.abc import Sequence

import numpy as np

PARTS = 16


def epoch_keys(ids: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """The uint64 sort key of each id."""
    salt, multiplier = np.random.SeedSequence([seed, epoch]).generate_state(2, np.uint64)
    keys = ids.astype(np.uint64) + salt
    for odd in (multiplier | np.uint64(1), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)):
        keys *= odd
        keys ^= keys >> np.uint64(31)
    return keys


def steps_for(examples: int, batch_size: int, accumulation_steps: int) -> int:
    """The optimizer steps in which a worker uses this many examples."""
    return math.ceil(examples / (batch_size * accumulation_steps))


def split_into_batches(places: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """As few as may be, of near-equal size."""
    batches = math.ceil(len(places) / batch_size)
    return np.array_split(places, batches) if batches > 1 else [places] * batches


class EpochOrder:
    """One worker's unused examples in one epoch, shuffled.

    Each of `used_ranges` is `(workers, worker, low, high)`: the keys from `low` up to `high` of one earlier worker.
    """

    def __init__(
        self,
        ids: np.ndarray,
        seed: int,
        epoch: int,
        earlier_cursors: Sequence[Sequence[int]] = (),
        used_ranges: Sequence[tuple[int, int, int, int]] = (),
    ):
        keys = epoch_keys(ids, seed, epoch)
        order = np.argsort(keys)
        for cursors in earlier_cursors:
            order = order[keys[order] >= np.array(cursors, np.uint64)[ids[order] % len(cursors)]]
        if used_ranges:
            in_order, is_left = keys[order], np.ones(len(order), bool)
            for workers, worker, *ends in used_ranges:
                within = slice(*np.searchsorted(in_order, np.array(ends, np.uint64)))
                is_left[within] &= ids[order[within]] % workers != worker
            order = order[is_left]
        self._order, self._keys = order, keys

    def __len__(self) -> int:
        return len(self._order)

    def offset(self, part: int, steps: int, batch_size: int) -> int:
        """The examples before this part, when the order is cut into `steps`.

        A worker with few examples fills fewer steps, so that its batches keep two rows.
        """
        filled = PARTS * min(steps, max(len(self) // 2, math.ceil(len(self) / batch_size)))
        return len(self) * part // filled if part < filled else len(self)

    def places(self, start: int, stop: int) -> np.ndarray:
        """Where the examples between these offsets are in the spool."""
        return self._order[start:stop]

    def cursor(self, offset: int) -> int:
        """Just above the keys of the examples before this offset."""
        return int(self._keys[self._order[offset - 1]]) + 1 if offset else 0

    def step(self, step: int, steps: int, batch_size: int) -> tuple[list[np.ndarray], int]:
        """The batches of a whole step, as places, and the cursor after it."""
        start, stop = (self.offset(PARTS * own, steps, batch_size) for own in (step, step + 1))
        return split_into_batches(self.places(start, stop), batch_size), self.cursor(stop)
