"""The torch primitives against the numba ones, on CPU tensors and on a GPU if there is one."""

import numpy as np
import pytest
import torch

from sharedtraining import AdaptiveThreshold, FixedThreshold, ResidualClipping, TargetSparsityThreshold
from sharedtraining.encoding.encoder import Encoder
from sharedtraining.encoding.message import Message
from tests.support import needs_gpu

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@pytest.mark.parametrize("seed", range(12))
def test_the_same_entries_are_chosen_and_applied_to_the_bit(device, seed):
    random, dtype = np.random.default_rng(seed), [np.float32, np.float64][seed % 2]
    bounds = np.cumsum([0, *random.integers(1, 9000, 5)]) * (32 if seed % 4 else 1)
    algorithm = [FixedThreshold(0.02), AdaptiveThreshold(), TargetSparsityThreshold()][seed % 3]
    shared = random.standard_normal(bounds[-1]).astype(dtype)
    shared[: bounds[1]] = 0
    local = shared + (random.standard_normal(bounds[-1]) * 0.01).astype(dtype)
    local[: bounds[1]] = 0.5  # All tied.
    local[bounds[2] : bounds[3]] = shared[bounds[2] : bounds[3]]  # Nothing to send.
    there = [torch.tensor(array, device=device) for array in (local, shared)]
    host, other = Encoder(local, shared, bounds, algorithm), Encoder(*there, bounds, algorithm)
    for step in range(3):
        expected, message = host.encode(step), other.encode(step)
        np.testing.assert_array_equal(message.entries, expected.entries)
        np.testing.assert_array_equal(message.counts, expected.counts)
        np.testing.assert_allclose(message.magnitudes, expected.magnitudes, rtol=1e-6)
        received = Message.from_bytes(message.to_bytes(bounds), bounds)
        for encoder, own, common in ((host, local, shared), (other, *there)):
            received.add_to(common, 0.3)
            received.add_to(own, -0.7)
            encoder.clip(ResidualClipping(1, 2))
        np.testing.assert_array_equal(there[0].cpu(), local)
        np.testing.assert_array_equal(there[1].cpu(), shared)


def test_nan_is_refused_and_an_empty_message_is_applied(device):
    local, bounds = torch.zeros(640, device=device), np.array([0, 64, 640])
    encoder = Encoder(local, local.clone(), bounds, TargetSparsityThreshold())
    encoder.encode(0).add_to(local, 1.0)
    assert not local.any()
    local[100] = torch.nan
    with pytest.raises(FloatingPointError):
        encoder.encode(0)
