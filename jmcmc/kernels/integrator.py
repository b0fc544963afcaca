"""The leapfrog integrator in whitened coordinates, for two kinds of dynamics."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool

from jmcmc.adaptation.preconditioner import Preconditioner
from jmcmc.core.target import Scalar
from jmcmc.kernels.euclidean import Landscape, Point, Vector

Kick = Callable[[Vector, Vector, Scalar], tuple[Vector, Scalar]]
"""(velocity, force, time) to the new velocity and the kinetic energy gained."""

# Beyond this δ, rounding would swamp the kinetic energy. A weaker force leaves a kernel exact.
_SHARPEST_TURN = 4.0


def newtonian_kick(velocity: Vector, force: Vector, time: Scalar) -> tuple[Vector, Scalar]:
    """The force accelerates the particle."""
    change = time * force
    return velocity + change, jnp.sum(change * (velocity + change / 2))


def isokinetic_kick(velocity: Vector, force: Vector, time: Scalar) -> tuple[Vector, Scalar]:
    """The force turns the particle, whose speed is √dimension whatever it was on entry.

    With unit vectors u and e along the velocity and the force, and c = u·e, the exact solution is
    u' = (u + e (sinh δ + c (cosh δ − 1))) / (cosh δ + c sinh δ). Here it is scaled by exp(−δ),
    which cannot overflow.
    """
    dimension = velocity.size
    speed = math.sqrt(dimension)
    tiny = jnp.finfo(velocity.dtype).tiny
    length = jnp.sqrt(jnp.sum(velocity**2))
    strength = jnp.sqrt(jnp.sum(force**2) + tiny)
    cosine = jnp.sum(velocity * force) / (length * strength)
    delta = jnp.minimum(time * strength * (speed / (dimension - 1)), _SHARPEST_TURN)
    decay = jnp.expm1(-delta)
    excess = (1 - cosine) * decay * (decay + 2) / 2
    along_velocity = (1 + decay) / length
    along_force = decay * (cosine * decay - decay - 2) / (2 * strength)
    turned = (along_velocity * velocity + along_force * force) * (speed / (1 + excess))
    return turned, (dimension - 1) * (delta + jnp.log1p(excess))


class Phase(NamedTuple):
    """A particle on a trajectory. Its velocity and the force on it are whitened."""

    point: Point
    velocity: Vector
    force: Vector
    kinetic_gain: Scalar


class Leapfrog(NamedTuple):
    landscape: Landscape
    preconditioner: Preconditioner
    kick: Kick
    step_size: Scalar

    def launch(self, point: Point, velocity: Vector) -> Phase:
        force = self.preconditioner.pull(point.gradient)
        return Phase(point, velocity, force, jnp.zeros((), velocity.dtype))

    def integrate(self, phase: Phase, num_steps: ArrayLike) -> Phase:
        """Take ``num_steps`` steps, with one kick for the two half kicks between drifts."""

        def step(index: ArrayLike, phase: Phase) -> Phase:
            return self._drift(self._kick(phase, jnp.where(index == 0, 0.5, 1.0)))

        is_single = isinstance(num_steps, int) and num_steps == 1
        phase = step(0, phase) if is_single else jax.lax.fori_loop(0, num_steps, step, phase)
        return self._kick(phase, 0.5)

    def _kick(self, phase: Phase, fraction: Array | float) -> Phase:
        velocity, gain = self.kick(phase.velocity, phase.force, fraction * self.step_size)
        return phase._replace(velocity=velocity, kinetic_gain=phase.kinetic_gain + gain)

    def _drift(self, phase: Phase) -> Phase:
        shift = self.step_size * self.preconditioner.push(phase.velocity)
        point = self.landscape.point(phase.point.coordinates + shift)
        return phase._replace(point=point, force=self.preconditioner.pull(point.gradient))


def log_ratio(start: Point, end: Phase) -> Scalar:
    """Minus the error in the total energy."""
    return end.point.logdensity - start.logdensity - end.kinetic_gain


def has_diverged(start: Point, end: Phase, max_energy_error: float) -> Bool[Array, ""]:
    """Whether the integrator broke down. Merely leaving the support is not a divergence."""
    is_inside = jnp.isfinite(end.point.logdensity)
    error = jnp.where(is_inside, -log_ratio(start, end), end.kinetic_gain / 1000)
    return ~(error < max_energy_error)
