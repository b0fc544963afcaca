"""Small moves of the leaves that are being differentiated, to see what moves with them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from jmcmc.core.vetting import Mask

T = TypeVar("T")

_RELATIVE_NUDGE = 1e-3
_ABSOLUTE_NUDGES = (0.0, 1e-4, 0.1)


def shifted(tree: T, mask: Mask, absolute: Any, relative: Any = 0) -> T:
    """Along an irregular direction, so that the shifts of two parameters cannot cancel."""

    def shift(number: int, leaf: Array) -> Array:
        pattern = jnp.cos(jnp.arange(leaf.size) + 0.37 * number).reshape(leaf.shape)
        return (leaf * (1 + relative * pattern) + absolute * pattern).astype(leaf.dtype)

    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        shift(number, jnp.asarray(leaf)) if mask[number] else leaf
        for number, leaf in enumerate(leaves)
    )


def under_nudges(
    test: Callable[[T], Bool[Array, " places"]],
    tree: T,
    mask: Mask,
    is_suspect: Bool[Array, " places"],
) -> Bool[Array, "sizes 2 places"]:
    """Which suspect places pass ``test``, for nudges of each size and sign. Free if none is."""

    def attempt(number: Array, results: Array) -> Array:
        size, side = jnp.divmod(number, 2)
        sign, absolute = 1 - 2 * side, jnp.array(_ABSOLUTE_NUDGES)[size]
        nudged = shifted(tree, mask, sign * absolute, sign * _RELATIVE_NUDGE)
        return results.at[size, side].set(is_suspect & test(nudged))

    results = jnp.zeros((len(_ABSOLUTE_NUDGES), 2, len(is_suspect)), bool)
    return lax.fori_loop(0, 2 * len(_ABSOLUTE_NUDGES) * is_suspect.any(), attempt, results)
