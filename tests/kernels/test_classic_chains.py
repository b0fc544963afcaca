"""Textbook chains with known answers, run through ``sample`` as a user would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import Conditional, Gibbs, Metropolis, Sitewise, support
from jmcmc.kernels.proposals import Flip, Step
from tests.invariance import assert_invariant
from tests.kernels import finite

KEY = jax.random.key(0)


def test_short_strings_with_no_adjacent_ones():
    samples = jmcmc.sample(
        KEY, finite.no_adjacent_ones, [0, 0, 0, 0], kernel=Metropolis(Flip()), thin=10
    )
    assert len(np.unique(np.reshape(samples.draws, (-1, 4)), axis=0)) == 8
    finite.assert_mean(np.sum(samples.draws, 2), 1.25)


@pytest.mark.parametrize(
    "kernel",
    [
        Metropolis(Flip(), num_moves=200),
        Sitewise(Flip(), finite.no_adjacent_ones_terms, np.arange(100) % 2),
    ],
    ids=["Metropolis", "Sitewise"],
)
def test_long_strings_with_no_adjacent_ones(kernel):
    start = np.zeros(100, bool)
    samples = jmcmc.sample(
        KEY, finite.no_adjacent_ones, start, kernel=kernel, thin=5, record=jnp.sum
    )
    finite.assert_mean(samples.draws, 27.792107)


def test_power_law():
    # It has no mean, so no run is long enough to reach its tail: chains start at exact draws.
    run = assert_invariant(
        Metropolis(Step()),
        lambda i: -1.5 * jnp.log(i),
        lambda rng, n: np.minimum(rng.zipf(1.5, n), 2**30),
        support=support.interval(1, np.inf),
        num_steps=100,
    )
    exact = np.array([0.382793, 0.135338, 0.073669])
    shares = (run.after[:, None] == [1, 2, 3]).mean(0)
    assert (abs(shares - exact) < 4.5 * np.sqrt(exact / len(run.after))).all()


def test_gibbs_on_a_bivariate_normal():
    rho = 0.8

    def given(other):
        return Conditional(lambda key, at: rho * at[other] + 0.6 * jax.random.normal(key))

    samples = jmcmc.sample(
        KEY,
        lambda at: -(at["x"] ** 2 - 2 * rho * at["x"] * at["y"] + at["y"] ** 2) / (2 * 0.36),
        {"x": 0.0, "y": 0.0},
        kernel=Gibbs([("x", given("y")), ("y", given("x"))]),
        num_draws=20_000,
    )
    x = np.asarray(samples.draws["x"])
    finite.assert_mean(x**2, 1)
    finite.assert_mean(x[:, 1:] * x[:, :-1], rho**2)


@pytest.mark.parametrize(
    "kernel",
    [
        Metropolis(Flip((-1, 1)), num_moves=33),
        Sitewise(Flip((-1, 1)), finite.ising_terms, finite.checkerboard(4)),
    ],
    ids=["Metropolis", "Sitewise"],
)
def test_ising(kernel):
    samples = jmcmc.sample(KEY, finite.ising, np.ones((4, 4)), kernel=kernel, num_draws=20_000)
    energy = -np.asarray(samples.logdensity) / finite.BETA
    finite.assert_mean(energy / 16, -1.379116)
    finite.assert_mean(abs(np.mean(samples.draws, (2, 3))), 0.764712)
    finite.assert_mean(finite.BETA**2 * (energy + 16 * 1.379116) ** 2, 13.000244)


def test_genetic_linkage():
    samples = jmcmc.sample(
        KEY,
        lambda t: 125 * jnp.log(2 + t) + 38 * jnp.log1p(-t) + 34 * jnp.log(t),
        0.5,
        kernel=jmcmc.RandomWalk(),
        support=support.interval(0, 1),
        num_draws=10_000,
    )
    finite.assert_mean(samples.draws, 0.622806)
    finite.assert_mean((np.asarray(samples.draws) - 0.622806) ** 2, 0.050940**2)
