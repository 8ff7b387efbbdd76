import zlib

import numpy as np
import pytest

from sharedtraining.encoding.gaps import BITMAP
from sharedtraining.encoding.message import CorruptMessageError, Message


def random_message(random, bounds, density):
    places = np.flatnonzero(random.random(bounds[-1]) < density)
    entries = (places * 2 + random.integers(0, 2, len(places))).astype(np.uint32)
    counts = np.diff(np.searchsorted(places, bounds)).astype(np.uint32)
    return Message(entries, counts, random.random(len(counts)).astype(np.float32))


def assert_round_trip(message, bounds):
    decoded = Message.from_bytes(message.to_bytes(bounds), bounds)
    for name in ("entries", "counts", "magnitudes"):
        np.testing.assert_array_equal(getattr(decoded, name), getattr(message, name))


@pytest.mark.parametrize("density", [0, 1e-4, 0.015, 0.2, 0.5, 1])
@pytest.mark.parametrize("seed", range(8))
def test_round_trip(seed, density):
    random = np.random.default_rng(seed)
    bounds = np.cumsum([0, *(2 ** random.uniform(0, 16, random.integers(1, 9))).astype(int)])
    assert_round_trip(random_message(random, bounds, density), bounds)


@pytest.mark.parametrize("places", [[2**31 - 2], [0, 2**31 - 2], [*range(500), 2**30]])
def test_round_trip_at_the_largest_size(places):
    message = Message(
        np.array(places, np.uint32) * 2 + 1,
        np.array([len(places)], np.uint32),
        np.ones(1, np.float32),
    )
    assert_round_trip(message, np.array([0, 2**31 - 1]))


@pytest.mark.parametrize(("density", "bitmap"), [(0.001, False), (0.015, False), (0.2, False), (0.5, True), (1, True)])
def test_the_smaller_format_is_chosen(density, bitmap):
    bounds = np.array([0, 200_000])
    message = random_message(np.random.default_rng(0), bounds, density)
    wire = message.to_bytes(bounds)
    assert (wire[12] == BITMAP) == bitmap
    gaps = np.diff(message.entries.astype(np.int64) >> 1, prepend=-1) - 1
    best_bits = min(int((gaps >> width).sum()) + len(gaps) * (width + 2) for width in range(20))
    assert len(wire) <= best_bits / 8 + 32


def test_every_truncation_and_every_flipped_bit_is_refused():
    bounds = np.array([0, 300, 2000])
    wire = random_message(np.random.default_rng(0), bounds, 0.03).to_bytes(bounds)
    damaged = [wire[:size].copy() for size in range(len(wire))] + [np.append(wire, np.zeros(8, np.uint8))]
    for bit in range(8 * len(wire)):
        damaged.append(wire.copy())
        damaged[-1][bit // 8] ^= 1 << bit % 8
    for candidate in damaged:
        with pytest.raises(CorruptMessageError):
            Message.from_bytes(candidate, bounds)


def test_damage_under_a_valid_checksum_never_yields_an_entry_outside_its_tensor():
    random, bounds, refused = np.random.default_rng(0), np.array([0, 70, 300, 5000]), 0
    for _ in range(3000):
        wire = random_message(random, bounds, random.choice([0.01, 0.1, 0.6])).to_bytes(bounds)
        wire[random.integers(4, len(wire), random.integers(1, 4))] = random.choice([0, 1, 2, 4, 5, 30, 31, 128, 255])
        wire[:4].view(np.uint32)[0] = zlib.crc32(wire[4:].data)
        try:
            message = Message.from_bytes(wire, bounds)
        except CorruptMessageError:
            refused += 1
            continue
        segments = np.searchsorted(bounds, message.entries >> 1, "right") - 1
        np.testing.assert_array_equal(segments, np.repeat(range(3), message.counts))
    assert refused > 1000


def test_a_message_for_a_larger_model_is_refused():
    wire = random_message(np.random.default_rng(0), np.array([0, 5000]), 0.1).to_bytes(np.array([0, 5000]))
    with pytest.raises(CorruptMessageError):
        Message.from_bytes(wire, np.array([0, 4000]))
