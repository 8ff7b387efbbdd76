"""Encoding 25M parameters on one thread, threshold choice and wire bytes included, against copying them."""

import itertools
from statistics import median

import numpy as np

from benchmarks.common.tables import header, interleaved, row, spread
from sharedtraining import TargetSparsityThreshold
from sharedtraining.encoding.encoder import Encoder
from sharedtraining.encoding.message import Message
from sharedtraining.encoding.rounding import Rounded

SIZE = 25_000_000


def measure(tensors: int) -> None:
    random, seeds = np.random.default_rng(0), itertools.count()
    shared = random.standard_normal(SIZE, np.float32)
    local, copy = shared + 1e-3 * random.standard_normal(SIZE, np.float32), shared.copy()
    bounds = np.linspace(0, SIZE, tensors + 1).astype(np.int64)
    encoder = Encoder(local, shared, bounds, TargetSparsityThreshold())
    wire = encoder.encode(0).to_bytes(bounds)
    entries = len(Message.from_bytes(wire, bounds).entries)
    rounded = Rounded.of(local, 0)
    rivals = {
        "copy": lambda: np.copyto(copy, local),
        "encode": lambda: encoder.encode(next(seeds)).to_bytes(bounds),
        "apply": lambda: Message.from_bytes(wire, bounds).add_to(copy, 0.5),
        "round": lambda: Rounded.of(local, 0),
        "expand": lambda: rounded.write_to(copy),
    }
    seconds = interleaved(rivals, 15)
    ratio = median(seconds["encode"]) / median(seconds["copy"])
    times = (spread(values, 1e3) for values in seconds.values())
    row(
        tensors,
        *times,
        f"{ratio:.2f}",
        f"{entries / SIZE:.2%}",
        f"{len(wire) / entries:.2f}",
    )


def main() -> None:
    header(
        "Tensors",
        "Copy, ms",
        "Encode, ms",
        "Decode and add, ms",
        "Round to 6 bits, ms",
        "Expand, ms",
        "Encode / copy",
        "Density",
        "Bytes an entry",
    )
    for tensors in (1, 300):
        measure(tensors)


if __name__ == "__main__":
    main()
