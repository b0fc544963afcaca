"""Warm-up for a random walk on a noisy density."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from jmcmc.adaptation.base import Schedule, Update, Window
from jmcmc.adaptation.covariance import CovarianceAdaptation
from jmcmc.adaptation.spacing import spacing
from jmcmc.core.arrays import AnyArray, replace


class NoisyWalkAdaptation(CovarianceAdaptation):
    """For a kernel that holds a random walk as ``kernel``.

    Noise rejects even the smallest steps, so aiming at a fixed acceptance rate would shrink them
    to nothing. The rate is therefore judged against that of proposals which do not move.
    """

    redraw_probability: float = eqx.field(static=True)

    @property
    def memory(self) -> int:
        return 3 * super().memory

    def schedule(self, num_chains: int) -> Schedule:
        return super().schedule(num_chains)._replace(closing=512)

    def prepare(self, kernel: Any) -> Any:
        return replace(kernel, kernel=super().prepare(kernel.kernel))

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        odds = self.redraw_probability / (1 - self.redraw_probability)
        weights = jnp.where(infos.is_redraw, -1, odds / self.target_acceptance)
        surplus = jnp.mean(weights * infos.transition.acceptance_probability)
        log_step_size = kernel.kernel.log_step_size + gain * 2 * surplus
        return replace(kernel, kernel=replace(kernel.kernel, log_step_size=log_step_size))

    def observe(self, state: PyTree, info: PyTree) -> AnyArray:
        return state.inner.point.coordinates

    def update(self, kernel: Any, window: Window) -> Update:
        update = super().update(kernel.kernel, window)
        return update._replace(kernel=replace(kernel, kernel=update.kernel))

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        return spacing(window, window.observations, draws_to_forget=4, at_most=64)
