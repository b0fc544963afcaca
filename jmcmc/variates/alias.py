"""Walker's alias method: constant-time draws from a table that is built without a sweep.

Scale n weights to a mean of 1 and give each a column of height 1. A light entry fills the rest of
its column from a heavy one; a heavy entry that gives too much refills from the next heavy one.
With deficits and excesses laid end to end, who gives to whom is a search in two running sums.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from jmcmc.core import noise
from jmcmc.core.arrays import computed_once

Words = tuple[UInt32[Array, "..."], UInt32[Array, "..."]]
"""64 bits, the high word first."""

_ENTRIES_AT_ONCE = 2**14


class AliasTable(NamedTuple):
    """Column ``i`` gives ``i`` with probability ``threshold[i]``, and otherwise ``alias[i]``."""

    threshold: Float[Array, "*batch n"]
    alias: Int[Array, "*batch n"]


@jax.jit
def build(weights: Float[Array, "*batch n"]) -> AliasTable:
    """One table for each row of ``weights``, which need not sum to 1.

    The caller checks that weights are finite, not negative and not all zero. An entry below the
    mean keeps its probability to rounding, however small; the others share an error of a few
    roundings of 1. The table has no derivative.
    """
    weights = lax.stop_gradient(weights).astype(jnp.promote_types(weights.dtype, np.float32))
    if weights.ndim == 1:
        return AliasTable(*_build_row(weights))
    rows = weights.reshape(-1, weights.shape[-1])
    # A few rows at a time, so that the scratch arrays stay in cache.
    most = max(1, _ENTRIES_AT_ONCE // rows.shape[1])
    count = max(1, -(-len(rows) // most))
    chunks = jnp.pad(rows, ((0, -len(rows) % count), (0, 0))).reshape(count, -1, rows.shape[1])
    table = lax.map(jax.vmap(_build_row), chunks)
    return AliasTable(*(part.ravel()[: weights.size].reshape(weights.shape) for part in table))


@jax.jit
def build_ragged(
    weights: Float[Array, " n"],
    rows: Int[Array, " n"],
    starts: Int[Array, " rows"],
    lengths: Int[Array, " rows"],
) -> AliasTable:
    """Tables for rows of any lengths, laid end to end. An alias is a position in the whole."""
    weights, index = lax.stop_gradient(weights), jnp.arange(len(weights), dtype=np.int32)
    largest = jax.ops.segment_max(weights, rows, len(starts))[rows]
    heaviest = jax.ops.segment_max(jnp.where(weights == largest, index, 0), rows, len(starts))
    weights = jnp.where(largest > 0, weights / largest, 1)
    # Summed as a tree, since a scatter would add a long row's roundings in sequence.
    totals = lax.associative_scan(_add_within_rows, (weights, rows))[0][starts + lengths - 1]
    height = jnp.minimum(weights * (lengths / totals).astype(weights.dtype)[rows], lengths[rows])
    bounds = starts[rows], (starts + lengths)[rows]
    return AliasTable(*_pair(height, heaviest[rows], *bounds, lengths.max()))


def _add_within_rows(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    return right[0] + jnp.where(left[1] == right[1], left[0], 0), right[1]


def draw(table: AliasTable, words: Words, rows: tuple[Array, ...] = ()) -> Int[Array, "..."]:
    """One index for each pair of random words, such as ``noise.threefry`` gives.

    ``rows`` holds an index array for each batch axis of the table, and broadcasts with the words.
    """
    column, height = locate(words, table.alias.shape[-1], table.threshold.dtype)
    threshold, alias = (_read(part, *rows, column) for part in table)
    return jnp.where(height <= threshold, column, alias)


def pick_by_masks(table: AliasTable, row: Array, place: tuple[Array, Array]) -> Array:
    """As ``draw``, from the result of ``locate``, and with no branch for a CPU to mispredict."""
    column, height = place
    index = row.astype(np.uint32), column.astype(np.uint32)  # These take half the work to clamp.
    threshold, alias = (_read(part, *index) for part in table)
    bits = 8 * threshold.dtype.itemsize  # Floats of one sign sort as their bits do.
    room, used = (lax.bitcast_convert_type(x, f"int{bits}") for x in (abs(threshold), height))
    overflows = ((room - used) >> (bits - 1)).astype(column.dtype)
    return column ^ ((column ^ alias) & overflows)


def locate(words: Words, num_columns: int | Array, dtype: np.dtype) -> tuple[Array, Array]:
    """A uniform column and a height in (0, 1]: the whole and fractional parts of one product."""
    high, low = words
    count = jnp.uint32(num_columns)
    partial_fraction = high * count
    fraction = partial_fraction + lax.mulhi(low, count)
    column = lax.mulhi(high, count) + (fraction < partial_fraction)
    return column.astype(np.int32), noise.uniform((fraction, low * count), dtype)


def _build_row(weights: Float[Array, " n"]) -> tuple[Array, Array]:
    size = len(weights)
    largest = weights.max()
    heaviest = jnp.where(weights == largest, jnp.arange(size, dtype=np.int32), 0).max()
    # Two half steps: the reciprocal of a weight near the top of the range would flush to zero.
    half_scale = jnp.ldexp(jnp.ones((), weights.dtype), -(jnp.frexp(largest)[1] // 2))
    weights = lax.optimization_barrier(weights * half_scale) * half_scale
    # The minimum stops a fused multiply-add from giving each use of the heights its own rounding.
    height = jnp.minimum(weights * (size / weights.sum()), size)
    # XLA sums in blocks of 16, and is several times slower if it has to pad the last itself.
    height = computed_once(jnp.pad(height, (0, -size % 16), constant_values=1))
    threshold, alias = _pair(height, heaviest, None, size, size)
    return threshold[:size], alias[:size]


def _pair(
    height: Float[Array, " n"], heaviest: Array, start: Array | None, stop: Any, longest: Any
) -> tuple[Array, Array]:
    """Thresholds and aliases. Each entry's row spans ``start`` to ``stop``, with mean height 1."""
    size = len(height)
    index = jnp.arange(size, dtype=np.int32)
    is_heavy = height > 1

    # Fixed point, since a float32 running sum of 10,000 terms has only three digits left.
    gap = jnp.abs(height - 1)
    whole = jnp.floor(gap).astype(np.uint32)
    fraction = ((gap - jnp.floor(gap)) * 2.0**32).astype(np.uint32)
    is_member = jnp.stack([~is_heavy, is_heavy])
    sums = running_sum((whole * is_member, fraction * is_member))
    if start is not None:
        earlier = [jnp.pad(words, ((0, 0), (1, 0)))[:, start] for words in sums]
        sums = _subtract(sums, (earlier[0], earlier[1]))
    wholes, fractions = (words.ravel() for words in sums)  # The deficits, then the excesses.

    # A light entry seeks the first excess to end after its deficit starts, and a heavy entry
    # the first deficit to end no sooner than its excess.
    own = tuple(jnp.where(is_heavy, words[1], words[0]) for words in sums)
    bound = _subtract(own, (whole * ~is_heavy, fraction * ~is_heavy))
    offset = jnp.where(is_heavy, 0, size).astype(np.int32)

    def halve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        found, stride = carry
        probe = offset + jnp.minimum(found + stride, stop) - 1
        high, low = _read(wholes, probe), _read(fractions, probe)
        is_low_before = jnp.where(is_heavy, low < bound[1], low <= bound[1])
        is_before = (high < bound[0]) | ((high == bound[0]) & is_low_before)
        return jnp.minimum(found + stride * is_before, stop), stride // 2

    first = jnp.zeros_like(index) if start is None else start
    stride = 1 << (31 - lax.clz(jnp.int32(longest)))
    partner, _ = lax.while_loop(lambda carry: carry[1] > 0, halve, (first, stride))

    overshoot = (fractions[jnp.minimum(partner, size - 1)] - own[1]).astype(height.dtype)
    kept = jnp.where(partner < stop, 1 - overshoot * 2.0**-32, 1)
    later_heavy = jnp.append(jnp.where(is_heavy, index, size)[1:], np.int32(size))
    alias = jnp.where(is_heavy, lax.cummin(later_heavy, reverse=True), partner)
    # What rounding leaves over goes to the heaviest entry, never to one of weight zero.
    return jnp.where(is_heavy, kept, height), jnp.where(alias < stop, alias, heaviest)


def _read(array: Array, *index: Array) -> Array:
    """``array[index]``, for indices that are known to be in range."""
    array = jnp.asarray(array)
    if all(part.ndim == 0 for part in index):
        # XLA compiles a loop as one kernel if it reads only small slices of unreshaped arrays.
        cell = lax.dynamic_slice(array, index, (1,) * array.ndim, allow_negative_indices=False)
        return cell.reshape(())
    flat = sum(part * math.prod(array.shape[axis + 1 :]) for axis, part in enumerate(index))
    return array.ravel().at[flat].get(mode="promise_in_bounds", wrap_negative_indices=False)


def running_sum(terms: Words) -> Words:
    low = jnp.cumsum(terms[1], axis=-1, dtype=np.uint32)
    return jnp.cumsum(terms[0] + (low < terms[1]), axis=-1, dtype=np.uint32), low


def _subtract(left: tuple[Array, ...], right: Words) -> Words:
    return left[0] - right[0] - (left[1] < right[1]), left[1] - right[1]
