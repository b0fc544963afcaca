from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import Ensemble
from jmcmc.core.target import stage_target
from jmcmc.kernels.base import CHAIN_AXIS
from tests.invariance import assert_invariant
from tests.kernels.moments import START, SUPPORT, assert_follows_awkward, assert_standard, awkward
from tests.kernels.test_continuous import skewed

KEY = jax.random.key(0)
NUM_WALKERS = 5


class Walkers(NamedTuple):
    """A whole ensemble as one chain, on the product of ``targets(walker's index)``."""

    kernel: Ensemble
    targets: object

    def init(self, key, logdensity, position):
        return self._map(self.kernel.init, key, position)

    def step(self, key, logdensity, state):
        return self._map(self.kernel.step, key, state)

    def _map(self, method, key, tree):
        return jax.vmap(
            lambda key, index, one: method(key, self.targets(index), one), axis_name=CHAIN_AXIS
        )(jax.random.split(key, NUM_WALKERS), np.arange(NUM_WALKERS), tree)


@pytest.mark.parametrize(("stretch_probability", "shift"), [(1, 0), (0, 0), (0.5, 0.3)])
def test_invariance(stretch_probability, shift):
    """With a shift each walker has its own target, as it does within Gibbs sampling."""
    one = skewed(2)
    shared = stage_target(one.logdensity, jnp.zeros(2))
    shifts = shift * np.arange(NUM_WALKERS)[:, None]

    def targets(index):
        return (lambda x: one.logdensity(x - shift * index)) if shift else shared

    assert_invariant(
        Walkers(Ensemble(stretch_probability=stretch_probability), targets),
        lambda walkers: jax.vmap(one.logdensity)(walkers - shifts).sum(),
        lambda rng, n: one.draw(rng, n * NUM_WALKERS).reshape(n, NUM_WALKERS, 2) + shifts,
        statistics=lambda walkers: jnp.sum((walkers[0] - walkers[-1]) ** 2),
        num_chains=20_000,
    )


def test_defaults_suffice():
    samples = jmcmc.sample(KEY, awkward, START, kernel=Ensemble(), support=SUPPORT)
    assert samples.draws["rate"].shape == (32, 1000)
    assert_follows_awkward(samples.draws)


def test_walkers_leave_a_line_without_warm_up():
    starts = np.linspace(-1, 1, 8)[:, None] * np.ones(4)
    options = {"kernel": Ensemble(), "chain_axis": 0, "num_warmup": 0, "thin": 20}
    samples = jmcmc.sample(KEY, lambda x: -x @ x / 2, starts, **options)
    assert_standard(np.diff(samples.draws[:, 200:]) / 2**0.5)


def test_each_walker_is_evaluated_once():
    evaluated = []

    def logdensity(x):
        jax.debug.callback(evaluated.append, x)
        return -(x**2) / 2

    with pytest.warns(jmcmc.SamplingWarning):
        jmcmc.sample(
            KEY, logdensity, 0.0, kernel=Ensemble(), num_chains=4, num_warmup=0, num_draws=3
        )
    jax.effects_barrier()
    assert len(evaluated) == 4 * (1 + 3)


def test_refusals():
    with pytest.raises(ValueError, match=r"at least 20 chains .* num_chains=40"):
        jmcmc.sample(KEY, lambda x: -x @ x, np.zeros(10), kernel=Ensemble(), num_chains=4)
    with pytest.raises(ValueError, match="axis_name"):
        Ensemble().step(KEY, jnp.negative, Ensemble().init(KEY, jnp.negative, 0.0))
    with pytest.raises(ValueError, match="max_stretch"):
        Ensemble(max_stretch=1)
    with pytest.raises(ValueError, match="stretch_probability"):
        Ensemble(stretch_probability=2)
