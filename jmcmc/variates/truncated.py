"""A user's distribution function, cut to bounds, checked, and ready to be inverted."""

import enum
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jmcmc.core.arrays import any_in_batch, replace
from jmcmc.core.staging import Staged
from jmcmc.variates import floats, tails

Form = Literal["cdf", "logcdf", "logsf"]

MAX_COARSENESS = 3e-4
"""The largest share of the mass in the bounds that one rounding step may hold."""

_LIMITS = {"cdf": (0.0, 1.0), "logcdf": (-np.inf, 0.0), "logsf": (0.0, -np.inf)}
_GRID_SIZE = 512
_OVERFLOW_ZONE = 2.0**30
_TOLERANCE = 1e-4


class Problem(enum.IntEnum):
    NONE = 0
    BOUNDS = enum.auto()
    RANGE = enum.auto()
    UNRESOLVED = enum.auto()
    NAN = enum.auto()
    FALLS = enum.auto()
    LIMITS = enum.auto()


class Truncated(eqx.Module):
    """The distribution function of a draw, given that it lies in the closed bounds."""

    function: Staged
    form: Form = eqx.field(static=True)
    bounds: Float[Array, "2"]
    ends: Float[Array, "2"]
    """The function just below the lower bound, and at the upper one."""
    panels: tails.Panels | None = None
    is_integrated: Bool[Array, ""] | None = None

    def given(self, points: Array) -> Array:
        return jax.vmap(self.function)(points).astype(points.dtype)

    def __call__(self, points: Float[Array, " n"]) -> Float[Array, " n"]:
        panels, is_integrated = self.panels, self.is_integrated
        if panels is None or is_integrated is None:
            return self._rescaled(points)

        def either() -> Array:
            # Stand-in ends keep the derivative of the unused quotient finite.
            ends = jnp.where(is_integrated, np.arange(2, dtype=points.dtype), self.ends)
            rescaled = replace(self, ends=ends)._rescaled(points)
            integrated = tails.share_below(self.given, panels, points)
            return jnp.where(is_integrated, integrated, rescaled)

        return lax.cond(any_in_batch(is_integrated), either, lambda: self._rescaled(points))

    def _rescaled(self, points: Array) -> Array:
        values, (start, stop) = self.given(points), self.ends
        if self.form == "logsf":
            return jnp.expm1(values - start) / jnp.expm1(stop - start)
        if self.form == "logcdf":
            return (jnp.exp(values - stop) - jnp.exp(start - stop)) / -jnp.expm1(start - stop)
        return tails.ratio(values - start, stop - start)

    def refreshed(self, inside: Float[Array, ""]) -> "Truncated":
        """The same, with derivatives. Ends that cut nothing off are read at ``inside`` instead."""
        is_cut = self.ends != np.array(_LIMITS[self.form])
        bounds = jnp.where(is_cut, self.bounds, inside)
        fresh = replace(self, ends=jnp.where(is_cut, self.given(bounds), self.ends))
        if self.panels is None:
            return fresh

        def rebuild() -> tails.Panels:
            return tails.build(self.given, self.bounds)

        panels = lax.cond(any_in_batch(self.is_integrated), rebuild, lambda: self.panels)
        return replace(fresh, panels=panels)


class Survey(NamedTuple):
    """Where a distribution function rises, and whether it is one."""

    cdf: Truncated
    bracket: Float[Array, "2"]
    heights: Float[Array, "2"]
    """The least and greatest values in the bracket: 0 and 1, to rounding."""
    problem: Int[Array, ""]
    location: Float[Array, ""]
    """Where the problem shows."""
    wants_integration: Bool[Array, ""]

    def quantiles(self, levels: Float[Array, " n"]) -> Float[Array, " n"]:
        bottom, top = self.heights
        levels = jnp.clip(bottom + levels * (top - bottom), floats.neighbour(bottom, 1), top)
        points = floats.first_reaching(self.cdf, levels, *self.bracket)
        return jnp.where(floats.is_early_step(points), jnp.ceil(jnp.maximum(points, 0)), points)


def _truncate(function: Staged, form: Form, bounds: Array) -> Truncated:
    limits = np.array(_LIMITS[form], bounds.dtype)
    cdf = Truncated(function, form, bounds, jnp.asarray(limits))
    at = floats.neighbour(bounds, 0)
    before, lower, upper = cdf.given(jnp.append(floats.just_before(cdf.given, at[0]), at))
    # The value before the lower bound keeps an atom there, unless the formula ends at the bound.
    is_defined = (before >= limits.min()) & (before <= limits.max())
    ends = jnp.stack([jnp.where(is_defined, before, lower), upper])
    return replace(cdf, ends=jnp.where(jnp.isfinite(bounds), ends, limits))


