"""Which strategy is in force, as plain values that travel to the workers."""

from dataclasses import dataclass, field, replace

from sharedtraining.training.optimizer_probe import Behaviour
from sharedtraining.training.serialization import Packed
from sharedtraining.training.strategies.base import Strategy
from sharedtraining.training.strategies.gradient_exchange import GradientExchange, Gradients
from sharedtraining.training.strategies.threshold_sharing import ThresholdSharing, Updates

Payload = Gradients | Updates | Packed | None
"""Every type of share and of merged slice."""


@dataclass(frozen=True)
class Choice:
    """How the strategy in force differs from the one that the user asked for.

    Attributes:
        tables: The parameters that have sparse gradients.
        is_exact: Whether gradients must not be rounded, as the rate is so high that any noise grows.
    """

    exchanges_gradients: bool = False
    behaviours: dict[str, Behaviour] = field(default_factory=dict)
    tables: tuple[str, ...] = ()
    is_exact: bool = False

    def applied_to(self, wanted: Strategy) -> Strategy:
        if self.exchanges_gradients:
            rounded = wanted.rounded if isinstance(wanted, GradientExchange) else isinstance(wanted, ThresholdSharing)
            return GradientExchange(
                rounded and not self.is_exact, self.tables, not all(own.normalises for own in self.behaviours.values())
            )
        if isinstance(wanted, ThresholdSharing):
            lazy = tuple(name for name in self.tables if self.behaviours[name].is_lazy)
            return replace(wanted, behaviours=self.behaviours, tables=lazy)
        return wanted
