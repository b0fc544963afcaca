import jax
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from jmcmc.core import noise

SEED = np.uint32([0x243F6A88, 0x85A308D3])
LARGEST = 2**32 - 1


@pytest.mark.parametrize("seed", [SEED, np.uint32([0, 0]), np.uint32([LARGEST, LARGEST])])
def test_threefry_is_bit_identical_to_that_of_jax(seed):
    counters = np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype=np.uint32)
    counters[:, :2] = [0, LARGEST]
    expected = threefry_2x32(seed, counters.ravel()).reshape(2, -1)
    np.testing.assert_array_equal(jax.jit(noise.threefry)(seed, *counters), expected)


def test_keys_are_those_of_fold_in():
    found = jax.jit(noise.keys)(SEED, 0, np.arange(3))
    expected = [jax.random.fold_in(jax.random.wrap_key_data(SEED), index) for index in range(3)]
    assert all(key == found[index] for index, key in enumerate(expected))


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_any_kind_of_key_gives_a_seed(kind):
    first, second = (noise.seed_of(jax.random.key(seed, impl=kind)) for seed in (0, 1))
    assert (first.shape, first.dtype) == ((2,), np.uint32)
    assert (first != second).any()


def test_extreme_words(dtype):
    words = (np.uint32([0, 0, LARGEST]), np.uint32([0, 2**31, LARGEST]))
    uniforms = noise.uniform(words, dtype)
    assert uniforms.dtype == dtype
    np.testing.assert_allclose(uniforms, [2.0**-65, 2.0**-33, 1], rtol=1e-6)
    assert uniforms[-1] <= 1
    normals, mirrored = (noise.normal(pair, dtype) for pair in (words, (words[0], ~words[1])))
    assert normals.dtype == dtype
    np.testing.assert_array_equal(normals, -mirrored)
    assert normals[1] == pytest.approx(-np.sqrt(2 * np.log(2.0**33)), rel=1e-6)
    assert np.isfinite(normals).all()


def test_draws_are_independent_and_have_their_distributions(dtype):
    shape, count = noise.NoiseShape(3, 2, dtype), 20_000
    numbers = jax.jit(jax.vmap(lambda time: shape.draw(SEED, time, 2)))(np.arange(count))
    assert (numbers.shape, numbers.dtype) == ((count, 2, 5), dtype)
    normal, uniform = shape.unpack(np.moveaxis(np.asarray(numbers), -1, 0))
    assert stats.kstest(normal.ravel(), stats.norm.cdf).pvalue > 1e-5
    assert stats.kstest(uniform.ravel(), stats.uniform.cdf).pvalue > 1e-5
    rows = np.asarray(numbers).reshape(count, -1)
    correlations = np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T)
    assert abs(correlations - np.eye(20)).max() < 5 / count**0.5
