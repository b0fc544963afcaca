"""Blocked elimination that never subtracts (Grassmann, Taksar and Heyman, 1985).

Eliminating a state reroutes what flows into it along its exits. Its pivot is the sum of those
exits, so every number is a sum or product of positive ones and keeps its relative accuracy.

A factor holds jump probabilities above its diagonal, rerouted rates below it, and pivots on it.
A state with no exit, the last of its closed class, has pivot 0 and leaks into an extra sink.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jmcmc.core.arrays import matmul
from jmcmc.markov.lanes import batch_last, index_like, loop, put, take

Square = Float[Array, "n n *batch"]
Vector = Float[Array, "n *batch"]

LEAF_SIZE = 64


def factorise(weights: Square) -> Square:
    """The factor of a chain. The diagonal of ``weights`` is never read."""
    size = len(weights)
    tile_sizes, padded_size = _plan(size)
    padded = jnp.pad(weights, (0, padded_size - size))  # Isolated states, cut off again below.
    return _eliminate(padded, jnp.zeros(padded_size, weights.dtype), tile_sizes)[:size, :size]


def stationary(weights: Square) -> tuple[Vector, Bool[Array, ""]]:
    """The stationary distribution, and whether it is unique and unharmed by underflow."""
    if len(weights) > LEAF_SIZE:
        return back_substitute(factorise(weights))
    return _small_stationary(weights)


def triangles(factor: Square) -> Square:
    """L, and above it the unit triangular U, of minus the generator with 1 for each zero pivot."""
    is_diagonal = jnp.eye(len(factor), dtype=bool)
    return jnp.where(is_diagonal, jnp.where(factor == 0, 1, factor), -factor)


def _plan(size: int) -> tuple[tuple[int, ...], int]:
    """Tile sizes, outermost first, and the number of states that they cover."""
    if size <= LEAF_SIZE:
        return (), size
    outer = 1 if size <= 10 * LEAF_SIZE else min(8, -(-size // (3 * LEAF_SIZE)))
    inner = min(10, -(-size // (outer * LEAF_SIZE)))
    leaf = -(-size // (outer * inner))
    return ((leaf,) if outer == 1 else (inner * leaf, leaf)), outer * inner * leaf


def _eliminate_one_by_one(weights: Square, leak: Vector) -> Square:
    def eliminate(k: Array, block: Array) -> Array:
        old = take(block, k)
        column = index_like(old)
        exits = jnp.where(column > k, old, 0)
        pivot = exits.sum(0)
        jumps = jnp.where(pivot == 0, column == len(old) - 1, exits / pivot)
        entries = take(block, k, 1)
        entries = jnp.where(index_like(entries) > k, entries, 0)
        new = jnp.where(column > k, jumps, jnp.where(column == k, pivot, old))
        # Without the barrier, XLA repeats the divisions for every row of the update.
        jumps, entries, new = lax.optimization_barrier((jumps, entries, new))
        return put(block + entries[:, None] * jumps[None], new, k)

    size = len(weights)
    block = jnp.concatenate([weights, leak[:, None]], 1)
    # A batch has enough work in each step to repay compiling a few shrinking loops.
    stage = size if weights.ndim == 2 else max(8, -(-size // 4))
    for start in range(0, size, stage):
        rest = loop(min(stage, size - start), eliminate, block[start:, start:])
        block = block.at[start:, start:].set(rest)
    return block[:, :size]


_leaf = batch_last(_eliminate_one_by_one, LEAF_SIZE)


def _eliminate(weights: Square, leak: Vector, tile_sizes: tuple[int, ...]) -> Square:
    """Crout order over tiles. Dynamic loop bounds give one trace per level and waste no work."""
    if not tile_sizes:
        return _leaf(weights, leak)
    size, width = len(weights), tile_sizes[0]
    count = size // width
    solve = lax.linalg.triangular_solve

    def get(tiles: Array, i: Array, j: Array) -> Array:
        corner, shape = (i, j, *np.zeros(2, np.int32)), (1, 1, width, width)
        return lax.dynamic_slice(tiles, corner, shape, allow_negative_indices=False)[0, 0]

    def store(tiles: Array, i: Array, j: Array, tile: Array) -> Array:
        corner = (i, j, *np.zeros(2, np.int32))
        return lax.dynamic_update_slice(
            tiles, tile[None, None], corner, allow_negative_indices=False
        )

    def rerouted(tiles: Array, i: Array, j: Array, k: Array) -> Array:
        def add(via: Array, tile: Array) -> Array:
            return tile + matmul(get(tiles, i, via), get(tiles, via, j))

        return lax.fori_loop(np.int32(0), k, add, get(tiles, i, j))

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tiles, leaks = carry

        def update_row(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            tiles, exits = carry
            tile = rerouted(tiles, k, j, k)
            return store(tiles, k, j, tile), exits + jnp.where(j > k, tile.sum(1), 0)

        tiles, exits = lax.fori_loop(k, np.int32(count), update_row, (tiles, leaks[k]))
        factor = _eliminate(get(tiles, k, k), exits, tile_sizes[1:])
        both = triangles(factor)
        to_sink = leaks[k] + (jnp.diagonal(factor) == 0)
        to_sink = solve(both, to_sink[:, None], left_side=True, lower=True)[:, 0]

        def finish(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            tiles, leaks = carry
            # Solving the transposed systems spares BLAS a change of layout.
            across = partial(solve, both, transpose_a=True)
            tiles = store(tiles, k, j, across(get(tiles, k, j).T, lower=True).T)
            rates = across(rerouted(tiles, j, k, k).T, left_side=True, unit_diagonal=True).T
            return store(tiles, j, k, rates), leaks.at[j].add((rates * to_sink).sum(1))

        return lax.fori_loop(k + 1, np.int32(count), finish, (store(tiles, k, k, factor), leaks))

    tiles = weights.reshape(count, width, count, width).transpose(0, 2, 1, 3)
    tiles, _ = loop(count, eliminate, (tiles, leak.reshape(count, width)))
    return tiles.transpose(0, 2, 1, 3).reshape(size, size)


def _back_substitute(factor: Square) -> tuple[Vector, Bool[Array, "*batch"]]:
    """Beside the mass of each state runs a bound on what underflow has cost it.

    The bound is the mass that would gather if every state had an extra inflow of the smallest
    normal number, and is kept in units of that number.
    """
    size, limits = len(factor), np.finfo(factor.dtype)
    pivots = jnp.moveaxis(jnp.diagonal(factor), -1, 0)
    extra_inflow = jnp.maximum(pivots.max(0), 1)

    def settle(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Entries after k hold their answers, and those up to k their inflows so far."""
        mass, doubt = carry
        rates, pivot, state = take(factor, k), take(pivots, k), index_like(mass)
        inflow = jnp.where(pivot == 0, 1, take(mass, k))
        scale = jnp.maximum(inflow, pivot)  # No mass may exceed 1, or a long queue overflows.
        shrink = jnp.where(pivot == 0, 1, pivot / scale)
        own_doubt = jnp.where(pivot == 0, 0, (take(doubt, k) + extra_inflow) / scale)
        shrink, own_mass, own_doubt = lax.optimization_barrier((shrink, inflow / scale, own_doubt))

        def spread(old: Array, own: Array) -> Array:
            return jnp.where(state == k, own, old * shrink + jnp.where(state < k, own * rates, 0))

        return spread(mass, own_mass), spread(doubt, own_doubt)

    mass, doubt = loop(size, settle, (jnp.zeros_like(pivots),) * 2, reverse=True)
    is_exact = doubt <= mass * (limits.eps / limits.tiny) + 64.0 * size**2
    return mass / mass.sum(0), is_exact.all(0) & ((pivots == 0).sum(0) == 1)


back_substitute = batch_last(_back_substitute, LEAF_SIZE)
_small_stationary = batch_last(
    lambda weights: _back_substitute(_eliminate_one_by_one(weights, jnp.zeros_like(weights[0]))),
    LEAF_SIZE,
)
