"""Power iteration on the chain of jumps, for large chains that mix quickly.

Products run in float32, which halves their memory traffic, on residuals found in float64.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from jmcmc.markov.sparse import topology
from jmcmc.markov.sparse.topology import Matrix

_TOLERANCE = 3e-12
_MAX_ROUNDS = 6
_FLOAT32_GAIN = 1e-6
_STEPS_TO_HALVE = 16


def iterate(rates: Matrix) -> tuple[np.ndarray, bool]:
    """A guess at the stationary distribution, and whether it is verified."""
    exits = topology.exit_rates(rates)
    if not exits.all():
        return 1.0 * (exits == 0), False
    chances = np.empty(rates.nnz, np.float32)
    np.divide(rates.data, np.repeat(exits, np.diff(rates.indptr)), out=chances)
    jumps = sparse.csr_array((chances, rates.indices, rates.indptr), rates.shape)
    flux = exits / exits.sum()

    def residual_of(flux: np.ndarray) -> np.ndarray:
        return flux / exits @ rates - flux

    for _ in range(_MAX_ROUNDS):
        residual = residual_of(flux)
        error = np.abs(residual).sum()
        if error < _TOLERANCE:
            is_verified = _settles(residual_of, flux, residual, exits) and _forgets_its_start(jumps)
            return _mass(flux, exits), is_verified
        goal = max(_FLOAT32_GAIN, _TOLERANCE / error / 2)
        total, is_converging = _sum_of_powers(jumps.T, (residual / error).astype(np.float32), goal)
        flux = np.maximum(flux + total * error, 0)
        flux /= flux.sum()
        if not is_converging:
            break
    return _mass(flux, exits), False


def _mass(flux: np.ndarray, exits: np.ndarray) -> np.ndarray:
    mass = flux / exits
    return mass / mass.sum()


def _settles(
    residual_of: Callable, flux: np.ndarray, residual: np.ndarray, exits: np.ndarray
) -> bool:
    """Take plain steps in place, until no error in the flux could matter to the slowest state.

    A trap that is rarely entered and as rarely left has much mass, but next to no flux.
    """

    def step(residual: np.ndarray) -> np.ndarray:
        flux[:] = flux + residual
        return residual_of(flux)

    def doubt(residual: np.ndarray) -> float:
        unexplained = np.maximum(np.abs(residual) - _TOLERANCE * flux, 0).sum()
        return 0 if unexplained <= _TOLERANCE * exits.min() * (flux / exits).sum() else unexplained

    return _shrinks(step, residual, doubt, 0)


def _sum_of_powers(matrix: Matrix, term: np.ndarray, goal: float) -> tuple[np.ndarray, bool]:
    total = np.zeros_like(term)

    def add(term: np.ndarray) -> np.ndarray:
        total[:] += term
        return matrix @ term

    return total, _shrinks(add, term, lambda term: np.abs(term).sum(), goal)


def _forgets_its_start(jumps: Matrix) -> bool:
    """Whether the expectation of a random function ceases to depend on the starting state.

    A small residual proves nothing: a well that is rarely left keeps whatever mass it began with.
    It also keeps its own mean of the function, which differs from the rest by about 1/√n or more.
    """
    size = jumps.shape[0]
    values = np.random.default_rng(0).random(size, np.float32)
    return _shrinks(lambda values: jumps @ (values - values[0]), values, np.ptp, 3e-6 / size**0.5)


def _shrinks(step: Callable, vector: np.ndarray, norm: Callable, goal: float) -> bool:
    """Whether repeated steps shrink ``vector`` by ``goal``, giving up once they are too slow."""
    norms = [float(norm(vector))]
    while norms[-1] > goal * norms[0]:
        if len(norms) > _STEPS_TO_HALVE and not norms[-1] < 0.5 * norms[-_STEPS_TO_HALVE]:
            return False
        vector = step(vector)
        norms.append(float(norm(vector)))
    return norms[-1] >= 0
