"""Many quantiles from few evaluations of a distribution function.

Each halving of either tail is cut into equal cells. A polynomial through exact quantiles stands
for the quantile function on a cell if it matches further exact quantiles in between. Levels in
the other cells, which hold the edges of atoms, gaps and the far tails, are searched one by one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jmcmc.core.arrays import any_in_batch, matmul
from jmcmc.variates import batches

Search = Callable[[Float[Array, " n"]], Float[Array, " n"]]

MIN_DRAWS = 2**14
"""For fewer draws, the table costs more than it saves."""

_NUM_OCTAVES = 14
_CELL_BITS = 4
_CELLS_PER_TAIL = _NUM_OCTAVES << _CELL_BITS
_SEARCH_BLOCK = 512
_GROUP = 16


class _Accuracy(NamedTuple):
    degree: int
    level_error: float


_ACCURACY = {4: _Accuracy(3, 2e-6), 8: _Accuracy(5, 1e-10)}


def quantiles(
    search: Search, levels: Callable[[Array], Array], count: int
) -> Float[Array, " count"]:
    """``search(levels(arange(count)))`` to within the table's accuracy, for levels in (0, 1)."""
    coefficients = _fit(search, jax.eval_shape(levels, np.uint32(0)).dtype)

    def interpolate(index: Array) -> Array:
        # One gather for each power: with a gather of whole rows, JAX 0.10 is ten times slower.
        cell, offset = lax.optimization_barrier(_locate(levels(index)))
        values, *lower = (row.at[cell].get(mode="promise_in_bounds") for row in coefficients[::-1])
        for coefficient in lower:
            values = values * offset + coefficient
        return values

    return _fill_missing(batches.tabulate(interpolate, count), lambda index: search(levels(index)))


def _fill_missing(values: Array, exact: Callable[[Array], Array]) -> Array:
    """Replace each NaN by ``exact(index)``, gathering the NaNs so that no search is wasted."""
    counts = lax.reduce_window(
        jnp.isnan(values).astype(np.int32),
        np.int32(0),
        lax.add,
        [_GROUP],
        [_GROUP],
        [(0, -len(values) % _GROUP)],
    )
    ends = jnp.cumsum(counts, dtype=np.int32)

    def fill(state: tuple[Array, Array]) -> tuple[Array, Array]:
        num_filled, values = state
        wanted = num_filled + jnp.arange(_SEARCH_BLOCK, dtype=np.int32)
        group = jnp.searchsorted(ends, wanted, side="right")
        members = values.at[group[:, None] * _GROUP + np.arange(_GROUP)].get(
            mode="fill", fill_value=0
        )
        rank = wanted - jnp.maximum(ends[group] - counts[group], num_filled)
        place = jnp.sum(
            jnp.cumsum(jnp.isnan(members), axis=1, dtype=np.int32) <= rank[:, None], axis=1
        )
        index = (group * _GROUP + place).astype(np.uint32)
        return num_filled + _SEARCH_BLOCK, values.at[index].set(exact(index), mode="drop")

    def is_unfinished(state: tuple[Array, Array]) -> Array:
        return any_in_batch(state[0] < ends[-1])

    return lax.while_loop(is_unfinished, fill, (jnp.int32(0), values))[1]


def _locate(levels: Array) -> tuple[Array, Array]:
    """Each level's cell and its place there, from −1 to 1: the leading and trailing bits."""
    info = np.finfo(levels.dtype)
    integer, shift = np.dtype(f"int{info.bits}"), info.nmant - _CELL_BITS
    first = np.array(2.0 ** -(_NUM_OCTAVES + 1), levels.dtype).view(integer)
    bits = lax.bitcast_convert_type(jnp.minimum(levels, 1 - levels), integer) - first
    cell = jnp.minimum(bits >> shift, _CELLS_PER_TAIL - 1)
    offset = (bits - (cell << shift)).astype(levels.dtype) * 2.0 ** (1 - shift) - 1
    cell = jnp.where(cell < 0, 2 * _CELLS_PER_TAIL, cell + _CELLS_PER_TAIL * (levels > 0.5))
    return cell.astype(np.uint32), offset


def _fit(search: Search, dtype: Any) -> Float[Array, "degree+1 cells+1"]:
    """Polynomial coefficients by cell: NaN where they fail, and in a last cell for the tails."""
    degree, level_error = _ACCURACY[dtype.itemsize]
    octave, part = np.divmod(np.arange(_CELLS_PER_TAIL), 2**_CELL_BITS)
    width = 2.0 ** (octave - _NUM_OCTAVES - 1 - _CELL_BITS)
    nodes = -np.cos(np.linspace(0, np.pi, 2 * degree + 1))
    tail = width * (2**_CELL_BITS + part + (nodes[:, None] + 1) / 2)
    levels = np.concatenate([tail, 1 - tail], axis=1).astype(dtype)
    exact = search(jnp.asarray(levels.ravel())).reshape(levels.shape)

    powers = np.vander(nodes, degree + 1, increasing=True)
    rise = exact - exact[0]
    coefficients = matmul(np.linalg.inv(powers[::2]).astype(dtype), rise[::2])
    error = abs(matmul(powers.astype(dtype), coefficients) - rise).max(0)
    share = np.tile(np.minimum(level_error / width, 2.0**-6), 2).astype(dtype)
    rounding = 2 * np.finfo(dtype).eps * abs(exact[0])
    # Whole numbers stay whole, even if each has less mass than the error allowed.
    is_lattice = jnp.all(exact == jnp.round(exact), axis=0) & (rounding < 2)
    is_accurate = (rise[-1] == 0) | ((error <= share * abs(rise[-1]) + rounding) & ~is_lattice)
    coefficients = jnp.where(is_accurate, coefficients.at[0].add(exact[0]), np.nan)
    return jnp.pad(coefficients, ((0, 0), (0, 1)), constant_values=np.nan)
