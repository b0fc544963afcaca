"""What one writes by hand in NumPy, where no library has the function.

These check nothing. The solves use LU, and are told the structure of their chain: irreducible, or
with states 0 and 1 absorbing.
"""

import numpy as np

from benchmarks.markov import plain_lu as stationary


def absorption_probabilities(P):
    return np.vstack([np.eye(2), np.linalg.solve(np.eye(len(P) - 2) - P[2:, 2:], P[2:, :2])])


def hitting_probabilities(P, target):
    return absorption_probabilities(P)[:, target]


def limiting(P, start):
    return np.pad(absorption_probabilities(P)[start], (0, len(P) - 2))


def hitting_times(P, target):
    system, is_free = np.eye(len(P)) - P, np.arange(len(P)) != target
    system[target] = ~is_free
    return np.linalg.solve(system, 1.0 * is_free)


def return_times(P):
    return 1 / stationary(P)


def distribution(P, start, steps):
    mass = P[start]
    for _ in range(steps - 1):
        mass = mass @ P
    return mass


def total_variation(P, start, steps):
    return abs(distribution(P, start, steps) - stationary(P)).sum() / 2


def mixing_time(P, epsilon):
    power, mass, time = P, stationary(P), 1
    while abs(power - mass).sum(1).max() / 2 > epsilon:
        power, time = power @ P, time + 1
    return time


def spectral_gap(P):
    return 1 - np.sort(abs(np.linalg.eigvals(P)))[-2]


def fundamental_matrix(P):
    return np.linalg.inv(np.eye(len(P)) - P + stationary(P))


def kemeny_constant(P):
    return np.trace(fundamental_matrix(P)) - 1


def _poisson(P, f):
    mass = stationary(P)
    centred = f - mass @ f
    return mass, centred, np.linalg.solve(np.eye(len(P)) - P + mass, centred)


def poisson(P, f):
    return _poisson(P, f)[2]


def asymptotic_variance(P, f):
    mass, centred, excess = _poisson(P, f)
    return mass @ (centred * (2 * excess - centred))


def reverse(P):
    mass = stationary(P)
    return P.T * mass / mass[:, None]


def is_reversible(P):
    return np.allclose(reverse(P), P)


def metropolis(log_weights, proposal):
    accepted = np.minimum(proposal, proposal.T * np.exp(log_weights - log_weights[:, None]))
    return accepted + np.diag(1 - accepted.sum(1))


def autocorrelation(draws):
    length = draws.shape[1]
    spectrum = np.fft.rfft(draws - draws.mean(1, keepdims=True), 2 * length, axis=1)
    covariance = np.fft.irfft(abs(spectrum) ** 2, axis=1)[:, :length].mean(0)
    return covariance / covariance[0]
