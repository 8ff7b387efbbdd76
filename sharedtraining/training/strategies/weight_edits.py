"""Under gradient exchange, keeps the replicas equal when a forward pass changes weights.

A layer may initialise itself from data, and an embedding may clip its rows. Each such entry takes the mean of the
workers that changed it. Finding them costs a copy and a comparison of the whole model in each step.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sharedtraining.training.strategies.base import ModelView

_FIRST_STEPS = 3


class WeightEdits:
    """Unless it looks `always`, it does so in the first steps, and for good once it or torch has seen an edit."""

    def __init__(self, model: ModelView, always: bool):
        self._model, self._always, self._steps = model, always, 0
        self._has_copy, self._versions = True, self._present_versions()

    def after_step(self) -> None:
        self._steps += 1
        self._has_copy, self._versions = self._always or self._steps < _FIRST_STEPS, self._present_versions()
        if self._has_copy:
            self._model.shared.copy_from(self._model.local)

    def sums(self) -> dict[Any, Tensor]:
        """This worker's terms of the sums of the edited entries, and of the counts of their editors."""
        self._always |= self._versions != self._present_versions()
        sums: dict[Any, Tensor] = {}
        pairs = zip(self._model.local.buffers, self._model.shared.buffers, strict=True)
        for index, (own, before) in enumerate(pairs) if self._has_copy else ():
            if not torch.equal(own, before):
                sums |= {("edit", index): own * (own != before), ("editors", index): (own != before).short()}
        return sums

    def apply(self, sums: Mapping[Any, Tensor]) -> None:
        for index, own in enumerate(self._model.local.buffers):
            if ("edit", index) in sums:
                total, editors = (sums[kind, index].to(own.device) for kind in ("edit", "editors"))
                own.copy_(torch.where(editors > 0, total / editors, own))
                self._always = True

    def _present_versions(self) -> int:
        return sum(
            self._model.parameters[name]._version for name in self._model.local.views if name in self._model.parameters
        )
