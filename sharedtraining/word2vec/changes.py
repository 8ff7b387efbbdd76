"""The changes to some rows of a table, at a byte for each weight, and their sum over workers."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sharedtraining.errors import TrainingError
from sharedtraining.jit import kernel

# Sound vectors are some 1 to 10 long.
_RUNAWAY_PRODUCT = 1e4


def require_bounded(products: np.ndarray) -> None:
    """Raise if any of these dot products or squared lengths has run away, which means that training has diverged."""
    if not np.abs(products).max(initial=0) < _RUNAWAY_PRODUCT:
        raise TrainingError("the vectors grew without bound; lower stepSize")


class Changes(NamedTuple):
    """Row `rows[i]` changed by `scales[i] * codes[i]`. `energies[i]` is the squared length of that."""

    rows: np.ndarray
    scales: np.ndarray
    energies: np.ndarray
    codes: np.ndarray

    @classmethod
    def between(cls, now: np.ndarray, before: np.ndarray, rows: np.ndarray) -> "Changes":
        """Of those of `rows` that differ."""
        size = len(rows)
        scales, energies = np.empty((2, size), np.float32)
        changes = cls(np.empty(size, np.int32), scales, energies, np.empty((size, now.shape[1]), np.int8))
        found = _encode(now, before, rows, *changes)
        require_bounded(energies[:found])
        return cls(*(array[:found] for array in changes))

    def split(self, slices: int) -> list[list[np.ndarray]]:
        """The fields for each slice. Rows are dealt out in turn, as the busy ones are neighbours."""
        if slices == 1:
            return [list(self)]
        return [[field[chosen] for field in self] for chosen in self.rows % slices == np.arange(slices)[:, None]]

    def add_to(self, table: np.ndarray, follower: np.ndarray | None = None) -> None:
        """The `follower`'s rows then become the same as the table's."""
        _add(table, table if follower is None else follower, self.rows, self.scales, self.codes)


class Adder:
    """Sums changes to a table of this shape. It takes memory only once used."""

    def __init__(self, shape: tuple[int, ...]):
        self.sums, self._zeros = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self.energies = np.zeros(shape[0], np.float32)

    def add(self, parts: Iterable[Changes]) -> np.ndarray:
        """Add to `sums` and `energies`, and return the rows that are not zero."""
        for part in parts:
            part.add_to(self.sums)
            self.energies[part.rows] += part.energies
        return np.flatnonzero(self.energies != 0).astype(np.int32)

    def take(self, rows: np.ndarray) -> Changes:
        """These rows of the sum, each with the sum of its parts' energies. They become zero here."""
        total = Changes.between(self.sums, self._zeros, rows)
        total.energies[:] = self.energies[total.rows]
        self.sums[rows], self.energies[rows] = 0, 0
        return total


@kernel
def _encode(
    now: np.ndarray,
    before: np.ndarray,
    candidates: np.ndarray,
    rows: np.ndarray,
    scales: np.ndarray,
    energies: np.ndarray,
    codes: np.ndarray,
) -> int:
    change, largest, found = np.empty(now.shape[1], np.float32), np.empty(1, np.uint32), 0
    bits, size = change.view(np.uint32), largest.view(np.float32)
    for row in candidates:
        most = np.uint32(0)
        for column in range(len(change)):
            change[column] = now[row, column] - before[row, column]
        for column in range(len(change)):  # Floats without a sign order as their bits do, with NaN highest.
            most = max(most, np.uint32(bits[column] & np.uint32(0x7FFFFFFF)))
        largest[0] = most
        if not size[0] < 1e-18:
            factor, squares = np.float32(127) / size[0], 0
            for column in range(len(change)):
                code = np.int32(np.rint(change[column] * factor))
                codes[found, column] = code
                squares += int(code * code)
            rows[found], scales[found] = row, size[0] / 127
            energies[found] = squares * scales[found] ** 2
            found += 1
    return found


@kernel
def _add(table: np.ndarray, follower: np.ndarray, rows: np.ndarray, scales: np.ndarray, codes: np.ndarray) -> None:
    follows = table.ctypes.data != follower.ctypes.data
    for i in range(len(rows)):
        row, scale = rows[i], scales[i]
        for column in range(table.shape[1]):
            table[row, column] += scale * np.float32(codes[i, column])
        for column in range(table.shape[1] if follows else 0):
            follower[row, column] = table[row, column]
