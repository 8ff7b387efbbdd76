"""The link of 8 workers changes between 1 Gbit/s and 50 Mbit/s within a fit of the transformer. Needs root."""

import tempfile
from pathlib import Path

import torch

from benchmarks.common.tables import header, row
from benchmarks.time_to_quality import measure, ours
from benchmarks.time_to_quality.slowdown import Slowdown, StepClock
from benchmarks.time_to_quality.switch import Switch
from benchmarks.time_to_quality.workloads import WORKLOADS
from sharedtraining import Listener

WORK, WORKERS = WORKLOADS["transformer"], 8
FAST, SLOW = 1e9, 5e7
CHANGE_STEP, FIRST_TIMED_STEP = 40, 100
FACTOR = measure.slowdown_for(WORKERS)


class Change(Listener):
    """Also slows the driver, and notes when each round ends."""

    uses_model = False

    def __init__(self, switch: Switch, rate: float):
        self.switch, self.rate, self.slowdown, self.ends = switch, rate, Slowdown(FACTOR), []

    def on_round(self, run) -> None:
        if run.step > 1:
            self.slowdown.start()
        self.slowdown()
        if run.step >= CHANGE_STEP:
            self.switch.set_rate(self.rate / FACTOR)
        if run.step >= FIRST_TIMED_STEP:
            self.ends.append((run.examples_done / WORK.joined_batch, run.stats.clock()))


def main() -> None:
    torch.set_num_threads(1)
    header(
        "Mbit/s at first",
        f"From step {CHANGE_STEP}",
        f"ms a step, from step {FIRST_TIMED_STEP}",
        "Steps a round",
        "Loss",
    )
    for first, then in ((SLOW, SLOW), (FAST, SLOW), (SLOW, FAST), (FAST, FAST)):
        with (
            Switch(1 + WORKERS, first / FACTOR, measure.ROUND_TRIP * FACTOR) as switch,
            tempfile.TemporaryDirectory() as own,
        ):
            change = Change(switch, then)
            model, stats = ours.slowed(WORK, WORKERS, switch, StepClock(Path(own, "log"), FACTOR), change)
        model._forward_pre_hooks.clear()
        (step, start), *_, (last, end) = change.ends
        plans = ", ".join(
            f"{p.steps_per_round if 'updates' in p.strategy else 'gradients'} at {p.step}" for p in stats.plans
        )
        milliseconds = 1e3 * (end - start) / (last - step) / FACTOR
        row(f"{first / 1e6:.0f}", f"{then / 1e6:.0f}", f"{milliseconds:.1f}", plans, f"{WORK.held_out_loss(model):.3f}")


if __name__ == "__main__":
    main()
