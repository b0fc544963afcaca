"""Stein control variates: functions whose mean is zero under any smooth target.

With g the gradient of the log density in unconstrained coordinates u, they are gⱼ and 1 + uⱼ gⱼ.
Their means stay zero as the parameters move, so subtracting them steadies derivatives too. At a
wall, a jump or a kink that no longer holds, and then none is subtracted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.arrays import is_floating, matmul
from jmcmc.core.target import Scalar, Target
from jmcmc.learning.gradients.integrand import Continuous, Integrand, chunk_size, coordinates_of
from jmcmc.learning.gradients.reweighting import reweighted_mean, standard_error
from jmcmc.learning.gradients.walls import find_walls

_DRAWS_FOR_EACH_CONTROL = 20
_MAX_Z_SCORE = 6.0
_STEP = 0.01
"""Of the finite differences that look for kinks, in units of the distance between draws."""
_MAX_ROUGHNESS = 0.004
_RIDGE = 1e-6

INVALID_CONTROLS = (
    "Stein's identity fails for these draws, so no control variates were used. The log density "
    "has a wall, a jump or a kink, or the chains have not mixed. Declare bounds with support, or "
    "leave control_variates off."
)


class Controls(NamedTuple):
    """A least-squares fit of ``f`` to the control variates."""

    centre: Float[Array, " dimension"]
    coefficients: PyTree
    """Like the result of ``f``, with a last axis over the controls."""
    are_valid: Bool[Array, ""]

    def subtract(self, integrand: Integrand, draw: PyTree) -> tuple[Scalar, PyTree]:
        """``integrand(draw)``, less what the controls predict of it."""
        logdensity, values = integrand(draw)
        controls = _controls(integrand.target, draw, self.centre)
        return logdensity, jax.tree.map(
            lambda value, weights: value - (weights * controls).sum(-1).astype(value.dtype),
            values,
            self.coefficients,
        )


def _controls(target: Target, draw: PyTree, centre: Array) -> Float[Array, " controls"]:
    near = Continuous(target, draw)
    coordinates = near.coordinates()
    gradient = jax.grad(near.logdensity)(coordinates)
    return jnp.concatenate([gradient, 1 + (coordinates - centre) * gradient])


def fit_controls(integrand: Integrand, draws: PyTree, edges: np.ndarray) -> Controls:
    """Fit and check them on pooled draws."""
    if not any(map(is_floating, jax.tree.leaves(draws))):
        raise ValueError("control_variates needs a continuous position, but this one is discrete.")
    target, chunk = integrand.target, chunk_size(integrand)
    coordinates = coordinates_of(target, draws)
    count, dimension = coordinates.shape
    if count < (needed := 2 * dimension * _DRAWS_FOR_EACH_CONTROL):
        raise ValueError(
            f"control_variates needs {needed} draws in all for {dimension} coordinates, but there "
            f"are {count}. Raise num_draws or num_chains."
        )
    centre = coordinates.mean(0)

    def observe(pair: tuple[PyTree, Array]) -> tuple[Array, PyTree, Array]:
        draw, direction = pair
        roughness = _roughness(Continuous(target, draw), direction)
        return _controls(target, draw, centre), integrand.f(draw), roughness

    directions = coordinates - jnp.roll(coordinates, count // 2, axis=0)
    controls, values, roughness = lax.map(observe, (draws, directions), batch_size=chunk)
    means, errors = reweighted_mean(lambda row: (jnp.zeros(()), row), controls, edges, count)
    excess, curvature = roughness.mean(0)
    are_valid = (
        (abs(means) <= _MAX_Z_SCORE * standard_error(errors)).all()
        & (abs(excess) <= _MAX_ROUGHNESS * curvature)
        & ~find_walls(target, draws).is_found.any()
    )

    spread = controls.std(0)
    standard = (controls - means) / spread
    gram = matmul(standard.T, standard) / count + _RIDGE * np.eye(len(spread), dtype=spread.dtype)

    def regress(value: Array) -> Array:
        deviations = (value - value.mean(0)).reshape(count, -1)
        slopes = jnp.linalg.solve(gram, matmul(standard.T, deviations) / count).T / spread
        return jnp.where(are_valid, slopes, 0).reshape(*value.shape[1:], -1)

    return Controls(centre, jax.tree.map(regress, values), are_valid)


def _roughness(near: Continuous, direction: Array) -> Float[Array, "2"]:
    """How far finite differences along a line exceed what autodiff sees, and the curvature."""

    def along(distance: Array) -> Scalar:
        return near.logdensity(near.coordinates() + distance * direction)

    def derivatives(distance: Array) -> tuple:
        return jax.jvp(jax.value_and_grad(along), (distance,), (jnp.ones_like(distance),))

    ends = jnp.array([-_STEP, _STEP], direction.dtype)
    (values, slopes), (_, curvatures) = jax.vmap(derivatives)(ends)
    at_jumps = jnp.diff(values)[0] / (2 * _STEP) - slopes.mean()
    at_kinks = jnp.diff(slopes)[0] / (2 * _STEP) - curvatures.mean()
    # A jump is crossed in both directions, so only its size counts, once it is above rounding.
    at_jumps = jnp.maximum(abs(at_jumps) - 1, 0)
    return jnp.stack([at_kinks - at_jumps, abs(curvatures).mean()])
