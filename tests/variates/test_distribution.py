import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jmcmc import NotDifferentiableError
from jmcmc.variates import ecdf, interval_probability

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_thesis_distribution_with_an_atom(dtype):
    def cdf(x):
        return jnp.where(x < 0, 0, jnp.minimum(x + 0.5, 1))

    assert interval_probability(cdf, 0, 0, closed="both") == 0.5
    np.testing.assert_array_equal(interval_probability(cdf, [-np.inf, 0], 0.25), [0.75, 0.25])


def test_empirical_distribution_of_white_balls():
    cdf = ecdf(np.repeat([3, 1, 0, 2], [1, 15, 5, 9]))
    np.testing.assert_allclose(cdf([-0.5, 0, 1, 2.5, 3]), np.array([0, 5, 20, 29, 30]) / 30, 1e-6)
    for closed, count in {"right": 10, "both": 25, "left": 24, "neither": 9}.items():
        assert interval_probability(cdf, 1, 3, closed=closed) == pytest.approx(count / 30)


def test_probabilities_are_differentiable_beside_an_infinite_end():
    def probability(rate, lower):
        return interval_probability(lambda x: 1 - jnp.exp(-rate * x), lower, np.inf)

    slopes = jax.jit(jax.grad(probability, (0, 1)))(2.0, 0.5)
    np.testing.assert_allclose(slopes, np.array([-0.5, -2]) / np.e, 1e-5)


def test_bad_input():
    with pytest.raises(ValueError, match="NaN"):
        ecdf([1, np.nan])
    with pytest.raises(ValueError, match="lower <= upper"):
        interval_probability(jax.nn.sigmoid, 1, 0)
    with pytest.raises(NotDifferentiableError):
        jax.grad(lambda draws: ecdf(draws)(0.0))(np.float32([1, 2]))


@pytest.mark.parametrize(
    ("cdf", "truth"),
    [
        (lambda x: jax.scipy.stats.poisson.cdf(x, 2.0), stats.poisson(2)),
        (lambda x: 1 - 0.5 ** jnp.floor(x + 1), stats.geom(0.5, -1)),
    ],
)
def test_atoms_of_functions_whose_steps_round_early(cdf, truth):
    counts = np.arange(9)
    atoms = interval_probability(cdf, counts, counts, closed="both")
    np.testing.assert_allclose(atoms, truth.pmf(counts), atol=1e-6)
