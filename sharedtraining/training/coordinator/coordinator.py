"""The coordinator runs in the driver for the length of one fit, and outlives any launch of workers."""

import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from sharedtraining.coordination.group import LaunchEnded, Member, WorkerGroup, error_of
from sharedtraining.data import outputs
from sharedtraining.errors import TrainingError
from sharedtraining.memory import keep_freed_memory
from sharedtraining.metrics.stats import TrainingStats
from sharedtraining.model import pickling
from sharedtraining.model.feed import Feed
from sharedtraining.training.checkpoints.resume import Checkpoints
from sharedtraining.training.config import FitConfig
from sharedtraining.training.coordinator.global_model import GlobalModel
from sharedtraining.training.coordinator.listeners import Listeners
from sharedtraining.training.coordinator.position import DataPosition
from sharedtraining.training.coordinator.rounds import RoundLoop
from sharedtraining.training.coordinator.streaming import Stream, StreamPosition
from sharedtraining.training.coordinator.user_objects import UserObjects
from sharedtraining.training.listeners.base import Run
from sharedtraining.training.messages import Prepare
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.state import Progress, Snapshot
from sharedtraining.training.strategies.base import Strategy
from sharedtraining.training.worker.worker import SharedTrainingResult, WorkerSetup

log = logging.getLogger("sharedtraining")

_RECENT_SPANS = 16


