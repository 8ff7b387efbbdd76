"""Parameter averaging: every few steps, all workers take the mean of their weights, weighted by examples."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sharedtraining.training.flat import FlatWeights
from sharedtraining.training.serialization import Packed
from sharedtraining.training.strategies import means
from sharedtraining.training.strategies.base import ModelView, PlainCoordinatorSide, RoundConfig, Work


@dataclass(frozen=True)
class ParameterAveraging:
    steps_per_round: int = 5
    optimizer_state: bool = True

    name, steps_locally, keeps_residuals, is_dense, averages_buffers = "parameter averaging", True, False, True, True

    def worker_side(self, model: ModelView) -> "AveragingWorkerSide":
        return AveragingWorkerSide(model, self.optimizer_state)

    def merger(self, like: FlatWeights) -> means.MeanMerger:
        return means.MeanMerger()

    def coordinator_side(self, shared: FlatWeights, state: Mapping[str, Any]) -> "AveragingCoordinatorSide":
        return AveragingCoordinatorSide(shared)


class AveragingWorkerSide:
    threshold, density, note = 0.0, 1.0, None

    def __init__(self, model: ModelView, optimizer_state: bool):
        self._model, self._optimizer_state = model, optimizer_state

    def around_step(self, config: RoundConfig) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def shares(self, config: RoundConfig, work: Work) -> list[Packed]:
        self._model.local.require_finite()
        return means.shares_of(self._averaged(), work.examples, config.slices)

    def apply(self, config: RoundConfig, slices: Sequence[Packed | None], note: None) -> None:
        means.assign(self._averaged(), slices)
        self._model.shared.copy_from(self._model.local)

    def _averaged(self) -> dict[str, Tensor]:
        model = self._model
        others = {f"buffer {name}": module._buffers[key] for name, module, key in model.state.buffer_slots()}
        others |= model.optimizers.slots() if self._optimizer_state else {}
        floats = {
            n: t for n, t in others.items() if isinstance(t, Tensor) and t.is_floating_point() and not t.is_sparse
        }
        return means.by_buffer(model.local.buffers) | floats


class AveragingCoordinatorSide(PlainCoordinatorSide):
    def __init__(self, shared: FlatWeights):
        self._shared = shared

    def apply(self, config: RoundConfig, slices: Sequence[Packed | None], note: None) -> None:
        means.assign(means.by_buffer(self._shared.buffers), slices)
