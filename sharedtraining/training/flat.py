"""Lays tensors end to end in flat buffers, one for each dtype, so that one kernel call covers a whole model."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from sharedtraining.encoding.buffers import Buffer
from sharedtraining.memory import aligned_zeros
from sharedtraining.training.serialization import checksum

# Tensors start on cache lines, as they do when allocated alone. The padding never moves, so it is never sent.
_ALIGNMENT = 16


class FlatWeights:
    """Zeros laid out like the given tensors.

    Attributes:
        buffers: One flat tensor for each dtype, and `arrays` the same as the codec takes them.
        bounds: For each buffer, where its tensors start and end; `segments` has their places by name.
        views: By name, a view shaped like each tensor. `parameters` is the number of their entries.
    """

    def __init__(self, like: Mapping[str, torch.Tensor], device: str = "cpu", alignment: int = _ALIGNMENT):
        self.buffers: list[torch.Tensor] = []
        self.bounds: list[np.ndarray] = []
        self.segments: list[dict[str, int]] = []
        self.views: dict[str, torch.Tensor] = {}
        for dtype in dict.fromkeys(tensor.dtype for tensor in like.values()):
            members = {name: tensor for name, tensor in like.items() if tensor.dtype == dtype}
            bounds = np.cumsum([0, *(t.numel() + -t.numel() % alignment for t in members.values())])
            buffer = (
                _zeros(bounds[-1], dtype) if device == "cpu" else torch.zeros(bounds[-1], dtype=dtype, device=device)
            )
            for start, (name, tensor) in zip(bounds.tolist(), members.items(), strict=False):
                strides = torch.empty_like(tensor, device="meta").stride()
                self.views[name] = buffer[start:].as_strided(tensor.shape, strides)
            self.buffers.append(buffer)
            self.bounds.append(bounds)
            self.segments.append({name: segment for segment, name in enumerate(members)})
        self.arrays: list[Buffer] = [buffer.numpy() if device == "cpu" else buffer for buffer in self.buffers]
        self.parameters = sum(view.numel() for view in self.views.values())

    def views_of(self, buffers: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """As `views`, of other buffers that are laid out like these."""
        return {
            name: buffer.as_strided(self.views[name].shape, self.views[name].stride(), buffer.storage_offset() + start)
            for buffer, bounds, names in zip(buffers, self.bounds, self.segments, strict=True)
            for name, start in zip(names, bounds.tolist(), strict=False)
        }

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        for name, view in self.views.items():
            view.copy_(values[name].detach())

    def multiply(self, factors: np.ndarray) -> None:
        """Multiply each tensor by its factor. One rounding for each entry gives the same bits on every host."""
        for view, factor in zip(self.views.values(), factors.tolist(), strict=True):
            if factor != 1:
                view.mul_(factor)

    def copy_from(self, other: "FlatWeights") -> None:
        for own, theirs in zip(self.buffers, other.buffers, strict=True):
            own.copy_(theirs)

    def require_finite(self) -> None:
        if not all(buffer.sum().isfinite() for buffer in self.buffers):
            raise FloatingPointError("the update holds NaN or infinity")

    def checksum(self) -> int:
        return checksum(*self.buffers)


def _zeros(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(aligned_zeros((size * dtype.itemsize,), np.uint8)).view(dtype)
