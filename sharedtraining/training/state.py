"""The whole state of a training run. Validation, checkpoints, returning workers and the end of a fit all use it."""

from dataclasses import dataclass, field
from typing import Any

import torch

from sharedtraining.model.state import Extras


@dataclass
class Assignment:
    """How the unused examples of an epoch were divided among some number of workers, and how far each has got.

    Attributes:
        cursors: By worker, the sort key below which all its examples are used (see `data.order`).
        steps_done: By worker, how many of the assignment's `steps` it has taken, each of up to `step_size` examples.
        scheduler_range: How often the scheduler has stepped at the assignment's start, and at its end.
        ranges: The lent examples that are used, as `(lender, lowest key, key above the highest)`.
        is_even: Whether `steps_done` tells all: each worker has taken whole steps, of its own examples.
    """

    cursors: list[int]
    steps_done: list[int] = field(default_factory=list)
    steps: int = 0
    step_size: int = 0
    scheduler_range: tuple[int, int] = (0, 0)
    ranges: list[tuple[int, int, int]] = field(default_factory=list)
    is_even: bool = True


@dataclass
class Progress:
    """The place in the data. The names of its fields are part of the checkpoint format.

    Attributes:
        seed: Orders the examples and seeds dropout.
        earlier_epochs: The epochs of earlier fits, whose orders are not repeated.
        epoch: The epochs finished, which is also the index of the one under way.
        steps: The optimizer steps of all epochs. The scheduler should have stepped `scheduler_steps` times.
        steps_per_epoch: At the first run's number of workers. A scheduler by step keeps this pace under any other.
        assignments: Those of this epoch. There is a new one whenever the number of workers changes.
        data: A fingerprint of the examples, whatever their order and partitions.
        numbering: A fingerprint of the partitions' sizes, and `ids` one of which example has which id. Cursors hold
            only while both stay the same.
        examples: The examples used in this epoch. `loss_sum` is the sum of the losses of their `loss_count` labels.
        first_validation: Where the `validation_losses` start that follow the last change of the data.
    """

    seed: int
    earlier_epochs: int = 0
    epoch: int = 0
    steps: int = 0
    scheduler_steps: int = 0
    steps_per_epoch: int = 0
    assignments: list[Assignment] = field(default_factory=list)
    data: str = ""
    numbering: str = ""
    ids: str = ""
    examples: int = 0
    loss_sum: float = 0.0
    loss_count: float = 0.0
    epoch_losses: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    first_validation: int = 0

    @property
    def mean_loss(self) -> float:
        """Of this epoch so far."""
        return self.loss_sum / (self.loss_count or 1)

    @property
    def validation_loss(self) -> float | None:
        """The latest, which ReduceLROnPlateau is shown."""
        return self.validation_losses[-1] if self.validation_losses else None


@dataclass(frozen=True)
class TrainingState:
    """`Optimizers.state_dict` when the schedulers had stepped `scheduler_steps` times, and the model's extras."""

    optimizers: dict[str, Any]
    scheduler_steps: int
    extras: Extras

    def to_plain(self) -> dict[str, Any]:
        return vars(self) | {"extras": vars(self.extras)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "TrainingState":
        return cls(plain["optimizers"], plain["scheduler_steps"], Extras(**plain["extras"]))


@dataclass(frozen=True)
class Snapshot:
    """Every parameter and buffer by name, the optimizers' and the strategy's state, and the place in the data."""

    tensors: dict[str, torch.Tensor]
    state: TrainingState
    progress: Progress
    strategy_state: dict[str, Any] = field(default_factory=dict)
