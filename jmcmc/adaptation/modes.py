"""A list of the modes that warm-up has seen, each with a centre and a width in every coordinate."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jmcmc.adaptation.base import Window
from jmcmc.core.arrays import AnyArray, cast_like, namespace

_MAX_MODES = 16
_MAX_WATCHED_CHAINS = 8
_LEAST_MOVES = 8
_LEAST_SEPARATION = 4.0


class Modes(NamedTuple):
    centres: Float[AnyArray, "modes dimension"]
    log_widths: Float[AnyArray, "modes dimension"]
    is_found: Bool[AnyArray, " modes"]
    """True for the first few entries. The rest are free."""

    @classmethod
    def none(cls, dimension: int, dtype: Any) -> "Modes":
        zeros = np.zeros((_MAX_MODES, dimension), dtype)
        return cls(zeros, zeros, np.zeros(_MAX_MODES, bool))

    def including(self, window: Window, log_inverse_temperatures: AnyArray) -> "Modes":
        """Add the modes in which replicas stayed. A new sighting of a mode replaces the old one.

        The observations are coordinates, with axes (chains, rows, rungs, dimension).
        """
        xp = namespace(window)
        seen = _sightings(window.of_first_chains(_MAX_WATCHED_CHAINS), log_inverse_temperatures)
        every = Modes(*(xp.concatenate(pair) for pair in zip(seen, self, strict=True)))
        narrower = xp.exp(xp.minimum(every.log_widths[:, None], every.log_widths))
        is_near = abs(every.centres[:, None] - every.centres) < _LEAST_SEPARATION * narrower
        is_repeat = xp.tril(is_near.all(2) & every.is_found, -1).any(1)
        every = every._replace(is_found=every.is_found & ~is_repeat)
        kept = xp.argsort(~every.is_found, stable=True)[:_MAX_MODES]
        return cast_like(Modes(*(field[kept] for field in every)), self)


def _sightings(window: Window, log_inverse_temperatures: AnyArray) -> Modes:
    """One for each rung of each chain, the coldest first."""
    xp, path = namespace(window), window.observations
    centres = window.mean(path, axis=1)
    variances = window.mean((path - centres[:, None]) ** 2, axis=1)
    # Tempering widens a Gaussian by 1 / √β.
    log_widths = (xp.log(variances) + log_inverse_temperatures[: path.shape[2], None]) / 2
    is_counted = (window.is_used[:, 1:] & window.is_used[:, :-1])[..., None]
    num_moves = ((path[:, 1:] != path[:, :-1]).any(3) & is_counted).sum(1)
    is_found = (num_moves >= _LEAST_MOVES) & xp.isfinite(log_widths).all(2)
    fields = (*(xp.where(is_found[..., None], part, 0) for part in (centres, log_widths)), is_found)
    return Modes(*(field.swapaxes(0, 1).reshape(-1, *field.shape[2:]) for field in fields))
