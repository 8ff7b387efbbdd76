"""Some rows of an embedding table, as a part of a share or of a merged slice."""

from collections.abc import Sequence

import msgspec
import numpy as np
import torch
from torch import Tensor

from sharedtraining.encoding.rounding import Rounded


class Values(msgspec.Struct, array_like=True):
    """A flat array, either `exact` or `rounded`."""

    exact: np.ndarray | None = None
    rounded: Rounded | None = None

    @classmethod
    def of(cls, values: np.ndarray, seed: int | None, errors: np.ndarray | None = None) -> "Values":
        """Rounded if there is a `seed`."""
        return cls(values.ravel()) if seed is None else cls(None, Rounded.of(values, seed, errors))

    def array(self) -> np.ndarray:
        return self.exact if self.rounded is None else self.rounded.values()  # type: ignore[return-value]


class TableRows(msgspec.Struct, array_like=True):
    """Each of `rows` is listed once."""

    rows: np.ndarray
    values: Values


def dealt(rows: np.ndarray, values: np.ndarray, slices: int, seed: int | None) -> list[TableRows | None]:
    """For each slice its rows. They are dealt out in turn, as the busy ones are often neighbours."""
    owners = rows % slices
    chosen = (np.flatnonzero(owners == index) for index in range(slices))
    return [TableRows(rows[own].astype(np.int32), Values.of(values[own], seed)) if len(own) else None for own in chosen]


def joined(parts: Sequence[TableRows], factors: Sequence[float] | None = None) -> tuple[Tensor, Tensor]:
    """The rows of all parts, and their values as a matrix, each part's times its factor."""
    rows, values = np.concatenate([part.rows for part in parts]), [part.values.array() for part in parts]
    if factors is not None:
        values = [own * factor for own, factor in zip(values, factors, strict=True)]
    return torch.from_numpy(rows).long(), torch.from_numpy(np.concatenate(values)).view(len(rows), -1)


def summed(parts: Sequence[TableRows], factors: Sequence[float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that any part has, the weighted sum for each, and the number of parts that have it."""
    rows, values = joined(parts, factors)
    unique, places, counts = np.unique(rows.numpy(), return_inverse=True, return_counts=True)
    sums = values.new_zeros(len(unique), values.shape[1]).index_add_(0, torch.from_numpy(places), values)
    return unique, sums.numpy(), counts
