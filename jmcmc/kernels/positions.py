"""Positions in the fixed shapes and dtypes that the carry of a loop must have."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jmcmc.core.arrays import is_floating


def as_position(position: PyTree) -> PyTree:
    """With arrays of definite dtypes, in place of Python numbers."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), position)


def conform(drawn: PyTree, position: PyTree, source: str) -> PyTree:
    """``drawn`` in the dtypes of ``position``. Raises if that would change its meaning."""
    if jax.tree.structure(drawn) != jax.tree.structure(position):
        raise TypeError(
            f"{source} returned {jax.tree.structure(drawn)}, "
            f"but the position is {jax.tree.structure(position)}."
        )

    def cast(path: tuple, new: Array, old: Array) -> Array:
        new, name = jnp.asarray(new), f"position{jax.tree_util.keystr(path)}"
        if new.shape != old.shape:
            raise ValueError(f"{source} gave {name} shape {new.shape}, but it has {old.shape}.")
        if (is_floating(new) and not is_floating(old)) or (old.dtype == bool != new.dtype):
            raise TypeError(
                f"{source} gave {name} dtype {new.dtype}, but it has {old.dtype}. If it is "
                "continuous, write floats in the start (0.0, not 0)."
            )
        return new.astype(old.dtype)

    return jax.tree.map_with_path(cast, drawn, position)