class Coordinator:
    """Leaves the user's objects as they were unless all succeeds. Whoever runs the workers uses it like this:

        with Coordinator(...) as coordinator:
            coordinator.commit(run_launches(coordinator, server, workers, start))

    With a `stream`, it sends the batches to workers that have no data of their own. A lost worker then ends the fit.

    Attributes:
        setup: What every worker must be given.
    """

    def __init__(
        self,
        spec: TrainingSpec,
        strategy: Strategy,
        config: FitConfig,
        feed: Feed,
        validation_feed: Feed | None = None,
        stream: Stream | None = None,
    ):
        keep_freed_memory()
        has_schedule = spec.scheduler is not None and spec.scheduler_interval == "step"
        self.config = config = replace(config, follows_scheduler=config.adaptive and has_schedule)
        self.stats = TrainingStats()
        with self.stats.timing("broadcast"):
            pickled = pickling.pack((spec, feed, validation_feed), spec.model_state())
        self.setup = WorkerSetup(pickled, strategy, config.batch_size)
        self._objects = UserObjects(spec, may_roll_back=bool(config.listeners))
        self._group: WorkerGroup | None = None
        with contextlib.ExitStack() as stack:
            start, outcome = spec.snapshot(Progress(config.seed, config.earlier_epochs)), None
            if config.checkpoints:
                stack.enter_context(config.checkpoints.directory.locked())
                start, outcome = self._resumed(config.checkpoints, start)
            self._lock = stack.pop_all()
        progress = start.progress
        self.position = (
            StreamPosition(progress, spec, stream) if stream else DataPosition(progress, spec, config.batch_size)
        )
        self.model = GlobalModel(spec, strategy, start)
        self.stats.epoch_losses, self.stats.validation_losses = progress.epoch_losses[:], progress.validation_losses[:]
        run = Run(self.stats, self.snapshot, config.epochs, earlier_outcome=outcome)
        self._listeners = Listeners(config.listeners, run, self.model, self._objects)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._lock, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._objects.roll_back)
            self._listeners.end()
            if error_type is None:
                on_failure.pop_all()

    @property
    def result(self) -> Snapshot:
        """The newest snapshot; once training has succeeded, the one that a listener chose, if any did."""
        run = self._listeners.run
        return run.outcome if run.succeeded and run.outcome else self.model.latest

    def commit(self, results: Sequence[SharedTrainingResult]) -> None:
        """Check the workers' results and take them into the stats; then write the outcome into the user's objects."""
        self.model.require_agreement({result.worker: result.checksum for result in results})
        for result in results:
            self.stats.hosts[result.worker] = result.host
            self.stats.load_seconds[result.worker] = result.load_seconds
        progress = self.model.latest.progress
        if progress.examples:  # The run ended within an epoch.
            self.stats.epoch_losses = [*progress.epoch_losses, progress.mean_loss]
        self._listeners.run.succeeded = True
        self._objects.show(self.result)

    def snapshot(self) -> Snapshot:
        """The present state. The workers must be between rounds."""
        if self._listeners.are_in_round:
            raise RuntimeError("run.snapshot() cannot be called in on_round, while the workers compute; use on_epoch")
        return self.model.snapshot(self._group, self.position.progress)

    def starting_short(self, workers: int, wanted: int) -> None:
        log.warning("Training starts on %d workers, and takes up to %d as task slots come free", workers, wanted)
        self.stats.note("resized", None, f"with {workers} workers, as no more task slots are free for {wanted}")

    def seconds_left(self) -> float:
        """At the pace of the latest rounds, or infinite before there are any."""
        run, spans = self._listeners.run, self.stats.history.spans[-_RECENT_SPANS:]
        if not (examples := sum(span.examples for span in spans[1:])):
            return math.inf
        return (run.examples_planned - run.examples_done) * (spans[-1].end - spans[0].end) / examples

    def _resumed(self, checkpoints: Checkpoints, fresh: Snapshot) -> tuple[Snapshot, Snapshot | None]:
        """The snapshot to start from, and the one that a listener had chosen to finish with."""
        if (stored := checkpoints.load(fresh)) is None:
            return fresh, None
        uri, progress = checkpoints.directory.uri, stored[0].progress
        if self.config.is_done(progress):
            log.warning("Training was already finished: loading the result from %s", uri)
        else:
            log.warning("Resuming from %s, at %d epochs and %d steps", uri, progress.epoch, progress.steps)
            outputs.require_writable(uri)
        return stored

    # What the launch loop asks of a `Leader`:

    def topology(self, workers: int) -> str:
        return "mesh" if workers > 1 else "star"

    def welcome(self) -> Prepare:
        return Prepare(self.position.epoch(before_present=False))

    def lead(self, group: WorkerGroup) -> None:
        self._group, run = group, self._listeners.run
        self.model.launch(group.size, self.config.adaptive)
        try:
            RoundLoop(group, self.model, self.position, self.config, self._listeners).train()
            snapshot = self.snapshot()
            if self.config.checkpoints:
                self.config.checkpoints.save(snapshot, run.outcome)
        except LaunchEnded:
            self.snapshot()
            raise
        except BaseException:
            with contextlib.suppress(Exception):  # The error that is on its way matters more.
                self.model.salvage(group, self.position.progress)
            raise
        finally:
            self.stats.add_traffic(*group.fanout.take_traffic())
            self._group = None

    def where(self) -> str:
        place = f"epoch {self.position.progress.epoch + 1}, round {self.stats.rounds + 1}"
        return place if self._listeners.have_started else "before training"

    def progress(self, worker: int) -> int:
        return sum(self.stats.examples_per_worker[worker : worker + 1])

    def worker_lost(self, member: Member) -> None:
        if isinstance(self.position, StreamPosition):
            if member.failure is not None:
                raise error_of(member.failure, f"(worker {member.worker}, {self.where()})")
            raise TrainingError(
                f"the process of worker {member.worker} died ({self.where()}): a crash, or a kill for memory"
            )
        cause = f": {member.failure.cause}" if member.failure else ""
        self.stats.note("lost", member.worker, f"on {member.host}{cause}")
        log.warning("Lost worker %d on %s (%s)%s; training goes on", member.worker, member.host, self.where(), cause)

    def relaunching(self, workers: int, reason: str, is_resized: bool) -> None:
        if isinstance(self.position, StreamPosition):
            raise TrainingError("the worker processes did not all start")
        log.warning("Training goes on with %d workers, as %s", workers, reason)
        self.stats.note("resized" if is_resized else "relaunched", None, f"with {workers} workers, as {reason}")
