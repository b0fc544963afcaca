"""Langevin dynamics on minibatch gradients, with no accept step. The draws are approximate.

Both kernels are the BAOAB splitting (Leimkuhler and Matthews, 2013). With exact gradients it has
no bias on a Gaussian, and a bias of second order in the step otherwise.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.langevin import LangevinAdaptation
from jmcmc.adaptation.preconditioner import from_scale
from jmcmc.core import noise
from jmcmc.core.chart import LOG_DENSITY_BEYOND_PRECISION
from jmcmc.core.code import as_pytree_callable
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info
from jmcmc.kernels.estimates import estimate_of, next_seed
from jmcmc.kernels.euclidean import EuclideanKernel, Point, Vector, log_of_step_size

_MAX_KICK = 4.0
"""Root mean square, in standard deviations of the velocity."""
_DIVERGENT_HEATING = _MAX_KICK**2 / 4
"""At any friction, a kick that is tamed heats by at least this much."""


class LangevinState(NamedTuple):
    position: PyTree
    point: Point
    """Its density and gradient are estimates."""
    velocity: Vector
    num_steps: Int[Array, ""]
    """Taken so far, for a schedule."""
    seed: noise.Seed
    """Of the current minibatch."""

    @property
    def logdensity(self) -> Scalar:
        return self.point.logdensity


class LangevinInfo(NamedTuple):
    transition: Info
    """A step is refused only if it leads to a density that is not finite."""
    heating: Scalar
    """Its mean is roughly the most by which noisy gradients inflate variances, as a fraction."""


class LangevinKernel(EuclideanKernel):
    """``log_step_size`` is that of the integrator, or with a schedule, a factor on it."""

    schedule: Callable[[Array], Any] | None
    friction: float = eqx.field(static=True)
    is_tuned: bool = eqx.field(static=True)

    jitter: ClassVar[float] = 0.0

    def __init__(self, step_size: Any = None, *, friction: float = 0.1, scale: Any = None) -> None:
        if not 0 < friction <= 1:
            raise ValueError(f"friction must be above 0 and at most 1, but it is {friction}.")
        self.friction, self.is_tuned = float(friction), step_size is None
        self.preconditioner = from_scale(scale)
        self.schedule = as_pytree_callable(step_size) if callable(step_size) else None
        if callable(step_size):
            self.log_step_size = log_of_step_size(1.0)
        else:
            log_step_size = log_of_step_size(0.1 if step_size is None else step_size)
            self.log_step_size = self._log_time_step(log_step_size)

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> Any:
        seed = next_seed(noise.seed_of(key))
        # Tuning begins with a climb from these states, which needs exact gradients.
        first = logdensity if self.is_tuned else estimate_of(logdensity, seed, is_of_logarithm=True)
        position, point = super().init(key, first, position)
        return LangevinState(position, point, _normal(key, point), jnp.zeros((), np.int32), seed)

    def refresh(
        self, logdensity: LogDensity, state: LangevinState, position: PyTree
    ) -> LangevinState:
        estimate = estimate_of(logdensity, state.seed, is_of_logarithm=True)
        position, point = super().init(jax.random.key(0), estimate, position)
        return state._replace(position=position, point=point)

    def step(
        self, key: Array, logdensity: LogDensity, state: LangevinState
    ) -> tuple[LangevinState, LangevinInfo]:
        seed, start = next_seed(noise.seed_of(key)), state.point
        estimate = estimate_of(logdensity, seed, is_of_logarithm=True)
        landscape = self.landscape(estimate, state.position)
        log_time_step = self.log_step_size
        if self.schedule is not None:
            log_time_step += self._log_time_step(jnp.log(self.schedule(state.num_steps)))
        time_step, kept = jnp.exp(log_time_step).astype(state.velocity.dtype), 1 - self.friction

        kick = time_step * self.preconditioner.pull(start.gradient)
        mean_square = jnp.mean(kick**2)
        heating = mean_square * (1 + kept) / (4 * self.friction)
        # Nothing would reject the flight that follows one huge gradient, so the kick is tamed.
        kicked = state.velocity + kick * jax.lax.rsqrt(jnp.maximum(mean_square / _MAX_KICK**2, 1))
        velocity = kept * kicked + math.sqrt(1 - kept**2) * _normal(key, start)
        shift = time_step / 2 * self.preconditioner.push(kicked + velocity)
        end = landscape.point(start.coordinates + shift)

        moved = LangevinState(landscape.state(end).position, end, velocity, state.num_steps, seed)
        is_lost = end.logdensity <= LOG_DENSITY_BEYOND_PRECISION
        state, info = accept_or_reject(
            jnp.ones_like(time_step),
            state._replace(velocity=-velocity),
            moved,
            log_ratio=jnp.zeros_like(time_step),
            logdensity=jnp.where(is_lost, -np.inf, end.logdensity),
            is_divergent=~(heating < _DIVERGENT_HEATING),
        )
        return state._replace(num_steps=state.num_steps + 1), LangevinInfo(info, heating)

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        if not self.is_tuned:
            return Adaptation()
        return LangevinAdaptation(self.landscape(logdensity, position).chart)

    def _log_time_step(self, log_step_size: Scalar) -> Scalar:
        return log_step_size


def _normal(key: Array, like: Point) -> Vector:
    # The draws are approximate anyway, so the cheaper float32 noise serves float64 chains too.
    shape = noise.NoiseShape(like.coordinates.size, 0, np.float32)
    return shape.draw(noise.seed_of(key), np.uint32(0), 1)[0].astype(like.coordinates.dtype)


class SGHMC(LangevinKernel):
    """Stochastic-gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin, 2014). Approximate.

    Give ``sample`` a ``jmcmc.Minibatch``; any other target is evaluated whole.

    Args:
        step_size: The time step ε: a number, or a function of the step count, such as an optax
            schedule. Its square is the learning rate. By default warm-up chooses it and the scale,
            reading all the data a few dozen times, so that variances are about 3% too large.
        friction: The fraction of the velocity that a step loses: one minus the momentum.
        scale: A number, one per coordinate, or a Cholesky factor: the target's rough covariance.

    >>> kernel = SGHMC(step_size=0.01, friction=0.05)
    """


class SGLD(LangevinKernel):
    """Stochastic-gradient Langevin dynamics (Welling and Teh, 2011). Approximate.

    It steps to x + h ∇log p(x) + √(2h) z, for step size h, where z is the mean of this step's
    standard normal and the last one's. That is ``SGHMC`` with a friction of 1 and ε = √(2h): see
    there for the arguments.

    >>> kernel = SGLD(step_size=1e-4)
    """

    def __init__(self, step_size: Any = None, *, scale: Any = None) -> None:
        super().__init__(step_size, friction=1.0, scale=scale)

    @property
    def step_size(self) -> Scalar:
        return jnp.exp(2 * self.log_step_size) / 2

    def _log_time_step(self, log_step_size: Scalar) -> Scalar:
        return (log_step_size + math.log(2)) / 2
