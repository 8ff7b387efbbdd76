"""SparkNetwork: a PyTorch model with a Spark session to train, evaluate and run it on."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pyspark import RDD
from pyspark.sql import SparkSession

from sharedtraining.data.arrow import Columns, Selection
from sharedtraining.data.dataset import DataSet
from sharedtraining.data.loaders import Loader
from sharedtraining.data.order import steps_for
from sharedtraining.data.rows import Form
from sharedtraining.metrics.stats import TrainingStats
from sharedtraining.model.feed import Transform
from sharedtraining.model.losses import Loss
from sharedtraining.spark.failures import translated
from sharedtraining.spark.inputs import Files, source_of
from sharedtraining.spark.master import TrainingMaster
from sharedtraining.spark.outputs import require_lasting
from sharedtraining.spark.predictor import SparkPredictor
from sharedtraining.training.checkpoints.resume import Checkpoints, warm_start
from sharedtraining.training.config import FitConfig
from sharedtraining.training.coordinator.coordinator import Coordinator
from sharedtraining.training.listeners.base import Listener
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.state import Snapshot


class SparkNetwork(SparkPredictor):
    """Trains `model` on a Spark cluster. Model, optimizer and scheduler stay the user's own objects.

    Args:
        loss: Called as `loss(output, labels)`. For several outputs, a list or dict with one for each.
        optimizer: Any optimizer that steps without a closure, or a list of them. Needed only to train.
        scheduler: A scheduler of one of those optimizers, or a list of them.
        master: How to train; by default `SharedTrainingMaster()`.
        scheduler_interval: Whether the scheduler steps after each "epoch" or each "step".
        step_fn: `step_fn(model, batch)` returns the loss of a DataSet of tensors, in place of `loss`.
        max_grad_norm: Clips the gradient to this norm before each step.
        accumulation_steps: The batches that make one optimizer step, as if they were one large batch.
        autocast: Computes training steps in bfloat16 where torch finds that safe. The weights stay as they are.
    """

    def __init__(
        self,
        spark: SparkSession,
        model: torch.nn.Module,
        *,
        loss: Loss | None = None,
        optimizer: Any = None,
        master: TrainingMaster | None = None,
        scheduler: Any = None,
        scheduler_interval: str = "epoch",
        step_fn: Callable[[torch.nn.Module, DataSet], torch.Tensor] | None = None,
        max_grad_norm: float | None = None,
        accumulation_steps: int = 1,
        autocast: bool = False,
    ):
        super().__init__(spark, model, loss, step_fn, master)
        self.optimizer, self.scheduler, self.scheduler_interval = optimizer, scheduler, scheduler_interval
        self.max_grad_norm, self.accumulation_steps, self.autocast = max_grad_norm, accumulation_steps, autocast
        self._epochs_trained = 0
        self._interrupted: tuple[Snapshot, TrainingStats] | None = None
        if optimizer is not None or not isinstance(model, torch.nn.Module):
            self._spec()

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        *,
        features: Columns = "features",
        label: Columns | None = "label",
        weight: str | None = None,
        transform: Transform | None = None,
        validation: Any = None,
        validation_transform: Transform | None = None,
        listeners: Sequence[Listener] = (),
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        checkpoint_tags: Mapping[str, Any] | None = None,
        allow_changed_data: bool = False,
        max_steps: int | None = None,
    ) -> TrainingStats:
        """Train on a DataFrame, an RDD or Files, going on from the model's and optimizer's present state.

        On success the model, optimizer and scheduler are updated in place. On any error they are as they were.

        Args:
            features: For tabular data, the input: a column, a list of columns joined side by side, a tuple of
                several inputs, or a dict of named ones. `label` likewise; `weight` is one column.
            transform: Runs on the workers on each batch, a DataSet, and returns a DataSet or `(x, y)`.
            validation: Data to score after each epoch.
            validation_transform: Takes the place of `transform` for that data. A random `transform` needs one.
            checkpoint_dir: A directory or URI. If it holds a checkpoint, training goes on from there, and `epochs`
                and `max_steps` count from the very start. One of a run with other data, loss or seed is refused.
            checkpoint_every: The optimizer steps between checkpoints; by default, one after each epoch.
            checkpoint_tags: Whatever else must be equal for a checkpoint to be this run's, such as the class names.
            allow_changed_data: Goes on from a checkpoint even though the data is no longer the same.
            max_steps: Ends training after this many optimizer steps, even within an epoch.
        """
        spec, master = self._spec(), self.master
        if spec.optimizers().needs_validation and validation is None:
            raise ValueError("ReduceLROnPlateau follows the validation loss; pass validation data to fit")
        if checkpoint_every is not None and checkpoint_dir is None:
            raise ValueError("checkpoint_every needs a checkpoint_dir")
        if validation_transform is not None and validation is None:
            raise ValueError("validation_transform needs validation data")
        selection = Selection.of(features, label, weight)
        feed, source = self._open(data, selection, transform)
        validation_feed = held_out = None
        if validation is not None:
            validation_feed, held_out = self._open(validation, selection, validation_transform or transform)
        if spec.is_lazy:
            with translated():
                spec.size_lazy_layers(feed, source.head(master.batch_size_per_worker))
        checkpoints = None
        if checkpoint_dir is not None:
            require_lasting(self.spark, checkpoint_dir, "checkpoint_dir")
            checkpoints = Checkpoints(checkpoint_dir, checkpoint_every, spec, checkpoint_tags, allow_changed_data)
        config = FitConfig(
            master.batch_size_per_worker,
            master.seed,
            self._epochs_trained,
            epochs,
            max_steps,
            listeners,
            validation is not None,
            checkpoints,
            master.is_adaptive(self.spark),
        )
        feeds = feed, validation_feed if validation_transform else None
        coordinator = Coordinator(spec, master.strategy(), config, *feeds)
        self._interrupted, stats = None, coordinator.stats
        try:
            with translated(), coordinator:
                master.execute_training(self.spark, source, held_out, coordinator)
        except BaseException:
            self._interrupted = (coordinator.result, stats) if stats.rounds else None
            raise
        self._epochs_trained = coordinator.model.latest.progress.earlier_epochs + len(stats.epoch_losses)
        return stats

    def load_checkpoint(self, directory: str | os.PathLike[str]) -> None:
        """Take the weights and optimizer state that another run ended with, to start a new run from or to predict.

        The rate, the other settings and the scheduler stay this network's, and so does the place in the data.
        """
        spec = self._spec() if self.optimizer else TrainingSpec(self.model, self.loss, None)
        progress = warm_start(directory, spec)
        self._epochs_trained = progress.earlier_epochs + progress.epoch + bool(progress.examples)

    def recover(self) -> TrainingStats:
        """After a fit that Ctrl-C or an error ended, put its progress into model, optimizer and scheduler."""
        if self._interrupted is None:
            raise ValueError(
                "there is nothing to recover: the last fit did not fail, or it failed before its first step"
            )
        (snapshot, stats), self._interrupted = self._interrupted, None
        self._spec().restore(snapshot)
        self._epochs_trained = snapshot.progress.earlier_epochs + snapshot.progress.epoch + 1
        return stats

    def fit_paths(self, paths: Any, loader: Loader = None, epochs: int = 1, **options: Any) -> TrainingStats:
        """`fit` on `Files(paths, loader)`. Validation data given as paths is read with the same loader."""
        if _holds_paths(options.get("validation")):
            options["validation"] = Files(options["validation"], loader)
        return self.fit(Files(paths, loader), epochs, **options)

    def steps_per_epoch(self, data: Any, features: Columns = "features") -> int:
        """The optimizer steps in one epoch of this data, which it counts. Only Files need `features`."""
        features = data.columns if hasattr(data, "mapInArrow") else features
        source = source_of(self.spark, data, Selection.of(features), Form(ragged=True))
        step_size = self.master.batch_size_per_worker * self.accumulation_steps
        with translated(), self.master.lay_out(self.spark, source, None, step_size) as layout:
            return steps_for(layout.largest_share, self.master.batch_size_per_worker, self.accumulation_steps)

    def _spec(self) -> TrainingSpec:
        spec = TrainingSpec(
            self.model,
            self.loss,
            self.optimizer,
            self.scheduler,
            self.scheduler_interval,
            self.step_fn,
            self.max_grad_norm,
            self.accumulation_steps,
            self.autocast,
        )
        spec.check()
        return spec


def _holds_paths(data: object) -> bool:
    if isinstance(data, RDD):
        return all(isinstance(first, str | os.PathLike) for first in data.take(1))
    return isinstance(data, str | os.PathLike | list | tuple)
