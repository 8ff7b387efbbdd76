"""Time to dense training's quality: ours against each workload's best peer. Needs root.

A trainer's *step efficiency* is the share of its steps in which dense training reaches the same held-out loss. Its time
to a quality is the time of its step over that efficiency. Times are given as multiples of the *limit*, which is dense
training's steps with no exchange at all. Steps are timed on a simulated switch, and quality on an unshaped link.

Measurements are kept between runs. After a change to the trainer, pass `--again`.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from statistics import geometric_mean

import torch

from benchmarks.common.tables import header, row
from benchmarks.time_to_quality import dense, measure
from benchmarks.time_to_quality.peers import PERIODIC, Peer
from benchmarks.time_to_quality.workloads import WORKLOADS

LINKS = {"100mbit": 1e8, "1gbit": 1e9, "10gbit": 1e10}
PERIODS = (8, 32)
# A transfer that takes longer than this in slowed time is not waited for. The peer is charged for its bytes alone.
_LONGEST_TRANSFER = 1.0


def limit_step(name: str, workers: int) -> float:
    return measure.peer_step(name, workers, LINKS["1gbit"], Peer("No exchange"))


def peer_steps(name: str, workers: int, rate: float) -> Iterator[tuple[float, Peer]]:
    """The seconds of a step, for each peer that can train this workload."""
    model, limit = WORKLOADS[name].build(0)[0], limit_step(name, workers)
    size = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    ring = 32 * size * 2 * (workers - 1) / workers / rate

    def step(peer: Peer, wire: float, least: float) -> float:
        is_long = wire * measure.slowdown_for(workers) > _LONGEST_TRANSFER
        return least if is_long else measure.peer_step(name, workers, rate, peer)

    if any(getattr(module, "sparse", False) for module in model.modules()):  # The hooks take no sparse gradients.
        yield measure.peer_step(name, workers, rate, Peer("DDP")), Peer("DDP")
    else:
        for peer, wire in ((Peer("DDP"), ring), (Peer("DDP fp16"), ring / 2), (Peer("PowerSGD", 4), 0)):
            yield step(peer, wire, max(wire, limit)), peer
    # DiLoCo is charged only for the average, and not for its outer step.
    average = step(Peer("Local SGD"), ring, limit + ring) - limit
    for kind, period in itertools.product(PERIODIC, PERIODS):
        yield limit + average / period, Peer(kind, period)


def best_peer(name: str, workers: int, rate: float) -> tuple[float, Peer]:
    """Its seconds to a dense step's worth of quality. A peer whose steps alone take longer than that is not trained."""
    losses, steps = measure.dense_losses(name, workers), {peer: own for own, peer in peer_steps(name, workers, rate)}
    times = {peer: seconds for peer, seconds in steps.items() if peer.name.startswith("DDP")}

    def consider(peer: Peer, seconds: float) -> None:
        if seconds < min(times.values()):
            times[peer] = seconds / dense.efficiency(measure.peer_loss(name, workers, peer), losses)

    for peer in sorted(steps.keys() - times.keys(), key=lambda own: (steps[own], str(own))):
        consider(peer, steps[peer])
    if periodic := [peer for peer in times if peer.name in PERIODIC]:  # Local steps may want another rate.
        best = min(periodic, key=times.get)
        consider(Peer(best.name, best.setting, 2.0), steps[best])
    winner = min(times, key=times.get)
    return times[winner], winner


def our_time(name: str, workers: int, rate: float) -> float:
    """As `best_peer`'s."""
    step = measure.our_step(name, workers, rate)
    loss = measure.our_quality(name, workers, step["steps_per_round"])["loss"]
    return step["seconds"] / dense.efficiency(loss, measure.dense_losses(name, workers))


def compare(names: list[str], workers: int, link: str, with_peers: bool) -> None:
    print(f"\n{workers} workers, {link}")
    columns = ["Workload", "Limit, ms a step", "We exchange", "Step efficiency", "Our time"]
    header(*columns, *["Best peer", "Its time", "We are sooner by"] * with_peers, "kB a step, driver / worker")
    leads: dict[bool, list[float]] = {True: [], False: []}
    for name in names:
        limit, step = limit_step(name, workers), measure.our_step(name, workers, LINKS[link])
        quality = measure.our_quality(name, workers, step["steps_per_round"])
        efficiency = dense.efficiency(quality["loss"], measure.dense_losses(name, workers))
        plan = f"updates every {step['steps_per_round']}" if step["steps_per_round"] else "gradients"
        seconds, label = our_time(name, workers, LINKS[link]), name + " (tuned)" * WORKLOADS[name].is_tuned
        cells = [label, f"{1e3 * limit:.1f}", plan, f"{efficiency:.2f}", f"{seconds / limit:.2f}"]
        if with_peers:
            theirs, peer = best_peer(name, workers, LINKS[link])
            cells += [peer, f"{theirs / limit:.2f}", f"{theirs / seconds:.2f}"]
            leads[WORKLOADS[name].is_tuned].append(theirs / seconds)
        if "auc" in quality:
            cells[3] += f" (AUC {quality['auc']:.4f}, dense {measure.dense_quality(name, 8, 1.0)['auc']:.4f})"
        row(*cells, f"{step['driver_bytes'] / 1e3:.0f} / {step['worker_bytes'] / 1e3:.0f}")
    for is_tuned, own in leads.items():
        if own and all(map(math.isfinite, own)):
            print(f"Sooner by {geometric_mean(own):.2f} on the {'tuned' if is_tuned else 'untuned'} workloads")


def main(workloads: list[str], workers: list[int], links: list[str], short: bool, again: bool, alone: bool) -> None:
    torch.set_num_threads(1)
    for file in measure.RESULTS.glob("our_*") if again else ():
        file.unlink()
    if short:
        workloads, workers, links = [name for name in workloads if WORKLOADS[name].is_tuned], [8], ["1gbit"]
    for count, link in itertools.product(workers, links):
        compare(workloads, count, link, not alone)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--workers", nargs="+", type=int, default=[8, 2, 16])
    parser.add_argument("--links", nargs="+", choices=list(LINKS), default=list(LINKS))
    parser.add_argument("--short", action="store_true", help="for tuning: the tuned workloads, 8 workers and 1 Gbit/s")
    parser.add_argument("--again", action="store_true", help="measure our own trainer anew")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    main(**vars(parser.parse_args()))
