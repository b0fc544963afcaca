"""Monte Carlo integration over a box, or against a sampler."""

from collections.abc import Callable
from typing import Any, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, PyTree

from jmcmc.core import status
from jmcmc.core.arrays import is_traced, namespace, replace, to_host
from jmcmc.core.estimate import Estimate
from jmcmc.core.inputs import as_count, as_float_array, as_key, require_callable
from jmcmc.core.staging import Staged, shape_of, stage
from jmcmc.variates import batches, derivatives
from jmcmc.variates.averages import MAX_TAIL_INDEX, Checks, average
from jmcmc.variates.derivatives import Earlier
from jmcmc.variates.designs import MAX_SOBOL_DIMENSION, Design, Method
from jmcmc.variates.integrands import Integrand, OnBox, Sampled, Weighted

_MAX_BLOCK = 4096
_MAX_SAMPLES = 2**36
_JUMPS = (
    "f jumps at a point that moves with the parameters, the limits or the sampler's draws, so the "
    "derivative would miss a term; a kink does the same to a second derivative. Split the integral "
    "there and make that point a limit, or smooth it. A proposal's parameters can be held with "
    "jax.lax.stop_gradient."
)


def integrate(
    key: Array,
    f: Callable[[PyTree], PyTree],
    lower: Any = None,
    upper: Any = None,
    *,
    num_samples: int = 2**16,
    method: Method | None = None,
    sampler: Callable[[Array], PyTree] | None = None,
    proposal: batches.Proposal | None = None,
    logdensity: Callable[[PyTree], Any] | None = None,
) -> Estimate:
    """Estimate an integral of ``f``, which maps one point to a number, an array or a pytree.

    - With ``lower`` and ``upper``: ∫ f over that box. ``method`` is ``"sobol"`` (the default),
      ``"stratified"``, ``"antithetic"`` or ``"plain"``.
    - With ``sampler``, a function ``key -> draw``: the mean of f over its draws.
    - With ``proposal``, a normalised ``jmcmc.proposals.Independent``: ∫ f by importance sampling.
    - With ``proposal`` and ``logdensity``: the mean of f under that unnormalised density.

    ``num_samples`` is rounded up by at most about 3%. The value is differentiable in the limits
    and in whatever the functions close over. If a jump of f would make that derivative wrong, it
    raises, or under ``jit`` is NaN.

    >>> integrate(key, lambda x: jnp.exp(-x @ x), [0, 0], [1, 2]).value
    """
    key, num_samples = as_key(key), as_count("num_samples", num_samples, 2)
    if num_samples > _MAX_SAMPLES:
        raise ValueError("num_samples must be at most 2**36. Average the results of several keys.")
    require_callable("f", f, "f(point)")
    is_box = lower is not None or upper is not None
    if is_box + (sampler is not None) + (proposal is not None) != 1:
        raise TypeError("Pass exactly one of: lower and upper, sampler=, or proposal=.")
    if logdensity is not None and proposal is None:
        raise TypeError("logdensity weights the draws of a proposal. Pass proposal= with it.")
    methods = get_args(Method) if is_box else ("plain",)
    if method is not None and method not in methods:
        where = "on a box" if is_box else "with a sampler or proposal"
        raise ValueError(f"method must be one of {methods} {where}, but it is {method!r}.")
    method = method or methods[0]

    if is_box:
        integrand = _on_box(f, lower, upper, method)
    elif proposal is None:
        draw = batches.stage_sampler("sampler", sampler)
        integrand = Sampled(_stage_f(f, draw.output), draw)
    else:
        draw, proposal_logdensity = batches.stage_proposal(proposal)
        target = (
            None if logdensity is None else batches.stage_logdensity("logdensity", logdensity, draw)
        )
        integrand = Weighted(_stage_f(f, draw.output), draw, proposal_logdensity, target)

    estimate, checks = average(
        key, integrand, Design.of(method, num_samples, _block_size(integrand))
    )
    if not is_traced(estimate.ok) and not estimate.ok:
        status.warn(_problems(estimate, to_host(checks)), stacklevel=2)
    value = derivatives.require(_moves_continuously, estimate.value, integrand, _JUMPS)
    return replace(estimate, value=value)


def _stage_f(f: Callable[[PyTree], PyTree], point: PyTree) -> Staged:
    def as_inexact(value: Any) -> Array:
        value = jnp.asarray(value)
        return value.astype(jnp.result_type(value * 1.0, np.float32))

    staged = stage(lambda x: jax.tree.map(as_inexact, f(x)), point, differentiable=True)
    if not jax.tree.leaves(staged.output):
        raise TypeError("f must return a number, an array or a pytree, but it returned nothing.")
    return staged


