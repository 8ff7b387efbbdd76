"""Loads the kernels of a fit ahead of need. Where they are not cached yet, compiling them takes a few seconds."""

import numpy as np

from sharedtraining.data.spool import Spool
from sharedtraining.encoding.encoder import Encoder
from sharedtraining.encoding.message import Message
from sharedtraining.encoding.rounding import Rounded
from sharedtraining.encoding.thresholds import TargetSparsityThreshold


def load_kernels() -> None:
    """In the order in which a fit calls them."""
    with Spool() as spool:
        spool.append({("features", None): np.ones(1)})
        spool.read(np.arange(1))
    weights, bounds = np.ones(64, np.float32), np.array([0, 64])
    Rounded.of(weights, 0).values()
    wire = Encoder(weights, 0 * weights, bounds, TargetSparsityThreshold()).encode(0).to_bytes(bounds)
    Message.from_bytes(wire, bounds).add_to(weights, 1.0)
