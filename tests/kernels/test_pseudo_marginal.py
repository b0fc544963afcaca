import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import NoisyDensity, PseudoMarginal, proposals
from tests.invariance import assert_invariant, check_invariance
from tests.kernels.moments import START, SUPPORT, assert_follows_awkward, awkward

KEY = jax.random.key(0)


def log_noise(key, size):
    """Its exponential has mean one."""
    return size * jax.random.normal(key) - size**2 / 2


def two_valued(key, x):
    """A standard normal's density, times 0.1 or 1.9 where x is positive."""
    factor = jnp.where(jax.random.bernoulli(key), 1.9, 0.1)
    return -(x**2) / 2 + jnp.where(x > 0, jnp.log(factor), 0)


class Started:
    """Starts with the estimate drawn in proportion to its value, as it is in equilibrium."""

    def __init__(self, kernel, forgets):
        self.kernel, self.forgets, self.target = kernel, forgets, NoisyDensity(two_valued)

    def init(self, key, logdensity, position):
        keys = jax.random.split(key, 33)
        states = jax.vmap(lambda key: self.kernel.init(key, self.target, position))(keys[1:])
        is_high = jax.random.bernoulli(keys[0], 0.95)
        chosen = jnp.argmax(jnp.where(is_high, 1, -1) * states.logdensity)
        return jax.tree.map(lambda leaf: leaf[chosen], states)

    def step(self, key, logdensity, state):
        if self.forgets:
            key, new_key = jax.random.split(key)
            return self.kernel.step(
                key, self.target, self.kernel.init(new_key, self.target, state.position)
            )
        state = self.kernel.refresh(self.target, state, state.position)
        return self.kernel.step(key, self.target, state)


PROBLEM = (lambda x: -(x**2) / 2, lambda rng, n: rng.normal(size=n))
WIDE = proposals.Independent(lambda key: 2 * jax.random.normal(key), lambda x: -(x**2) / 8)


@pytest.mark.parametrize("inner", [jmcmc.RandomWalk(2.0), jmcmc.Metropolis(WIDE)])
def test_invariance(inner):
    assert_invariant(Started(PseudoMarginal(inner), forgets=False), *PROBLEM, num_chains=20_000)


def test_forgetting_the_estimate_would_be_caught():
    run = check_invariance(Started(PseudoMarginal(), forgets=True), *PROBLEM, num_chains=20_000)
    assert run.p_value < 1e-4


def test_defaults_suffice_and_resume_keeps_the_estimate():
    def estimate(key, position, size):
        return awkward(position) + log_noise(key, size * jnp.tanh(position["rate"] / 3))

    options = {"kernel": PseudoMarginal(), "support": SUPPORT, "args": (1.5,)}
    samples = jmcmc.sample(KEY, NoisyDensity(estimate), START, **options)
    assert_follows_awkward(samples.draws)
    more = jmcmc.resume(NoisyDensity(estimate), samples, args=(1.5,))
    whole = jmcmc.sample(KEY, NoisyDensity(estimate), START, num_draws=2000, **options)
    np.testing.assert_array_equal(more.draws["rate"], whole.draws["rate"][:, 1000:])


@pytest.mark.parametrize("kernel", [None, jmcmc.RandomWalk(), jmcmc.SGLD(0.1)])
def test_other_kernels_refuse_a_noisy_density(kernel):
    with pytest.raises(TypeError, match="PseudoMarginal"):
        jmcmc.sample(KEY, NoisyDensity(two_valued), 0.0, kernel=kernel)


def test_kernels_that_noise_would_bias_are_refused():
    with pytest.raises(TypeError, match="RandomWalk"):
        PseudoMarginal(jmcmc.MALA())
    with pytest.raises(ValueError, match="num_moves"):
        PseudoMarginal(jmcmc.Metropolis(WIDE, num_moves=2))
