"""The Barker proposal (Livingstone and Zanella, 2022)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jmcmc.adaptation.barker import BarkerAdaptation
from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.preconditioner import from_scale
from jmcmc.core.noise import Noise, NoiseShape
from jmcmc.core.target import LogDensity
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info, PredrawnKernel
from jmcmc.kernels.euclidean import (
    EuclideanKernel,
    EuclideanState,
    as_fraction,
    jittered,
    log_of_step_size,
)


class Barker(EuclideanKernel, PredrawnKernel):
    """Step each whitened coordinate by ±ε, going up with probability sigmoid(ε ∂log p).

    The gradient chooses only directions, so steep tails and a bad step size harm it far less than
    they do ``MALA``. Steps of nearly one size mix about twice as fast as Gaussian ones (Vogrinc,
    Livingstone and Zanella, 2023).

    Args:
        step_size, scale, target_acceptance: As for ``HMC``.
        jitter: Each transition's ε is uniform within this fraction of ``step_size``. It must be
            positive, or the chain would stay on a lattice.

    >>> kernel = Barker(step_size=0.5)
    """

    jitter: float = eqx.field(static=True)
    target_acceptance: float = eqx.field(static=True)

    def __init__(
        self,
        step_size: Any = 0.5,
        *,
        scale: Any = None,
        jitter: float = 0.4,
        target_acceptance: float = 0.574,
    ) -> None:
        self.log_step_size = log_of_step_size(step_size)
        self.preconditioner = from_scale(scale)
        self.jitter = as_fraction("jitter", jitter, exceeds=0)
        self.target_acceptance = as_fraction("target_acceptance", target_acceptance, exceeds=0)

    def noise_shape(self, state: EuclideanState) -> NoiseShape:
        coordinates = state.point.coordinates
        return NoiseShape(0, coordinates.size + 2, coordinates.dtype)

    def advance(
        self, noise: Noise, logdensity: LogDensity, state: EuclideanState
    ) -> tuple[EuclideanState, Info]:
        landscape, start = self.landscape(logdensity, state.position), state.point
        size = jittered(self.step_size, self.jitter, noise.uniform[1])
        force = self.preconditioner.pull(start.gradient)
        chance_up = jax.nn.sigmoid(size * force)
        step = jnp.where(noise.uniform[2:] <= chance_up, size, -size)
        end = landscape.point(start.coordinates + self.preconditioner.push(step))
        log_forward = jax.nn.log_sigmoid(step * force)
        log_backward = jax.nn.log_sigmoid(-step * self.preconditioner.pull(end.gradient))
        return accept_or_reject(
            noise.uniform[0],
            state,
            landscape.state(end),
            log_ratio=end.logdensity - start.logdensity + jnp.sum(log_backward - log_forward),
            logdensity=end.logdensity,
        )

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        chart = self.landscape(logdensity, position).chart
        return BarkerAdaptation(chart, self.target_acceptance, self.jitter, tunes_length=False)
