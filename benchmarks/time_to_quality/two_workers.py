"""Two real workers on the two cores, with nothing slowed: a check of the simulated switch, and epochs on loopback."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import torch

from benchmarks.common.tables import header, row
from benchmarks.time_to_quality import dense, measure, ours, peers
from benchmarks.time_to_quality.peers import Peer
from benchmarks.time_to_quality.slowdown import StepClock
from benchmarks.time_to_quality.switch import Switch
from benchmarks.time_to_quality.workloads import WORKLOADS
from sharedtraining.testing.hosts import Hosts
from sharedtraining.testing.processes import Attempts

_FACTOR = 8


def check_method() -> None:
    """The kernel shapes the real links, and cannot delay them, so the simulated ones have no delay either."""
    header("At 1 Gbit/s", "Trainer", "Real, ms a step", f"Simulated, {_FACTOR} times slower")
    with Hosts(3, "1gbit") as real, Switch(3, 1e9 / _FACTOR, 0) as simulated:
        for name in ("transformer", "image-mlp"):
            networks = (real, 1), (simulated, _FACTOR)
            for peer in (Peer("No exchange"), Peer("DDP fp16")):
                row(name, peer, *(f"{1e3 * measure.peer_step_on(*own, name, 2, peer):.1f}" for own in networks))
            row(name, "Ours", *(f"{1e3 * measure.our_step_on(*own, name, 2)['seconds']:.1f}" for own in networks))


def on_loopback(repeats: int = 3) -> None:
    """As under a local master, so the plan comes from estimates. Times run from the second step to the last."""
    header("On loopback", "DDP, s", "Ours, s", "Steps a round", "Step efficiency", "Sooner at equal quality")
    for name in ("tabular", "embedding"):
        work, theirs, own = WORKLOADS[name], [], []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as directory, Attempts() as attempts:
                clocks = [StepClock(Path(directory, side), 1) for side in "ab"]
                peers.train(Peer("DDP"), work, 2, work.total_steps, clocks[0])
                model, stats = ours.train(work, 2, False, attempts, clocks[1])
                for seconds, clock in zip((theirs, own), clocks, strict=True):
                    seconds.append(clock.starts()[-1] - clock.starts()[1])
        model._forward_pre_hooks.clear()
        efficiency = dense.efficiency(work.held_out_loss(model), measure.dense_losses(name, 2))
        times = (f"{median(seconds):.2f}" for seconds in (theirs, own))
        lead = median(theirs) / median(own) * min(efficiency, 1)
        row(name, *times, stats.plans[-1].steps_per_round, f"{efficiency:.2f}", f"{lead:.2f}")


if __name__ == "__main__":
    parts = {"method": check_method, "loopback": on_loopback}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    torch.set_num_threads(1)
    for part in parser.parse_args().parts:
        parts[part]()
