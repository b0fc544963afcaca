"""Finding jumps that move with the parameters, which automatic differentiation takes for flat.

This bisects lines between draws for jumps, and sees whether a nudge to the parameters takes them
away.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.trees import pooled, take
from jmcmc.core.vetting import Mask
from jmcmc.learning.gradients.integrand import Integrand, at_most, chunk_size, coordinates_of
from jmcmc.learning.gradients.leaks import leaks
from jmcmc.learning.gradients.nudges import under_nudges
from jmcmc.learning.gradients.walls import NEGLIGIBLE_DROP
from jmcmc.learning.gradients.watch import Watch

_MAX_DRAWS = 4096
_THOROUGH_LINES = 1024
_LEAK_DRAWS = 8
_NUM_BISECTIONS = 18
_LEAST_JUMP = 1e-3
"""In the log density, or in standard deviations of anything else."""
_LEAST_PLAIN_JUMP = 0.05
"""A quick search at first order refuses only these, and only well above the rounding that it sees:
training must not be stopped by a long sum or a network in half precision."""


@jax.jit(static_argnums=(2, 3))
def moving_jumps(
    integrand: Integrand, draws: PyTree, masks: tuple[Mask, ...], is_thorough: bool
) -> dict[str, Bool[Array, ""]]:
    """For the log density and ``f``, whether the derivative in ``masks`` would miss a jump."""
    draws = at_most(_MAX_DRAWS, pooled(draws))
    coordinates = coordinates_of(integrand.target, draws)
    places, chunk = (draws, coordinates), chunk_size(integrand)
    watch = Watch.of(integrand, take(places, 0), masks, is_thorough)
    if not watch.is_watched.any():
        return {}

    def visit(place: tuple[PyTree, Array]) -> tuple[Array, Array]:
        return watch.logdensity(integrand, *place), watch.values(integrand, *place)

    logdensities, values = lax.map(visit, places, batch_size=chunk)
    watch = watch.scaled_to(values)
    strangeness = (abs(values - values.mean(0)) / watch.units).max(1)
    search = _Search(watch, logdensities.min(), is_sensitive=len(masks) > 1 or is_thorough)

    def along(ends: tuple[Array, Array]) -> Array:
        heads, tails = coordinates[ends[0]], coordinates[ends[1]]
        return search.moving_jumps(integrand, _Lines(take(draws, ends[0]), heads, tails - heads))

    is_found = lax.map(along, _ends(strangeness, chunk, is_thorough)).any(0)
    slack = 0.0 if search.is_sensitive else float(jnp.finfo(jnp.bfloat16).eps)
    is_found |= leaks(watch, integrand, at_most(_LEAK_DRAWS, places), search.least_jump, slack)
    in_density = watch.is_density
    return {"logdensity": (is_found & in_density).any(), "f": (is_found & ~in_density).any()}


def _ends(strangeness: Array, chunk: int, is_thorough: bool) -> tuple[Array, np.ndarray]:
    """Rounds of lines. Half start at the strangest draws, which are those in any rare event."""
    count = len(strangeness)
    half = min(max(count // 256, 4), chunk // 8)
    shape = (_THOROUGH_LINES // (2 * half) if is_thorough else 1, half)
    strangest = jnp.argsort(-strangeness)[np.arange(np.prod(shape)).reshape(shape) % count]
    anywhere, *tails = np.random.default_rng(0).integers(count, size=(3, *shape))
    return jnp.hstack([strangest, anywhere]), np.hstack(tails)


class _Lines(NamedTuple):
    """From draws, whose discrete leaves stay as they are, to the coordinates of other draws."""

    draws: PyTree
    starts: Float[Array, "lines dimension"]
    steps: Float[Array, "lines dimension"]

    def at(self, distances: Float[Array, " lines"]) -> tuple[PyTree, Array]:
        return self.draws, self.starts + distances[:, None] * self.steps

    @property
    def remoteness(self) -> Float[Array, ""]:
        """From zero, in units of the spread. Far out, coordinates are coarsely rounded."""
        spread = self.steps.std(0)
        return (abs(self.starts).max(0) / jnp.where(spread > 0, spread, np.inf)).max()


class _View(NamedTuple):
    """Of a window on each line."""

    bumps: Float[Array, "lines 3 watched"]
    """The size of a jump in the window's first, middle and last half."""
    magnitudes: Float[Array, "lines watched"]

    @property
    def jumps(self) -> Float[Array, "lines watched"]:
        return self.bumps.max(1)


class _Search(NamedTuple):
    watch: Watch
    least_logdensity: Float[Array, ""]
    is_sensitive: bool

    @property
    def least_jump(self) -> float:
        return _LEAST_JUMP if self.is_sensitive else _LEAST_PLAIN_JUMP

    def moving_jumps(self, integrand: Integrand, lines: _Lines) -> Bool[Array, " watched"]:
        def halve(_: Array, window: tuple[Array, Array]) -> tuple[Array, Array]:
            left, width = window
            half = self._view(integrand, lines, left, width).bumps.max(2).argmax(1)
            return left + half * width / 4, width / 2

        zeros = jnp.zeros_like(lines.starts[:, 0])
        window = lax.fori_loop(0, _NUM_BISECTIONS, halve, (zeros, np.ones((), zeros.dtype)))
        view = self._view(integrand, lines, *window)
        rounding = np.finfo(np.float32).eps * (32 * view.magnitudes + 8 * lines.remoteness)
        if not self.is_sensitive:
            rounding += 16 * jnp.median(self._view(integrand, lines, zeros, 1 / 64).jumps, 0)
        logdensities = jax.vmap(partial(self.watch.logdensity, integrand))(*lines.at(window[0]))
        has_mass = logdensities > self.least_logdensity - NEGLIGIBLE_DROP
        is_jump = (view.jumps > self.least_jump + rounding) & has_mass[:, None]

        def is_gone(nudged: Integrand) -> Array:
            return (self._view(nudged, lines, *window).jumps < view.jumps / 16).ravel()

        # A jump that stands still may shrink under a nudge, but not under its opposite too.
        is_gone_under = under_nudges(is_gone, integrand, self.watch.masks[-1], is_jump.ravel())
        return is_gone_under.all(1).any(0).reshape(is_jump.shape).any(0)

    def _view(self, integrand: Integrand, lines: _Lines, left: Array, width: Any) -> _View:
        def visit(fraction: Any) -> Array:
            return jax.vmap(partial(self.watch.values, integrand))(
                *lines.at(left + fraction * width)
            )

        values = jax.vmap(visit, out_axes=1)(np.linspace(0, 1, 5, dtype=left.dtype))
        # Curvature is about the same in all three halves, and a jump is not.
        bends = jnp.diff(values, 2, axis=1)
        bumps = abs(bends - jnp.median(bends, 1, keepdims=True))
        # Walls have a search of their own.
        return _View(jnp.where(jnp.isfinite(bumps), bumps, 0), abs(values).max(1))
