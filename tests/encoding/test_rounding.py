import numpy as np
import pytest

from sharedtraining.encoding.rounding import Rounded


@pytest.mark.parametrize("size", [0, 1, 63, 64, 1000])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e30])
def test_each_entry_keeps_its_own_size_beside_far_larger_ones(size, scale):
    random = np.random.default_rng(size)
    values = np.float32(scale * random.choice([-1, 1], size) * 10 ** random.uniform(-4, 0, size))
    ratios = Rounded.of(values, 0).values() / values
    assert ((ratios > 2 / 3 - 1e-6) & (ratios < 1.5 + 1e-6)).all()


def test_rounding_is_right_on_average_even_below_its_range():
    values = np.float32([1.0, -0.3, 0.77, 0.0, 6e-5, -4e-5])
    mean = np.mean([Rounded.of(values, seed).values() for seed in range(4000)], 0)
    np.testing.assert_allclose(mean, values, rtol=0.06)
    np.testing.assert_allclose(mean[:3], values[:3], rtol=0.01)


def test_six_bits_an_entry_and_a_byte_for_a_block_of_zeros():
    values = np.random.default_rng(0).standard_normal((100, 64), np.float32)
    values[10:] = 0
    rounded, total = Rounded.of(values, 0), np.ones(6400, np.float32)
    assert rounded.exponents.nbytes + rounded.codes.nbytes == 100 + 10 * 48
    rounded.write_to(total, 2.0, adds=True)
    np.testing.assert_array_equal(total, 1 + 2 * rounded.values())
    with pytest.raises(ValueError, match="does not fit"):
        rounded.write_to(total[64:])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_is_refused(value):
    with pytest.raises(FloatingPointError):
        Rounded.of(np.float32([1, value]), 0)


def test_errors_that_are_fed_back_do_not_pile_up_and_leave_blocks_of_zeros_unsent():
    random, errors, missing = np.random.default_rng(0), np.zeros(128, np.float32), np.zeros(128)
    for step in range(200):
        values = random.standard_normal(128, np.float32) * np.repeat(np.float32([1, step % 2]), 64)
        rounded = Rounded.of(values, step, errors)
        missing += values - rounded.values()
        assert len(rounded.codes) == 1 + step % 2
    np.testing.assert_allclose(missing, errors, atol=1e-4)
    assert abs(missing).max() < 1.5
