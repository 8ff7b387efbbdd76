"""Chooses between exchanging gradients and sharing updates, and the steps in a round, for the least time to a quality.

Gradient exchange learns as much from a step as dense training does, but needs a round in every step. Threshold
updates are small and need a round only every few steps, but N workers learn only about N^(-1/4) as much from a step.
So a fit starts on gradients, and goes over to updates if they make a step cheap enough to outweigh that. An
adaptive fit judges again as soon as its rounds become much slower, and tries gradients again if they become quicker.
"""

import logging
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sharedtraining.training.optimizer_probe import probe
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.strategies.base import Strategy
from sharedtraining.training.strategies.choice import Choice
from sharedtraining.training.strategies.costs import StepShape
from sharedtraining.training.strategies.divergence_guard import TRUSTED_STEPS, DivergenceGuard
from sharedtraining.training.strategies.threshold_sharing import ThresholdSharing

log = logging.getLogger("sharedtraining")

# Updates must make a step N to this power times cheaper. At 1/4 they would only break even in time, and a fit of
# a fixed number of epochs would end worse for no gain.
_MARGIN_POWER = 3 / 8
# Steps between rounds cost more quality the more workers drift apart. The quickest way to a given quality is to spend
# about N times this share of the computing time on rounds, and never more than half.
_ROUND_SHARE, _LARGEST_ROUND_SHARE = 1 / 24, 1 / 2
_MOST_STEPS, _LEAST_ROUNDS_AN_EPOCH = 32, 8
_CHANGE = 2


@dataclass(frozen=True)
class RoundReport:
    """A round's seconds: in one step of a middling worker, and in the exchange for the one that waited least.

    Attributes:
        losses: Each worker's mean loss.
        is_over_limit: Whether a worker ended the round for the divergence guard.
    """

    step_seconds: float
    round_seconds: float
    losses: list[float]
    is_over_limit: bool


