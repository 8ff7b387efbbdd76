"""Threshold-encoded sharing of updates.

All workers hold the same shared weights S. Worker i steps its own weights P_i, and its residual is P_i - S. In a round
it sends m_i, the largest entries of that residual. With U = scale * mean(m_i), weighted by examples,

    S += U    and    P_i += U - m_i.

What is not sent stays in the weights that compute the next gradient, which is error feedback. The owner of a slice
thresholds U again and keeps the rest likewise. `update_scale` explains the scale. Of a sparse embedding table, m_i is
the rows that the worker has touched, and each row has a scale of its own.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from sharedtraining.encoding.encoder import Encoder
from sharedtraining.encoding.message import Message
from sharedtraining.encoding.thresholds import ResidualClipping, TargetSparsityThreshold, ThresholdAlgorithm
from sharedtraining.training.flat import FlatWeights
from sharedtraining.training.optimizer_probe import Behaviour
from sharedtraining.training.strategies import rows
from sharedtraining.training.strategies.base import ModelView, RoundConfig, Work
from sharedtraining.training.strategies.rows import TableRows, Values
from sharedtraining.training.strategies.slicing import Recompressor, Slicing
from sharedtraining.training.strategies.update_scale import Agreement, Measurement, Sampler, row_scales

# A merged slice has room for all workers' entries, up to this many, so that a download stops growing.
_MOST_MERGED = 8


class Updates(msgspec.Struct, tag=True, array_like=True):
    """One slice of m_i, or of U: a message for each flat buffer, and by name some rows of each table."""

    examples: int
    messages: list[np.ndarray]
    tables: dict[str, TableRows]


@dataclass(frozen=True)
class ThresholdSharing:
    """What `SharedTrainingMaster` asks for. The `planner` decides when this takes over from gradient exchange.

    Attributes:
        behaviours: What the optimizer does to each parameter, and `tables` those that have sparse gradients.
    """

    algorithm: ThresholdAlgorithm = field(default_factory=TargetSparsityThreshold)
    clipping: ResidualClipping | None = None
    steps_per_round: int | Literal["auto"] = "auto"
    behaviours: Mapping[str, Behaviour] = field(default_factory=dict, repr=False)
    tables: tuple[str, ...] = field(default=(), repr=False)

    name, steps_locally, keeps_residuals, is_dense, averages_buffers = "threshold updates", True, True, False, False

    def worker_side(self, model: ModelView) -> "SharingWorkerSide":
        return SharingWorkerSide(self, model)

    def merger(self, like: FlatWeights) -> "SharingMerger":
        return SharingMerger(self, like)

    def coordinator_side(self, shared: FlatWeights, state: Mapping[str, Any]) -> "SharingCoordinatorSide":
        return SharingCoordinatorSide(self, shared, state)

    def density_factor(self, config: RoundConfig) -> int:
        """Rounds that were lengthened without the user's word carry as many entries for each step."""
        return config.steps if self.steps_per_round == "auto" else 1


class _Codec:
    """Decodes merged slices, however many a round has, and adds them to weights."""

    def __init__(self, like: FlatWeights, tables: Sequence[str]):
        buffers = range(len(like.buffers))
        self.slicings = functools.cache(lambda slices: [Slicing(like, own, tables, slices) for own in buffers])

    def add(self, slices: Sequence[Updates | None], shared: FlatWeights, local: FlatWeights | None) -> None:
        """A table's `local` rows become the shared ones, as they were sent whole."""
        for buffer, slicing in enumerate(self.slicings(len(slices))):
            for index, own in enumerate(slices):
                if own is not None:
                    message = slicing.from_bytes(own.messages[buffer], index)
                    for weights in (shared, local) if local else (shared,):
                        message.add_to(weights.arrays[buffer], 1.0)
        for name in dict.fromkeys(name for own in slices if own for name in own.tables):
            found, values = rows.joined([own.tables[name] for own in slices if own and name in own.tables])
            table, places = shared.views[name], found.to(shared.views[name].device)
            updated = table.index_select(0, places).add_(values.to(table).view(-1, *table.shape[1:]))
            for weights in (shared, local) if local else (shared,):
                weights.views[name].index_copy_(0, places, updated)


