import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jmcmc.core import noise
from jmcmc.variates import alias


def implied_probabilities(threshold, aliases):
    kept = np.asarray(threshold, np.float64)
    return (kept + np.bincount(aliases, 1 - kept, len(kept))) / len(kept)


def awkward_rows(size):
    rng = np.random.default_rng(size)
    rows = [
        rng.random(size),
        np.full(size, 0.1),
        np.exp(8 * rng.normal(size=size)),
        np.where(rng.random(size) < 0.7, 0, rng.random(size)) + (np.arange(size) == size // 2),
        rng.integers(1, 4, size),
        np.arange(size) == size - 1,
        3e38 * (0.5 + rng.random(size) / 2),
        1e-35 * (1 + rng.random(size)),
    ]
    return np.array(rows)


@pytest.mark.parametrize("size", [1, 7, 64, 20_000])
def test_tables_hold_the_weights(size, dtype):
    weights = awkward_rows(size).astype(dtype)
    table = jax.device_get(alias.build(weights))
    assert table.threshold.dtype == dtype
    rounding = max(np.finfo(dtype).eps, 2.0**-32)
    for row, threshold, aliases in zip(weights.astype(np.float64), *table, strict=True):
        expected, implied = row / row.sum(), implied_probabilities(threshold, aliases)
        assert np.abs(implied - expected).sum() < 16 * rounding
        is_light = expected < 0.99 / size
        np.testing.assert_allclose(implied[is_light], expected[is_light], rtol=16 * rounding)


def test_locate_is_the_exact_product():
    words = np.random.default_rng(0).integers(0, 2**32, (2, 500), dtype=np.uint32)
    words[:, 0], words[:, 1] = 0, 2**32 - 1
    for count in (1, 3, 10_007, 2**31 - 1):
        column, height = alias.locate(tuple(jnp.asarray(words)), count, np.float32)
        products = [(int(high) * 2**32 + int(low)) * count for high, low in words.T]
        np.testing.assert_array_equal(column, [product >> 64 for product in products])
        np.testing.assert_allclose(height, [(p % 2**64 + 0.5) / 2**64 for p in products], 3e-7)


def test_a_rare_event_keeps_its_rate_in_float32():
    table = alias.build(np.array([1e-10, 0, 1], np.float32))
    # Draws are monotone in the 64 bits within a column, so two words bracket the rate.
    low = np.array([0.9999e-10 * 2**64, 1.0001e-10 * 2**64]).astype(np.uint32)
    np.testing.assert_array_equal(alias.draw(table, (jnp.zeros(2, np.uint32), low)), [0, 2])


def test_extreme_words_never_give_a_zero_weight():
    table = alias.build(np.array([0.0, 1.0, 0.0, 0.0], np.float32))
    high = jnp.array([0, 2**31, 2**32 - 1], np.uint32)
    low = jnp.array([0, 0, 2**32 - 1], np.uint32)
    np.testing.assert_array_equal(alias.draw(table, (high, low)), 1)


def test_draws_follow_their_rows():
    weights = np.array([[1.0, 2, 3, 4], [5, 1, 1, 3]], np.float32)
    rows = np.arange(2)[:, None]
    words = noise.threefry(noise.seed_of(jax.random.key(0)), rows, np.arange(50_000))
    for row, draws in zip(weights, alias.draw(alias.build(weights), words, (rows,)), strict=True):
        assert stats.chisquare(np.bincount(draws), 5_000.0 * row).pvalue > 1e-5
