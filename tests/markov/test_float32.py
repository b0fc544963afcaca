"""Inputs whose answers single precision can hold, but a careless sum or rounding would lose."""

import jax
import numpy as np
import pytest
from scipy import sparse

from jmcmc import markov
from tests.markov.chains import assert_close

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_a_hub_with_many_equal_inflows():
    size = 300_000
    states = np.arange(size)
    ends = np.tile(states, 2), np.append(states, 0 * states)
    P = sparse.csr_array((np.full(2 * size, 0.5), ends))
    step = jax.jit(lambda initial: markov.distribution(P, initial, 1))
    assert_close(step(np.full(size, 1 / size))[0], 0.5 + 0.5 / size, 3e-5)


def test_a_slow_leak_adds_up_over_many_sparse_steps():
    P = sparse.csr_array([[1 - 1e-8, 1e-8], [2e-8, 1 - 2e-8]])
    mass = markov.distribution(P, [0.5, 0.5], 10**6)
    assert mass.dtype == np.float32
    assert_close(mass[0], 2 / 3 - np.exp(-0.03) / 6, 1e-6)


def test_the_total_of_many_waits():
    states = np.tile([0, 1, 0], (300_000, 1))
    path = markov.JumpPath(states, np.tile([0, 0.1, 0.4], (len(states), 1)))
    assert_close(np.diag(markov.estimate(path, 2).Q), [-1 / 0.1, -1 / 0.3], 3e-5)


def test_a_large_constant_changes_nothing():
    P, values = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0, 0.3])
    assert_close(markov.metropolis(values - 1e7, P), markov.metropolis(values, P), 1e-6)
    assert_close(markov.poisson(P, values + 1e7), markov.poisson(P, values), 1e-6)
