"""Listeners that log to TensorBoard and MLflow. Each needs its extra: `sharedtraining[tensorboard]` or `[mlflow]`."""

import abc
import os
import statistics

from sharedtraining.errors import require_count
from sharedtraining.training.listeners.base import Listener, Run


class Tracker(Listener, abc.ABC):
    """Logs loss, examples a second and compression every `every` steps, and the losses of each epoch."""

    def __init__(self, every: int):
        require_count("every", every)
        self._every = every

    @abc.abstractmethod
    def log(self, metrics: dict[str, float], step: int) -> None: ...

    def on_start(self, run: Run) -> None:
        self._losses: list[float] = []
        self._since, self._due = (run.stats.clock(), run.examples_done), run.step + self._every

    def on_round(self, run: Run) -> None:
        self._losses.append(run.loss)
        if run.step >= self._due:
            self._due = run.step + self._every
            self._log_rounds(run)

    def on_epoch(self, run: Run) -> None:
        stats = run.stats
        series = {
            "epoch_loss": stats.epoch_losses,
            "validation_loss": stats.validation_losses,
            "validation_accuracy": stats.validation_accuracies,
        }
        self.log({name: values[-1] for name, values in series.items() if values}, run.step)

    def on_end(self, run: Run) -> None:
        if self._losses:
            self._log_rounds(run)

    def _log_rounds(self, run: Run) -> None:
        (then, examples), self._since = self._since, (run.stats.clock(), run.examples_done)
        speed = (run.examples_done - examples) / (self._since[0] - then)
        loss, self._losses = statistics.fmean(self._losses), []
        self.log({"loss": loss, "examples_per_second": speed, "compression": run.stats.compression}, run.step)


class TensorBoardListener(Tracker):
    """Writes event files under `log_dir`."""

    uses_model = False

    def __init__(self, log_dir: str | os.PathLike[str], every: int = 10):
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(every)
        self._open = lambda: SummaryWriter(os.fspath(log_dir))

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._writer = self._open()

    def log(self, metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def on_end(self, run: Run) -> None:
        super().on_end(run)
        self._writer.close()


class MlflowListener(Tracker):
    """Logs to the active MLflow run, or else to a run of its own."""

    uses_model = False

    def __init__(self, every: int = 50):
        import mlflow

        super().__init__(every)
        self._mlflow = mlflow

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._own_run = self._mlflow.active_run() is None and self._mlflow.start_run()

    def log(self, metrics: dict[str, float], step: int) -> None:
        self._mlflow.log_metrics(metrics, step)

    def on_end(self, run: Run) -> None:
        super().on_end(run)
        if self._own_run:
            self._mlflow.end_run("FINISHED" if run.succeeded else "FAILED")
