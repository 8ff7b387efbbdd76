import numpy as np
import pytest

from sharedtraining import AdaptiveThreshold, FixedThreshold, ResidualClipping, TargetSparsityThreshold
from sharedtraining.encoding.encoder import Encoder


def encoder_for(residual, algorithm, bounds=None):
    bounds = np.array(bounds or [0, len(residual)])
    return Encoder(residual, np.zeros_like(residual), bounds, algorithm)


def dense(message, like):
    values = np.zeros_like(like)
    message.add_to(values, 1.0)
    return values


@pytest.mark.parametrize("seed", range(24))
def test_sent_plus_residual_equals_the_update(seed):
    random = np.random.default_rng(seed)
    bounds = np.cumsum([0, *random.integers(1, 5000, random.integers(1, 6))])
    dtype = [np.float32, np.float64][seed % 2]
    algorithm = [FixedThreshold(0.02), AdaptiveThreshold(), TargetSparsityThreshold()][seed % 3]
    shared = random.standard_normal(bounds[-1]).astype(dtype)
    local, sent, total = shared.copy(), np.zeros(len(shared)), np.zeros(len(shared))
    encoder = Encoder(local, shared, bounds, algorithm)
    for step in range(10):
        update = random.standard_normal(len(local)) * 0.01 * (random.random(len(local)) < 0.7)
        local += update.astype(dtype)
        total += update
        residual = local - shared
        message = encoder.encode(step)
        values = dense(message, local)
        chosen = abs(residual) >= np.repeat(encoder.thresholds, np.diff(bounds))
        np.testing.assert_array_equal(np.sign(values), np.sign(residual) * chosen)
        np.testing.assert_allclose(abs(values).sum(), abs(residual[chosen]).sum(), rtol=1e-4)
        message.add_to(local, -1.0)
        sent += values
    np.testing.assert_allclose(sent + (local - shared), total, atol=1e-5)


def test_a_skipped_segment_sends_nothing():
    residual, bounds = np.ones(300, np.float32), np.array([0, 100, 200, 300])
    encoder = Encoder(residual, 0 * residual, bounds, FixedThreshold(0.5), np.array([False, True, False]))
    assert encoder.encode(0).counts.tolist() == [100, 0, 100]


def test_known_values():
    residual = np.array([1, 2, 0, 0, -1, -2, 1e-4], np.float32)
    message = encoder_for(residual, FixedThreshold(1e-3)).encode(0)
    assert dense(message, residual).tolist() == [1.5, 1.5, 0, 0, -1.5, -1.5, 0]


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e6])
def test_the_target_density_is_met_at_once_in_each_tensor(scale):
    residual = np.random.default_rng(0).standard_normal(2_000_000).astype(np.float32) * np.float32(scale)
    residual[1_000_000:] /= 100
    message = encoder_for(residual, TargetSparsityThreshold(0.02), [0, 1_000_000, 2_000_000]).encode(0)
    np.testing.assert_allclose(message.counts, 20_000, rtol=0.3)


def test_the_adaptive_threshold_rests_inside_its_band_and_follows_outside():
    residual = np.random.default_rng(0).standard_normal(1_000_000).astype(np.float32)
    encoder = encoder_for(residual, AdaptiveThreshold(0.01, 0.04))
    encoder.encode(0)
    first = encoder.thresholds.copy()
    residual *= 0.92
    encoder.encode(0)
    assert encoder.thresholds == first
    residual *= 0.01
    assert 0.007 < len(encoder.encode(0).entries) / len(residual) < 0.013


def test_entries_that_did_not_move_are_never_sent():
    residual = np.zeros(10_000, np.float32)
    encoder = encoder_for(residual, TargetSparsityThreshold())
    assert len(encoder.encode(0).entries) == 0
    residual[[5, 9_999]] = -1, 1
    assert encoder.encode(1).entries.tolist() == [11, 19_998]


def test_ties_do_not_flood_a_message():
    assert len(encoder_for(np.ones(1_000_000, np.float32), TargetSparsityThreshold(0.01)).encode(0).entries) < 41_000


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 500, 999])
def test_a_non_finite_update_is_refused(value, place):
    residual = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
    residual[place] = value
    with pytest.raises(FloatingPointError):
        encoder_for(residual, TargetSparsityThreshold()).encode(0)


def test_clipping_limits_the_residual():
    residual = np.array([10, -10, 0.2], np.float32)
    encoder = encoder_for(residual, FixedThreshold(0.5))
    encoder.encode(0)
    encoder.clip(ResidualClipping(2, 5))
    assert residual.tolist() == pytest.approx([1, -1, 0.2])


@pytest.mark.parametrize(
    ("policy", "arguments"),
    [
        (FixedThreshold, [0]),
        (FixedThreshold, [float("nan")]),
        (AdaptiveThreshold, [0.2, 0.1]),
        (TargetSparsityThreshold, [2]),
        (ResidualClipping, [0.5]),
        (ResidualClipping, [5, 0]),
    ],
)
def test_bad_policies_are_refused(policy, arguments):
    with pytest.raises(ValueError, match="must be"):
        policy(*arguments)
