"""Select and apply for 100M parameters on a GPU, against a device copy of the weights; and the host's coding time."""

import argparse
from statistics import median

import numpy as np
import torch

from benchmarks.common.tables import header, interleaved, row, spread
from sharedtraining import TargetSparsityThreshold
from sharedtraining.encoding.encoder import Encoder
from sharedtraining.encoding.message import Message


def main(device: str = "cuda", size: int = 100_000_000) -> None:
    shared = torch.randn(size, device=device)
    local, copy = shared + 1e-3 * torch.randn_like(shared), shared.clone()
    bounds = np.linspace(0, size // 16, 201).astype(np.int64) * 16
    encoder = Encoder(local, shared, bounds, TargetSparsityThreshold())
    message = Message.from_bytes(encoder.encode(0).to_bytes(bounds), bounds)

    def finished(run):
        return lambda: (run(), copy[0].item())

    rivals = {
        "copy": finished(lambda: copy.copy_(local)),
        "select and apply": finished(lambda: encoder.encode(1).add_to(copy, 0.5)),
        "host: pack and unpack": lambda: Message.from_bytes(message.to_bytes(bounds), bounds),
    }
    seconds = interleaved(rivals, 9)
    header("Work", "Milliseconds", "Against the copy")
    for name, values in seconds.items():
        row(name, spread(values, 1e3), f"{median(values) / median(seconds['copy']):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=int, default=100_000_000)
    main(**vars(parser.parse_args()))