def _rounding_and_mass(cdf: Truncated) -> tuple[Array, Array]:
    """The rounding step of the function's values, and their rise between the bounds."""
    (start, stop), eps = cdf.ends, np.finfo(cdf.ends.dtype).eps
    if cdf.form != "cdf":
        larger, smaller = (stop, start) if cdf.form == "logcdf" else (start, stop)
        return eps * abs(larger), -jnp.expm1(smaller - larger)
    # Small values that are multiples of the step near 1 came from a subtraction such as 1 + erf.
    is_cancelled = jnp.all(cdf.ends * (8 / eps) % 1 == 0)
    underflow = np.finfo(cdf.ends.dtype).tiny * 2.0**10
    return jnp.where(is_cancelled, eps, jnp.maximum(eps * stop, underflow)), stop - start


def _with_panels(cdf: Truncated, is_wanted: Array, rounding: Array, mass: Array) -> Truncated:
    def integrate() -> tuple[tails.Panels, Array]:
        panels = tails.build(cdf.given, cdf.bounds)
        # Atoms have mass but no density.
        has_all_mass = abs(panels.cumulative[-1] - mass) <= 8 * rounding + 1e-5 * mass
        return panels, is_wanted & has_all_mass & tails.is_accurate(cdf.given, panels)

    try:
        shapes = jax.eval_shape(integrate)
    except (ValueError, TypeError, NotImplementedError):  # The function has no derivative.
        return cdf
    unused = jax.tree.map(jnp.zeros_like, shapes)
    panels, is_integrated = lax.cond(any_in_batch(is_wanted), integrate, lambda: unused)
    return replace(cdf, panels=panels, is_integrated=is_integrated)


@jax.jit(static_argnames=("form", "may_integrate"))
def survey(function: Staged, form: Form, bounds: Float[Array, "2"], may_integrate: bool) -> Survey:
    """Look at the function on a grid over every magnitude in the bounds."""
    cdf, eps = _truncate(function, form, bounds), np.finfo(bounds.dtype).eps
    rounding, mass = _rounding_and_mass(cdf)
    wants_integration = rounding > eps ** (2 / 3) * mass
    coarseness = jnp.where(mass > 0, rounding / mass, np.inf)
    if may_integrate:
        cdf = _with_panels(cdf, wants_integration, rounding, mass)
    if cdf.is_integrated is not None:
        coarseness = jnp.where(cdf.is_integrated, 0, coarseness)

    grid = floats.spread(bounds[0], bounds[1], _GRID_SIZE)
    values, index = jnp.clip(cdf(grid), 0, 1), jnp.arange(_GRID_SIZE)
    # Outside the rise, formulas may be undefined, and far outside they may overflow.
    is_nan, is_far = jnp.isnan(values), abs(grid) > _OVERFLOW_ZONE
    is_before = index < jnp.where(values <= 4 * eps, index, -1).max()
    is_after = index > jnp.where(values >= 1 - 4 * eps, index, _GRID_SIZE).min()
    is_kept = ~(is_before & (is_nan | (is_far & (grid < 0))))
    is_kept &= ~(is_after & (is_nan | (is_far & (grid > 0))))
    first, last = jnp.argmax(is_kept), _GRID_SIZE - 1 - jnp.argmax(is_kept[::-1])
    peak = lax.cummax(jnp.where(is_kept & ~is_nan, values, 0))
    # Mass at a finite lower bound is an atom; at an infinite one, it is an error of rounding.
    bottom = jnp.where(jnp.isfinite(bounds[0]) & (first == 0), 0, values[first])

    tolerance = _TOLERANCE + 8 * coarseness
    low, high = sorted(_LIMITS[form])
    is_in_range = (cdf.ends >= low - _TOLERANCE) & (cdf.ends <= high + _TOLERANCE)
    is_falling = is_kept & (values < peak - 10 * tolerance)
    is_undefined = is_nan & (index >= first) & (index <= last)
    findings = {
        Problem.BOUNDS: (~(bounds[0] <= bounds[1]), bounds[0]),
        Problem.RANGE: (~is_in_range.all(), bounds[jnp.argmin(is_in_range)]),
        Problem.UNRESOLVED: (~(coarseness <= MAX_COARSENESS), bounds[0]),
        Problem.NAN: (
            is_undefined.any(),
            grid[jnp.argmin(jnp.where(is_undefined, abs(grid), np.inf))],
        ),
        Problem.FALLS: (is_falling.any(), grid[jnp.argmax(is_falling)]),
        Problem.LIMITS: (peak[-1] - bottom < 1 - tolerance, bounds[0]),
    }
    is_found, locations = (jnp.stack(column) for column in zip(*findings.values(), strict=True))
    found = jnp.argmax(is_found)
    problem = jnp.where(is_found.any(), jnp.array(list(map(int, findings)))[found], 0)
    bracket, heights = jnp.stack([grid[first], grid[last]]), jnp.stack([bottom, peak[-1]])
    return Survey(cdf, bracket, heights, problem, locations[found], wants_integration)
