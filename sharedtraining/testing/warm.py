"""Imported once by a server that forks workers, so that each starts with torch loaded and its kernels ready."""

import numpy as np
import torch

from sharedtraining.data.spool import Spool
from sharedtraining.encoding.encoder import Encoder
from sharedtraining.encoding.message import Message
from sharedtraining.encoding.rounding import Rounded
from sharedtraining.encoding.thresholds import TargetSparsityThreshold

torch.set_num_threads(1)
with Spool() as spool:
    spool.append({("features", None): np.ones(1)})
    spool.read(np.arange(1))
weights, bounds = np.ones(64, np.float32), np.array([0, 64])
wire = Encoder(weights, 0 * weights, bounds, TargetSparsityThreshold()).encode(0).to_bytes(bounds)
Message.from_bytes(wire, bounds).add_to(weights, 1.0)
Rounded.of(weights, 0).values()
