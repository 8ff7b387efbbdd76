"""The interface of a strategy: what workers send in a round, how that is merged, and what the result does.

A strategy is arithmetic on flat weights. It knows no socket, and never runs the model or the optimizer. To add one,
implement the protocols here, list its payload in `choice.Payload`, and return it from a master's `strategy`.

A worker cuts what it sends into one *share* for each *slice* of the model. Each slice is merged by one host, a worker
or the coordinator, and everyone applies all merged slices. A share is weighed by the `Work` behind it, and is None if
there was none. Sides are made anew whenever a worker joins or the strategy changes, so none may assume a first round.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import numpy as np
from torch import Tensor

from sharedtraining.model.state import ModelState
from sharedtraining.training.flat import FlatWeights
from sharedtraining.training.optimizers import Optimizers


class RoundConfig(msgspec.Struct, array_like=True):
    """The settings of one round, equal for all workers.

    Attributes:
        seed: For whatever all workers must draw alike.
        first_step: The optimizer steps before it.
        steps: The most optimizer steps that a worker takes in it.
        measure, scales: Whether workers measure their agreement, and each tensor's scale; see `update_scale`.
    """

    seed: int
    workers: int
    slices: int
    first_step: int = 0
    steps: int = 1
    measure: bool = False
    scales: np.ndarray | None = None


@dataclass(frozen=True)
class Work:
    """What stands behind a worker's shares: its examples, and the labels that counted."""

    worker: int
    examples: int
    labels: float


@dataclass(frozen=True)
class ModelView:
    """What a strategy sees of a worker's model.

    Attributes:
        local: The trained weights with which the model computes, and `shared` the strategy's copy of them.
        parameters: The model's parameters by name, for their gradients.
    """

    local: FlatWeights
    shared: FlatWeights
    parameters: Mapping[str, Tensor]
    state: ModelState
    optimizers: Optimizers


class Merger(Protocol):
    def merge(self, config: RoundConfig, index: int, shares: Iterable[Any]) -> Any:
        """Make one slice out of the workers' shares of it, which come in a fixed order; None if there are none."""

    def held_back(self, slices: int, index: int) -> Mapping[int, Tensor]:
        """By flat buffer, what its merges of this slice have not passed on yet."""


class WorkerSide(Protocol):
    """`threshold` and `density` describe its latest shares, and `note` is what the coordinator's side is told."""

    threshold: float
    density: float
    note: Any

    def around_step(self, config: RoundConfig) -> AbstractContextManager[None]:
        """Entered for each optimizer step, once the gradients are there."""

    def shares(self, config: RoundConfig, work: Work) -> list[Any]:
        """What this worker sends for its work since the last round."""

    def apply(self, config: RoundConfig, slices: Sequence[Any], note: Any) -> Mapping[str, Tensor] | None:
        """Take in the merged slices, whether or not this worker had shares. May return gradients to step on."""


class CoordinatorSide(Protocol):
    def plan_round(self, config: RoundConfig) -> RoundConfig:
        """Add the strategy's own settings."""

    def finish_round(self, notes: Sequence[Any]) -> Any:
        """Take in the workers' notes, and return the one for all of them."""

    def apply(self, config: RoundConfig, slices: Sequence[Any], note: Any) -> None:
        """Take the round into the coordinator's shared weights."""

    def state(self) -> dict[str, Any]:
        """For a snapshot: what it has learnt about this run, as plain values."""


class Strategy(Protocol):
    """A frozen setting, which is pickled to the workers and makes the sides.

    Attributes:
        name: For the stats.
        steps_locally: Whether a worker steps on its own gradients, or only on those that `apply` returns.
        keeps_residuals: Whether the workers' weights differ between rounds, so that a snapshot must average them.
        is_dense: Whether shares are as large as the model. In a star, workers then send in turn.
        averages_buffers: Whether it sees to the float buffers itself.
    """

    @property
    def name(self) -> str: ...

    @property
    def steps_per_round(self) -> int | str: ...

    @property
    def steps_locally(self) -> bool: ...

    @property
    def keeps_residuals(self) -> bool: ...

    @property
    def is_dense(self) -> bool: ...

    @property
    def averages_buffers(self) -> bool: ...

    def worker_side(self, model: ModelView) -> WorkerSide: ...

    def merger(self, like: FlatWeights) -> Merger: ...

    def coordinator_side(self, shared: FlatWeights, state: Mapping[str, Any]) -> CoordinatorSide:
        """`state` is what an earlier coordinator side gave, of this or another strategy; or it is empty."""


class PlainCoordinatorSide:
    """For a strategy that has no settings for a round, and learns nothing about the run."""

    def plan_round(self, config: RoundConfig) -> RoundConfig:
        return config

    def finish_round(self, notes: Sequence[Any]) -> None:
        return None

    def apply(self, config: RoundConfig, slices: Sequence[Any], note: Any) -> None:
        return None

    def state(self) -> dict[str, Any]:
        return {}
