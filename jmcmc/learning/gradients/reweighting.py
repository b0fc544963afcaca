"""A mean over draws whose derivatives, of every order, estimate those of the expectation.

Each draw has the weight p(x; θ) / p(x; θ₀), which is 1 at the θ₀ that it was drawn at. The first
derivative of the weighted mean is then E[∂f] + Cov(f, ∂log p). A sample covariance is too small by
about 1 / ESS; the jackknife over batches of draws removes that, and gives standard errors.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, PyTree

from jmcmc.core.arrays import AnyArray
from jmcmc.core.guard import tangent_only
from jmcmc.core.target import Scalar
from jmcmc.core.trees import take

_NUM_BATCHES = 32
_SHORTEST_PART = 64


def batch_edges(num_chains: int, num_draws: int) -> Int[np.ndarray, " batches+1"]:
    """Nearly independent runs of pooled draws: groups of chains, or long parts of one."""
    if num_chains >= _NUM_BATCHES:
        return np.arange(_NUM_BATCHES + 1) * num_chains // _NUM_BATCHES * num_draws
    parts = min(math.ceil(_NUM_BATCHES / num_chains), num_draws // _SHORTEST_PART)
    parts = max(parts, 2 if num_chains == 1 else 1)
    return np.arange(num_chains * parts + 1) * num_draws // parts


def reweighted_mean(
    evaluate: Callable[[PyTree], tuple[Scalar, PyTree]],
    draws: PyTree,
    edges: np.ndarray,
    chunk_size: int,
) -> tuple[PyTree, PyTree]:
    """The mean, and the batches' errors on a leading axis. Their squares sum to its variance.

    ``evaluate`` maps one of the pooled ``draws`` to its log density and the values to average.
    """
    sizes = np.diff(edges)
    num_steps = math.ceil(sizes.max() / max(chunk_size // len(sizes), 1))
    width = math.ceil(sizes.max() / num_steps)
    # Measuring from one draw keeps large offsets from cancelling in derivatives.
    first_logdensity, first_values = evaluate(take(draws, 0))
    origin = lax.stop_gradient(first_values)

    def batch_sums(start: AnyArray, stop: AnyArray) -> tuple[Array, PyTree]:
        index = start + jnp.arange(width)
        logdensities, values = jax.vmap(evaluate)(take(draws, jnp.minimum(index, stop - 1)))
        weights = (index < stop) * jnp.exp(tangent_only(logdensities - first_logdensity))
        return weights.sum(), jax.tree.map(
            lambda value, zero: (_along(weights, value) * (value - zero)).sum(0), values, origin
        )

    def chunk_sums(step: Any) -> tuple[Array, PyTree]:
        return jax.vmap(batch_sums)(edges[:-1] + step * width, edges[1:])

    if num_steps == 1:
        weights, totals = chunk_sums(0)
    else:
        recomputed = jax.checkpoint(chunk_sums, prevent_cse=False)
        (weights, totals), _ = lax.scan(
            lambda sums, step: (jax.tree.map(jnp.add, sums, recomputed(step)), None),
            jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk_sums, 0)),
            jnp.arange(num_steps),
        )
    means, errors = jax.tree.transpose(
        jax.tree.structure(totals),
        jax.tree.structure((0, 0)),
        jax.tree.map(lambda total: _jackknife(weights, total, sizes / sizes.sum()), totals),
    )
    return jax.tree.map(jnp.add, origin, means), errors


def _jackknife(weights: Array, totals: Array, shares: np.ndarray) -> tuple[Array, Array]:
    """Delete one batch at a time. Batches may differ in their ``shares`` of the draws."""
    weights, shares = _along(weights, totals), _along(shares, totals)
    ratio = totals.sum(0) / weights.sum()
    deletion_effects = (totals - ratio * weights) / (weights.sum() - weights)
    influences = (1 / shares - 1) * deletion_effects
    correction = (shares * influences).sum(0)
    return ratio + correction, (influences - correction) * (shares / (len(shares) - 1)) ** 0.5


def _along(vector: Any, like: Array) -> Any:
    """Shaped and typed to multiply the rows of ``like``."""
    return vector.astype(like.dtype).reshape(-1, *[1] * (like.ndim - 1))


def standard_error(errors: PyTree) -> PyTree:
    return jax.tree.map(lambda error: jnp.sqrt((error**2).sum(0)), lax.stop_gradient(errors))
