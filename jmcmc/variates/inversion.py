"""The inverse transform: a uniform U gives the draw min{x : F(x) ≥ U}."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.arrays import (
    is_floating,
    is_traced,
    namespace,
    replace,
    spoil,
    to_host,
    without_derivative,
)
from jmcmc.core.inputs import as_float_array, as_key
from jmcmc.core.staging import Staged
from jmcmc.variates import batches, derivatives, floats, quantile_table
from jmcmc.variates.batches import Shape
from jmcmc.variates.derivatives import Earlier
from jmcmc.variates.truncated import MAX_COARSENESS, Form, Problem, Survey, survey

Function = Callable[[Array], Any]

_JUMPS = (
    "These draws have atoms, or jump across a gap, as the parameters change, so their derivative "
    "would miss a term; a jump in their density does the same to a second derivative. Sum over the "
    "pieces with their probabilities, or use jmcmc.expectation. For draws as data, apply "
    "jax.lax.stop_gradient to the parameters."
)
_SUPPORT = "If its formula holds only on the support, pass that as bounds=(lower, upper)."
_MESSAGES = {
    Problem.RANGE: "{name} is out of its range or NaN at the bound {location:g}. Normalise it, "
    "and keep bounds to where its formula holds.",
    Problem.UNRESOLVED: "{name} leaves no mass in bounds, or too little for {dtype} to resolve. "
    "For a far tail pass logsf= (upper) or logcdf= (lower), or use float64.",
    Problem.NAN: "{name} is NaN at {location:g}. Check its parameters. " + _SUPPORT,
    Problem.FALLS: "{name} is not monotone: the probability of X ≤ x falls before x = "
    "{location:g}. " + _SUPPORT,
    Problem.LIMITS: "{name} must take the probability of X ≤ x from 0 to 1, but takes it from "
    "{heights[0]:g} to {heights[1]:g}. Normalise it. " + _SUPPORT,
}


def inverse_transform(
    key: Array,
    shape: int | Shape = (),
    *,
    quantile: Function | None = None,
    cdf: Function | None = None,
    bounds: Any = None,
    logcdf: Function | None = None,
    logsf: Function | None = None,
    dtype: Any = float,
) -> Array:
    """Draw from a distribution on the line, given its quantile or its distribution function.

    Each function maps one number to one number. A ``cdf`` may have atoms and flat stretches, and
    needs no bracket. ``bounds=(lower, upper)`` conditions on ``lower <= x <= upper``; either may
    be ``None`` or infinite. ``logcdf`` or ``logsf``, the log of 1 − F, may stand for ``cdf`` in
    tails that underflow.

    Draws are differentiable in the bounds and in whatever the function closes over. Where atoms
    or gaps would make that derivative wrong, it raises, or under ``jit`` is NaN.

    >>> inverse_transform(key, (1000,), cdf=jax.scipy.stats.norm.cdf, bounds=(6, None))
    """
    key, shape = as_key(key), batches.as_shape(shape)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, but it is {dtype}.")
    forms: dict[Form, Function | None] = {"cdf": cdf, "logcdf": logcdf, "logsf": logsf}
    given = [form for form, function in forms.items() if function is not None]
    if len(given) > 1 or (not given and quantile is None):
        raise TypeError("Pass quantile=, or exactly one of cdf=, logcdf= and logsf=.")

    def stage(name: str, function: Function | None) -> Staged:
        remedy = "For several distributions, map the whole call over them with jax.vmap."
        return batches.stage_scalar(name, function, jax.ShapeDtypeStruct((), dtype), remedy)

    limits = _as_bounds(bounds, dtype)
    if quantile is not None and (bounds is None or not given):
        return _from_quantile(key, shape, stage("quantile", quantile), limits, bounds is not None)
    form = given[0]
    return _from_cdf(key, shape, stage(form, forms[form]), form, limits, bounds is not None)


def _as_bounds(bounds: Any, dtype: np.dtype) -> Float[Array, "2"]:
    pair = (None, None) if bounds is None else bounds
    if np.isscalar(pair) or getattr(pair, "ndim", 1) != 1 or len(pair) != 2:
        raise TypeError(f"bounds must be a pair (lower, upper), but it is {bounds!r:.80}.")
    lower, upper = to_host(
        [
            as_float_array("bounds", default if bound is None else bound)
            for bound, default in zip(pair, (-np.inf, np.inf), strict=True)
        ]
    )
    if lower.shape or upper.shape:
        raise ValueError("bounds must be two scalars. Map the whole call over many with jax.vmap.")
    if not is_traced(lower, upper) and not lower <= upper:
        raise ValueError(f"bounds needs lower <= upper, but they are {lower} and {upper}.")
    return namespace(lower, upper).stack([lower, upper]).astype(dtype)


def _from_cdf(
    key: Array, shape: Shape, function: Staged, form: Form, bounds: Array, is_bounded: bool
) -> Array:
    constants = without_derivative((function, bounds))
    look = partial(survey, constants[0], form, constants[1])
    found = look(may_integrate=False)
    is_wanted = found.wants_integration
    if is_bounded and form == "cdf" and (is_traced(is_wanted) or is_wanted):
        found = look(may_integrate=True)
    if not is_traced(found.problem) and (problem := Problem(int(found.problem))):
        facts = to_host(found._asdict())
        raise ValueError(_MESSAGES[problem].format(name=form, dtype=bounds.dtype, **facts))
    draws = _invert(key, found, shape)
    if not is_traced(function, bounds):
        return draws
    parameters = found._replace(cdf=replace(found.cdf, function=function, bounds=bounds))
    draws = derivatives.as_root(_cdf_residual, parameters, draws)
    return derivatives.require(_is_smooth, draws, parameters, _JUMPS)


@jax.jit(static_argnames="shape")
def _invert(key: Array, found: Survey, shape: Shape) -> Array:
    levels, count = partial(batches.levels, key, dtype=found.bracket.dtype), math.prod(shape)
    if count < quantile_table.MIN_DRAWS:
        draws = found.quantiles(levels(jnp.arange(count, dtype=np.uint32)))
    else:
        draws = jnp.clip(quantile_table.quantiles(found.quantiles, levels, count), *found.bracket)
    return spoil(draws.reshape(shape), found.problem == Problem.NONE)


def _cdf_residual(found: Survey, draws: Array) -> Array:
    median = without_derivative(found).quantiles(jnp.full(1, 0.5, draws.dtype))[0]
    return found.cdf.refreshed(median)(draws.ravel()).reshape(draws.shape)


@jax.jit(static_argnames="earlier")
def _is_smooth(moving: Survey, fixed: Survey, earlier: Earlier) -> Bool[Array, ""]:
    """Second derivatives of draws need a continuous density, and third ones a continuous slope."""
    found = eqx.combine(moving, fixed)
    if not earlier:
        return _has_density(found)
    logits = jnp.linspace(-7, 7, derivatives.NUM_PROBES // 2, dtype=found.bracket.dtype)
    points, rate = found.quantiles(jax.nn.sigmoid(logits)), found.cdf.given
    for _ in earlier:
        rate = partial(derivatives.slope, rate)

    def rise(shift: Array, probe: tuple[Array, Array]) -> Array:
        logit, spacing = probe
        return rate(jnp.interp(logit + shift, logits, points)[None]) * spacing ** len(earlier)

    probes = logits, jnp.gradient(points)
    return derivatives.is_continuous(rise, probes, jnp.zeros_like(logits[0]), None, ())


def _has_density(found: Survey) -> Bool[Array, ""]:
    """Whether the density accounts for the steps between a fine grid of quantiles."""
    dtype = found.bracket.dtype
    tail = 2.0 ** np.arange(-13, -9)
    levels = np.concatenate([tail, np.arange(1, 512) / 512, 1 - tail[::-1]]).astype(dtype)
    points = found.quantiles(jnp.asarray(levels))
    pairs = jnp.concatenate([floats.neighbour(points, -1), points])
    values, densities = jax.jvp(found.cdf, (pairs,), (jnp.ones_like(pairs),))
    (before, at), density = values.reshape(2, -1), jnp.nanmax(densities.reshape(2, -1), axis=0)
    spacing = np.finfo(dtype).eps * abs(points) + np.finfo(dtype).tiny
    has_atom = at - before > np.finfo(dtype).eps ** 0.5 + 8 * density * spacing
    least = jnp.minimum(density[:-1], density[1:])
    has_gap = (jnp.diff(points) - spacing[1:]) * least > 4 * np.diff(levels)
    is_flat = ~(density > 0)
    return ~(has_atom.any() | has_gap.any() | is_flat.any()) & (found.problem == Problem.NONE)


def _from_quantile(
    key: Array, shape: Shape, quantile: Staged, bounds: Array, is_bounded: bool
) -> Array:
    span = _span(quantile, bounds) if is_bounded else np.arange(2, dtype=bounds.dtype)
    if not is_traced(span) and np.isnan(to_host(span)).any():
        raise ValueError("To be cut to bounds, quantile must rise with u. Write 1 - u for u.")
    draws, is_resolved, is_defined = _transform(key, quantile, span, bounds, shape)
    if not is_traced(is_resolved) and not is_resolved:
        raise ValueError(_MESSAGES[Problem.UNRESOLVED].format(name="quantile", dtype=bounds.dtype))
    if not is_traced(is_defined) and not is_defined:
        raise ValueError("quantile returned NaN between 0 and 1. Check its parameters.")
    return derivatives.require(_moves_continuously, draws, (quantile, span), _JUMPS)


def _inside(span: Array, levels: Array) -> Array:
    return batches.below_one(span[0] + levels * (span[1] - span[0]))


@jax.jit(static_argnames="shape")
def _transform(
    key: Array, quantile: Staged, span: Array, bounds: Array, shape: Shape
) -> tuple[Array, Array, Array]:
    levels = batches.levels(key, jnp.arange(math.prod(shape), dtype=np.uint32), span.dtype)
    draws = jax.vmap(quantile)(_inside(span, levels)).reshape(shape)
    if is_floating(draws):  # Rounding may step over a bound.
        lower, upper = bounds.astype(draws.dtype)
        draws = jnp.where(draws < lower, lower, jnp.where(draws > upper, upper, draws))
    is_resolved = (span[1] - span[0]) * MAX_COARSENESS > np.finfo(span.dtype).eps * span[1]
    return spoil(draws, is_resolved), is_resolved, ~jnp.isnan(draws).any()


@jax.jit
def _span(quantile: Staged, bounds: Float[Array, "2"]) -> Float[Array, "2"]:
    """The levels between which the quantile function stays in the bounds."""
    whole = np.arange(2, dtype=bounds.dtype)
    targets = floats.neighbour(bounds, np.arange(2, dtype=np.int32))
    span = floats.first_reaching(jax.vmap(without_derivative(quantile)), targets, *whole)
    is_cut = jnp.isfinite(bounds) & (span > np.finfo(bounds.dtype).tiny) & (span < 1)
    uncut = jnp.where(jnp.isfinite(bounds), jnp.round(span), whole)
    parameters = (quantile, jnp.where(is_cut, bounds, 0))
    if is_floating(quantile.output):
        span = derivatives.as_root(_quantile_residual, parameters, jnp.where(is_cut, span, 0.5))
    low, high = jax.vmap(quantile)(np.array([0.01, 0.99], bounds.dtype))
    return spoil(jnp.where(is_cut, span, uncut), ~(low > high) & (bounds[0] <= bounds[1]))


def _quantile_residual(parameters: tuple[Staged, Array], levels: Array) -> Array:
    quantile, bounds = parameters
    return (jax.vmap(quantile)(levels) - bounds).astype(levels.dtype)


@jax.jit(static_argnames="earlier")
def _moves_continuously(moving: PyTree, fixed: PyTree, earlier: Earlier) -> Bool[Array, ""]:
    span = eqx.combine(moving, fixed)[1]

    def draw(parameters: PyTree, logit: Array) -> Array:
        quantile, moved = parameters
        # Moving a bound moves every level. On the logit scale, none of them leaves the span.
        return quantile(_inside(span, jax.nn.sigmoid(logit + jnp.sum(moved - span))))

    top = 9 if span.dtype == np.float32 else 14  # Nearer to 1, the levels themselves are coarse.
    logits = jnp.linspace(-14, top, derivatives.NUM_PROBES, dtype=span.dtype)
    return derivatives.is_continuous(draw, logits, moving, fixed, earlier)
