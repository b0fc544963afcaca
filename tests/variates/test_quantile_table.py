import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.variates import batches, floats, quantile_table


def blend(shares, x):
    """A logistic, a distant uniform, a geometric on whole numbers, and a very fine lattice."""
    parts = [
        jax.nn.sigmoid(x),
        jnp.clip(x - 100, 0, 1),
        -jnp.expm1(-0.3 * jnp.maximum(jnp.floor(x) + 1, 0)),
        jnp.clip(jnp.floor(x) / 3e6, 0, 1),
    ]
    return sum(share * part for share, part in zip(shares, parts, strict=True))


@jax.jit
def invert(shares, levels):
    def search(levels):
        ends = np.array([-1e30, 1e30], levels.dtype)
        return floats.first_reaching(lambda x: blend(shares, x), levels, *ends)

    draws = quantile_table.quantiles(search, lambda index: levels[index], len(levels))
    margin = 4 * np.finfo(levels.dtype).eps * abs(draws) + 1e-30
    return draws, blend(shares, draws - margin), blend(shares, draws + margin)


def test_levels_are_met_to_the_stated_error(dtype):
    rng = np.random.default_rng(0)
    tail = 2.0 ** -rng.uniform(1, 22, 5000)
    levels = np.concatenate([rng.random(30_000), tail, 1 - tail, [0.5, 2.0**-15]]).astype(dtype)
    allowed = 2 * {np.float32: 2e-6, np.float64: 1e-10}[dtype]
    for shares in np.array([*np.eye(4), [0.375, 0.625, 0, 0], [0.5, 0, 0.5, 0]], dtype):
        draws, below, above = jax.device_get(invert(shares, levels))
        assert np.all((below - allowed <= levels) & (levels <= above + allowed))
        if shares[2] == 1 or shares[3] == 1:
            np.testing.assert_array_equal(draws, np.round(draws))
        if shares[1] > 0:
            assert not np.any((draws > 40) & (draws < 100))


def test_extreme_random_bits_give_levels_inside_the_interval(dtype):
    extremes = jnp.array([0, 2**32 - 1], np.uint32)
    levels = batches.below_one(batches.noise.uniform((extremes, extremes), dtype))
    assert 0 < levels[0] < 1e-19 and levels[1] < 1
