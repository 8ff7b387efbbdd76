"""Leads the workers of one launch through rounds, epochs, validation and checkpoints."""

import functools
import operator
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from sharedtraining.coordination.group import LaunchEnded, WorkerGroup
from sharedtraining.errors import DataError
from sharedtraining.metrics.history import Span
from sharedtraining.metrics.loss import LossSum
from sharedtraining.training.config import FitConfig
from sharedtraining.training.coordinator.global_model import GlobalModel
from sharedtraining.training.coordinator.listeners import Listeners
from sharedtraining.training.coordinator.orders import Orders
from sharedtraining.training.coordinator.position import DataPosition
from sharedtraining.training.coordinator.stragglers import Stragglers
from sharedtraining.training.messages import Ready, Round, RoundOrder, Train, Update, Validate, Validated, WorkerStats
from sharedtraining.training.serialization import Packed
from sharedtraining.training.strategies.base import RoundConfig
from sharedtraining.training.strategies.choice import Payload
from sharedtraining.training.strategies.planner import RoundReport


class RoundLoop:
    """A round goes on without a worker that is lost, or in an adaptive fit late. An epoch waits for its examples."""

    def __init__(
        self, group: WorkerGroup, model: GlobalModel, position: DataPosition, config: FitConfig, listeners: Listeners
    ):
        self._group, self._model, self._position, self._config = group, model, position, config
        self._listeners, self._run, self._stats = listeners, listeners.run, listeners.run.stats
        self._progress = position.progress
        self._ready: dict[int, Ready] = {}
        self._stragglers = Stragglers(group, position, self._stats, config.adaptive)
        self._orders = Orders(group, model, position, config, listeners, self._stragglers)

    def train(self) -> None:
        """Train to the end of the fit, or raise LaunchEnded."""
        group, model, position, progress = self._group, self._model, self._position, self._progress
        self._wait_for_data()
        if self._config.is_done(progress) and not self._listeners.have_started:  # A checkpoint holds the end.
            self._run.outcome = self._run.earlier_outcome
            return
        self._start()
        while position.epoch_is_complete or not self._is_done():
            if position.epoch_is_complete:
                self._end_epoch()
                if self._is_done():
                    return
                position.assign([ready.examples for ready in self._ready.values()])
            self._listeners.take_new_settings()
            if self._config.checkpoints and self._orders.is_checkpoint_due():
                self._config.checkpoints.save(model.snapshot(group, progress), self._run.outcome)
            model.catch_up(group, progress)
            self._admit_newcomers()
            group.begin_rounds()
            self._stragglers.level(model.planner.steps)
            if order := self._orders.first(self._ready):
                self._run_rounds(order)
            elif not (self._is_done() or group.fanout.needs_arranging):
                group.wait_until(self._can_go_on)
        self._stragglers.lending.note_loans()

    def _can_go_on(self) -> bool:
        group, backlog = self._group, self._position.backlog
        has_work = any(map(backlog.left, group.active)) or backlog.has_lost_borrowers(group.active)
        return bool(group.newcomers() or (has_work and not group.has_ended))

    def _run_rounds(self, first: RoundOrder) -> None:
        """Rounds follow one another until something else must be done, such as validation or a worker's admission."""
        group, model, position, progress = self._group, self._model, self._position, self._progress
        epoch, backlog, planned = position.epoch(), position.backlog, position.assignment.steps
        for worker, member in group.active.items():
            train = Train(epoch, backlog.done[worker], backlog.end(worker), planned, first, progress.validation_loss)
            group.send([member], train)
        order: RoundOrder | None = first
        while order is not None:
            # Collect the updates and the merged slices.
            merge = functools.partial(self._merge, order.config)
            on_time, late, slices = group.collect(Update, Payload, merge, model.strategy.is_dense, order.grace)
            punctual, tardy = [update.stats for update in on_time], [update.stats for update in late]
            stats, (buffers, source) = tardy + punctual, _buffers_of(late, on_time)
            steps = max([own.steps for own in punctual] + [bool(late)])
            note = model.side.finish_round([update.note for update in on_time])
            position.record(stats, steps)
            model.note(stats, buffers, *(update.backup for update in on_time))
            self._plan(punctual, any(own.is_over_limit for own in stats))
            self._stragglers.observe(punctual, tardy, model.planner.steps)

            # Publish the answer, with the order for the next round unless something else is due.
            following = self._orders.following()
            trailing = self._stragglers.pacer.trailing if following and following.grace else ()
            group.publish(Round(note, buffers, source, following), trailing=trailing)

            # Record the round, while the workers already compute.
            if model.is_discarding or any(own.is_over_limit for own in stats):
                model.discard_round(progress)
            else:
                model.commit(order, list(slices), note, progress)
            self._record(stats, steps, order.config)
            position.read_ahead(len(following.steps) if following else 0)
            self._stragglers.level(model.planner.steps)
            order = following

    def _merge(self, config: RoundConfig, index: int, shares: Iterable[Payload]) -> Payload:
        return self._model.merger.merge(config, index, filter(None, shares))

    def _plan(self, stats: Sequence[WorkerStats], is_over_limit: bool) -> None:
        """Show the planner the round, unless it has already given up this round's strategy."""
        planner, trained = self._model.planner, [own for own in stats if own.examples]
        if (self._model.is_out_of_date and not self._model.needs_restart) or self._model.is_discarding:
            return
        if trained:
            self._stats.note_plan(self._run.step, self._model.strategy.name, planner.steps, planner.reason)
        for shape in filter(None, (own.shape for own in trained)):
            planner.see(shape)
        if trained or is_over_limit:
            report = RoundReport(
                statistics.median([own.busy_seconds / own.steps for own in trained] or [0]),
                min((own.round_seconds for own in trained), default=0),
                [own.loss for own in trained if own.loss_count],
                is_over_limit,
            )
            before = planner.choice.exchanges_gradients, planner.steps
            planner.observe(report, self._progress.steps_per_epoch or self._progress.steps)
            if self._config.adaptive and before != (planner.choice.exchanges_gradients, planner.steps):
                plan = "gradients" if planner.choice.exchanges_gradients else f"updates every {planner.steps} steps"
                self._stats.note("replanned", None, f"to {plan}, as {planner.reason}")

    def _wait_for_data(self) -> None:
        """Wait until every worker has loaded its data, and check that against a checkpoint's."""
        group, progress, checkpoints = self._group, self._progress, self._config.checkpoints
        group.wait_until(lambda: len(group.newcomers()) == group.size)
        self._ready = {member.worker: member.ready for member in group.newcomers()}
        ready = list(self._ready.values())
        if self._config.validates and not any(own.held_out for own in ready):
            raise DataError("the validation data is empty")
        if checkpoints and not self._listeners.have_started and self._position.is_other_data(ready):
            checkpoints.accept_changed_data(sum(own.examples for own in ready), self._config.is_done(progress))
            progress.first_validation, self._run.earlier_outcome = len(progress.validation_losses), None

    def _start(self) -> None:
        group, run, progress = self._group, self._run, self._progress
        self._stats.examples_per_worker += [0] * (group.size - len(self._stats.examples_per_worker))
        self._admit_newcomers(are_returning=False)
        run.first_validation = progress.first_validation
        examples = self._position.start(group, list(self._ready.values()))
        run.examples_per_epoch, run.epoch, run.step = examples, progress.epoch, progress.steps
        run.examples_done = progress.epoch * examples + progress.examples
        run.examples_planned = self._config.epochs * examples
        if self._config.max_steps is not None and progress.steps_per_epoch:
            run.examples_planned = min(
                run.examples_planned, self._config.max_steps * examples // progress.steps_per_epoch
            )
        self._listeners.start()

    def _admit_newcomers(self, are_returning: bool = True) -> None:
        """Bring the members that are ready up to date. The active ones are between rounds."""
        self._position.backlog.reclaim(self._group.active)
        if members := self._group.newcomers():
            if any(member.ready != self._ready[member.worker] for member in members):
                raise LaunchEnded("another attempt at a task found other examples")
            self._group.send(members, self._model.load_for(self._group, members))
            self._group.activate(members)
            for member in members if are_returning else ():
                self._stragglers.pacer.forget(member.worker)
                self._stats.note("returned", member.worker, f"on {member.host}")

    def _is_done(self) -> bool:
        return self._config.is_done(self._progress) or self._run.stopping

    def _record(self, round_: Sequence[WorkerStats], steps: int, config: RoundConfig) -> None:
        if not steps:
            return
        stats, run, trained = self._stats, self._run, [own for own in round_ if own.examples]
        span = Span(stats.clock(), rounds=1, steps=steps, bytes=stats.add_traffic(*self._group.fanout.take_traffic()))
        span.scale = 1.0 if config.scales is None else float(config.scales.mean())
        for own in round_:
            span.worker_seconds[own.worker] = span.worker_seconds.get(own.worker, 0) + np.multiply(own.micros, 1e-6)
        for own in trained:
            stats.examples_per_worker[own.worker] += own.examples
            span.add_message(own.examples, own.loss, own.threshold, own.density)
        stats.history.add(span)
        stats.rounds += 1
        # Ring all-reduce sends and receives 2 (N - 1) / N float32 gradients on each of N workers.
        stats.dense_bytes += 16 * (len(span.worker_seconds) - 1) * self._model.shared.parameters * steps
        run.step += steps
        run.examples_done += span.examples
        if labels := sum(own.loss_count for own in trained):
            run.loss = sum(own.loss_sum for own in trained) / labels
        self._listeners.on_round()

    def _end_epoch(self) -> None:
        progress, stats = self._progress, self._stats
        self._stragglers.lending.note_loans()
        if self._config.validates:
            self._validate()
        self._position.close_epoch()
        stats.epoch_losses, stats.validation_losses = list(progress.epoch_losses), list(progress.validation_losses)
        self._run.epoch = progress.epoch
        self._listeners.on_epoch()

    def _validate(self) -> None:
        """Each worker scores its held-out examples. One that is lost meanwhile does so when it has returned."""
        group, answers = self._group, dict[int, Validated]()
        self._model.snapshot(group, self._progress)
        while True:
            self._admit_newcomers()
            members = [member for worker, member in group.active.items() if worker not in answers]
            for member in members:
                group.send([member], Validate(Packed.of(self._model.lacked_by(member))))
            answers |= {member.worker: own for member in members if (own := group.receive(member, Validated))}
            if len(answers) == group.size:
                break
            group.wait_until(group.newcomers)
        ordered = [answers[worker] for worker in range(group.size)]
        self._progress.validation_losses.append(
            functools.reduce(LossSum.merge, (a.loss for a in ordered if a.loss)).checked_mean()
        )
        if decisions := sum(answer.decisions for answer in ordered):
            self._stats.validation_accuracies.append(sum(answer.correct for answer in ordered) / decisions)


def _buffers_of(late: Sequence[Update], on_time: Sequence[Update]) -> tuple[Packed | None, int | None]:
    """The changed buffers that came with a round, and the worker that holds them all already. The newest count."""
    if not any(update.buffers for update in late):
        return next(((update.buffers, update.stats.worker) for update in on_time if update.buffers), (None, None))
    values = (update.buffers.value() for update in (*late, *on_time) if update.buffers)
    return Packed.of(functools.reduce(operator.or_, values)), None
