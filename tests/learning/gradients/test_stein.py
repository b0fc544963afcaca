import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jmcmc
from jmcmc.learning.gradients.integrand import stage_integrand
from jmcmc.learning.gradients.reweighting import batch_edges
from jmcmc.learning.gradients.stein import fit_controls

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=4000)


def test_controls_cut_the_variance_of_a_gradient():
    def run(key, starts, control_variates):
        def mean(theta):
            return jmcmc.expectation(
                key,
                lambda x: x,
                lambda x: jnp.sum(theta * x - jnp.exp(x)),
                starts,
                kernel=jmcmc.HMC(0.3, 4, jitter=0.4),
                num_warmup=0,
                chain_axis=0,
                control_variates=control_variates,
            )

        slope = jmcmc.differentiate(mean)(2.0)
        return slope.value - special.polygamma(1, 2), slope.stderr, slope.ok

    starts = np.float32(np.log(RNG.gamma(2, size=(16, 4, 10))))
    runs = jax.jit(jax.vmap(run, (0, 0, None)), static_argnums=2)
    plain, _, _ = runs(jax.random.split(KEY, 16), starts, False)
    errors, stderrs, ok = runs(jax.random.split(KEY, 16), starts, True)
    assert ok.all()
    assert np.mean(plain**2) > 10 * np.mean(errors**2)
    assert 0.7 < np.std(errors / stderrs) < 1.4


@pytest.mark.parametrize(
    ("logdensity", "draws"),
    [
        (lambda x: -(x**2) / 2 - 0.03 * abs(x), NORMAL),
        (lambda x: jnp.where(x < 3, -(x**2) / 2, -jnp.inf), NORMAL[NORMAL < 3]),
        (lambda x: -(x**2) / 2 + 0.1 * (x > 0), NORMAL),
        (lambda x: -(x**2) / 2, NORMAL + 0.3),
    ],
    ids=["slight kink", "distant wall", "small jump", "unmixed"],
)
def test_invalid_controls_are_dropped(logdensity, draws):
    draws = np.float32(draws)
    integrand = stage_integrand(lambda x: x, logdensity, draws[0], (), None)
    edges = batch_edges(1, len(draws))
    controls = jax.jit(lambda draws: fit_controls(integrand, draws, edges))(draws)
    assert not controls.are_valid and not controls.coefficients.any()


def test_a_kink_warns_and_keeps_the_plain_gradient():
    def mean(theta):
        options = {"kernel": jmcmc.RandomWalk(3.0), "num_warmup": 0, "thin": 16}
        logdensity = lambda x: -abs(x - theta)  # noqa: E731
        return jmcmc.expectation(
            KEY, lambda x: x, logdensity, 0.0, control_variates=True, **options
        )

    with pytest.warns(jmcmc.SamplingWarning, match="Stein"):
        slope = jmcmc.differentiate(mean)(0.0)
    assert not slope.ok and abs(slope.value - 1) < 4 * slope.stderr < 0.2
