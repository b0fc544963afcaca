import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jmcmc import NotDifferentiableError
from jmcmc.kernels.proposals import Independent
from jmcmc.variates import rejection
from tests.variates.fit import Z, assert_follows

pytestmark = pytest.mark.usefixtures("quick_compilation")
KEY = jax.random.key(0)
EXPONENTIAL = Independent(jax.random.exponential, lambda x: -x)
LOG_BOUND = np.log(1.315489)
COUNT = 20_000


def half_normal(x):
    return np.log(2 / np.pi) / 2 - x**2 / 2


def test_half_normal_from_an_exponential(dtype):
    result = rejection(KEY, half_normal, EXPONENTIAL, LOG_BOUND, COUNT)
    assert result.ok and result.draws.dtype == dtype
    assert_follows(result, stats.halfnorm.cdf)
    assert abs(result.acceptance_rate - 0.760173) < Z * np.sqrt(0.76 * 0.24 / COUNT)
    assert len(np.unique(result)) > 0.99 * COUNT


@pytest.mark.parametrize(
    ("log_bound", "message"),
    [(LOG_BOUND - 1e-3, "too small.*reached 0.274"), (40.0, "acceptance rate"), (np.nan, "finite")],
)
def test_bad_bounds_are_detected(log_bound, message):
    with pytest.raises(ValueError, match=message):
        rejection(KEY, half_normal, EXPONENTIAL, log_bound, COUNT, min_acceptance=1e-3)


def test_members_of_a_batch_are_independent_of_each_other():
    def draw(log_bound):
        return rejection(KEY, half_normal, EXPONENTIAL, log_bound, (5, 10))

    batch = jax.jit(jax.vmap(draw))(np.float32([LOG_BOUND, -1, 4]))
    np.testing.assert_array_equal(batch.ok, [True, False, True])
    assert np.isnan(batch.draws[1]).all()
    alone = draw(LOG_BOUND)
    np.testing.assert_allclose(batch.draws[0], alone.draws, rtol=1e-6)
    assert batch.acceptance_rate[0] == alone.acceptance_rate


def test_nan_densities_are_rejected_and_counted():
    square = Independent(lambda key: {"x": jax.random.uniform(key, (2,), minval=-1)}, lambda _: 0)
    result = rejection(KEY, lambda point: jnp.log(point["x"][0]), square, 0, 2000)
    assert result.num_nan > 2000
    assert_follows(result.draws["x"][:, 0], stats.beta(2, 1).cdf)


def test_a_density_too_large_for_its_dtype():
    with pytest.raises(ValueError, match="float64"):
        rejection(KEY, lambda x: half_normal(x) - 1e8, EXPONENTIAL, 1 - 1e8, 10)


def test_the_derivative_is_refused():
    def mean(scale):
        return rejection(KEY, lambda x: -scale * x**2, EXPONENTIAL, 1.0, 10).draws.mean()

    with pytest.raises(NotDifferentiableError, match="accept step"):
        jax.grad(mean)(0.5)


def test_a_bare_function_is_not_a_proposal():
    with pytest.raises(TypeError, match="Independent"):
        rejection(KEY, half_normal, jax.random.exponential, LOG_BOUND)
