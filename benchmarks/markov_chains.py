"""Large sparse chains with known stationary distributions, for the benchmarks."""

import numpy as np
from scipy import sparse


def complete(weights):
    return sparse.csr_array(weights + sparse.diags_array(1 - weights.sum(1)))


def birth_death(size):
    rng = np.random.default_rng(0)
    mass, flux = 1 + rng.random(size), 0.1 + 0.3 * rng.random(size - 1)
    weights = sparse.diags_array([flux / mass[:-1], flux / mass[1:]], offsets=[1, -1])
    return complete(weights), mass / mass.sum()


def batch_queue(size):
    """Arrivals in pairs and single departures, with a flux that circles each three states."""
    rng = np.random.default_rng(0)
    mass, flux = 1 + rng.random(size), 0.1 + 0.2 * rng.random(size - 2)
    down = np.append(flux, 0) + np.append(0, flux)
    weights = sparse.diags_array([flux / mass[:-2], down / mass[1:]], offsets=[2, -1])
    return complete(weights), mass / mass.sum()


def tandem_queue(side, arrival=0.25, first=0.35, second=0.4):
    """Two queues in series, with full buffers skipped so that Jackson's product form is exact."""
    up, down, same = (sparse.eye_array(side, k=k) for k in (1, -1, 0))
    full = sparse.diags_array(1.0 * (np.arange(side) == side - 1))
    weights = arrival * (sparse.kron(up, same) + sparse.kron(full, up))
    weights += first * (sparse.kron(down, up) + sparse.kron(down, full))
    weights += second * sparse.kron(same, down)
    mass = np.kron(*((arrival / service) ** np.arange(side) for service in (first, second)))
    return complete(weights), mass / mass.sum()


def random_graph(size, degree=5):
    """A sum of random permutations, so that equal flux enters and leaves each state."""
    rng = np.random.default_rng(0)
    mass, shares = 1 + rng.random(size), rng.dirichlet(np.full(degree, 20))
    cols = np.stack([rng.permutation(size) for _ in range(degree)], 1).ravel()
    rows = np.repeat(np.arange(size), degree)
    indices = rows.astype(np.int32), cols.astype(np.int32)
    weights = sparse.csr_array(((shares / mass[:, None]).ravel(), indices), (size, size))
    return complete(weights), mass / mass.sum()


def ising(side, beta, field=0.01):
    """Single-spin Metropolis on a torus."""
    count = side * side
    states = np.arange(2**count)
    spins = (2 * (states[:, None] >> np.arange(count) & 1) - 1).reshape(-1, side, side)
    bonds = (spins * (np.roll(spins, 1, 1) + np.roll(spins, 1, 2))).sum((1, 2))
    log_weights = beta * (bonds + field * spins.sum((1, 2)))
    rows = np.repeat(states, count)
    cols = rows ^ np.tile(1 << np.arange(count), len(states))
    accepted = np.exp(np.minimum(log_weights[cols] - log_weights[rows], 0)) / count
    mass = np.exp(log_weights - log_weights.max())
    return complete(sparse.csr_array((accepted, (rows, cols)))), mass / mass.sum()
