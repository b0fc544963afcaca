"""Warm-up for slice samplers."""

import math
from typing import Any

import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation.base import Schedule, Update, Window
from jmcmc.adaptation.covariance import CovarianceAdaptation
from jmcmc.adaptation.spacing import correlation_time, spacing
from jmcmc.core.arrays import AnyArray, cast_like, namespace, replace


class SliceAdaptation(CovarianceAdaptation):
    """Fit the axes of a sweep. On a whitened Gaussian, each sweep is an independent draw."""

    @property
    def best_step(self) -> float:
        return 3.4

    @property
    def target_acceptance(self) -> float:
        return 0.55 + 0.17 / self.chart.dimension

    @property
    def memory(self) -> int:
        return 1

    def schedule(self, num_chains: int) -> Schedule:
        schedule = super().schedule(num_chains)
        return schedule._replace(first=32, longest=max(1024, schedule.shortest_last), closing=32)

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        return spacing(window, window.observations, draws_to_forget=3, at_most=8)


class EllipseAdaptation(CovarianceAdaptation):
    """Fit the centre and the covariance of the ellipses."""

    @property
    def best_step(self) -> float:
        return 1.0

    @property
    def memory(self) -> int:
        return 2 + self.chart.dimension // 4

    def schedule(self, num_chains: int) -> Schedule:
        return super().schedule(num_chains)._replace(closing=128)

    def prepare(self, kernel: Any) -> Any:
        mean = np.zeros(self.chart.dimension, self.chart.dtype) + kernel.mean
        return replace(super().prepare(kernel), mean=mean.astype(self.chart.dtype))

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        return kernel

    def update(self, kernel: Any, window: Window) -> Update:
        # No step size hints at the scale, so the estimate is shrunk to the draws' own variances.
        xp, old = namespace(window), kernel.preconditioner
        variance = window.mean(window.deviations(window.observations) ** 2)
        log_scale = xp.where(variance > 0, xp.log(variance) / 2, old.log_scale)
        rescaled = replace(
            kernel,
            mean=window.mean(window.observations),
            preconditioner=replace(old, log_scale=log_scale),
        )
        update = super().update(cast_like(rescaled, kernel), window)
        log_change = abs(log_scale - old.log_scale).max()
        has_mixed = 8 * correlation_time(window, window.observations) < window.num_transitions
        return Update(
            update.kernel,
            is_settled=update.is_settled & has_mixed & (log_change < math.log(1.5)),
            is_lost=update.is_lost | (log_change > math.log(2.5)),
        )

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        return spacing(window, window.observations, draws_to_forget=3, at_most=64)
