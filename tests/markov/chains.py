"""Awkward chains, and their answers in 120-digit arithmetic."""

import mpmath
import numpy as np
from scipy import sparse

from jmcmc import markov

SIZE = 12
"""Most tests share this size, so that they share compiled code."""


def complete(weights):
    """A transition matrix with these entries off its diagonal."""
    weights = weights - np.diag(np.diag(weights))
    return weights + np.diag(1 - weights.sum(1))


def shuffled(P, seed=0):
    order = np.random.default_rng(seed).permutation(len(P))
    return P[order][:, order]


def random_chain(size=SIZE, seed=0, density=1.0):
    rng = np.random.default_rng(seed)
    weights = rng.random((size, size)) * (rng.random((size, size)) < density)
    weights += np.roll(np.eye(size), 1, 1)
    return weights / weights.sum(1, keepdims=True)


def clusters(coupling, size=SIZE, seed=0):
    group = np.arange(size) * 3 // size
    return complete(random_chain(size, seed) * np.where(group[:, None] == group, 1, coupling))


def birth_death(up, down, size=SIZE):
    ones = np.ones(size - 1)
    return complete(np.diag(up * ones, 1) + np.diag(down * ones, -1))


def double_well(odds, size=SIZE):
    """Climbing from either end has these odds; the right well is the shallower by half."""
    is_left = np.arange(size - 1) < size // 2
    up, down = np.where(is_left, odds, 1.0), np.where(is_left, 1.0, odds)
    up[size // 2 - 1], down[size // 2 - 1] = 0.5, 1.0
    return birth_death(0.4 * up, 0.4 * down, size)


def periodic(period, size=SIZE):
    phase = np.arange(size) % period
    weights = random_chain(size) * ((phase[:, None] + 1) % period == phase)
    return weights / weights.sum(1, keepdims=True)


def with_transients(size=SIZE):
    weights = clusters(1e-9, size)
    weights[size // 3 :, : size // 3] = 0
    return complete(weights)


def two_closed_classes():
    """States 0-3 are transient, 4-7 are closed with period 2, and 8-11 are closed."""
    P = random_chain()
    P[4:] = 0
    P[4:8, 4:8], P[8:, 8:] = periodic(2, 4), random_chain(4)
    return P


def awkward(size=SIZE):
    chains = {
        "random": random_chain(size),
        "clusters": clusters(1e-14, size),
        "queue": birth_death(0.9 * 1e-22 ** (1 / size), 0.9 / 2, size)
        if size < 30
        else birth_death(0.3, 0.6, size),
        "wells": double_well(1e-24 ** (2 / size), size),
        "periodic": periodic(3, size),
        "transient": with_transients(size),
    }
    orders = {"": lambda P: P, "-reversed": lambda P: P[::-1, ::-1], "-shuffled": shuffled}
    return {name + tag: order(P) for name, P in chains.items() for tag, order in orders.items()}


def as_sparse(P):
    """Every entry stored, zeros too, so that all chains of a size have one shape."""
    rows, cols = np.divmod(np.arange(P.size), len(P))
    return markov.Sparse(rows, cols, P.ravel(), len(P))


def as_rates(P):
    weights = P - P * np.eye(len(P), dtype=P.dtype)
    return markov.Rates(weights - weights.sum(1) * np.eye(len(P), dtype=P.dtype))


def stochastic(weights):
    return sparse.csr_array(sparse.diags_array(1 / weights.sum(1)) @ weights)


class Exact:
    """Answers for the entries off the diagonal of P, as arrays of mpmath numbers."""

    def __init__(self, P):
        mpmath.mp.dps = 120
        self.size = len(P)
        weights = np.vectorize(mpmath.mpf)(np.asarray(P, float) * (1 - np.eye(len(P))))
        self.generator = weights - np.diag(weights.sum(1))

    def stationary(self):
        return inverse(1 - self.generator).sum(0)

    def deviation(self):
        mass = self.stationary()
        return inverse(mass - self.generator) - mass

    def stationary_gradient(self, f):
        excess = self.deviation() @ f
        return self.stationary()[:, None] * (excess - excess[:, None])

    def visits(self, stopped):
        """The inverse of −Q with the rows of the identity at the stopped states."""
        matrix = -self.generator
        matrix[stopped] = np.eye(self.size)[stopped]
        return inverse(matrix)


def inverse(matrix):
    return np.array((mpmath.matrix(matrix.tolist()) ** -1).tolist())


def assert_close(actual, expected, rtol, atol=0.0, name=""):
    np.testing.assert_allclose(
        actual, np.asarray(expected, float), rtol, atol, equal_nan=False, err_msg=name
    )
