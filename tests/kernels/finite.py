"""Targets small enough to list, for exact draws and exact transition matrices."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import bdtr, bdtrc, softmax

from jmcmc import diagnostics

BETA = 0.4


def every_state(values, shape, dtype=np.int32):
    states = itertools.product(values, repeat=np.prod(shape, dtype=int))
    return np.array(list(states), dtype).reshape(-1, *shape)


def log_weights(logdensity, states):
    return np.asarray(jax.jit(jax.vmap(logdensity))(states), float)


def exact_draws(logdensity, states):
    """The ``draw`` that ``assert_invariant`` takes."""
    weights = softmax(log_weights(logdensity, states))
    return lambda rng, n: states[rng.choice(len(states), n, p=weights)]


def assert_transitions(run, states, matrix):
    """Each count of a one-step run is binomial. A right kernel fails once in 10,000."""
    numbers = {state.tobytes(): number for number, state in enumerate(states)}
    before, after = ([numbers[row.tobytes()] for row in rows] for rows in (run.before, run.after))
    counts = np.zeros(matrix.shape, int)
    np.add.at(counts, (before, after), 1)
    trials, chance = counts.sum(1, keepdims=True), np.clip(np.asarray(matrix, float), 0, 1)
    tails = np.minimum(bdtr(counts, trials, chance), bdtrc(counts - 1, trials, chance))
    assert 2 * tails.min() * tails.size > 1e-4, np.unravel_index(tails.argmin(), tails.shape)


def assert_mean(values, exact):
    """Of (chains, draws, ...), within 4.5 standard errors."""
    values = np.asarray(values, float)
    error = abs(values.mean((0, 1)) - exact)
    assert np.all(error < 4.5 * diagnostics.mcse(values)), (values.mean((0, 1)), exact)


def ising(spins):
    return BETA * jnp.sum(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1)))


def ising_terms(spins):
    neighbours = sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
    return BETA * spins * neighbours


def checkerboard(side):
    return np.indices((side, side)).sum(0) % 2


def no_adjacent_ones(bits):
    return jnp.where(jnp.any(bits[1:] & bits[:-1]), -jnp.inf, 0.0)


def no_adjacent_ones_terms(bits):
    padded = jnp.pad(bits, 1)
    return jnp.where(bits & (padded[2:] | padded[:-2]), -jnp.inf, 0.0)
