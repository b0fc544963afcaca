"""Warm-up for an ensemble, which is its own preconditioner once it has spread over the target."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation, Schedule, Update, Window
from jmcmc.adaptation.spacing import correlation_time, spacing
from jmcmc.adaptation.step_size import acceptance_surplus
from jmcmc.core.arrays import AnyArray, namespace, replace

_TARGET_ACCEPTANCE = 0.25


class EnsembleAdaptation(Adaptation):
    """Wait until the walkers have stopped spreading and have mixed, and bring in stragglers."""

    dimension: int = eqx.field(static=True)

    def schedule(self, num_chains: int) -> Schedule:
        first = max(128, 16 * self.dimension)
        return Schedule(first, 2 * first, longest=32 * first, closing=first, rows=16)

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        """Shorten differential-evolution steps on targets that are far from Gaussian."""
        surplus = acceptance_surplus(infos.acceptance_probability.mean(), _TARGET_ACCEPTANCE)
        change = jnp.clip(surplus, -2 - kernel.log_step_size, -kernel.log_step_size)
        return replace(kernel, log_step_size=kernel.log_step_size + gain * change)

    def observe(self, state: PyTree, info: PyTree) -> AnyArray:
        return state.point.coordinates

    def log_volume(self, kernel: Any, window: Window) -> AnyArray:
        variance = window.mean(window.deviations(window.observations) ** 2, axis=1)
        return namespace(variance).log(variance).sum(1) / 2

    def update(self, kernel: Any, window: Window) -> Update:
        xp, coordinates = namespace(window), window.observations
        early, late = (
            half.mean((coordinates - half.mean(coordinates)) ** 2) for half in window.halves()
        )
        log_growth = abs(xp.log(late / early)).max()
        has_mixed = 3 * correlation_time(window, coordinates) < window.num_transitions
        return Update(
            kernel,
            is_settled=has_mixed & (log_growth < math.log(2)),
            is_lost=~(log_growth < math.log(8)),
        )

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        return spacing(window, window.observations, draws_to_forget=10, at_most=64)
