"""The settings of one fit that do not concern the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from sharedtraining.errors import require_count
from sharedtraining.training.checkpoints.resume import Checkpoints
from sharedtraining.training.listeners.base import Listener
from sharedtraining.training.state import Progress


@dataclass(frozen=True)
class FitConfig:
    """Training ends after `epochs` epochs or `max_steps` optimizer steps, whichever comes first.

    Attributes:
        adaptive: Whether timings may change who trains on what, and how much is sent.
        follows_scheduler: Whether `max_steps` counts the scheduler's steps, which keep pace with the examples.
    """

    batch_size: int
    seed: int = 0
    earlier_epochs: int = 0
    epochs: int = 1
    max_steps: int | None = None
    listeners: Sequence[Listener] = ()
    validates: bool = False
    checkpoints: Checkpoints | None = None
    adaptive: bool = False
    follows_scheduler: bool = False

    def __post_init__(self) -> None:
        require_count("epochs", self.epochs)
        if self.max_steps is not None:
            require_count("max_steps", self.max_steps)
        for listener in self.listeners:
            if not isinstance(listener, Listener):
                raise TypeError(f"listeners must be instances of sharedtraining.Listener, not {listener!r:.80}")
            if listener.needs_validation and not self.validates:
                raise ValueError(f"{type(listener).__name__} follows the validation loss; pass validation data to fit")

    def steps_allowed(self, progress: Progress, most: int) -> int:
        """How many of `most` further steps may be taken."""
        taken = progress.scheduler_steps if self.follows_scheduler else progress.steps
        return most if self.max_steps is None else min(most, self.max_steps - taken)

    def is_done(self, progress: Progress) -> bool:
        return progress.epoch >= self.epochs or self.steps_allowed(progress, 1) < 1
