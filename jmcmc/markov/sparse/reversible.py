"""Stationary weights of a reversible chain, from detailed balance along a spanning forest.

No barrier is too high for this, and it checks itself on every edge that the forest leaves out.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from jmcmc.markov.chain import Chain
from jmcmc.markov.sparse import topology
from jmcmc.markov.sparse.topology import Matrix


class Balance(NamedTuple):
    """Weights ``mantissa * 2**exponent``, and the worst relative misfit of detailed balance."""

    mantissa: np.ndarray
    exponent: np.ndarray
    misfit: float

    def relative(self) -> np.ndarray:
        return np.ldexp(self.mantissa, np.maximum(self.exponent - self.exponent.max(), -2000))


def balance(rates: Matrix, roots: np.ndarray) -> Balance | None:
    """``None`` if some move cannot be undone, or some state is out of reach of ``roots``."""
    size = rates.shape[0]
    if not _may_be_symmetric(rates):
        return None
    back = rates.T.tocsr()
    if not (np.array_equal(rates.indptr, back.indptr) and (rates.indices == back.indices).all()):
        return None
    order, parent = topology.search(rates, roots)
    if len(order) < size:
        return None
    rows, cols = topology.rows_of(rates), rates.indices
    upwards = np.flatnonzero(parent[rows] == cols)
    ratio = np.ones(size)
    ratio[rows[upwards]] = back.data[upwards] / rates.data[upwards]
    if not ((ratio > 1e-305) & (ratio < 1e305)).all():
        return None
    mantissa, exponent = _products(order, parent, ratio)
    if rates.nnz == 2 * len(upwards):
        return Balance(mantissa, exponent, 0.0)
    there, here = mantissa[rows] * rates.data, mantissa[cols] * back.data
    misfit = np.abs(np.ldexp(there / here, exponent[rows] - exponent[cols]) - 1).max()
    return Balance(mantissa, exponent, misfit)


def log_weights(chain: Chain) -> tuple[np.ndarray, float]:
    """The results of ``graph.balance``."""
    rates = topology.adjacency(chain)
    _, labels = csgraph.connected_components(rates, directed=False)
    found = balance(rates, np.unique(labels, return_index=True)[1])
    if found is None:
        return np.zeros(chain.num_states), np.inf
    return np.log(found.mantissa) + np.log(2) * found.exponent, found.misfit


def _may_be_symmetric(rates: Matrix) -> bool:
    """A look at a few entries, which spares most other chains a transposition."""
    entries = np.arange(0, rates.nnz, 1 + rates.nnz // 64)
    rows = np.searchsorted(rates.indptr, entries.astype(rates.indptr.dtype), "right") - 1
    return not rates.nnz or bool((rates[rates.indices[entries], rows] > 0).all())


def _products(
    order: np.ndarray, parent: np.ndarray, ratio: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The product of the ratios on each state's way to its root, as mantissa and exponent."""
    is_path = (parent[order[1:]] == order[:-1]).all()

    def along(terms: np.ndarray, combine: np.ufunc) -> np.ndarray:
        if not is_path:
            return topology.accumulate(parent, terms, combine)
        totals = np.empty_like(terms)
        totals[order] = combine.accumulate(terms[order])
        return totals

    # Logarithms choose the exponents, and the exactly rescaled ratios then give every digit.
    exponent = np.rint(along(np.log2(ratio), np.add)).astype(np.int64)
    shift = (exponent[parent] - exponent).astype(np.int32)
    return along(np.ldexp(ratio, shift), np.multiply), exponent
