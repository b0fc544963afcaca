"""Random-walk Metropolis with Gaussian steps (Metropolis et al., 1953)."""

from typing import Any, ClassVar

import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.covariance import CovarianceAdaptation
from jmcmc.adaptation.preconditioner import from_scale, log_of_positive
from jmcmc.core.noise import Noise, NoiseShape
from jmcmc.core.target import LogDensity
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info, PredrawnKernel
from jmcmc.kernels.euclidean import EuclideanKernel, EuclideanState


class RandomWalk(EuclideanKernel, PredrawnKernel):
    """Propose x + scale · z, with z standard normal. Needs no gradient.

    ``scale`` is a number, one number per coordinate, or a Cholesky factor. Warm-up starts from it
    and fits the target's covariance. A draw takes about 3 × dimension steps to be forgotten, so
    raise ``thin`` or ``num_draws`` with the dimension.

    >>> kernel = RandomWalk(scale=0.5)
    """

    uses_gradient: ClassVar[bool] = False

    def __init__(self, scale: Any = 1.0) -> None:
        is_number = np.isscalar(scale) or getattr(scale, "shape", None) == ()
        self.log_step_size = log_of_positive("scale", scale if is_number else 1.0)
        self.preconditioner = from_scale(None if is_number else scale)

    def noise_shape(self, state: EuclideanState) -> NoiseShape:
        # Any symmetric step is exact, so the cheaper float32 noise serves float64 chains too.
        return NoiseShape(state.point.coordinates.size, 1, np.float32)

    def advance(
        self, noise: Noise, logdensity: LogDensity, state: EuclideanState
    ) -> tuple[EuclideanState, Info]:
        landscape = self.landscape(logdensity, state.position)
        dtype = landscape.chart.dtype
        step = self.step_size.astype(dtype) * self.preconditioner.push(noise.normal.astype(dtype))
        proposed = landscape.state(landscape.point(state.point.coordinates + step))
        return accept_or_reject(
            noise.uniform[0],
            state,
            proposed,
            log_ratio=proposed.logdensity - state.logdensity,
            logdensity=proposed.logdensity,
        )

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        return CovarianceAdaptation(self.landscape(logdensity, position).chart)
