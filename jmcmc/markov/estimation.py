"""Estimating a chain from observed paths."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcmc.core.arrays import AnyArray, is_traced, namespace, spoil, to_host
from jmcmc.core.inputs import as_count, as_float_array
from jmcmc.markov import checks, segments
from jmcmc.markov.chain import Rates, Sparse, are_states, as_states
from jmcmc.markov.paths import JumpPath


def estimate(paths: Any, num_states: int, *, pseudocount: Any = 0.0, sparse: bool = False) -> Any:
    """The maximum-likelihood transition matrix, or ``Rates`` for a ``JumpPath``.

    ``paths`` is one path, an array with time as its last axis, or a list of paths of any lengths.
    ``pseudocount`` is added to every count: a number, or a matrix. With ``sparse`` the result is
    a ``Sparse`` of the observed moves.
    """
    size = as_count("num_states", num_states)
    pseudocount = to_host(as_float_array("pseudocount", pseudocount))
    is_traced_prior = is_traced(pseudocount)
    if pseudocount.shape not in ((), (size, size)) or not (
        is_traced_prior or ((pseudocount >= 0) & (pseudocount < np.inf)).all()
    ):
        raise ValueError(f"pseudocount must be a number or a {size} × {size} matrix, at least 0.")
    if (sparse or isinstance(paths, JumpPath)) and (is_traced_prior or pseudocount.any()):
        raise ValueError("pseudocount applies only to a dense chain in discrete time.")
    if not sparse:
        checks.require_room("estimate", size, size, "Pass sparse=True.")
    sources, targets, waits = _moves(paths, size)
    if not is_traced(sources, pseudocount):
        exposure = np.bincount(sources, minlength=size) + pseudocount.sum(
            -1 if pseudocount.ndim else None
        )
        if not exposure.all():
            raise ValueError(
                f"paths never move on from state {exposure.argmin()}, so its row cannot be "
                "estimated. Pass a pseudocount, such as 1 / num_states, or renumber the states."
            )
    if not sparse:
        matrix = _dense_estimate(sources, targets, waits, pseudocount, size)
    elif is_traced(sources, waits):
        raise TypeError("With sparse=True the shape depends on paths, so they cannot be traced.")
    else:
        matrix = _sparse_estimate(sources, targets, waits, size, pseudocount.dtype)
    return matrix if waits is None else Rates(matrix)


def _moves(paths: Any, size: int) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Where each observed move starts and ends, and in continuous time the wait before it."""
    if isinstance(paths, JumpPath):
        times = to_host(as_float_array("paths.times", paths.times))
        if times.shape != np.shape(paths.states) or not (
            is_traced(times) or (times[..., 1:] >= times[..., :-1]).all()
        ):
            raise ValueError("paths.times must match paths.states in shape, and never decrease.")
        xp = namespace(times)
        waits = times[..., 1:] - xp.where(times < np.inf, times, 0)[..., :-1]
        return *_moves(paths.states, size)[:2], waits.ravel()
    if hasattr(paths, "columns"):
        raise TypeError(
            "A table's rows could be paths or times. Pass one column, a list of columns, or an "
            "array with time as the last axis."
        )
    is_ragged = isinstance(paths, list | tuple) and len(paths) > 0 and np.ndim(paths[0]) > 0
    parts = [as_states("paths", path, size) for path in (paths if is_ragged else [paths])]
    if any(part.ndim == 0 for part in parts) or all(part.shape[-1] == 1 for part in parts):
        raise ValueError(
            "paths must hold sequences of states, with time as the last axis, but it holds only "
            "single states. For one path in a column, pass np.ravel(paths)."
        )
    xp = namespace(parts)
    sources = xp.concatenate([part[..., :-1].ravel() for part in parts])
    return sources, xp.concatenate([part[..., 1:].ravel() for part in parts]), None


@partial(jax.jit, static_argnums=4)
def _dense_estimate(
    sources: Array, targets: Array, waits: Array | None, pseudocount: Array, size: int
) -> Array:
    # Integers, since float32 stops counting at 2**24.
    counts = jnp.zeros((size, size), np.int32).at[sources, targets].add(1) + pseudocount
    if waits is None:
        matrix = counts / counts.sum(1, keepdims=True)
    else:
        jumps = jnp.fill_diagonal(counts, 0, inplace=False)
        exposure = segments.total(waits, sources, size)
        matrix = (jumps - jnp.diag(jumps.sum(1))) / exposure[:, None]
    is_valid = (are_states(sources, size) & are_states(targets, size)).all()
    return spoil(matrix, is_valid & (pseudocount >= 0).all())


def _sparse_estimate(
    sources: np.ndarray, targets: np.ndarray, waits: np.ndarray | None, size: int, dtype: Any
) -> Sparse:
    edges, counts = np.unique(sources.astype(np.int64) * size + targets, return_counts=True)
    rows, cols = np.divmod(edges, size)
    values = counts / np.bincount(sources, waits, size)[rows]
    if waits is not None:
        values = np.append(values, -np.bincount(rows, values, size))
        rows, cols = (np.append(ends, np.arange(size)) for ends in (rows, cols))
    return Sparse(rows, cols, values.astype(dtype), size)
