"""Warm-up for the Barker proposal."""

from typing import Any

from jmcmc.adaptation.base import Schedule, Window
from jmcmc.adaptation.gradient import GradientAdaptation
from jmcmc.adaptation.spacing import spacing
from jmcmc.core.arrays import AnyArray

_STEPS_PER_TRAJECTORY = 4


class BarkerAdaptation(GradientAdaptation):
    """As for trajectories, with longer windows: a transition is a single step."""

    def schedule(self, num_chains: int) -> Schedule:
        return Schedule(*(_STEPS_PER_TRAJECTORY * n for n in super().schedule(num_chains)))

    def transitions_per_draw(self, kernel: Any, window: Window) -> AnyArray:
        return spacing(window, window.observations.coordinates, draws_to_forget=2, at_most=64)
