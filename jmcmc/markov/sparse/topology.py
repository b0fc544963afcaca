"""The structure of a chain's graph, by SciPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jmcmc.markov.chain import Chain, Mask, SparseChain

Matrix = Any
"""A ``scipy.sparse.csr_array`` of float64 rates, with no diagonal and no stored zero."""

NARROW = 1_200
"""Up to this width, a chain is cheap to factorise."""


def adjacency(chain: Chain) -> Matrix:
    if isinstance(chain, SparseChain):
        return from_entries(chain.rows, chain.cols, chain.values, chain.num_states)
    size, is_edge = chain.num_states, chain.values != 0
    np.fill_diagonal(is_edge, False)
    flat = np.flatnonzero(is_edge)  # Several times faster than by two indices.
    starts = np.searchsorted(flat, np.arange(size + 1, dtype=np.int64) * size).astype(np.int32)
    values = chain.values.take(flat).astype(np.float64, copy=False)
    cols = (flat - flat // size * size).astype(np.int32)
    return sparse.csr_array((values, cols, starts), (size, size))


def from_entries(rows: np.ndarray, cols: np.ndarray, values: np.ndarray, size: int) -> Matrix:
    values = np.multiply(values, rows != cols, dtype=np.float64)
    if (rows[1:] >= rows[:-1]).all():
        starts = np.zeros(size + 1, np.int32)
        np.cumsum(np.bincount(rows, minlength=size), out=starts[1:])
        rates = sparse.csr_array((values, cols.copy(), starts), shape=(size, size))
        rates.sum_duplicates()
    else:
        rates = sparse.csr_array((values, (rows, cols)), shape=(size, size))
    rates.eliminate_zeros()
    return rates


def rows_of(rates: Matrix) -> np.ndarray:
    """The row of each stored entry."""
    return np.repeat(np.arange(rates.shape[0], dtype=np.int32), np.diff(rates.indptr))


def exit_rates(rates: Matrix) -> np.ndarray:
    return rates @ np.ones(rates.shape[1])


def search(rates: Matrix, roots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The states reached from ``roots``, breadth first, and their parents. A root is its own."""
    size = rates.shape[0]
    if len(roots) == 1:
        order, parent = csgraph.breadth_first_order(rates, roots[0])
    else:  # An extra state leads to every root.
        indices = np.concatenate([rates.indices, roots.astype(rates.indices.dtype)])
        starts = np.concatenate([rates.indptr, [len(indices)]], dtype=rates.indptr.dtype)
        rooted = sparse.csr_array((np.ones(len(indices)), indices, starts), (size + 1, size + 1))
        order, parent = csgraph.breadth_first_order(rooted, size)
        order, parent = order[1:], parent[:size]
    parent[roots] = roots
    return order, np.where(parent < 0, np.arange(size), parent)


def accumulate(parent: np.ndarray, terms: np.ndarray, combine: Callable) -> np.ndarray:
    """Combine the terms on each state's way to its root, whose own term must be neutral."""
    while ((grandparent := parent[parent]) != parent).any():
        terms, parent = combine(terms, terms[parent]), grandparent
    return terms


def reaches(chain: Chain, target: Mask, avoiding: Mask) -> Mask:
    backwards = (sparse.diags_array(1.0 - avoiding) @ adjacency(chain)).T.tocsr()
    backwards.eliminate_zeros()
    return np.bincount(search(backwards, np.flatnonzero(target))[0], minlength=len(target)) > 0


def classes(chain: Chain) -> tuple[np.ndarray, Mask]:
    return classes_of(adjacency(chain))


def classes_of(rates: Matrix) -> tuple[np.ndarray, Mask]:
    """The fields of ``graph.Classes``."""
    size = rates.shape[0]
    count, labels = csgraph.connected_components(rates, connection="strong")
    if count == 1:
        return labels, np.ones(size, bool)
    roots = np.full(count, size)
    np.minimum.at(roots, labels, np.arange(size))
    sources = labels[rows_of(rates)]
    leaving = np.bincount(sources[sources != labels[rates.indices]], minlength=count)
    return roots[labels], leaving[labels] == 0


def cycles(chain: Chain, root: np.ndarray, is_closed_root: Mask) -> tuple[np.ndarray, np.ndarray]:
    """The fields of ``graph.Cycles``."""
    period = np.zeros(len(root), np.int64)
    period[root[(chain.diagonal > 0) | ~is_closed_root[root]]] = 1
    if period[root].all():
        return period[root], np.zeros_like(period)
    rates = adjacency(chain)
    _, parent = search(rates, np.flatnonzero(is_closed_root))
    depth = accumulate(parent, (parent != chain.states).astype(np.int64), np.add)
    rows = rows_of(rates)
    slack = depth[rows] + 1 - depth[rates.indices]
    np.gcd.at(period, root[rows[slack != 0]], slack[slack != 0])
    period = np.maximum(period, 1)[root]
    return period, depth % period


def bandwidth(rates: Matrix) -> int:
    """The longest move, in the given order of the states."""
    rates.sort_indices()
    (states,) = np.nonzero(np.diff(rates.indptr))
    lowest, highest = (
        rates.indices[rates.indptr[states]],
        rates.indices[rates.indptr[states + 1] - 1],
    )
    return int(np.maximum(states - lowest, highest - states).max(initial=0))


def width(rates: Matrix) -> int:
    """Roughly the largest dense block of an LU: the bandwidth, reordered unless it is narrow."""
    if (given := bandwidth(rates)) <= NARROW:
        return given
    position = np.empty(rates.shape[0], np.int32)
    position[csgraph.reverse_cuthill_mckee(rates)] = np.arange(rates.shape[0])
    return int(np.abs(position[rows_of(rates)] - position[rates.indices]).max())


def number_edges(chain: SparseChain) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, the number of its edge, and of the opposite edge or else a spare number."""
    count, size = len(chain.rows), chain.num_states
    if not count:
        return chain.rows, chain.rows
    numbers = sparse.csr_array((np.ones(count, np.int32), (chain.rows, chain.cols)), (size, size))
    numbers.data = np.arange(1, numbers.nnz + 1, dtype=np.int32)
    return numbers[chain.rows, chain.cols], numbers[chain.cols, chain.rows]
