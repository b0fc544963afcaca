"""Searching the floating-point numbers in order, which needs no bracket and no tolerance."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jmcmc.core.arrays import AnyArray


def _rank(value: Float[AnyArray, "..."]) -> Int[Array, "..."]:
    """Consecutive integers for consecutive floats. Subnormals, which CPUs flush, count as zero."""
    info = np.finfo(value.dtype)
    bits = lax.bitcast_convert_type(jnp.minimum(abs(value), info.max), f"int{info.bits}")
    magnitude = jnp.maximum(bits - (2**info.nmant - 1), 0)
    return jnp.where(value < 0, -magnitude, magnitude)


def _value(rank: Int[Array, "..."], dtype: Any) -> Float[Array, "..."]:
    magnitude = lax.bitcast_convert_type(abs(rank) + (2 ** np.finfo(dtype).nmant - 1), dtype)
    return jnp.where(rank == 0, 0, jnp.where(rank < 0, -magnitude, magnitude))


def neighbour(value: Float[AnyArray, "..."], steps: Any) -> Float[Array, "..."]:
    """The float that lies ``steps`` above ``value``. It has no derivative."""
    return _value(_rank(lax.stop_gradient(value)) + steps, value.dtype)


def is_early_step(points: Float[Array, "..."]) -> Bool[Array, "..."]:
    """Whether rounding makes ``floor(x + 1)``, as in JAX's Poisson ``cdf``, step up here."""
    whole = jnp.ceil(jnp.maximum(points, 0))
    return (points + 1 == whole + 1) & (neighbour(points, -1) + 1 < whole + 1)


def just_before(function: Callable[[Array], Array], points: Array) -> Float[Array, "..."]:
    """Where an elementwise ``function`` has its limit from the left. It has no derivative."""
    points = lax.stop_gradient(points)
    early = jnp.where(points == 0, -np.finfo(points.dtype).eps / 4, neighbour(points, -1))
    there, here = lax.stop_gradient(function(jnp.stack([early, points])))
    return neighbour(jnp.where(is_early_step(early) & (there == here), early, points), -1)


def spread(lower: Float[Array, ""], upper: Float[Array, ""], count: int) -> Float[Array, " count"]:
    """Points from ``lower`` to ``upper`` with equally many floats between them."""
    first, last = _rank(lower), _rank(upper)
    index = jnp.arange(count, dtype=first.dtype)
    ranks = jnp.minimum(first + index * (last // count - first // count), last)
    return _value(jnp.where(index == count - 1, last, ranks), lower.dtype)


def first_reaching(
    function: Callable[[Array], Array],
    levels: Float[Array, " n"],
    lower: Float[AnyArray, ""],
    upper: Float[AnyArray, ""],
) -> Float[Array, " n"]:
    """For each level, the least x in the bounds with ``function(x) >= level``, or ``upper``."""

    def halve(_: Array, bracket: Array) -> Array:
        below, above = bracket
        middle = (below | above) - ((below ^ above) >> 1)  # The mean, rounded up, never overflows.
        is_reached = function(_value(middle, levels.dtype)) >= levels
        return jnp.where(is_reached ^ np.array([[True], [False]]), middle, bracket)

    ends = jnp.stack([_rank(lower) - 1, _rank(upper)])
    bracket = jnp.broadcast_to(ends[:, None], (2, len(levels)))
    return _value(lax.fori_loop(0, np.finfo(levels.dtype).bits, halve, bracket)[1], levels.dtype)
