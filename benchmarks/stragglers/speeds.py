"""The tabular MLP on 8 workers that are slow or stall, against DDP and post-local SGD under the same trouble."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.common.tables import header, row
from benchmarks.stragglers.troubles import TROUBLES, Trouble
from benchmarks.time_to_quality import dense, measure, ours, peers
from benchmarks.time_to_quality.peers import Peer
from benchmarks.time_to_quality.workloads import WORKLOADS
from sharedtraining import TrainingStats
from sharedtraining.testing.processes import Attempts

WORK, WORKERS = WORKLOADS["tabular"], 8
BATCH = WORK.joined_batch // WORKERS
PEERS = (Peer("DDP"), Peer("Local SGD", 8), Peer("Local SGD", 32))


def speed(stats: TrainingStats) -> float:
    """Examples a second, from the end of the first round."""
    spans = stats.history.spans
    return sum(span.examples for span in spans[1:]) / (spans[-1].end - spans[0].end)


def our_run(kind: str, adaptive: bool) -> tuple[float, float]:
    """Its speed, and its held-out loss."""
    with Attempts() as attempts:
        model, stats = ours.train(WORK, WORKERS, adaptive, attempts, Trouble(kind, WORKERS, BATCH))
    assert stats.examples == WORK.total_steps * WORK.joined_batch
    return speed(stats), WORK.held_out_loss(model)


@measure.kept
def peer_speed(kind: str, peer: Peer) -> float:
    """Over whole periods. The peers' quality does not depend on the trouble."""
    with tempfile.TemporaryDirectory() as directory:
        trouble, steps = Trouble(kind, WORKERS, BATCH, Path(directory, "log")), 96 if kind == "stalls" else 32
        peers.train(peer, WORK, WORKERS, steps + 2, trouble)
        starts = np.loadtxt(trouble.log)
    return steps * WORK.joined_batch / (starts[-1] - starts[1])


def main(troubles: list[str], alone: bool) -> None:
    torch.set_num_threads(1)
    losses = measure.dense_losses(WORK.name, WORKERS)
    with measure.fixed_plan(0):  # The estimates cannot see a sleep.
        calm, calm_loss = our_run("none", False)
    print(
        f"Undisturbed, on gradients and without adaptive: {calm:.0f} examples a second, and a loss of {calm_loss:.4f}"
    )
    header(
        "Trouble", "Possible", "Ours, of that", "Loss", "Best peer", "Its speed, of the possible", "We are sooner by"
    )
    for kind in troubles:
        (own, loss), possible = our_run(kind, True), Trouble(kind, WORKERS, BATCH).possible()
        cells = [kind, f"{possible:.0%}", f"{own / calm / possible:.1%}", f"{loss / calm_loss - 1:+.1%}"]
        if not alone:
            quality = {
                peer: dense.efficiency(measure.peer_loss(WORK.name, WORKERS, peer), losses) for peer in PEERS[1:]
            }
            theirs = {peer: peer_speed(kind, peer) * quality.get(peer, 1) for peer in PEERS}
            best = max(theirs, key=theirs.get)
            lead = own * dense.efficiency(loss, losses) / theirs[best]
            cells += [best, f"{peer_speed(kind, best) / calm / possible:.0%}", f"{lead:.2f}"]
        row(*cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--troubles", nargs="+", choices=TROUBLES, default=list(TROUBLES))
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    main(**vars(parser.parse_args()))
