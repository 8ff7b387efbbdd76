"""Lets two cores stand for many hosts, by running every host and link several times slower.

A process really does all its work, and then sleeps for a multiple of the processor time that all its threads have
used. So a codec, encryption and the kernel's TCP are charged in full, to us and to the peers alike.
"""

import os
import time
from pathlib import Path

import torch

_LEAST_SLEEP = 2e-3


class Slowdown:
    """Call it wherever the process may sleep. It starts to charge after the first step, which loads code."""

    def __init__(self, factor: float):
        self._factor, self._owed = factor, 0.0
        self._used: tuple[float, float] | None = None

    def __call__(self, *_: object) -> None:
        if self._used is None or self._factor == 1:
            return
        (before, queued_before), self._used = self._used, _used()
        # Time in the queue for a core is part of the slowing, as a host of its own would have had none.
        self._owed += (self._factor - 1) * (self._used[0] - before) - (self._used[1] - queued_before)
        if self._owed > _LEAST_SLEEP:
            started = time.perf_counter()
            time.sleep(self._owed)
            self._owed -= time.perf_counter() - started
            self._used = self._used[0], _used()[1]

    def start(self) -> None:
        self._used = self._used or _used()


def _used() -> tuple[float, float]:
    """The process's seconds on a core, and this thread's in the queue for one."""
    return time.process_time(), int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


class StepClock:
    """A forward pre-hook: slows its worker, and on the first worker logs the start of each step to a file."""

    def __init__(self, log: Path, factor: float):
        self.log, self.slowdown, self._steps = log, Slowdown(factor), 0

    def __call__(self, model: torch.nn.Module, _inputs: object) -> None:
        if self._steps == 1:
            self.slowdown.start()
            # Sleeping within the backward pass lets DDP's all-reduce overlap it, as it would.
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            for parameter in dict.fromkeys([trained[0], trained[len(trained) // 2]]):
                parameter.register_hook(self.slowdown)
        self._steps += 1
        self.slowdown()
        if os.environ["WORKER_INDEX"] == "0":
            with self.log.open("a") as file:
                print(time.monotonic(), file=file)

    def starts(self) -> list[float]:
        return list(map(float, self.log.read_text().split("\n")[:-1])) if self.log.exists() else []
