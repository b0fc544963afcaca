"""A distribution function for tails that the given one rounds away.

In float32 the normal distribution function is exactly 1 beyond 5.5, but its derivative keeps every
digit. Integrating that derivative from the bound recovers the tail.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jmcmc.variates.derivatives import slope

Elementwise = Callable[[Array], Array]

_NUM_NODES = 4
_DISTANCES = 2.0 ** np.linspace(-40, 40, 641)
"""From a bound to the edges of the panels, in units of the bound."""


class Panels(NamedTuple):
    edges: Float[Array, " num_panels+1"]
    cumulative: Float[Array, " num_panels+1"]
    """The mass below each edge."""


def _mass(cdf: Elementwise, start: Array, stop: Array, num_nodes: int = _NUM_NODES) -> Array:
    """Gauss-Legendre quadrature of the density."""
    rule = np.polynomial.legendre.leggauss(num_nodes)
    nodes, weights = (part[:, None].astype(start.dtype) for part in rule)
    radius = (stop - start) / 2
    points = start + radius * (nodes + 1)
    density = slope(cdf, points.ravel()).reshape(points.shape)
    return radius * jnp.sum(weights * jnp.where(density > 0, density, 0), axis=0)


def build(cdf: Elementwise, bounds: Float[Array, "2"]) -> Panels:
    """Panels that widen away from each bound, since the tail's scale is unknown."""
    is_finite = jnp.isfinite(bounds)
    anchors = jnp.where(is_finite, bounds, jnp.where(is_finite[::-1], bounds[::-1], 0))
    fixed = lax.stop_gradient(anchors)
    reach = jnp.where(fixed == 0, 1, abs(fixed))[:, None] * _DISTANCES.astype(bounds.dtype)
    inner = jnp.sort(jnp.concatenate([fixed[0] + reach[0], fixed[1] - reach[1]]))
    inner = lax.stop_gradient(jnp.clip(inner, *bounds))
    ends = jnp.where(is_finite, anchors, jnp.stack([inner[0], inner[-1]]))
    edges = jnp.concatenate([ends[:1], inner, ends[1:]])
    return Panels(edges, jnp.cumsum(jnp.pad(_mass(cdf, edges[:-1], edges[1:]), (1, 0))))


def is_accurate(cdf: Elementwise, panels: Panels) -> Bool[Array, ""]:
    """Whether the density is far from underflow, and smooth enough for two rules to agree."""
    edges, total = panels.edges, panels.cumulative[-1]
    finer = _mass(cdf, edges[:-1], edges[1:], _NUM_NODES + 1)
    gap = abs(finer - jnp.diff(panels.cumulative)).sum()
    info = np.finfo(edges.dtype)
    height = jnp.nanmax(finer / jnp.diff(edges))
    return (gap < 1e-4 * total) & (jnp.minimum(height, total) > info.tiny * 2.0**30)


def share_below(cdf: Elementwise, panels: Panels, points: Array) -> Array:
    """The distribution function, given that a draw lies in the panels."""
    edges, cumulative = panels
    is_inside = (points >= edges[0]) & (points <= edges[-1])
    points = jnp.where(is_inside, points, jnp.clip(points, edges[0], edges[-1]))
    index = jnp.maximum(jnp.searchsorted(edges, points) - 1, 0)
    return ratio(cumulative[index] + _mass(cdf, edges[index], points), cumulative[-1])


def ratio(part: Array, whole: Array) -> Array:
    """``part / whole``, whose derivative does not square a tiny ``whole``."""
    scale = 1 / lax.stop_gradient(whole)
    return (part * scale) / (whole * scale)
