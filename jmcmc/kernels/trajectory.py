"""Kernels that propose the end of a simulated trajectory."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.gradient import GradientAdaptation
from jmcmc.adaptation.length import MAX_STEPS
from jmcmc.adaptation.preconditioner import from_scale, log_of_positive
from jmcmc.core.inputs import as_count
from jmcmc.core.noise import Noise, NoiseShape
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info, PredrawnKernel
from jmcmc.kernels.euclidean import (
    EuclideanKernel,
    EuclideanState,
    as_fraction,
    jittered,
    log_of_step_size,
)
from jmcmc.kernels.integrator import Kick, Leapfrog, has_diverged, log_ratio


class TrajectoryKernel(EuclideanKernel, PredrawnKernel):
    """Draw a velocity, integrate, and accept the end point by the error in the energy."""

    log_num_steps: Scalar | None
    """Left to warm-up, unless ``fixed_num_steps`` is given."""
    fixed_num_steps: int | None = eqx.field(static=True)
    jitter: float | None = eqx.field(static=True)
    target_acceptance: float = eqx.field(static=True)

    max_energy_error: ClassVar[float] = 20.0
    default_jitter: ClassVar[float] = 0.4

    def __init__(
        self,
        step_size: Any = 0.25,
        num_steps: int | None = None,
        *,
        scale: Any = None,
        jitter: float | None = None,
        target_acceptance: float = 0.9,
    ) -> None:
        self.log_step_size = log_of_step_size(step_size)
        self.preconditioner = from_scale(scale)
        self.fixed_num_steps = None if num_steps is None else as_count("num_steps", num_steps)
        self.log_num_steps = log_of_positive("num_steps", 6) if num_steps is None else None
        self.jitter = None if jitter is None else as_fraction("jitter", jitter)
        self.target_acceptance = as_fraction("target_acceptance", target_acceptance, exceeds=0)

    @abc.abstractmethod
    def dynamics(self, dimension: int) -> Kick: ...

    @property
    def num_steps(self) -> Scalar | int:
        if self.log_num_steps is None:
            assert self.fixed_num_steps is not None
            return self.fixed_num_steps
        return jnp.clip(jnp.exp(self.log_num_steps) + 0.5, 1, MAX_STEPS).astype(np.int32)

    def _jitter(self) -> ArrayLike | None:
        """Two steps are enough only for a nearly normal target, where jitter does more harm."""
        if self.log_num_steps is None or self.jitter is None:
            return self.jitter
        return jnp.where(self.num_steps > 2, self.jitter, self.jitter / 2)

    def noise_shape(self, state: EuclideanState) -> NoiseShape:
        coordinates = state.point.coordinates
        return NoiseShape(coordinates.size, 2, coordinates.dtype)

    def advance(
        self, noise: Noise, logdensity: LogDensity, state: EuclideanState
    ) -> tuple[EuclideanState, Info]:
        landscape = self.landscape(logdensity, state.position)
        step_size = jittered(self.step_size, self._jitter(), noise.uniform[1])
        kick = self.dynamics(landscape.chart.dimension)
        leapfrog = Leapfrog(landscape, self.preconditioner, kick, step_size)
        num_steps = self.num_steps
        end = leapfrog.integrate(leapfrog.launch(state.point, noise.normal), num_steps)
        return accept_or_reject(
            noise.uniform[0],
            state,
            landscape.state(end.point),
            log_ratio=log_ratio(state.point, end),
            logdensity=end.point.logdensity,
            is_divergent=has_diverged(state.point, end, self.max_energy_error),
            num_evaluations=num_steps,
        )

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        return GradientAdaptation(
            self.landscape(logdensity, position).chart,
            target_acceptance=self.target_acceptance,
            jitter=self.default_jitter,
            tunes_length=self.fixed_num_steps is None,
        )
