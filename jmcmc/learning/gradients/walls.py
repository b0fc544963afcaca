"""Finding walls: places where the density drops to zero, which ``support`` does not declare.

When a wall moves with a parameter, mass crosses it, and no draw can tell: the derivative of the log
density is blind to it. So each derivative casts rays from the draws, bisects those that leave the
target, and sees whether a nudge to the parameters lets the point just outside back in.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.arrays import matmul
from jmcmc.core.target import Target
from jmcmc.core.trees import leading_size, pooled, take
from jmcmc.core.vetting import Mask
from jmcmc.learning.gradients.integrand import Continuous, at_most, chunk_size, coordinates_of
from jmcmc.learning.gradients.nudges import under_nudges

NEGLIGIBLE_DROP = 6.0
"""Below the least log density of the draws. Overflow makes walls too, but far lower."""

_MAX_DRAWS = 1024
_FIRST_DISTANCE = 0.125
_NUM_DOUBLINGS = 8
_NUM_BISECTIONS = 20


class Walls(NamedTuple):
    """Where each ray ended."""

    origins: PyTree
    outside: Float[Array, "rays dimension"]
    is_found: Bool[Array, " rays"]


def find_walls(target: Target, draws: PyTree) -> Walls:
    """Walls within reach of the pooled ``draws``, at which the density is not negligible."""
    origins, starts, directions = _rays(target, draws)

    def logdensity(distances: Array) -> Array:
        return _logdensities(target, origins, starts + distances[:, None] * directions)

    def narrow(carry: tuple) -> tuple:
        count, inner, outer, inner_logdensity = carry
        doubled = jnp.maximum(2 * inner, _FIRST_DISTANCE) * (count < _NUM_DOUBLINGS)
        trial = jnp.where(outer < np.inf, (inner + outer) / 2, doubled)
        values = logdensity(trial)
        is_inside = jnp.isfinite(values)
        inner, outer = jnp.where(is_inside, trial, inner), jnp.where(is_inside, outer, trial)
        return count + 1, inner, outer, jnp.where(is_inside, values, inner_logdensity)

    def should_continue(carry: tuple) -> Array:
        return carry[0] < _NUM_DOUBLINGS + _NUM_BISECTIONS * (carry[2] < np.inf).any()

    zeros = jnp.zeros(len(starts), starts.dtype)
    at_origins = logdensity(zeros)
    _, _, outer, at_wall = lax.while_loop(
        should_continue, narrow, (0, zeros, zeros + np.inf, at_origins)
    )
    is_found = (outer < np.inf) & (at_wall > at_origins.min() - NEGLIGIBLE_DROP)
    return Walls(origins, starts + outer[:, None] * directions, is_found)


def _rays(target: Target, draws: PyTree) -> tuple[PyTree, Array, Array]:
    """Half run along axes, from the furthest draws. Half follow correlations, from any draw."""
    half = min(max(leading_size(draws) // 256, 4), 32, chunk_size(target) // 4) * 2
    draws = at_most(_MAX_DRAWS, draws)
    coordinates = coordinates_of(target, draws)
    count, dimension = coordinates.shape
    spread = coordinates.std(0)

    blocks = np.arange(dimension) % (half // 2) == np.arange(min(half // 2, dimension))[:, None]
    signs = np.concatenate([blocks, -1.0 * blocks]).astype(coordinates.dtype)
    furthest = matmul(coordinates / (spread + (spread == 0)), signs.T).argmax(0)
    rng = np.random.default_rng(0)
    anywhere, heads, tails = rng.integers(count, size=(3, half))
    index = jnp.concatenate([furthest, anywhere])
    directions = jnp.concatenate([signs * spread, coordinates[heads] - coordinates[tails]])
    return take(draws, index), coordinates[index], directions


def _logdensities(target: Target, draws: PyTree, coordinates: Array) -> Array:
    return jax.vmap(lambda draw, at: Continuous(target, draw).logdensity(at))(draws, coordinates)


@jax.jit(static_argnums=2)
def has_moving_wall(target: Target, draws: PyTree, mask: Mask) -> Bool[Array, ""]:
    walls = find_walls(target, pooled(draws))

    def lets_in(nudged: Target) -> Array:
        return jnp.isfinite(_logdensities(nudged, walls.origins, walls.outside))

    return under_nudges(lets_in, target, mask, walls.is_found).any()
