"""The coordinator's copy of the model: the shared weights, kept current in each round, and snapshots of the workers."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sharedtraining.coordination.group import Member, WorkerGroup
from sharedtraining.errors import TrainingError
from sharedtraining.training.flat import FlatWeights
from sharedtraining.training.mean import blend
from sharedtraining.training.messages import Average, Load, Report, ReportRequest, RoundOrder, Switch, WorkerStats
from sharedtraining.training.serialization import Packed
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.state import Progress, Snapshot, TrainingState
from sharedtraining.training.strategies import snapshots
from sharedtraining.training.strategies.base import RoundConfig, Strategy
from sharedtraining.training.strategies.choice import Payload
from sharedtraining.training.strategies.planner import Planner
from sharedtraining.training.worker.replica import Replica

_SALVAGE_SECONDS = 3.0


class GlobalModel:
    """Taking a snapshot changes nothing on the workers, so validation and checkpoints do not alter the result.

    Attributes:
        latest: The newest snapshot.
        shared: The weights that are equal on all workers.
        strategy: The one in force, with its `side` and `merger` on the coordinator. The `planner` may want another.
        needs_restart: Whether the user's code has changed which parameters are trained, or the `latest` snapshot.
        is_discarding: Whether a round has diverged. All further ones until the restart are then discarded too.
    """

    def __init__(self, spec: TrainingSpec, wanted: Strategy, start: Snapshot):
        self._spec, self._wanted, self._start = spec, wanted, start
        self.latest = start
        self._holders: set[bytes] = set()  # The peers that hold the weights of the latest snapshot.
        self._recent_buffers: dict[str, Tensor] = {}

    @property
    def is_out_of_date(self) -> bool:
        """Whether rounds must pause for `catch_up`."""
        return self.needs_restart or self.planner.choice != self._choice

    def launch(self, workers: int, adaptive: bool) -> None:
        self.planner = Planner(self._wanted, workers, self.latest.strategy_state, adaptive)
        self._restart()

    def catch_up(self, group: WorkerGroup, progress: Progress) -> None:
        """Bring the workers, which are between rounds, to the user's changes and to the planner's choice."""
        if self.needs_restart or (self.planner.choice.exchanges_gradients and self._mirror is None):
            self.snapshot(group, progress)
            self._restart()
            group.send(group.active.values(), self.load_for(group, []))
        elif self.planner.choice != self._choice:
            self._switch(group)

    def note(self, stats: Sequence[WorkerStats], *buffers: Packed | None) -> None:
        """Take note of who has trained in a round, and of the buffers that came with it."""
        for packed in filter(None, buffers):
            self._recent_buffers |= packed.value()
        self._holders = set()
        for own in stats:
            self.needs_restart |= own.trains_more
            if own.examples:
                self._steps_trained[own.worker] = self._steps_trained.get(own.worker, 0) + own.steps
                self._last_examples[own.worker] = own.examples

    def commit(self, order: RoundOrder, slices: Sequence[Payload], note: Any, progress: Progress) -> None:
        """Take the round that this order began into the shared weights."""
        self.side.apply(order.config, slices, note)
        if self._mirror is not None:
            with torch.random.fork_rng([]):  # The driver's generator is the user's.
                self._mirror.advance_scheduler(order.steps[0], progress.validation_loss)
                if (gradients := self._mirror.strategy_side.apply(order.config, slices, note)) is not None:
                    self._mirror.step_on(gradients, order.config)

    def discard_round(self, progress: Progress) -> None:
        """Training is diverging. Go on from the weights before the round, and the snapshot's optimizer state."""
        self.snapshot(None, progress)
        self.needs_restart = self.is_discarding = True

    def load_for(self, group: WorkerGroup, members: Sequence[Member]) -> Load:
        """For workers that start now: the shared weights, with a running worker's buffers and optimizer state."""
        tensors = self.latest.tensors | self._recent_buffers | self.shared.views
        state = Packed.of(self._own_state().to_plain())
        for member in members:
            self._steps_trained.pop(member.worker, None)
        for member in self._most_trained_first(group):
            # The mirror does not see what the user's code does to a worker's weights or rate.
            if (report := self._ask(group, member, ReportRequest(bool(self._mirror), True, False))) and report.state:
                tensors, state = tensors | report.tensors.value(), report.state
                break
        return Load(Packed.of(tensors), state, list(self._trained), self._choice)

    def snapshot(self, group: WorkerGroup | None, progress: Progress, is_urgent: bool = False) -> Snapshot:
        """The present state, which becomes the `latest`. No step may be under way, unless it `is_urgent`."""
        if progress.steps != self.latest.progress.steps:
            self.latest = self._gather(group, is_urgent)
        self.latest = replace(self.latest, progress=copy.deepcopy(progress))
        return self.latest

    def lacked_by(self, member: Member) -> dict[str, Tensor]:
        """What training has changed in the `latest` snapshot, and this worker does not hold."""
        held = self.shared.views if member.peer in self._holders else {}
        tensors = self.latest.tensors.items()
        return {name: t for name, t in tensors if t is not self._start.tensors.get(name) and name not in held}

    def salvage(self, group: WorkerGroup, progress: Progress) -> None:
        """After an error, make `latest` from the workers that answer soon, in whatever part of a round they are."""
        group.give_up(_SALVAGE_SECONDS)
        try:
            self.snapshot(group, progress, is_urgent=True)
        except Exception:
            self.snapshot(None, progress)

    def require_agreement(self, checksums: dict[int, int]) -> None:
        """Raise unless these workers' shared weights equal the coordinator's to the bit.

        Under gradient exchange each host runs the optimizer itself, and other hardware may round it otherwise.
        """
        expected = self.shared.checksum() if checksums and self._mirror is None else None
        for worker, checksum in checksums.items():
            if expected is not None and checksum != expected:
                raise TrainingError(
                    f"the shared weights of worker {worker} differ from the driver's (checksum {checksum:08x}, "
                    f"not {expected:08x}), so the result was discarded"
                )

    def _restart(self) -> None:
        """Make the newest snapshot the shared weights. Every worker then needs a Load."""
        spec, state, own = self._spec, self.latest.state, self._spec.state(0)
        flags = own.extras.requires_grad | state.extras.requires_grad
        state = replace(state, extras=replace(state.extras, requires_grad=flags))
        self.latest = replace(self.latest, state=state)
        if (own.extras.requires_grad, own.optimizers["groups"]) != (flags, state.optimizers["groups"]):
            spec = spec.clone()  # Training has changed what is trained, and the user's objects do not know yet.
            spec.load_state(copy.deepcopy(state))
        self.planner.examine(spec)
        self._trained, self._mirror = spec.trained(), None
        if self.planner.choice.exchanges_gradients:
            self._mirror = Replica(spec.clone(shares_frozen=True))  # To keep the weights, it needs an optimizer too.
            frozen, strategy = spec.frozen(), self.planner.choice.applied_to(self._wanted)
            tensors = {name: tensor for name, tensor in self.latest.tensors.items() if name not in frozen}
            self._mirror.load(tensors, copy.deepcopy(state), list(self._trained), strategy)
            self.shared = self._mirror.local
        else:
            self.shared = FlatWeights(self._trained)
            self.shared.load(self.latest.tensors)
        self._use_choice()
        self._steps_trained: dict[int, int] = {}
        self._last_examples: dict[int, int] = {}
        self._holders = set()
        self.needs_restart = self.is_discarding = False

    def _use_choice(self) -> None:
        self._choice, self.strategy = self.planner.choice, self.planner.choice.applied_to(self._wanted)
        self.side = self.strategy.coordinator_side(self.shared, self.latest.strategy_state)
        self.merger = self.strategy.merger(self.shared)

    def _switch(self, group: WorkerGroup) -> None:
        """Without a Load. Updates need weights equal to the bit, which optimizers on other hosts may not give."""
        differing: list[Member] = []
        if self._mirror is not None and self.planner.choice.exchanges_gradients:
            self._mirror.switch(self.planner.choice.applied_to(self._wanted))
        elif self._mirror is not None:
            members = list(group.active.values())
            group.send(members, ReportRequest(False, False, False))
            checksums = [(member, own.checksum) for member in members if (own := group.receive(member, Report))]
            for member in self._most_trained_first(group)[:1]:
                is_other = (member, self.shared.checksum()) not in checksums
                if is_other and (report := self._ask(group, member, ReportRequest(True, False, False))):
                    self.shared.load(report.tensors.value())
            expected = self.shared.checksum()
            differing = [member for member, checksum in checksums if checksum != expected]
            self.latest, self._mirror = replace(self.latest, state=self._own_state()), None
        self._use_choice()
        if differing:
            group.send(differing, Switch(self._choice, Packed.of({n: t.clone() for n, t in self.shared.views.items()})))
        group.send([member for member in group.active.values() if member not in differing], Switch(self._choice, None))

    def _gather(self, group: WorkerGroup | None, is_urgent: bool) -> Snapshot:
        """The mean of the workers' weights and float buffers, with the rest from the one that has trained most.

        The weights pass the driver's link once. With no worker left, they are the shared weights, with the newest
        buffers and optimizer state known.
        """
        mean: dict[str, Tensor] = {}
        weights, state, examples, differ = {}, None, 0, self.strategy.keeps_residuals
        if group and differ and len(group.active) > 1 and not is_urgent:
            weights = self._average(group)
        for member in self._most_trained_first(group) if group else ():
            request = ReportRequest(not weights and (differ or state is None), state is None, is_urgent)
            if group and (report := self._ask(group, member, request)):
                state = TrainingState.from_plain(report.state.value()) if report.state else state
                examples += (own := self._last_examples[member.worker])
                for name, tensor in report.tensors.value().items():
                    if mean.setdefault(name, tensor) is not tensor:
                        blend(mean[name], tensor, own / examples)
        if state is None:
            mean = self._recent_buffers | (weights or {name: view.clone() for name, view in self.shared.views.items()})
        tensors = self.latest.tensors | weights | mean
        if not all(tensors[name].sum().isfinite() for name in self.shared.views):
            raise TrainingError("the weights hold NaN or infinity; lower the learning rate or scale the features")
        if group and not differ:
            self._holders = {member.peer for member in group.active.values()}
        self._recent_buffers, state = {}, state or copy.deepcopy(self._own_state())
        return Snapshot(tensors, state, self.latest.progress, self.side.state() | self.planner.state())

    def _average(self, group: WorkerGroup) -> dict[str, Tensor]:
        members = list(group.active.values())
        group.begin_rounds()
        average = Average(RoundConfig(0, len(members), group.fanout.slices))
        group.send(members, average)
        merge = functools.partial(snapshots.merge, self.merger, average.config)
        *_, slices = group.collect(Average, Packed | None, merge, in_turn=True)
        group.publish(average)
        self._holders = {member.peer for member in members}
        return snapshots.joined(self.shared, list(slices))

    def _own_state(self) -> TrainingState:
        """The newest optimizer state that the coordinator has without asking a worker."""
        return replace(self._mirror.state(), extras=self.latest.state.extras) if self._mirror else self.latest.state

    def _most_trained_first(self, group: WorkerGroup) -> list[Member]:
        members = [member for member in group.active.values() if member.worker in self._steps_trained]
        return sorted(members, key=lambda member: -self._steps_trained[member.worker])

    def _ask(self, group: WorkerGroup, member: Member, request: ReportRequest) -> Report | None:
        group.send([member], request)
        if (report := group.receive(member, Report)) and not request.is_urgent:
            self.require_agreement({member.worker: report.checksum})
        return report