def _on_box(f: Callable[[PyTree], PyTree], lower: Any, upper: Any, method: Method) -> Integrand:
    if lower is None or upper is None:
        raise TypeError("A box needs both lower and upper.")
    limits = to_host((as_float_array("lower", lower), as_float_array("upper", upper)))
    if not is_traced(limits) and not all(np.isfinite(limit).all() for limit in limits):
        raise ValueError(
            f"lower and upper must be finite, but they are {lower} and {upper}. For an unbounded "
            "region, pass proposal=jmcmc.proposals.Independent(draw, logdensity) instead."
        )
    shapes = [limit.shape for limit in limits]
    if (all(shapes) and shapes[0] != shapes[1]) or any(0 in shape for shape in shapes):
        raise ValueError(
            f"lower and upper have shapes {shapes[0]} and {shapes[1]}. Give each one entry for "
            "every coordinate, or make one a scalar."
        )
    # A Python number takes the other limit's precision.
    typed = [
        limit
        for limit, given in zip(limits, (lower, upper), strict=True)
        if type(given) not in (int, float)
    ]
    dtype = jnp.result_type(*(limit.dtype for limit in typed or limits), np.float32)
    if not is_traced(limits):
        _require_resolved(np.asarray(lower, np.float64), np.asarray(upper, np.float64), dtype)
    lower, upper = (limit.astype(dtype) for limit in namespace(limits).broadcast_arrays(*limits))
    if method == "sobol" and lower.size > MAX_SOBOL_DIMENSION:
        raise ValueError(
            f"Sobol points have at most {MAX_SOBOL_DIMENSION:,} dimensions. Pass method='plain'."
        )
    return OnBox(_stage_f(f, shape_of(lower)), lower, upper)


def _require_resolved(lower: np.ndarray, upper: np.ndarray, dtype: Any) -> None:
    sides = upper - lower
    if (abs(upper.astype(dtype) - lower.astype(dtype) - sides) > 1e-3 * abs(sides)).any():
        raise ValueError(
            f"The box from {lower} to {upper} is too narrow for {dtype} to resolve so far from 0. "
            'Shift the variable, or call jax.config.update("jax_enable_x64", True).'
        )


def _block_size(integrand: Integrand) -> int:
    parts = jax.tree.leaves(integrand, lambda node: isinstance(node, Staged))
    return batches.block_size(_MAX_BLOCK, *(part for part in parts if isinstance(part, Staged)))


def _problems(estimate: Any, checks: Checks) -> list[str]:
    if not checks.is_finite:
        return [
            "The estimate is not finite: f is NaN or infinite at some points, the terms overflow, "
            "or no draw has any weight. Check f and the region; in float32, try float64."
        ]
    problems = []
    if not checks.is_spread:
        problems.append(
            "f is zero at every point, or a few points carry much of the integral, so it may "
            "diverge or hide in a small region. Raise num_samples, or use a proposal that puts "
            "more points where f is large."
        )
    if not checks.has_light_tail:
        problems.append(
            f"The weights have tail index {float(estimate.tail_index):.2f}, above "
            f"{MAX_TAIL_INDEX}, and an effective sample size of {float(estimate.ess):.0f}. Use a "
            "proposal that is closer to the target, or has heavier tails."
        )
    return problems


@jax.jit(static_argnames="earlier")
def _moves_continuously(moving: Integrand, fixed: Integrand, earlier: Earlier) -> Bool[Array, ""]:
    def weighted_term(integrand: Integrand, source: Array) -> PyTree:
        values, log_weight = integrand.term(source)
        if log_weight is None:
            return values
        weight = jnp.exp(log_weight - shift)
        return jax.tree.map(lambda value: value * weight, values), weight

    integrand = eqx.combine(moving, fixed)
    block_size = _block_size(integrand)
    design = Design("plain", derivatives.NUM_PROBES, 1, 1)
    probes = integrand.inputs(design, jnp.zeros(2, np.uint32), 0)[..., 0, :].T
    if isinstance(integrand, Weighted):
        shift = jax.lax.map(
            lambda probe: integrand.term(probe)[1], probes, batch_size=block_size
        ).max()
    return derivatives.is_continuous(weighted_term, probes, moving, fixed, earlier, block_size)
