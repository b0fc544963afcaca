"""Finding walls: places where the density drops to zero, which ``support`` does not declare.

When a wall moves with a parameter, mass crosses it, and no draw can tell: the derivative of the log
density is blind to it. So each derivative casts rays from the draws, bisects those that leave the
target, and sees whether a nudge to the parameters lets the point just outside back in.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.arrays import AnyArray, is_floating, is_traced, matmul
from jmcmc.core.guard import NotDifferentiableError, sensitivity
from jmcmc.core.target import Target
from jmcmc.learning.integrand import (
    Continuous,
    chunk_size,
    coordinates_of,
    has_exact_density,
    pooled,
    take,
)

_MAX_DRAWS = 1024
_FIRST_DISTANCE = 0.125
_NUM_DOUBLINGS = 8
_NUM_BISECTIONS = 20
_NEGLIGIBLE_DROP = 6.0
"""Below the least log density of the rays' origins. Overflow makes walls too, but far lower."""
_RELATIVE_NUDGE = 1e-3
_ABSOLUTE_NUDGES = (0.0, 1e-4, 0.1)

_MOVING_WALL = (
    "The log density drops to -inf or NaN at a wall that moves with what is being differentiated, "
    "so the gradient would miss the mass that crosses it. Declare the bound with support, as in "
    "support=jmcmc.support.interval(0, theta), or change variables so that the wall stands still."
)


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
    is_found = (outer < np.inf) & (at_wall > at_origins.min() - _NEGLIGIBLE_DROP)
    return Walls(origins, starts + outer[:, None] * directions, is_found)


def _rays(target: Target, draws: PyTree) -> tuple[PyTree, Array, Array]:
    """Half run along axes, from the furthest draws. Half follow correlations, from any draw."""
    count = len(jax.tree.leaves(draws)[0])
    half = min(max(count // 256, 4), 32, chunk_size(target) // 4) * 2
    draws = take(draws, slice(None, None, -(-count // _MAX_DRAWS)))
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


@partial(jax.jit, static_argnums=2)
def _has_moving_wall(target: Target, draws: PyTree, is_parameter: tuple[bool, ...]) -> Array:
    walls = find_walls(target, pooled(draws))
    leaves, structure = jax.tree.flatten(target)

    def lets_in(attempt: Array, has_moved: Array) -> Array:
        sign, absolute = 1 - 2 * (attempt % 2), jnp.array(_ABSOLUTE_NUDGES)[attempt // 2]

        def nudge(number: int, leaf: Array) -> Array:
            # Irregular, so that the nudges to two parameters cannot cancel.
            pattern = jnp.cos(jnp.arange(leaf.size) + 0.37 * number).reshape(leaf.shape)
            step = sign * pattern
            return (leaf * (1 + _RELATIVE_NUDGE * step) + absolute * step).astype(leaf.dtype)

        nudged = jax.tree.unflatten(
            structure,
            [
                nudge(number, leaf) if is_parameter[number] else leaf
                for number, leaf in enumerate(leaves)
            ],
        )
        is_inside = jnp.isfinite(_logdensities(nudged, walls.origins, walls.outside))
        return has_moved | (walls.is_found & is_inside).any()

    num_attempts = 2 * len(_ABSOLUTE_NUDGES) * walls.is_found.any()
    return lax.fori_loop(0, num_attempts, lets_in, np.False_)


def _factor_jvp(
    primals: Any, tangents: Any, *, structure: Any, batch_axes: tuple[tuple, ...]
) -> tuple[Array, Any]:
    factor = _factor_p.bind(*primals, structure=structure, batch_axes=batch_axes)
    is_parameter = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents[1:])
    if not any(is_parameter):
        return factor, ad.Zero(jax.typeof(factor).to_tangent_aval())

    def probe(token: Array, *leaves: Array) -> Array:
        return _has_moving_wall(*jax.tree.unflatten(structure, leaves), is_parameter)

    for axes in batch_axes:
        probe = jax.vmap(probe, axes)
    has_moved = probe(*lax.stop_gradient(primals))
    if is_traced(has_moved) or batch_axes:
        # With the factor in its own tangent, higher derivatives are NaN too.
        return factor, ad.instantiate_zeros(tangents[0]) * (
            factor * jnp.where(has_moved, np.nan, 0)
        )
    if has_moved:
        raise NotDifferentiableError(_MOVING_WALL)
    return factor, ad.Zero(jax.typeof(factor).to_tangent_aval())


def _factor_batch(
    inputs: Any, axes: Any, *, structure: Any, batch_axes: tuple[tuple, ...]
) -> tuple[Array, int]:
    token = jax.vmap(lambda token, *_: token, tuple(axes))(*inputs)
    batch_axes = (*batch_axes, (0, *axes[1:]))
    return _factor_p.bind(token, *inputs[1:], structure=structure, batch_axes=batch_axes), 0


def _one(token: Array, *leaves: Array, **_: Any) -> Array:
    return jnp.ones_like(token)


# Not a custom_jvp, for the reason that jmcmc.core.guard gives.
_factor_p = Primitive("wall_factor")
_factor_p.def_impl(_one)
_factor_p.def_abstract_eval(lambda token, *leaves, **_: token)
mlir.register_lowering(_factor_p, mlir.lower_fun(_one, multiple_results=False))
batching.primitive_batchers[_factor_p] = _factor_batch
ad.primitive_jvps[_factor_p] = _factor_jvp


def wall_factor(target: Target, draws: PyTree) -> AnyArray:
    """The number 1. If a wall moves, its derivative raises, or under tracing is NaN."""
    is_continuous = any(is_floating(leaf) and leaf.size for leaf in jax.tree.leaves(draws))
    if is_continuous and is_traced(target) and has_exact_density(target):
        leaves, structure = jax.tree.flatten((target, draws))
        return _factor_p.bind(sensitivity(target), *leaves, structure=structure, batch_axes=())
    return np.ones((), np.float32)
