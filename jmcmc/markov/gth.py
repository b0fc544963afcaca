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

from jmcmc.core.arrays import computed_once, matmul
from jmcmc.markov.lanes import batch_last, index_like, is_written_out, loop, take, total

Square = Float[Array, "n n *batch"]
Vector = Float[Array, "n *batch"]

LEAF_SIZE = 64


def factorise(weights: Square) -> Square:
    """The factor of a chain. The diagonal of ``weights`` is never read."""
    size = len(weights)
    tile_sizes, padded_size = _plan(size)
    padded = jnp.pad(weights, (0, padded_size - size))  # Isolated states, cut off again below.
    return _eliminate(padded, jnp.zeros_like(padded[0]), tile_sizes)[:size, :size]


def stationary(weights: Square) -> tuple[Vector, Bool[Array, ""]]:
    """The stationary distribution, and whether it is unique and unharmed by underflow.

    Up to ``LEAF_SIZE`` states, ``weights`` may have a trailing batch axis.
    """
    if len(weights) > LEAF_SIZE:
        return back_substitute(factorise(weights))
    return _back_substitute(*_eliminate_one_by_one(weights, jnp.zeros_like(weights[0]))[1:])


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
    least = -(-size // (outer * inner))
    return ((least,) if outer == 1 else (inner * least, least)), outer * inner * least


def _eliminate_one_by_one(weights: Square, leak: Vector) -> tuple[Square, Square, Vector]:
    """The parts of a factor: above its diagonal, below it and on it."""

    def eliminate(block: Array, k: Array) -> tuple[Array, tuple[Array, Vector, Array]]:
        exits, entries = take(block, k), take(block, k, 1)
        column = index_like(exits)
        pivot = total(jnp.where(column > k, exits, 0))
        # A divisor for each entry keeps this out of the update, which then needs no copy.
        is_exit = (column > k) & (pivot != 0)
        to_sink = (column == len(exits) - 1) & (pivot == 0)
        jumps = jnp.where(is_exit, exits, to_sink) / jnp.where(is_exit, pivot, 1)
        entries = computed_once(jnp.where(index_like(entries) > k, entries, 0))
        return block + entries[:, None] * jumps[None], (jumps, entries, pivot)

    size, batch = len(weights), [(0, 0)] * (weights.ndim - 2)
    block, stages = jnp.concatenate([weights, leak[:, None]], 1), []
    # A batch has enough work in each step to repay compiling several shrinking loops.
    stage = size if not batch else 1 if is_written_out(leak) else max(4, -(-size // 4))
    for start in range(0, size, stage):
        steps = jnp.arange(min(stage, size - start), dtype=np.int32)
        block, parts = lax.scan(eliminate, block, steps, unroll=stage == 1)
        jumps, entries, pivots = parts
        block, margin = block[stage:, stage:], [(0, 0), (start, 0), *batch]
        entries = jnp.pad(entries, margin).swapaxes(0, 1)
        stages.append((jnp.pad(jumps[:, :-1], margin), entries, pivots))
    above, below, diagonal = zip(*stages, strict=True)
    return jnp.concatenate(above), jnp.concatenate(below, 1), jnp.concatenate(diagonal)


@partial(batch_last, max_size=LEAF_SIZE)
def leaf(weights: Square, leak: Vector) -> Square:
    """The factor of one tile, whose states also have the exits ``leak``."""
    jumps, rates, pivots = _eliminate_one_by_one(weights, leak)
    is_diagonal = index_like(pivots)[:, None] == index_like(pivots)
    return jnp.where(is_diagonal, pivots[:, None], jumps + rates)


def _eliminate(weights: Square, leak: Vector, tile_sizes: tuple[int, ...]) -> Square:
    """Crout order over tiles. Dynamic loop bounds give one trace per level and waste no work."""
    if not tile_sizes:
        return leaf(weights, leak)
    size, width = len(weights), tile_sizes[0]
    count = size // width
    solve = lax.linalg.triangular_solve

    def get(tiles: Array, i: Array, j: Array) -> Array:
        corner = i * width, j * width
        return lax.dynamic_slice(tiles, corner, (width, width), allow_negative_indices=False)

    def store(tiles: Array, i: Array, j: Array, tile: Array) -> Array:
        corner = i * width, j * width
        return lax.dynamic_update_slice(tiles, tile, corner, allow_negative_indices=False)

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

    return loop(count, eliminate, (weights, leak.reshape(count, width)))[0]


def _back_substitute(factor: Square, pivots: Vector) -> tuple[Vector, Bool[Array, "*batch"]]:
    """Beside the mass of each state runs a bound on what underflow has cost it.

    The bound is the mass that would gather if every state had an extra inflow of the smallest
    normal number, and is kept in units of that number.
    """
    size, limits = len(factor), np.finfo(factor.dtype)
    extra_inflow = jnp.maximum(total(pivots, jnp.maximum), 1)

    def settle(k: Array, both: Array) -> Array:
        """Entries after k hold their answers, and those up to k their inflows so far."""
        rates, pivot, inflows = take(factor, k), take(pivots, k), take(both, k, 1)
        # No mass may exceed 1, or a long queue overflows.
        scale = jnp.where(pivot == 0, 1, jnp.maximum(inflows[0], pivot))
        own = jnp.where(pivot == 0, 1 - is_doubt, inflows + is_doubt * extra_inflow) / scale
        shrink, state = jnp.where(pivot == 0, 1, pivot) / scale, index_like(rates)
        own, shrink = computed_once(own), computed_once(shrink)
        spread = both * shrink + own[:, None] * jnp.where(state < k, rates, 0)
        return jnp.where(state == k, own[:, None], spread)

    both = jnp.zeros((2, *pivots.shape), factor.dtype)
    is_doubt = index_like(both[:, 0]).astype(factor.dtype)
    mass, doubt = loop(size, settle, both, reverse=True)
    is_exact = doubt <= mass * (limits.eps / limits.tiny) + 64.0 * size**2
    is_unique = total((pivots == 0).astype(np.int32)) == 1
    return mass / total(mass), total(is_exact, jnp.logical_and) & is_unique


def back_substitute(factor: Square) -> tuple[Vector, Bool[Array, ""]]:
    """The results of ``stationary``, from a factor."""
    return batch_last(_back_substitute, LEAF_SIZE)(factor, jnp.diagonal(factor))
