"""Our trainer at its default settings, with each worker in a process of its own."""

import contextlib
import functools
from unittest import mock

import torch

from benchmarks.time_to_quality.slowdown import Slowdown, StepClock
from benchmarks.time_to_quality.switch import Switch
from benchmarks.time_to_quality.workloads import Workload
from sharedtraining import DataSet, Listener, TrainingStats, TransportConfig
from sharedtraining.testing import inprocess
from sharedtraining.testing.hosts import inside
from sharedtraining.testing.processes import Attempts
from sharedtraining.training.config import FitConfig
from sharedtraining.training.spec import TrainingSpec
from sharedtraining.training.worker import step_loop, worker


def train(
    work: Workload, workers: int, adaptive: bool, task=worker.work, clock=None, listeners=(), transport=None
) -> tuple[torch.nn.Module, TrainingStats]:
    model, optimizers, schedulers = work.build(0)
    if clock:
        model.register_forward_pre_hook(clock)
    spec = TrainingSpec(model, work.loss, optimizers, schedulers, "step")
    settings = FitConfig(work.joined_batch // workers, epochs=work.epochs, listeners=listeners, adaptive=adaptive)
    return model, inprocess.train(spec, DataSet(*work.data()[0]), workers, settings, transport=transport, task=task)


class _Meter(Listener):
    """Slows the driver too, and reads the links after each round. Stops once a plan has held for a while."""

    uses_model = False

    def __init__(self, switch: Switch, factor: float, rounds: int):
        self.switch, self.slowdown, self.rounds, self.readings = switch, Slowdown(factor), rounds, []

    def on_round(self, run) -> None:
        self.readings.append((run.step, list(getattr(self.switch, "bytes", ()))))
        if run.step > 1:
            self.slowdown.start()
        self.slowdown()
        # Updates must outlast the planner's next look at them, which comes after eight rounds.
        plan = run.stats.plans[-1]
        least = max(self.rounds, 8) if len(run.stats.plans) == 2 else self.rounds
        if sum(step > max(plan.step, 8) for step, _ in self.readings) > least:
            run.stop()


def timed(work: Workload, workers: int, switch: Switch, clock: StepClock, factor: float, rounds: int):
    """Runs until a plan has held for `rounds`. Returns the stats, and each round's step and link counts."""
    meter = _Meter(switch, factor, rounds)
    return slowed(work, workers, switch, clock, meter)[1], meter.readings


def slowed(work: Workload, workers: int, switch: Switch, clock: StepClock, listener: Listener):
    """As on a cluster, with each host on the switch."""
    transport = TransportConfig(controller_address=switch.ip(0), connect_timeout=60)
    hosts = [switch.path(1 + rank) for rank in range(workers)]
    with Attempts(hosts, 1, _slowed_work) as attempts, inside(switch.path(0)):
        return train(work, workers, True, attempts, clock, [listener], transport)


def _slowed_work(*arguments):
    """Sleeps at the end of each phase too, so that the planner sees the phases in their true proportions."""
    lap = step_loop.StepLoop._lap

    @functools.wraps(lap)
    def slowed_lap(loop, phase):
        for hook in loop._replica._spec.model._forward_pre_hooks.values():
            hook.slowdown()
        return lap(loop, phase)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(step_loop.StepLoop, "_lap", slowed_lap))
        return worker.work(*arguments)