class Planner:
    """Serves one launch.

    Attributes:
        choice: The strategy that should be in force, with `steps` in a round, and the `reason` for both.
    """

    def __init__(self, wanted: Strategy, workers: int, state: Mapping[str, Any], adaptive: bool):
        self._wanted, self._workers, self._adaptive = wanted, workers, adaptive
        self.guard = DivergenceGuard(**state.get("divergence_guard", {}))
        self.choice, self.steps, self.reason = Choice(), 1, ""
        self._sharing: ThresholdSharing | None = None  # Set while there is a choice to make.
        self._shape: StepShape | None = None
        self._reports: list[RoundReport] = []
        self._rounds = 0
        self._usual: float | None = None  # A round's seconds when the present choice was last judged.

    @property
    def loss_limit(self) -> float | None:
        return self.guard.limit if self._sharing and self._workers > 1 and not self.choice.exchanges_gradients else None

    def examine(self, spec: TrainingSpec) -> None:
        """Find what the optimizer allows: at the start, and whenever the trained parameters may have changed."""
        wanted, was_sharing, obstacle = self._wanted, self._sharing, ""
        findings = probe(spec.optimizers(), spec.model_state()) if wanted.steps_locally else None
        if findings and findings.keeps_own_weights:
            obstacle = "keeps a copy of the weights"
        elif findings and findings.behaviours is None and isinstance(wanted, ThresholdSharing):
            obstacle = "takes steps that cannot be averaged without changing their size or their weight decay"
        self._sharing = wanted if isinstance(wanted, ThresholdSharing) and not obstacle else None
        tables = tuple(name for name in self.choice.tables if name in spec.trained())
        self.choice = replace(self.choice, behaviours=(findings and findings.behaviours) or {}, tables=tables)
        if obstacle:
            log.warning("Workers will exchange whole gradients at every step, as the optimizer %s", obstacle)
            self._choose(True, 1, f"the optimizer {obstacle}")
        elif self._sharing is None or self._workers == 1:
            asked = wanted.steps_per_round
            self._choose(not wanted.steps_locally, asked if isinstance(asked, int) else self.steps, "as asked")
        elif was_sharing is None:
            self._choose(True, 1, "the first steps measure the model and the loss")

    def see(self, shape: StepShape) -> None:
        if self._shape is None:
            self._shape, self.choice = shape, replace(self.choice, tables=tuple(shape.tables))

    def observe(self, report: RoundReport, steps_per_epoch: int) -> None:
        """Take in a round that ran under the present choice."""
        if self._sharing is None or self._shape is None:
            return
        if self.choice.exchanges_gradients:
            self.guard.observe(report.losses)
        elif report.is_over_limit:
            self.guard.sound_alarm()
            reason = (
                f"a worker's loss stayed above {self.guard.limit:.4g}, so the rate may be too high for its own batches"
            )
            log.warning("Workers will exchange whole gradients for %d steps, as %s", self.guard.spell_left, reason)
            self._choose(True, 1, reason)
            return
        self._reports.append(report)
        self._rounds += 1
        if change := self._lasting_change():
            self._reports, self._rounds = self._reports[-TRUSTED_STEPS:], 0
            if change < 1 and not self.choice.exchanges_gradients and not _asks_for_updates(self._sharing):
                self._choose(True, 1, f"rounds have become {1 / change:.2g} times quicker")
                return
        # The longer a choice has held, the more rounds it takes to overturn it, so a passing disturbance does not.
        is_due = len(self._reports) >= min(max(TRUSTED_STEPS, self._rounds // 2), _MOST_STEPS * TRUSTED_STEPS)
        if is_due and not (self.guard.spell_left and self.choice.exchanges_gradients):
            self._decide(
                self._sharing, self._shape, max(1, min(_MOST_STEPS, steps_per_epoch // _LEAST_ROUNDS_AN_EPOCH))
            )
            self._reports = []

    def state(self) -> dict[str, Any]:
        return {"divergence_guard": self.guard.state()}

    def _lasting_change(self) -> float | None:
        """By what factor the link has changed, if all of the latest rounds show that it has."""
        if self._usual and len(self._reports) >= TRUSTED_STEPS:
            factors = [own.round_seconds / self._usual for own in self._reports[-TRUSTED_STEPS:]]
            if min(factors) > _CHANGE or 0 < max(factors) < 1 / _CHANGE:
                return statistics.median(factors)
        return None

    def _decide(self, sharing: ThresholdSharing, shape: StepShape, most_steps: int) -> None:
        workers, on_gradients = self._workers, self.choice.exchanges_gradients
        step, present = shape.step_seconds(workers if on_gradients else 1), shape.round_seconds(workers, on_gradients)
        saving = shape.round_seconds(workers, False) / present
        if self._adaptive:
            step = statistics.median(own.step_seconds for own in self._reports)
            present = self._usual = statistics.median(own.round_seconds for own in self._reports)
        ratio = present / max(step, 1e-6)
        reason = f"a round {'takes' if self._adaptive else 'should take'} as long as {ratio:.2g} steps"
        if isinstance(sharing.steps_per_round, int):
            if on_gradients:
                self._choose(False, sharing.steps_per_round, "as asked")
            return
        steps = max(1, min(most_steps, round(ratio * saving / min(workers * _ROUND_SHARE, _LARGEST_ROUND_SHARE))))
        if not on_gradients:
            if not 2 / 3 <= steps / self.steps <= 3 / 2:
                self._choose(False, steps, reason)
        elif _asks_for_updates(sharing) or 1 + ratio > workers**_MARGIN_POWER * (1 + ratio * saving / steps):
            self._choose(False, steps, reason.replace("a round", "a round of gradients"))
        else:
            self.reason = reason

    def _choose(self, exchanges_gradients: bool, steps: int, reason: str) -> None:
        self.choice = replace(self.choice, exchanges_gradients=exchanges_gradients, is_exact=self.guard.has_acted)
        self.steps, self.reason, self._reports, self._rounds = steps, reason, [], 0
        self._usual = None


def _asks_for_updates(sharing: ThresholdSharing) -> bool:
    return (sharing.algorithm, sharing.clipping, sharing.steps_per_round) != (
        ThresholdSharing().algorithm,
        None,
        "auto",
    )
