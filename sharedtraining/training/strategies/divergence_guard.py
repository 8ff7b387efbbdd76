"""Keeps training stable at learning rates that only dense training's joined batch would otherwise bear.

While workers share updates, each moves its weights by its own small batches. At a high rate that can blow up where
dense training does not. So the first steps, which exchange gradients, set a `limit`: their highest loss on any worker,
plus the range of those losses. Only differences of losses enter, so a constant added to the loss changes nothing.

A worker whose loss is over the limit for several steps in a row ends its round. That round is discarded, and the fit
goes back to exact gradients for a spell, whose last steps set a new limit. If the data was the cause, as in a
curriculum, that one is higher, and the guard does not act again.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

TRUSTED_STEPS = 8
# Hard batches and outliers come alone; a blow-up does not.
STEPS_OVER_LIMIT = 4
_FIRST_SPELL = 64


@dataclass
class DivergenceGuard:
    """Its fields are part of a checkpoint.

    Attributes:
        losses: Those of the latest trusted steps, from which the limit will be set.
        spell_left: The steps for which gradients must still be exchanged. Each spell is twice as long as the last.
    """

    limit: float | None = None
    losses: list[float] = field(default_factory=list)
    spell_left: int = TRUSTED_STEPS
    next_spell: int = _FIRST_SPELL

    @property
    def has_acted(self) -> bool:
        return self.next_spell > _FIRST_SPELL

    def observe(self, losses: Sequence[float]) -> None:
        """Take in each worker's loss in a step that exchanged gradients."""
        if not self.spell_left:
            return
        self.spell_left -= 1
        self.losses += losses if self.spell_left < TRUSTED_STEPS else []
        if not self.spell_left and self.losses:
            self.limit, self.losses = 2 * max(self.losses) - min(self.losses), []

    def sound_alarm(self) -> None:
        self.spell_left, self.next_spell = self.next_spell, 2 * self.next_spell

    def state(self) -> dict[str, Any]:
        return asdict(self)
