"""The empirical distribution function, and probabilities of intervals."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Real

from jmcmc.core.arrays import is_traced, spoil, to_host
from jmcmc.core.guard import refuse_derivative, sensitivity
from jmcmc.core.inputs import as_array, as_float_array
from jmcmc.core.staging import Staged
from jmcmc.variates import batches, floats

_STEPS = (
    "The empirical distribution function is a staircase, so its derivative in the draws would be "
    "zero. Average a smooth function of the draws, or pass jax.lax.stop_gradient(draws)."
)
_CLOSED = {
    "right": (False, False),
    "both": (True, False),
    "left": (True, True),
    "neither": (False, True),
}
"""At which ends of an interval F is read just below the end."""


class EmpiricalDistribution(eqx.Module):
    """The share of draws that are at most ``x``, for any array ``x``."""

    sorted_draws: Real[Array, " n"]

    def __call__(self, x: Any) -> Float[Array, "..."]:
        return _share_at_most(self.sorted_draws, as_array("x", x))


@jax.jit
def _share_at_most(sorted_draws: Array, x: Array) -> Array:
    count = jnp.searchsorted(sorted_draws, x, side="right").astype(jnp.result_type(x, float))
    return spoil(count / len(sorted_draws), ~jnp.isnan(x) & ~jnp.isnan(sorted_draws[-1]))


def ecdf(draws: Any) -> EmpiricalDistribution:
    """The empirical distribution function of all the numbers in ``draws``.

    >>> ecdf([3, 1, 2, 2])(2)  # 0.75
    """
    draws = to_host(as_array("draws", draws))
    if not draws.size:
        raise ValueError("draws is empty. Pass at least one number.")
    if is_traced(draws):
        return EmpiricalDistribution(
            jnp.sort(refuse_derivative(draws, sensitivity(draws), _STEPS), axis=None)
        )
    if np.isnan(draws).any():
        raise ValueError(f"draws holds {np.isnan(draws).sum()} NaN values. Drop them first.")
    return EmpiricalDistribution(jax.device_put(np.sort(draws, axis=None)))


def interval_probability(
    cdf: Callable[[Array], Any],
    lower: Any,
    upper: Any,
    *,
    closed: Literal["right", "both", "left", "neither"] = "right",
) -> Float[Array, "..."]:
    """P(lower < X ≤ upper) = F(upper) − F(lower). The ends broadcast, and may be infinite.

    ``closed`` says which ends belong to the interval, so the mass of an atom is
    ``interval_probability(cdf, x, x, closed="both")``.
    """
    if closed not in _CLOSED:
        raise ValueError(f"closed must be one of {list(_CLOSED)}, but it is {closed!r}.")
    lower, upper = to_host((as_float_array("lower", lower), as_float_array("upper", upper)))
    if not is_traced(lower, upper) and not np.all(lower <= upper):
        raise ValueError(f"An interval needs lower <= upper, but they are {lower} and {upper}.")
    point = jax.ShapeDtypeStruct((), jnp.result_type(lower, upper, np.float32))
    staged = batches.stage_scalar("cdf", cdf, point, "Map over distributions with jax.vmap.")
    return _probability(staged, lower, upper, closed)


@jax.jit(static_argnames="closed")
def _probability(cdf: Staged, lower: Array, upper: Array, closed: str) -> Array:
    ends = jnp.stack(jnp.broadcast_arrays(lower, upper))
    ends = ends.astype(jnp.result_type(ends, np.float32))
    is_infinite = jnp.isinf(ends)
    # An infinite end is read at the other one, which keeps NaN out of the derivatives.
    points = jnp.where(is_infinite, jnp.where(is_infinite[::-1], 1, ends[::-1]), ends)
    if any(_CLOSED[closed]):
        fixed, is_below = lax.stop_gradient(points), np.array(_CLOSED[closed])
        below = floats.just_before(jnp.vectorize(lax.stop_gradient(cdf)), fixed)
        points = jnp.where(is_below, below.T, fixed.T).T + (points - fixed)
    values = jnp.where(is_infinite, ends > 0, jnp.vectorize(cdf)(points).astype(ends.dtype))
    difference = values[1] - values[0]
    return spoil(jnp.where(difference < 0, 0, difference), lower <= upper)
