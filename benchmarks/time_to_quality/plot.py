"""Draws the README's plot from the headline's measurements: the untuned workloads on 8 workers at 1 Gbit/s."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import pyplot

from benchmarks.time_to_quality import headline
from benchmarks.time_to_quality.workloads import WORKLOADS


def draw(output: Path) -> None:
    names, rate = [name for name, work in WORKLOADS.items() if not work.is_tuned], headline.LINKS["1gbit"]
    ours = np.array([headline.our_time(name, 8, rate) for name in names])
    theirs, peers = zip(*(headline.best_peer(name, 8, rate) for name in names), strict=True)
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 2.6), layout="constrained")
    leads = np.array(theirs) / ours
    bars = axes.barh(names, leads, color="#0072b2")
    axes.bar_label(bars, [f"{lead:.2f}  ({peer})" for lead, peer in zip(leads, peers, strict=True)], padding=4)
    axes.axvline(1, color="#e69f00")
    axes.set(title="Times sooner than the best peer: 8 workers, 1 Gbit/s", xticks=[1], frame_on=False, xmargin=0.35)
    axes.invert_yaxis()
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("docs/headline.svg"))
    draw(parser.parse_args().output)
