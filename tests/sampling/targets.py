"""Targets and checks that the sampling tests share, so that they share compiled programs too."""

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc

KEY = jax.random.key(0)
START = np.zeros(2, np.float32)
MEAN = np.array([1.0, -2.0], np.float32)

# A correct sampler misses by five standard errors about once in two million times.
STANDARD_ERRORS = 5


def normal(x, mean=MEAN):
    return -jnp.sum((x - mean) ** 2) / 2


def assert_mean(draws, expected):
    draws = np.asarray(draws, float)
    error = abs(draws.mean((0, 1)) - expected) / jmcmc.diagnostics.mcse(draws)
    assert np.all(error < STANDARD_ERRORS), error


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)
