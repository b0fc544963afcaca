"""The spectral gap of a sparse chain, by ARPACK."""

from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from jmcmc.markov.chain import Chain, SparseChain
from jmcmc.markov.sparse import reversible, stationary, topology
from jmcmc.markov.sparse.bridge import Unsolved
from jmcmc.markov.sparse.topology import Matrix

_BASIS_SIZE = 48
_ARPACK = {"ncv": _BASIS_SIZE, "tol": 1e-12, "maxiter": 300}
_MAX_SHIFTS = 8
_LEAST_RESOLVED_GAP = 1e-12
_LEAST_OVERLAP = 1e-4


def gap_and_slopes(chain: Chain, log_scale: np.ndarray | None = None) -> tuple[float, np.ndarray]:
    """The gap, and its derivative in each stored entry.

    Without the ``log_scale`` of ``balancing``, a gap that is sensitive to rounding is unsolved.
    """
    assert isinstance(chain, SparseChain)
    rates, flat = topology.adjacency(chain), np.zeros(len(chain.values))
    root, is_closed = topology.classes_of(rates)
    is_closed_root = is_closed & (root == chain.states)
    if chain.num_states == 1:
        return np.inf if chain.is_continuous else 1, flat
    if is_closed_root.sum() > 1:
        return 0, flat
    if not chain.is_continuous and topology.cycles(chain, root, is_closed_root)[0].max() > 1:
        return 0, flat
    log_weights, misfit = reversible.log_weights(chain)
    is_symmetric = misfit < 1e3 * np.finfo(chain.dtype).eps
    if not is_symmetric and log_scale is not None:
        log_weights = 2 * log_scale.astype(np.float64)
    elif not is_symmetric:
        mass = stationary.solve(chain, False)[0]
        log_weights = np.log(np.maximum(mass, mass[mass > 0].min()))
    exits, rows = topology.exit_rates(rates), topology.rows_of(rates)
    if is_symmetric:
        scaled = rates.sqrt() * rates.T.sqrt()
    else:
        scaled = rates.copy()
        scaled.data *= np.exp((log_weights[rows] - log_weights[rates.indices]) / 2)
    generator = (scaled - sparse.diags_array(exits)).tocsr()
    try:
        value, left, right = _slowest_mode(chain, generator, is_symmetric)
    except (linalg.ArpackError, RuntimeError):
        raise Unsolved from None
    is_sensitive = log_scale is None and abs(left @ right) < _LEAST_OVERLAP
    if is_sensitive or abs(value) < _LEAST_RESOLVED_GAP * exits.max():
        raise Unsolved
    lift = np.exp(np.minimum(-chain.differences(log_weights) / 2, 300))
    change = left[chain.rows] * (lift * right[chain.cols] - right[chain.rows]) / (left @ right)
    direction = 1 if chain.is_continuous else np.exp(-1j * np.angle(1 + value))
    return chain.gap_of(value), -(direction * change).real


def _slowest_mode(
    chain: Chain, generator: Matrix, is_symmetric: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An eigenvalue that sets the gap, and its left and right eigenvectors."""
    values, vectors = _outer_modes(chain, generator, is_symmetric)
    gaps = chain.gap_of(values)
    gaps[np.abs(values).argmin()] = np.inf
    value, right = values[gaps.argmin()], vectors[:, gaps.argmin()]
    if is_symmetric:
        return value, right, right
    values, vectors = _outer_modes(chain, generator.T, is_symmetric)
    match = np.minimum(np.abs(values - value), np.abs(values.conj() - value)).argmin()
    is_conjugate = abs(values[match] - value) > abs(values[match].conj() - value)
    # ARPACK can settle on the wrong eigenvalues; the transpose is an independent second run.
    if abs(chain.gap_of(values[match]) - gaps.min()) > 1e-4 * gaps.min():
        raise Unsolved
    return value, vectors[:, match].conj() if is_conjugate else vectors[:, match], right


def _outer_modes(
    chain: Chain, generator: Matrix, is_symmetric: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The stationary mode and those that decay the most slowly."""
    size, fastest = chain.num_states, -generator.diagonal().min()
    if size <= 2 * _BASIS_SIZE:  # Hardly larger than ARPACK's own basis.
        return (np.linalg.eigh if is_symmetric else np.linalg.eig)(generator @ np.eye(size))
    start = np.random.default_rng(0).standard_normal(size)
    if is_symmetric and topology.width(generator) <= topology.NARROW:
        # A narrow chain mixes slowly, so both ends of its spectrum are crowded: invert there.
        modes = [(0.0, np.zeros(size)), _crowded_mode(generator, 1e-13 * fastest, 2, start)]
        if not chain.is_continuous and 2 * fastest - 1 > 1 + modes[1][0]:
            modes.append(_crowded_mode(generator, -2 * fastest * (1 + 1e-13), 1, start))
        values, vectors = map(np.array, zip(*modes, strict=True))
        return values, vectors.T
    # ARPACK's tolerance is relative, so the eigenvalues sought are moved from 0 to about 1.
    shift = 2 * fastest if chain.is_continuous else 1
    solve = partial(linalg.eigsh, k=2) if is_symmetric else partial(linalg.eigs, k=5)
    which = "LR" if chain.is_continuous and not is_symmetric else "LM"
    values, vectors = solve(
        generator + shift * sparse.eye_array(size), which=which, v0=start, **_ARPACK
    )
    return values - shift, vectors


def _crowded_mode(
    symmetric: Matrix, shift: float, rank: int, start: np.ndarray
) -> tuple[float, np.ndarray]:
    """The ``rank``-th nearest mode to a shift outside the spectrum.

    A queue with drift has its eigenvalues in a crowd far from 0. The shift closes in on the edge
    of the crowd until it can tell them apart.
    """
    near = partial(linalg.eigsh, symmetric.tocsc(), v0=start, **_ARPACK)
    for _ in range(_MAX_SHIFTS):
        try:
            values, vectors = near(rank, sigma=shift, maxiter=2)
        except linalg.ArpackNoConvergence:
            values, _ = near(rank, sigma=shift, tol=1e-4)
            shift, rank = shift + 0.99 * max(values - shift, key=abs), 1
        else:
            vector = vectors[:, np.abs(values - shift).argmax()]
            return vector @ (symmetric @ vector), vector
    raise Unsolved
