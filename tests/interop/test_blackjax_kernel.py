import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import diagnostics, from_blackjax

KEY = jax.random.key(0)
START = {"rate": 1.0, "shares": np.float32([0.2, 0.3, 0.5])}
SUPPORT = {"rate": jmcmc.support.positive, "shares": jmcmc.support.simplex}


def gamma_and_dirichlet(position, shape):
    rate = position["rate"]
    return (shape - 1) * jnp.log(rate) - rate + jnp.log(position["shares"]) @ np.float32([1, 2, 4])


def assert_mean(draws, exact):
    draws = np.asarray(draws, float)
    assert np.all(abs(draws.mean((0, 1)) - exact) <= 5 * diagnostics.mcse(draws))


def test_nuts_follows_supports_and_new_data():
    kernel = from_blackjax(blackjax.nuts, step_size=0.3, inverse_mass_matrix=np.ones(3))
    samples = jmcmc.sample(
        KEY, gamma_and_dirichlet, START, kernel=kernel, support=SUPPORT, args=(3.0,)
    )
    assert_mean(samples.draws["rate"], 3)
    assert_mean(samples.draws["shares"], [0.2, 0.3, 0.5])
    assert samples.info.num_evaluations.max() > 3
    assert_mean(jmcmc.resume(gamma_and_dirichlet, samples, args=(6.0,)).draws["rate"], 6)


def test_a_kernel_with_momentum_keeps_it_inside_gibbs():
    persistent = from_blackjax(
        blackjax.ghmc, step_size=0.5, momentum_inverse_scale=np.ones(1), alpha=0.3, delta=0.15
    )
    kernel = jmcmc.Gibbs([("x", persistent), ("y", from_blackjax(blackjax.mala, step_size=0.5))])

    def logdensity(p):
        return -(p["x"] ** 2 + p["y"] ** 2 - p["x"] * p["y"]) * 2 / 3

    draws = jmcmc.sample(KEY, logdensity, {"x": 0.0, "y": 0.0}, kernel=kernel, num_draws=5000).draws
    x, y = np.asarray(draws["x"]), np.asarray(draws["y"])
    assert_mean(np.stack([x, x**2, x * y, y**2], -1), [0, 1, 0.5, 1])


@pytest.mark.parametrize(
    "kernel",
    [
        from_blackjax(blackjax.elliptical_slice, mean=jnp.zeros(2), cov=jnp.ones(2)),
        from_blackjax(blackjax.sgld),
    ],
    ids=["its own prior", "stochastic gradients"],
)
def test_algorithms_that_would_follow_another_target_are_refused(kernel):
    with pytest.raises(TypeError, match="not one Markov chain"):
        jmcmc.sample(KEY, lambda x: -x @ x, np.zeros(2), kernel=kernel)


def test_an_algorithm_with_its_own_density_is_refused():
    with pytest.raises(TypeError, match="already bound"):
        from_blackjax(blackjax.mala(jnp.sum, 0.1))
