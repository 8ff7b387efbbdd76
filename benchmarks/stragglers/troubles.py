"""Workers that sleep in place of computing, so that two cores can stand for many hosts of any speed."""

import os
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from pyspark import TaskContext

STEP_SECONDS = 0.1
_SLOW, _CHANGE_SECONDS = 4, 20
_STALL_STEPS, _STALL_EVERY = 10, 50

TROUBLES = ("none", "one slow", "spread", "changing", "one slow, any batch", "stalls")


@dataclass(eq=False)
class Trouble:
    """A forward pre-hook. A step's time grows with its batch, except under "any batch".

    The first worker logs the start of each step, if there is a `log`.
    """

    kind: str
    workers: int
    batch_size: int
    log: Path | None = None
    started: float = field(default_factory=time.time)
    steps: int = 0

    def slowness(self, worker: int) -> float:
        if self.kind == "spread":
            return 1 + 2 * worker / (self.workers - 1)
        slow = 1 + int((time.time() - self.started) / _CHANGE_SECONDS) * (self.kind == "changing")
        return _SLOW if self.kind not in ("none", "stalls") and worker == slow % self.workers else 1

    def possible(self) -> float:
        """The sum of the workers' speeds, as a share of the undisturbed one."""
        stalled = 1 + _STALL_STEPS / _STALL_EVERY * (self.kind == "stalls")
        return sum(1 / self.slowness(worker) for worker in range(self.workers)) / self.workers / stalled

    def __call__(self, model: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        if not model.training:
            return
        worker = int(os.environ.get("WORKER_INDEX") or TaskContext.get().partitionId())
        if self.log and not worker:
            with self.log.open("a") as file:
                print(time.monotonic(), file=file)
        period, place = divmod(self.steps, _STALL_EVERY)
        stalls = self.kind == "stalls" and place == random.Random(1000 * period + worker).randrange(_STALL_EVERY)
        share = 1 if "any batch" in self.kind else len(inputs[0]) / self.batch_size
        time.sleep(STEP_SECONDS * (share * self.slowness(worker) + _STALL_STEPS * stalls))
        self.steps += 1