class SharingWorkerSide:
    def __init__(self, settings: ThresholdSharing, model: ModelView):
        self._settings, self._model, self._codec = settings, model, _Codec(model.shared, settings.tables)
        self._sampler = Sampler(model, {n: own for n, own in settings.behaviours.items() if n not in settings.tables})
        self._touched: dict[str, list[Tensor]] = {name: [] for name in settings.tables}
        self._encoders: list[Encoder] = []
        self._sent: list[Message] = []
        self._slices = self._unclipped_steps = 0
        self.threshold, self.density = 0.0, 0.0
        self.note: Measurement | None = None

    @contextlib.contextmanager
    def around_step(self, config: RoundConfig) -> Iterator[None]:
        for name, touched in self._touched.items():
            if (gradient := self._model.parameters[name].grad) is not None:
                found = gradient._indices()[0] if gradient.is_sparse else gradient.nonzero()[:, 0]
                touched.append(found.to("cpu", copy=True))
        with self._sampler.around_step(config.seed, config.measure):
            yield
        self._unclipped_steps += 1

    def shares(self, config: RoundConfig, work: Work) -> list[Updates]:
        local, shared, slicings = self._model.local, self._model.shared, self._codec.slicings(config.slices)
        if config.slices != self._slices:
            self._slices, buffers = config.slices, zip(local.arrays, shared.arrays, slicings, strict=True)
            self._encoders = [Encoder(a, b, own.bounds, self._settings.algorithm, own.skipped) for a, b, own in buffers]
        self._sent = [own.encode(config.seed, self._settings.density_factor(config)) for own in self._encoders]
        wires = zip(*(own.to_bytes(message) for own, message in zip(slicings, self._sent, strict=True)), strict=True)
        shares, entries = [Updates(work.examples, list(own), {}) for own in wires], self._describe_sent()
        for name, touched in self._touched.items():
            if touched:
                found, self._touched[name] = np.unique(torch.cat(touched).numpy()), []
                index = torch.from_numpy(found).to(local.views[name].device)
                moved = (local.views[name].index_select(0, index) - shared.views[name].index_select(0, index)).cpu()
                parts = rows.dealt(found, moved.numpy(), config.slices, hash((config.seed, work.worker)))
                for share, part in zip(shares, parts, strict=True):
                    share.tables |= {name: part} if part else {}
                entries += moved.numel()
        self.density, self.note = entries / local.parameters, self._sampler.take()
        return shares

    def apply(self, config: RoundConfig, slices: Sequence[Updates | None], decay: np.ndarray | None) -> None:
        (sent, self._sent), model, clipping = (self._sent, []), self._model, self._settings.clipping
        self._sampler.settle_decay(decay, model.local, model.shared)
        # For a worker that is alone, U is m_i. Leaving P_i as it is keeps it plain PyTorch's to the bit.
        self._codec.add(slices, model.shared, model.local if config.workers > 1 else None)
        for message, buffer in zip(sent, model.local.arrays, strict=False) if config.workers > 1 else ():
            message.add_to(buffer, -1.0)
        if sent and clipping is not None and self._unclipped_steps >= clipping.frequency:
            self._unclipped_steps = 0
            for encoder in self._encoders:
                encoder.clip(clipping)

    def _describe_sent(self) -> int:
        """Set `threshold` to its mean over the entries, and return their number."""
        entries, pairs = sum(len(own.entries) for own in self._sent), zip(self._encoders, self._sent, strict=True)
        total = sum(float(e.thresholds[own.counts > 0].dot(own.counts[own.counts > 0])) for e, own in pairs)
        self.threshold = total / max(entries, 1)
        return entries


class SharingMerger:
    """When the slices are cut anew, what it holds of the old ones is lost, as a lost worker's residual is."""

    def __init__(self, settings: ThresholdSharing, like: FlatWeights):
        self._settings, self._like, self._codec = settings, like, _Codec(like, settings.tables)
        self._slices, self._recompressors = 0, dict[int, list[Recompressor]]()

    def merge(self, config: RoundConfig, index: int, given: Iterable[Updates]) -> Updates | None:
        shares, settings = list(given), self._settings
        if not shares or config.workers == 1:
            return shares[0] if shares else None
        assert config.scales is not None
        examples = sum(share.examples for share in shares)
        weights = [share.examples / examples for share in shares]
        scales, factor = config.scales, settings.density_factor(config) * min(len(shares), _MOST_MERGED)
        messages = [
            own.merge(zip((s.messages[buffer] for s in shares), weights, strict=True), scales, config.seed, factor)
            for buffer, own in enumerate(self._recompressors_of(config.slices, index))
        ]
        merged = Updates(examples, messages, {})
        for name in dict.fromkeys(name for share in shares for name in share.tables):
            parts = [(s.tables[name], weight) for s, weight in zip(shares, weights, strict=True) if name in s.tables]
            found, sums, touchers = rows.summed(*zip(*parts, strict=True))
            if settings.behaviours[name].normalises:
                sums *= row_scales(touchers, len(shares))[:, None]
            merged.tables[name] = TableRows(found.astype(np.int32), Values.of(sums, hash((config.seed, -1 - index))))
        return merged

    def held_back(self, slices: int, index: int) -> Mapping[int, Tensor]:
        recompressors = self._recompressors.get(index, []) if slices == self._slices else []
        return {buffer: torch.from_numpy(own.held) for buffer, own in enumerate(recompressors)}

    def _recompressors_of(self, slices: int, index: int) -> list[Recompressor]:
        if slices != self._slices:
            self._slices, self._recompressors = slices, {}
        if index not in self._recompressors:
            pairs = zip(self._like.buffers, self._codec.slicings(slices), strict=True)
            self._recompressors[index] = [
                Recompressor(len(like), f"f{like.itemsize}", own, index, self._settings.algorithm.max_density)
                for like, own in pairs
            ]
        return self._recompressors[index]


class SharingCoordinatorSide:
    def __init__(self, settings: ThresholdSharing, shared: FlatWeights, state: Mapping[str, Any]):
        self._shared, self._codec = shared, _Codec(shared, settings.tables)
        self._agreement = Agreement(list(shared.views), state.get("agreement", {}))

    def plan_round(self, config: RoundConfig) -> RoundConfig:
        self._step = config.first_step
        measure, scales = self._agreement.is_due(self._step), self._agreement.scales(config.workers, config.steps)
        return msgspec.structs.replace(config, measure=measure and config.workers > 1, scales=scales)

    def finish_round(self, notes: Sequence[Measurement | None]) -> np.ndarray | None:
        return self._agreement.observe(Measurement.total(notes), self._step)

    def apply(self, config: RoundConfig, slices: Sequence[Updates | None], decay: np.ndarray | None) -> None:
        if decay is not None:
            self._shared.multiply(1 - decay)
        self._codec.add(slices, self._shared, None)

    def state(self) -> dict[str, Any]:
        return {"agreement": self._agreement.state()}
