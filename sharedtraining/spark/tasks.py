"""What a task needs on its executor: threads, a device and room on the disk."""

import contextlib
import functools
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from pyspark import RDD, TaskContext

from sharedtraining.coordination.messages import Attempt
from sharedtraining.coordination.task import Launch
from sharedtraining.data.scratch import Scratch
from sharedtraining.spark import cluster

TRAINING_MODULES = ("torch", "sharedtraining.training.worker.worker", "torch._dynamo")  # Optimizers import the last.


@dataclass(frozen=True)
class TaskSettings:
    """Read on the driver, as tasks cannot see Spark's configuration. The other methods are for the task."""

    is_local: bool = False
    encrypts_disk: bool = False

    @classmethod
    def of(cls, owner: Any) -> Self:
        """For a session, a DataFrame or an RDD."""
        if isinstance(owner, RDD):
            setting: Any = owner.context.getConf().get
        else:
            setting = functools.partial(cluster.setting, owner.sparkSession if hasattr(owner, "mapInArrow") else owner)
        is_encrypted = setting("spark.io.encryption.enabled", "").lower() == "true"
        return cls(cluster.is_local_master(setting("spark.master", "")), is_encrypted)

    def scratch(self) -> Scratch:
        """In one of the executor's `spark.local.dir` directories."""
        directories = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
        return Scratch(directories[task_index() % len(directories)] or None, self.encrypts_disk)

    @contextlib.contextmanager
    def torch_task(self, *modules: str) -> Iterator[str]:
        """Load torch and these modules, give torch `spark.task.cpus` threads for the task, and yield its device.

        Tasks that only move data do not call this, and are spared the import.
        """
        import_modules("torch", "sharedtraining.model.devices", *modules)
        torch, devices = sys.modules["torch"], sys.modules["sharedtraining.model.devices"]
        if gpus := _context().resources().get("gpu"):
            device = devices.assigned_device(gpus.addresses)
        else:  # A local master assigns no GPUs, so its tasks take the visible ones in turn.
            device = devices.local_devices(task_index() + 1)[-1] if self.is_local else "cpu"
        before = torch.get_num_threads()
        torch.set_num_threads(max(1, int(_context().cpus())))
        try:
            yield device
        finally:
            torch.set_num_threads(before)
            devices.release_device(device)


def task_index() -> int:
    return _context().partitionId()


def with_attempt(launch: Launch) -> Launch:
    return replace(launch, attempt=Attempt(_context().taskAttemptId(), _context().attemptNumber()))


def _context() -> Any:
    return TaskContext.get()


def import_modules(*modules: str) -> None:
    if missing := [name for name in modules if name not in sys.modules]:
        # The imports make a great many lasting objects, which are not worth scanning now or after each task.
        gc.disable()
        try:
            for name in missing:
                importlib.import_module(name)
            gc.freeze()
        finally:
            gc.enable()
