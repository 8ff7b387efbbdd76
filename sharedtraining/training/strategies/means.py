"""The weighted mean of named tensors over the workers, slice by slice: for parameter averaging and for snapshots."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from sharedtraining.training.mean import blend
from sharedtraining.training.serialization import Packed
from sharedtraining.training.strategies.base import RoundConfig

# A smaller tensor goes whole into one slice, as cutting it would cost more than sending it.
_LEAST_CUT = 1 << 12


def shares_of(tensors: Mapping[str, Tensor], weight: int, slices: int) -> list[Packed]:
    """A worker may lack a name, as optimizers make state as they go. Only tensors of one shape are averaged."""
    shares: list[dict] = [{} for _ in range(slices)]
    for name, tensor in tensors.items():
        key, flat = (name, tuple(tensor.shape)), tensor.detach().reshape(-1)
        if len(flat) < _LEAST_CUT:
            shares[sum(name.encode()) % slices][key] = flat
        else:
            for share, piece in zip(shares, flat.tensor_split(slices), strict=True):
                share[key] = piece
    return [Packed.of((weight, share)) for share in shares]


class MeanMerger:
    def merge(self, config: RoundConfig, index: int, shares: Iterable[Packed]) -> Packed | None:
        means, weights = dict[tuple, Tensor](), dict[tuple, int]()
        for weight, pieces in (share.value() for share in shares):
            for key, piece in pieces.items():  # A worker's own share is a view of its weights, and must not change.
                weights[key] = weights.get(key, 0) + weight
                if key in means:
                    blend(means[key], piece.clone(), weight / weights[key])
                else:
                    means[key] = piece.clone()
        return Packed.of(means) if weights else None

    def held_back(self, slices: int, index: int) -> Mapping[int, Tensor]:
        return {}


@torch.no_grad()
def assign(targets: Mapping[str, Tensor], slices: Sequence[Packed | None]) -> None:
    """Write the means into those targets that have one."""
    means = [own.value() for own in slices if own is not None]
    for name, target in targets.items():
        pieces = [own[key] for own in means if (key := (name, tuple(target.shape))) in own]
        if pieces and sum(map(len, pieces)) == target.numel():
            target.copy_(torch.cat(pieces).view(target.shape))


def by_buffer(buffers: Sequence[Tensor]) -> dict[str, Tensor]:
    """Names for flat buffers."""
    return {f"weights {index}": buffer for index, buffer in enumerate(buffers)}
