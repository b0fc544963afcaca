"""Approximate inverses of M = diag(exits + leak) − rates, where every state can reach a leak."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from jmcmc.markov.sparse import topology
from jmcmc.markov.sparse.bridge import Unsolved
from jmcmc.markov.sparse.topology import Matrix

Inverse = Callable[[np.ndarray, bool], np.ndarray]
"""``inverse(source, transposed)``"""
Method = Callable[[Matrix, np.ndarray], Inverse]

_WIDEST_TO_FACTORISE = 5_000
_MAX_ENTRIES = 50_000_000
_MAX_WORK = 1_000_000_000
_DEEPEST_TRAP = 2_000


def candidates(rates: Matrix) -> Iterator[Method]:
    """The methods worth trying, the cheapest first."""
    width = topology.width(rates)
    if width > topology.NARROW:
        yield krylov
    if width <= _WIDEST_TO_FACTORISE:
        yield superlu
    yield eliminate


def superlu(rates: Matrix, leak: np.ndarray) -> Inverse:
    """Its pivots come from subtractions, which a stiff enough chain turns to noise."""
    matrix = sparse.diags_array(topology.exit_rates(rates) + leak) - rates
    try:
        factors = linalg.splu(
            matrix.T.tocsc(),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            relax=2,
            panel_size=4,
            options={"SymmetricMode": True, "Equil": False},
        )
    except RuntimeError:
        raise Unsolved from None
    return lambda source, transposed: factors.solve(source, "N" if transposed else "T")


def krylov(rates: Matrix, leak: np.ndarray) -> Inverse:
    """Its tolerance is on a norm, so each unknown is measured in its own unit of time."""
    exits = topology.exit_rates(rates) + leak
    jumps = sparse.diags_array(1 / exits) @ rates
    unit = _time_scales(jumps, 1 / exits)
    jumps.data *= unit[jumps.indices] / unit[topology.rows_of(jumps)]
    matrix = sparse.eye_array(len(leak), format="csr") - jumps
    iterate = partial(linalg.gcrotmk, rtol=1e-8, m=15, k=5, maxiter=60)

    def inverse(source: np.ndarray, transposed: bool) -> np.ndarray:
        before, after = (unit, 1 / (unit * exits))[:: 1 if transposed else -1]
        values, failed = iterate(matrix.T if transposed else matrix, source * before)
        if failed:
            raise Unsolved
        return values * after

    return inverse


def _time_scales(jumps: Matrix, waits: np.ndarray) -> np.ndarray:
    """Roughly the longest expected wait that lies ahead of each state, counting rare traps."""
    for _ in range(_DEEPEST_TRAP):
        ahead = jumps @ waits
        if (ahead <= 2 * waits).all():
            return waits
        waits = np.maximum(waits, ahead)
    raise Unsolved


def eliminate(rates: Matrix, leak: np.ndarray) -> Inverse:
    """GTH, on many unconnected states at a time. Slow, but no chain is too stiff for it."""
    levels, work = [], 0
    while len(leak):
        is_gone = _unconnected_states(rates)
        gone, kept = np.flatnonzero(is_gone), np.flatnonzero(~is_gone)
        exits, staying = rates[gone][:, kept], rates[kept]
        pivots = topology.exit_rates(exits) + leak[gone]
        jumps, entries = sparse.diags_array(1 / pivots) @ exits, staying[:, gone]
        growth = np.bincount(entries.indices, minlength=len(gone)) @ np.diff(jumps.indptr)
        work += rates.nnz + 30_000  # A level has a fixed cost too.
        if rates.nnz + growth > _MAX_ENTRIES or work > _MAX_WORK:
            raise Unsolved
        levels.append((gone, kept, pivots, jumps, entries))
        leak = leak[kept] + entries @ (leak[gone] / pivots)
        rates = staying[:, kept] + entries @ jumps
        rates.data[topology.rows_of(rates) == rates.indices] = 0
        rates.eliminate_zeros()

    def inverse(source: np.ndarray, transposed: bool) -> np.ndarray:
        held = []
        for gone, kept, pivots, jumps, entries in levels:
            held.append(source[gone] / pivots)
            source = source[kept] + (source[gone] @ jumps if transposed else entries @ held[-1])
        for gone, kept, pivots, jumps, entries in reversed(levels):
            values = np.empty(len(gone) + len(kept))
            values[kept] = source
            values[gone] = held.pop() + (
                source @ entries / pivots if transposed else jumps @ source
            )
            source = values
        return source

    return inverse


def _unconnected_states(rates: Matrix) -> np.ndarray:
    """A mask of states that cause less fill than any of their neighbours."""
    size = rates.shape[0]
    rows, cols = topology.rows_of(rates), rates.indices
    fill = np.diff(rates.indptr) * np.bincount(cols, minlength=size)
    cost = fill + np.arange(size) * 0.6180339887498949 % 1  # Ties are broken evenly.
    is_chosen = np.ones(size, bool)
    is_chosen[np.where(cost[rows] > cost[cols], rows, cols)] = False
    is_chosen[cost.argmin()] |= not is_chosen.any()
    return is_chosen
