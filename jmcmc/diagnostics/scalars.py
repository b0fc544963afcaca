"""Applying a statistic to every scalar of a pytree of draws, a block of scalars at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from jmcmc.core.arrays import AnyArray, is_floating, is_key, is_traced
from jmcmc.core.inputs import is_number_list
from jmcmc.diagnostics.moments import Values, as_series

Statistic = Callable[..., Float[AnyArray, "columns ..."]]
"""Takes an array of shape (columns, chains, draws), and any hashable options."""

# NumPy's temporaries should stay in the cache. Compiled code needs blocks only to bound memory.
_HOST_BLOCK_SIZE = 2**15
_TRACED_BLOCK_SIZE = 2**21


def as_draws(draws: PyTree) -> PyTree:
    """Leaves as arrays of shape (chains, draws, ...). NumPy's float64 is not narrowed."""
    shapes: dict[tuple[int, ...], str] = {}

    def convert(path: tuple, leaf: Any) -> AnyArray:
        name = "draws" + jax.tree_util.keystr(path)
        if hasattr(leaf, "columns"):
            raise TypeError(
                f"{name} is a table, whose rows would be taken for chains. For one chain, pass "
                "{name: column.to_numpy()[None] for name, column in table.items()}."
            )
        if not isinstance(leaf, jax.Array):
            leaf = jnp.asarray(leaf) if is_traced(leaf) else np.asarray(leaf)
        if is_key(leaf) or not (leaf.dtype.kind in "biu" or is_floating(leaf)):
            raise TypeError(f"{name} must hold real numbers, but it has dtype {leaf.dtype}.")
        if leaf.ndim < 2 or 0 in leaf.shape[:2]:
            raise ValueError(
                f"{name} must have shape (chains, draws, ...), but it has shape {leaf.shape}. "
                "Pass samples.draws, or for a single chain add an axis with chain[None]."
            )
        shapes.setdefault(leaf.shape[:2], name)
        return leaf

    draws = jax.tree.map_with_path(convert, draws, is_leaf=_is_one_array)
    if len(shapes) != 1:
        found = " and ".join(f"{name} has {shape}" for shape, name in shapes.items())
        raise ValueError(
            "draws must be arrays with the same leading axes (chains, draws), but "
            f"{found or 'it is empty'}."
        )
    return draws


def _is_one_array(node: Any) -> bool:
    """Nested lists of numbers, or a list of scalar chains."""
    if not isinstance(node, list) or not node:
        return False
    return is_number_list(node) or all(getattr(chain, "ndim", 0) == 1 for chain in node)


def map_scalars(statistic: Statistic, draws: PyTree, *options: Any) -> PyTree:
    """A pytree like one draw. Axes that the statistic adds come after those of each leaf.

    Concrete draws are handled by NumPy, so nothing compiles. JAX arrays come back as JAX arrays.
    """
    leaves, structure = jax.tree.flatten(as_draws(draws))
    if is_traced(leaves):
        return jax.tree.unflatten(structure, _map_traced(statistic, options, leaves))
    results = [_map_on_host(statistic, options, leaf) for leaf in leaves]
    pairs = zip(results, leaves, strict=True)
    return jax.tree.unflatten(structure, [like_input(result, leaf) for result, leaf in pairs])


def like_input(result: AnyArray, draws: AnyArray) -> AnyArray:
    return jax.device_put(result) if isinstance(draws, jax.Array) else result[()]


def _as_values(leaf: AnyArray) -> Values:
    return leaf.reshape(*leaf.shape[:2], math.prod(leaf.shape[2:]))


def _working_dtype(leaf: AnyArray, for_integers: Any) -> Any:
    return jnp.promote_types(leaf.dtype, np.float32) if is_floating(leaf) else for_integers


@np.errstate(all="ignore")
def _map_on_host(statistic: Statistic, options: tuple, leaf: AnyArray) -> np.ndarray:
    values, dtype = _as_values(np.asarray(leaf)), _working_dtype(leaf, np.float64)
    chains, draws, columns = values.shape
    width = max(_HOST_BLOCK_SIZE // (chains * draws), 1)
    blocks = (values[..., start : start + width] for start in range(0, max(columns, 1), width))
    result = np.concatenate(
        [statistic(as_series(block).astype(dtype, copy=False), *options) for block in blocks]
    )
    return result.reshape(leaf.shape[2:] + result.shape[1:])


@partial(jax.jit, static_argnums=(0, 1))
def _map_traced(statistic: Statistic, options: tuple, leaves: list[AnyArray]) -> list[AnyArray]:
    """All leaves pass through the statistic together, so that it is compiled once."""
    dtypes = [_working_dtype(leaf, jnp.result_type(float)) for leaf in leaves]
    parts = [as_series(_as_values(leaf)).astype(jnp.result_type(*dtypes)) for leaf in leaves]
    series = jnp.concatenate(parts)
    num_blocks = min(max(math.ceil(series.size / _TRACED_BLOCK_SIZE), 1), max(len(series), 1))
    series = jnp.pad(series, [(0, -len(series) % num_blocks), (0, 0), (0, 0)])
    blocks = series.reshape(num_blocks, len(series) // num_blocks, *series.shape[1:])
    result = jax.lax.map(lambda block: statistic(block, *options), blocks)
    trailing = result.shape[2:]
    pieces = jnp.split(result.reshape(len(series), *trailing), np.cumsum(list(map(len, parts))))
    return [
        piece.reshape(leaf.shape[2:] + trailing).astype(dtype)
        for piece, leaf, dtype in zip(pieces[:-1], leaves, dtypes, strict=True)
    ]
