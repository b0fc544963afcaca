import jax
import numpy as np
import pytest
from scipy import stats

from jmcmc import NotDifferentiableError
from jmcmc.variates import mixture
from tests.variates.fit import assert_follows, assert_frequencies, assert_mean

KEY = jax.random.key(0)


def draw(weights, centre):
    components = [lambda key: centre + jax.random.uniform(key), jax.random.exponential]
    return mixture(KEY, weights, components, 2000)


@pytest.mark.usefixtures("quick_compilation")
def test_draws_and_their_derivative_in_a_component(dtype):
    draws, slopes = jax.jvp(lambda centre: draw([3, 7], centre), (dtype(-2),), (dtype(1),))
    assert draws.dtype == dtype
    assert_follows(draws, lambda x: 0.3 * stats.uniform.cdf(x, -2) + 0.7 * stats.expon.cdf(x))
    assert_mean(slopes, 0.3)


@pytest.mark.usefixtures("quick_compilation")
def test_one_function_for_a_family_of_pytrees():
    def component(key, index):
        return {"label": index, "point": index + jax.random.uniform(key, (2,))}

    draws = jax.device_get(mixture(KEY, [1, 2, 3], component, (40, 50)))
    assert draws["point"].shape == (40, 50, 2)
    assert_frequencies(draws["label"], [1, 2, 3])
    assert_follows(draws["point"] - draws["label"][..., None], stats.uniform.cdf)


@pytest.mark.usefixtures("quick_compilation")
def test_lost_terms_are_refused():
    with pytest.raises(NotDifferentiableError, match="weights"):
        jax.grad(lambda weights: draw(weights, 0.0).mean())(np.float32([3, 7]))
    with pytest.raises(NotDifferentiableError, match="jump"):
        jax.grad(lambda p: mixture(KEY, [1], [lambda key: 1.0 * jax.random.bernoulli(key, p)]))(0.3)


def test_rounding_in_a_steep_tail_is_no_jump():
    def mean(cut):
        return mixture(
            KEY, [1], [lambda key: jax.random.truncated_normal(key, cut, 9)], 2000
        ).mean()

    hazard = stats.truncnorm.mean(2, np.inf)
    assert jax.grad(mean)(2.0) == pytest.approx(hazard * (hazard - 2), abs=0.01)


@pytest.mark.usefixtures("quick_compilation")
def test_bad_input():
    assert np.isnan(jax.jit(draw)(np.float32([-1, 2]), 0.0)).all()
    with pytest.raises(ValueError, match="3 weights but 2"):
        draw([1, 1, 1], 0.0)
    with pytest.raises(ValueError, match=r"components\[1\] draws shape"):
        mixture(KEY, [1, 1], [lambda key: 0.0, lambda key: np.zeros(2)])
