"""The single measurements behind the headline. Each is kept in a file, so a run that is cut short can go on."""

import functools
import json
import tempfile
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.time_to_quality import dense, ours, peers
from benchmarks.time_to_quality.peers import Peer
from benchmarks.time_to_quality.slowdown import StepClock
from benchmarks.time_to_quality.switch import Switch
from benchmarks.time_to_quality.workloads import CACHE, WORKLOADS
from sharedtraining.testing.processes import FORKS, Attempts
from sharedtraining.training.strategies.planner import Planner

FORKS.set_forkserver_preload(["torch._dynamo", "sharedtraining.testing.warm", "benchmarks.time_to_quality.preloaded"])

RESULTS = CACHE / "results"
ROUND_TRIP = 1e-3
_TIMED_STEPS, _UNTIMED_STEPS, _TIMED_ROUNDS = 6, 3, 4


def kept(measure):
    @functools.wraps(measure)
    def cached(*arguments):
        if not (file := RESULTS / f"{measure.__name__} {' '.join(map(str, arguments))}.json").exists():
            result = json.dumps(measure(*arguments))
            RESULTS.mkdir(parents=True, exist_ok=True)
            file.write_text(result)
        return json.loads(file.read_text())

    return cached


def _scores(name: str, model: torch.nn.Module) -> dict[str, float]:
    work, scores = WORKLOADS[name], {}
    if name == "clicks":
        x, y = work.data()[1]
        scores["auc"] = roc_auc_score(y, model.eval()(torch.from_numpy(x)).detach())
    return scores | {"loss": work.held_out_loss(model)}


@kept
def dense_quality(name: str, workers: int, share: float) -> dict[str, float]:
    return _scores(name, dense.train(WORKLOADS[name], workers, share))


def dense_losses(name: str, workers: int) -> dict[float, float]:
    """Only under BatchNorm does the number of workers matter to dense training."""
    return {share: dense_quality(name, workers if name == "resnet" else 8, share)["loss"] for share in dense.SHARES}


@kept
def peer_loss(name: str, workers: int, peer: Peer) -> float:
    return peers.train(peer, WORKLOADS[name], workers, WORKLOADS[name].total_steps)


@kept
def our_quality(name: str, workers: int, steps_per_round: int) -> dict[str, float]:
    """On an unshaped link, with the plan that was made on a shaped one."""
    with Attempts() as attempts, fixed_plan(steps_per_round):
        return _scores(name, ours.train(WORKLOADS[name], workers, False, attempts)[0])


def fixed_plan(steps_per_round: int):
    """No steps a round stands for gradients."""

    def decide(planner: Planner, *_: object) -> None:
        if steps_per_round:
            planner._choose(False, steps_per_round, "")

    return mock.patch.object(Planner, "_decide", decide)


def slowdown_for(workers: int) -> int:
    """Together the hosts then use about half of the two cores."""
    return max(workers, 3)


@kept
def peer_step(name: str, workers: int, rate: float, peer: Peer) -> float:
    factor = slowdown_for(workers)
    with Switch(1 + workers, rate / factor, ROUND_TRIP * factor) as switch:
        return peer_step_on(switch, factor, name, workers, peer)


def peer_step_on(switch, factor: float, name: str, workers: int, peer: Peer, steps: int = _TIMED_STEPS) -> float:
    with tempfile.TemporaryDirectory() as directory:
        clock, hosts = StepClock(Path(directory, "log"), factor), [switch.path(1 + rank) for rank in range(workers)]
        peers.train(peer, WORKLOADS[name], workers, _UNTIMED_STEPS + steps + 1, clock, hosts)
        return float(np.median(np.diff(clock.starts()[_UNTIMED_STEPS:]))) / factor


@kept
def our_step(name: str, workers: int, rate: float) -> dict[str, float]:
    factor = slowdown_for(workers)
    with Switch(1 + workers, rate / factor, ROUND_TRIP * factor) as switch:
        return our_step_on(switch, factor, name, workers)


def our_step_on(switch, factor: float, name: str, workers: int, rounds: int = _TIMED_ROUNDS) -> dict[str, float]:
    """The mean seconds of a step over a whole run, the last plan's steps a round, and bytes a step on two links."""
    work = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as directory:
        clock = StepClock(Path(directory, "log"), factor)
        stats, readings = ours.timed(work, workers, switch, clock, factor, rounds)
        starts, plan = np.array(clock.starts()) / factor, stats.plans[-1]
    each, first, steps = np.diff(starts), max(plan.step, _UNTIMED_STEPS), plan.steps_per_round
    steady = median(np.diff(starts[first::steps])) / steps
    # Steps before the last plan count as they were, except the very first, which load code.
    early = each[_UNTIMED_STEPS:first].sum() + _UNTIMED_STEPS * median(each[_UNTIMED_STEPS:7])
    (before, counts_before), (after, counts) = readings[-_TIMED_ROUNDS], readings[-2]
    driver, *others = [*np.subtract(counts, counts_before) / (after - before)] or [0, 0]
    return {
        "seconds": (early + steady * (work.total_steps - first)) / work.total_steps,
        "steps_per_round": steps * (plan.strategy == "threshold updates"),
        "driver_bytes": driver,
        "worker_bytes": max(others),
    }
