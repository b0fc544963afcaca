"""A target with bits, a positive number and real ones, which can be drawn from exactly.

bits ~ Bernoulli(CHANCES), rate ~ Gamma(3), and x ~ N(bits × EFFECTS, 1 / rate).
"""

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import Metropolis, support
from jmcmc.kernels.proposals import Flip
from tests.kernels.finite import assert_mean

CHANCES, EFFECTS = np.array([0.2, 0.7]), np.array([1.0, -0.5])
LOG_ODDS = np.log(CHANCES / (1 - CHANCES))
SUPPORT = {"rate": support.positive}
START = {"bits": np.zeros(2, bool), "rate": 1.0, "x": np.zeros(2)}


def bit_terms(at):
    return at["bits"] * LOG_ODDS - at["rate"] * (at["x"] - at["bits"] * EFFECTS) ** 2 / 2


def logdensity(at):
    return bit_terms(at).sum() + 3 * jnp.log(at["rate"]) - at["rate"]


def draw(rng, n):
    bits, rate = rng.random((n, 2)) < CHANCES, rng.gamma(3, size=n)
    return {"bits": bits, "rate": rate, "x": rng.normal(bits * EFFECTS, rate[:, None] ** -0.5)}


def draw_rate(key, at, inverse_temperature=1.0):
    squares = jnp.sum((at["x"] - at["bits"] * EFFECTS) ** 2)
    shape = 1 + 3 * inverse_temperature
    return jax.random.gamma(key, shape) / (inverse_temperature * (1 + squares / 2))


def flip_change(at, index):
    return (bit_terms(at | {"bits": ~at["bits"]}) - bit_terms(at))[index]


FLIP_WITH_CHANGE = Metropolis(Flip(change=flip_change))


def assert_follows(draws):
    assert_mean(draws["bits"], CHANCES)
    assert_mean(draws["rate"], 3)
    assert_mean(draws["x"], CHANCES * EFFECTS)
