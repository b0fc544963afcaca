"""Warm-up for unadjusted Langevin dynamics, whose step size is set by the bias that it causes."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from jmcmc.adaptation.base import Schedule, Update, Window
from jmcmc.adaptation.gradient import GradientAdaptation
from jmcmc.adaptation.spacing import correlation_time, spacing
from jmcmc.core.arrays import AnyArray, replace
from jmcmc.core.chart import Chart

TARGET_HEATING = 0.03


class LangevinAdaptation(GradientAdaptation):
    """Climb and precondition as for exact kernels, and steer the heating instead of acceptance."""

    def __init__(self, chart: Chart) -> None:
        super().__init__(chart, target_acceptance=1.0, jitter=0.0, tunes_length=False)

    def schedule(self, num_chains: int) -> Schedule:
        rows = 4 * super().schedule(num_chains).rows
        return Schedule(first=256, shortest_last=1024, longest=16384, closing=4096, rows=rows)

    def start(self, kernel: Any, states: PyTree, init: Any) -> tuple[Any, PyTree]:
        kernel, states = super().start(kernel, states, init)
        # The climb's gradients were exact. Those of minibatches may be far larger.
        return replace(kernel, log_step_size=kernel.log_step_size - 6), states

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        # Slowly, since a step size that follows the chains' positions would bias them.
        surplus = jnp.fmax(1 - infos.heating.mean() / TARGET_HEATING, -32)
        return replace(kernel, log_step_size=kernel.log_step_size + gain * surplus / 4)

    def observe(self, state: PyTree, info: PyTree) -> PyTree:
        return super().observe(state, info.transition)

    def log_volume(self, kernel: Any, window: Window) -> None:
        """Estimated densities are too noisy to judge modes by."""

    def update(self, kernel: Any, window: Window) -> Update:
        update = super().update(kernel, window)
        has_mixed = (
            4 * correlation_time(window, window.observations.coordinates) < window.num_transitions
        )
        return update._replace(is_settled=update.is_settled & has_mixed)

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        return spacing(window, window.observations.coordinates, draws_to_forget=4, at_most=1024)
