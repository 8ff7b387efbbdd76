"""The primitives of `selection` for flat tensors on any torch device. Only samples and entries cross to the host."""

import numpy as np
import torch
from torch import Tensor

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def gather(local: Tensor, shared: Tensor, places: np.ndarray) -> np.ndarray:
    index = torch.from_numpy(places).to(local.device)
    return (local[index] - shared[index]).cpu().numpy()


def select(
    local: Tensor,
    shared: Tensor,
    bounds: np.ndarray,
    thresholds: np.ndarray,
    limits: np.ndarray,
    entries: np.ndarray,
    counts: np.ndarray,
    magnitudes: np.ndarray,
) -> int:
    sizes, by_row = _rows((local - shared).abs_(), bounds, thresholds)
    # Floats without a sign order as their bit patterns do, with NaN above infinity.
    places = (sizes.view(_BITS[local.dtype]) >= by_row.view(_BITS[local.dtype])).view(-1).nonzero().view(-1)
    del sizes
    edges = torch.searchsorted(places, torch.from_numpy(bounds).to(local.device)).cpu().numpy()
    kept = np.minimum(np.diff(edges), limits)
    if kept.sum() < len(places):
        places = torch.cat([places[start : start + count] for start, count in zip(edges, kept, strict=False)])
    values = local[places] - shared[places]
    totals = torch.segment_reduce(
        values.abs().double(), "sum", lengths=torch.from_numpy(kept).to(local.device), unsafe=True
    )
    counts[:], magnitudes[:] = kept, totals.cpu().numpy() / np.maximum(kept, 1)
    entries[: len(places)] = (2 * places + (values < 0)).int().cpu().numpy().view(np.uint32)
    return len(places)


def add(target: Tensor, entries: np.ndarray, counts: np.ndarray, magnitudes: np.ndarray, scale: float) -> None:
    """Rounds exactly as the host's kernel does. Atomic adds would not: on CUDA they flush subnormal numbers."""
    signed = torch.from_numpy(entries.view(np.int32)).to(target.device)
    steps = torch.from_numpy(scale * magnitudes.astype(np.float64)).to(target.device, target.dtype)
    steps = steps.repeat_interleave(
        torch.from_numpy(counts.astype(np.int64)).to(target.device), output_size=len(entries)
    )
    target[signed >> 1 & 0x7FFFFFFF] += torch.where((signed & 1).bool(), -steps, steps)


def clip(local: Tensor, shared: Tensor, bounds: np.ndarray, limits: np.ndarray) -> None:
    rows, by_row = _rows(local, bounds, limits)
    rows.clamp_(shared.view_as(rows) - by_row, shared.view_as(rows) + by_row)


def _rows(flat: Tensor, bounds: np.ndarray, values: np.ndarray) -> tuple[Tensor, Tensor]:
    """The buffer as rows that each lie in one segment, and a column with that segment's value."""
    width = int(np.gcd.reduce(bounds))
    repeats = torch.from_numpy(np.diff(bounds) // width).to(flat.device)
    column = (
        torch.from_numpy(values).to(flat.device, flat.dtype).repeat_interleave(repeats, output_size=len(flat) // width)
    )
    return flat.view(-1, width), column[:, None]
