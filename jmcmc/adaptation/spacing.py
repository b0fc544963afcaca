"""Warm-up for kernels whose transitions are cheap, and so need many between two draws."""

from typing import Any

from jmcmc.adaptation.base import Window, lag_one_correlation, slowest_of
from jmcmc.core.arrays import AnyArray, namespace

_MAX_WATCHED_CHAINS = 128


def correlation_time(window: Window, values: AnyArray) -> AnyArray:
    """Of the slowest column, in transitions, if its autocorrelation falls exponentially."""
    watched = window._replace(observations=values).of_first_chains(_MAX_WATCHED_CHAINS)
    slowest = slowest_of(lag_one_correlation(watched, watched.observations))
    return -2 * window.stride / namespace(slowest).log(slowest)


def spacing(window: Window, values: AnyArray, *, draws_to_forget: float, at_most: int) -> Any:
    """The transitions from one draw to the next that give that correlation time, in draws."""
    xp = namespace(window)
    return xp.clip(xp.round(correlation_time(window, values) / draws_to_forget), 1, at_most)
