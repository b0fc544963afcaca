"""Draws of an index from weights: alias tables for many draws, and search for few."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jmcmc.core.arrays import AnyArray, is_traced, namespace
from jmcmc.core.guard import refuse_derivative, sensitivity
from jmcmc.core.inputs import as_float_array, as_key
from jmcmc.variates import alias, batches
from jmcmc.variates.batches import Shape

_CHOICE = (
    "The choice of an index has no derivative in the weights, so its term would be lost. Sum over "
    "the choices with their probabilities, or use jmcmc.expectation. For draws as data, pass "
    "jax.lax.stop_gradient(weights)."
)


def discrete(
    key: Array, weights: Any = None, shape: int | Shape = (), *, log_weights: Any = None
) -> Int[Array, "..."]:
    """Draw indices with probabilities in proportion to ``weights``, or to ``exp(log_weights)``.

    Bad weights raise an error. If they are traced, and so cannot be seen, every index is −1.

    >>> discrete(key, [5, 15, 9, 1], (1000,))
    """
    key, shape = as_key(key), batches.as_shape(shape)
    weights = as_weights(weights, log_weights)
    return refuse_choice_derivative(draw_indices(key, weights, shape), weights)


def refuse_choice_derivative(draws: Any, weights: AnyArray) -> Any:
    token = sensitivity(weights)
    if not is_traced(token):
        return draws
    # The guard is kept off the draws themselves, which may have derivatives of their own.
    zero = refuse_derivative(np.False_, token, _CHOICE)
    return jax.tree.map(lambda leaf: leaf + zero, draws)


def as_weights(weights: Any, log_weights: Any) -> Float[AnyArray, " n"]:
    """Weights whose largest is 1. If traced weights are bad, some are negative or NaN."""
    if (weights is None) == (log_weights is None):
        raise TypeError("Pass either weights or log_weights, but not both.")
    is_log = weights is None
    name, given = ("log_weights", log_weights) if is_log else ("weights", weights)
    with np.errstate(over="ignore"):
        values = as_float_array(name, given)
    dtype = jnp.promote_types(values.dtype, np.float32)
    if values.ndim != 1 or not values.size:
        raise ValueError(
            f"{name} must be a vector with at least one entry, but its shape is {values.shape}. "
            "For several rows, map the whole call over them with jax.vmap."
        )
    if is_traced(values):
        values = values.astype(dtype)
    else:  # Rescaled before rounding, since 1e-50 is zero in float32.
        values = np.asarray(given, np.float64)
        _check(name, values, -np.inf if is_log else 0.0)
    xp, top = namespace(values), values.max()
    if is_log:
        return xp.exp(values - top).astype(dtype)
    root = xp.sqrt(top)  # The reciprocal of a weight near the top of the range flushes to zero.
    return (values / root * (1 / root)).astype(dtype)


def _check(name: str, values: np.ndarray, nothing: float) -> None:
    if not (values.min() >= nothing and values.max() < np.inf):
        index = np.argmin((values >= nothing) & (values < np.inf))
        rule = "finite or -inf" if nothing else "finite and not negative; for logs, use log_weights"
        raise ValueError(f"{name}[{index}] is {values[index]}, but {name} must be {rule}.")
    if values.max() == nothing:
        raise ValueError(f"{name} are all {nothing:g}. Give at least one entry some weight.")


@jax.jit(static_argnames="shape")
def draw_indices(key: Array, weights: Float[Array, " n"], shape: Shape) -> Int[Array, "..."]:
    weights, count = lax.stop_gradient(weights), math.prod(shape)
    # Building a table costs about as much as one search for each weight.
    if count < max(len(weights), 2048):
        look_up = partial(_search, running_sums(weights))
    else:
        look_up = partial(alias.draw, alias.build(weights))
    is_valid = jnp.all(weights >= 0)

    def draw(index: Array) -> Array:
        return jnp.where(is_valid, look_up(batches.words(key, index)), -1)

    return batches.tabulate(draw, count).reshape(shape)


def running_sums(weights: Float[Array, " n"]) -> alias.Words:
    """In 64-bit fixed point, where no weight is lost beside a large sum."""
    scaled = weights * (2.0**31 / weights.sum())
    whole = jnp.floor(scaled)
    terms = whole.astype(np.uint32), ((scaled - whole) * 2.0**32).astype(np.uint32)
    return alias.running_sum(terms)


def _search(running_sums: alias.Words, words: alias.Words) -> Int[Array, " count"]:
    highs, lows = running_sums
    high, low = _times_fraction((highs[-1], lows[-1]), words)

    def halve(found: Array, stride: AnyArray) -> tuple[Array, None]:
        probe = jnp.minimum(found + stride, len(highs)) - 1
        is_passed = (highs[probe] < high) | ((highs[probe] == high) & (lows[probe] <= low))
        return found + stride * is_passed, None

    strides = 2 ** np.arange(len(highs).bit_length(), dtype=np.int32)[::-1]
    return lax.scan(halve, jnp.zeros(high.shape, np.int32), strides)[0]


def _times_fraction(total: alias.Words, fraction: alias.Words) -> alias.Words:
    """The upper 64 bits of a product, rounded down."""
    total_high, total_low = (jnp.broadcast_to(word, fraction[0].shape) for word in total)
    high, low = lax.mulhi(total_high, fraction[0]), total_high * fraction[0]
    for term in (lax.mulhi(total_high, fraction[1]), lax.mulhi(total_low, fraction[0])):
        low = low + term
        high = high + (low < term)
    return high, low
