"""Decides whether another round follows, and what each worker does in it."""

from collections.abc import Mapping

from sharedtraining.coordination.group import WorkerGroup
from sharedtraining.training.config import FitConfig
from sharedtraining.training.coordinator.global_model import GlobalModel
from sharedtraining.training.coordinator.listeners import Listeners
from sharedtraining.training.coordinator.position import DataPosition
from sharedtraining.training.coordinator.stragglers import Stragglers
from sharedtraining.training.messages import Ready, RoundOrder
from sharedtraining.training.strategies.base import RoundConfig

# How often one worker sends the coordinator the buffers that no other worker needs, such as BatchNorm's statistics.
_BACKUP_STEPS = 8


class Orders:
    """Serves one launch. An order of None means that rounds pause, for whatever else is due."""

    def __init__(
        self,
        group: WorkerGroup,
        model: GlobalModel,
        position: DataPosition,
        config: FitConfig,
        listeners: Listeners,
        stragglers: Stragglers,
    ):
        self._group, self._model, self._position, self._config = group, model, position, config
        self._listeners, self._stragglers, self._progress = listeners, stragglers, position.progress
        self._last_backup = -_BACKUP_STEPS

    def first(self, ready: Mapping[int, Ready]) -> RoundOrder | None:
        """After a pause. `ready` says what data each worker has."""
        self._ready = ready
        return None if self._must_regroup() else self._next()

    def following(self) -> RoundOrder | None:
        """Rounds can pause only once all late work is merged. So the one before a pause waits for every worker."""
        group, backlog = self._group, self._position.backlog
        is_paused = self._must_regroup() or self._model.is_out_of_date or self._listeners.have_new_settings
        is_paused = is_paused or self.is_checkpoint_due()
        if not group.fanout.has_stragglers:
            return None if is_paused else self._next()
        waits = is_paused or self._is_last_round() or not any(map(backlog.left, group.present_in_round()))
        group.fanout.wait_for_stragglers(group.poll, for_all=waits)
        return self._order(self._next_steps() or [self._progress.scheduler_steps], waits)

    def is_checkpoint_due(self) -> bool:
        checkpoints = self._config.checkpoints
        return bool(checkpoints and checkpoints.is_due(self._progress.epoch, self._progress.steps))

    def _must_regroup(self) -> bool:
        """Whether the workers have changed, or are to stop."""
        group = self._group
        has_changed = group.newcomers() or self._position.backlog.has_lost_borrowers(group.active)
        return bool(self._listeners.run.stopping or group.has_ended or has_changed or group.fanout.needs_arranging)

    def _is_last_round(self) -> bool:
        """Whether `max_steps` may allow none after the coming one."""
        steps = self._model.planner.steps
        return self._config.steps_allowed(self._progress, steps + 1) <= steps

    def _next_steps(self) -> list[int]:
        most = self._config.steps_allowed(self._progress, self._model.planner.steps)
        return self._position.next_steps(self._stragglers.rates(1), most)

    def _next(self) -> RoundOrder | None:
        """None if there are no steps to take."""
        return self._order(steps, self._is_last_round()) if (steps := self._next_steps()) else None

    def _order(self, steps: list[int], waits_for_all: bool) -> RoundOrder:
        group, progress, planner, pacer = self._group, self._progress, self._model.planner, self._stragglers.pacer
        done, source = self._position.assignment.steps_done, None
        seed = hash((self._position.epoch_number, progress.steps if self._config.adaptive else max(done))) & 0xFFFFFFFF
        length = planner.steps if self._model.strategy.steps_locally else 1  # The planner may be a round ahead.
        config = RoundConfig(seed, len(group.active), group.fanout.slices, progress.steps, length)
        if backup := progress.steps >= self._last_backup + _BACKUP_STEPS:
            self._last_backup = progress.steps
        # The buffers of a worker without examples would never change, so the source is the one with most to do.
        if backup or len(group.active) > 1:
            source = min(
                group.present_in_round(),
                key=lambda worker: (worker in pacer.loads, done[worker], -self._ready[worker].examples),
                default=None,
            )
        pace = pacer.loads, pacer.seconds(length), None if waits_for_all else pacer.grace(length)
        return RoundOrder(
            self._model.side.plan_round(config), steps[:length], planner.loss_limit, source, backup, *pace
        )
