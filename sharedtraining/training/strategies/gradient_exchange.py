"""Gradient exchange, as DistributedDataParallel does it: every worker steps on the mean of all workers' gradients.

Each gradient is weighed by the labels behind it, so their mean is the gradient of the joined batch. If `rounded`,
gradients and their mean travel in six bits an entry.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from sharedtraining.encoding.rounding import BLOCK
from sharedtraining.training.flat import FlatWeights
from sharedtraining.training.serialization import Packed
from sharedtraining.training.strategies import rows
from sharedtraining.training.strategies.base import ModelView, PlainCoordinatorSide, RoundConfig, Work
from sharedtraining.training.strategies.rows import TableRows, Values
from sharedtraining.training.strategies.weight_edits import WeightEdits


class Gradients(msgspec.Struct, tag=True, array_like=True):
    """One slice of a worker's gradients, or of their mean.

    Attributes:
        dense: A range of each flat buffer, and `sparse` by name some rows.
        present: In the first slice only: which tensors of the flat buffers have a gradient at all.
        sums: In the first slice only: whatever else is summed, by `(kind, name)`.
    """

    labels: float
    dense: list[Values]
    sparse: dict[str, TableRows]
    present: np.ndarray | None = None
    sums: Packed | None = None


@dataclass(frozen=True)
class GradientExchange:
    """
    Attributes:
        tables: The parameters that are known to have sparse gradients.
        feeds_back_errors: Whether each rounding's error is added to the next gradient. Near SGD's highest rate the
            gradient swings widely, and the errors would otherwise pile up in directions that it is slow to mend.
    """

    rounded: bool = False
    tables: tuple[str, ...] = ()
    feeds_back_errors: bool = False

    steps_per_round, steps_locally, keeps_residuals, averages_buffers = 1, False, False, False

    @property
    def name(self) -> str:
        return "rounded gradients" if self.rounded else "exact gradients"

    @property
    def is_dense(self) -> bool:
        return not self.rounded

    def worker_side(self, model: ModelView) -> "GradientWorkerSide":
        return GradientWorkerSide(self, model)

    def merger(self, like: FlatWeights) -> "GradientMerger":
        return GradientMerger(self)

    def coordinator_side(self, shared: FlatWeights, state: Mapping[str, Any]) -> PlainCoordinatorSide:
        return PlainCoordinatorSide()

    def seed(self, config: RoundConfig, sender: int) -> int | None:
        """For rounding; None where nothing is rounded, as for a worker that is alone."""
        return hash((config.seed, sender)) if self.rounded and config.workers > 1 else None


class _Rounder:
    """Rounds the pieces of dense gradients, and keeps their errors by place if the settings ask for that."""

    def __init__(self, settings: GradientExchange):
        self._feeds_back, self._slices, self._errors = settings.feeds_back_errors, 0, dict[Any, np.ndarray]()

    def __call__(self, piece: np.ndarray, seed: int | None, slices: int, *place: int) -> Values:
        if seed is None or not self._feeds_back:
            return Values.of(piece, seed)
        if slices != self._slices:
            self._slices, self._errors = slices, {}
        if place not in self._errors:
            self._errors[place] = np.zeros(len(piece), np.float32)
        return Values.of(piece, seed, self._errors[place])


class GradientWorkerSide:
    threshold, density, note = 0.0, 1.0, None

    def __init__(self, settings: GradientExchange, model: ModelView):
        self._settings, self._model, self._edits = settings, model, WeightEdits(model, not settings.rounded)
        held = set(map(id, model.optimizers.parameters()))
        self._dense = {
            name: parameter
            for name, parameter in model.parameters.items()
            if id(parameter) in held and model.state.owner_of(name) in model.local.views and name not in settings.tables
        }
        self._flat = FlatWeights(self._dense, str(model.local.buffers[0].device), BLOCK)
        self._round = _Rounder(settings)

    @contextlib.contextmanager
    def around_step(self, config: RoundConfig) -> Iterator[None]:
        yield
        self._edits.after_step()

    def shares(self, config: RoundConfig, work: Work) -> list[Gradients]:
        seed, model = self._settings.seed(config, work.worker), self._model
        shares, sums = [Gradients(work.labels, [], {}) for _ in range(config.slices)], self._edits.sums()
        held, present = set(map(id, model.optimizers.parameters())), dict.fromkeys(self._flat.views, False)
        for name, parameter in model.parameters.items():
            if (gradient := parameter.grad) is None or id(parameter) not in held:
                continue
            if gradient.is_sparse and gradient.sparse_dim() == 1 and gradient._nnz():
                gradient = gradient.detach().coalesce().cpu()
                parts = rows.dealt(gradient.indices()[0].numpy(), gradient.values().numpy(), config.slices, seed)
                for share, part in zip(shares, parts, strict=True):
                    share.sparse |= {name: part} if part else {}
            elif name in present and not gradient.is_sparse:
                self._flat.views[name].copy_(gradient.detach())
                present[name] = True
            else:
                sums["gradient", name] = gradient * work.labels
        for name in itertools.filterfalse(present.get, present):
            self._flat.views[name].zero_()
        for number, buffer in enumerate(self._flat.buffers):
            for index, piece in enumerate(_cut(buffer.cpu().numpy(), config.slices)):
                shares[index].dense.append(self._round(piece, seed, config.slices, index, number))
        shares[0].present, shares[0].sums = np.array(list(present.values()), bool), Packed.of(sums) if sums else None
        return shares

    def apply(self, config: RoundConfig, slices: Sequence[Gradients | None], note: None) -> dict[str, Tensor] | None:
        if slices[0] is None or None in slices:
            return None
        first, means = slices[0], [own for own in slices if own]
        assert first.present is not None
        # New buffers for each step, as an optimizer may keep a gradient.
        buffers = [_joined([own.dense[i] for own in means], like) for i, like in enumerate(self._flat.buffers)]
        gradients = dict(itertools.compress(self._flat.views_of(buffers).items(), first.present))
        sums = first.sums.value() if first.sums else {}
        others = [(name, total / (first.labels or 1)) for (kind, name), total in sums.items() if kind == "gradient"]
        for name in dict.fromkeys(name for own in means for name in own.sparse):
            parameter = self._model.parameters[name]
            index, values = rows.joined([own.sparse[name] for own in means if name in own.sparse])
            values = values.view(-1, *parameter.shape[1:]).to(parameter.dtype)
            others.append((name, torch.sparse_coo_tensor(index[None], values, parameter.shape, check_invariants=True)))
        for name, gradient in others:
            gradients[name] = _sum(gradients[name].cpu(), gradient) if name in gradients else gradient
        self._edits.apply(sums)
        return gradients


class GradientMerger:
    def __init__(self, settings: GradientExchange):
        self._settings, self._round = settings, _Rounder(settings)

    def merge(self, config: RoundConfig, index: int, shares: Iterable[Gradients]) -> Gradients | None:
        if config.workers == 1:
            return next(iter(list(shares)), None)
        count, labels, present, totals, sums = 0, 0.0, None, list[np.ndarray](), dict[Any, Tensor]()
        sparse: dict[str, list[tuple[TableRows, float]]] = {}
        for count, share in enumerate(shares, 1):
            if count == 1:
                totals = [
                    np.zeros(own.rounded.size, "f4") if own.rounded else np.zeros_like(own.exact) for own in share.dense
                ]
            for total, own in zip(totals, share.dense, strict=True):
                if own.rounded:
                    own.rounded.write_to(total, share.labels, adds=True)
                else:
                    torch.from_numpy(total).add_(torch.from_numpy(own.array()), alpha=share.labels)
            for name, part in share.sparse.items():
                sparse.setdefault(name, []).append((part, share.labels))
            for key, tensor in share.sums.value().items() if share.sums else ():
                sums[key] = _sum(sums[key], tensor) if key in sums else tensor
            labels, present = labels + share.labels, share.present if present is None else present | share.present
        if not count:
            return None
        seed, factor = self._settings.seed(config, -1 - index), 1 / (labels or 1)
        mean = Gradients(labels, [], {}, present)
        for number, total in enumerate(totals):
            mean.dense.append(self._round(np.multiply(total, factor, out=total), seed, config.slices, index, number))
        for name, parts in sparse.items():
            found, values, _ = rows.summed([part for part, _ in parts], [own * factor for _, own in parts])
            mean.sparse[name] = TableRows(found.astype(np.int32), Values.of(values, seed))
        mean.sums = Packed.of(sums) if sums else None
        return mean

    def held_back(self, slices: int, index: int) -> Mapping[int, Tensor]:
        return {}


def _cut(flat: np.ndarray, slices: int) -> list[np.ndarray]:
    """Near-equal ranges of whole blocks."""
    blocks = len(flat) // BLOCK
    return [flat[blocks * i // slices * BLOCK : blocks * (i + 1) // slices * BLOCK] for i in range(slices)]


def _joined(pieces: Sequence[Values], like: Tensor) -> Tensor:
    if pieces[0].rounded is None:
        return torch.from_numpy(np.concatenate([own.array() for own in pieces])).to(like.device)
    whole = torch.empty(len(like), dtype=torch.float32)
    for own, place in zip(pieces, _cut(whole.numpy(), len(pieces)), strict=True):
        own.rounded.write_to(place)  # type: ignore[union-attr]
    return whole.to(like)


def _sum(first: Tensor, second: Tensor) -> Tensor:
    """torch adds a sparse tensor to a dense one, but not the other way round."""
    return second + first if first.is_sparse else first + second
