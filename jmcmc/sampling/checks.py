"""The checks behind ``samples.ok``, and what to do when they fail."""

import math

import jax
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, namespace
from jmcmc.sampling.health import Health, Worst

MIN_ESS = 300
"""A mean is then within a fifth of a standard deviation, at 3.5 standard errors."""
MIN_SPREAD_ESS = 150
MAX_RHAT = 1.04
MAX_NESTED_RHAT = 1.01
MAX_DIVERGENCE_RATE = 0.02
MIN_PEAK_ACCEPTANCE = 0.75
"""Healthy models often diverge a little in their tails, and a funnel may diverge no more."""
MAX_LOGDENSITY_ROUNDING = 0.125


def _failures(health: Health) -> dict[str, AnyArray]:
    return {
        "too_short": health.is_too_short,
        "not_finite": ~health.is_finite,
        "rounding": health.logdensity_rounding > MAX_LOGDENSITY_ROUNDING,
        "resolution": health.resolution.value < 1,
        "stuck": health.num_stuck_chains > 0,
        "divergent": (health.divergence_rate > MAX_DIVERGENCE_RATE)
        | (health.peak_acceptance < MIN_PEAK_ACCEPTANCE),
        "rhat": health.rhat.value > MAX_RHAT,
        "nested_rhat": health.nested_rhat.value > MAX_NESTED_RHAT,
        "ess": ~health.is_too_short & (health.ess.value < MIN_ESS),
        "spread_ess": (health.ess.value >= MIN_ESS) & (health.spread_ess.value < MIN_SPREAD_ESS),
    }


def is_healthy(health: Health) -> AnyArray:
    failures = [*_failures(health).values(), *(~part.is_met for part in health.requirements)]
    return ~namespace(failures).stack(failures).any()


def needs_more_draws(health: Health) -> bool:
    """Whether a check failed that a longer run may pass. ``health`` must be concrete."""
    failures = _failures(health)
    return any(failures[name] for name in ("too_short", "rhat", "nested_rhat", "ess", "spread_ess"))


def problems(health: Health, values: PyTree) -> list[str]:
    """Each failed check, with what to do about it. ``health`` must be concrete."""

    def name(worst: Worst) -> str:
        column = int(worst.column)
        for path, leaf in jax.tree.leaves_with_path(values):
            if column < (size := math.prod(leaf.shape[2:])):
                index = "".join(f"[{axis}]" for axis in np.unravel_index(column, leaf.shape[2:]))
                return f"draws{jax.tree_util.keystr(path)}{index}"
            column -= size
        return "the log density"

    use_float64 = "use float64: jax.config.update('jax_enable_x64', True)"
    run_longer = "Raise num_draws or thin, or choose a kernel or parameters that mix faster."
    messages = {
        "too_short": "The chains are too short to check. Take at least 4 draws.",
        "not_finite": "Some draws are NaN or infinite. Is record finite, and the target proper?",
        "rounding": (
            "The log density is so large that it is rounded by about "
            f"{health.logdensity_rounding:.2g}. Drop its constant terms, or {use_float64}."
        ),
        "resolution": (
            f"{name(health.resolution)} varies by less than the gap between floats of its size. "
            f"Centre it, or {use_float64}."
        ),
        "stuck": (
            f"{health.num_stuck_chains} chains never moved. Let warm-up tune the "
            "kernel, or make its steps smaller."
        ),
        "divergent": (
            f"{health.divergence_rate:.2%} of transitions had a divergence, and part of the target "
            "may be out of reach. Write hierarchical scales in non-centred form, declare bounds "
            "with support, or take smaller steps, as with MAMS(target_acceptance=0.99)."
        ),
        "rhat": (
            f"R-hat is {health.rhat.value:.3g} for {name(health.rhat)}: chains disagree, or are "
            "still drifting. Run longer; for separate modes, use jmcmc.ParallelTempering."
        ),
        "nested_rhat": (
            f"Nested R-hat is {health.nested_rhat.value:.3g} for {name(health.nested_rhat)}: the "
            "chains remember where they were, or are still drifting. Raise num_warmup; for "
            "separate modes, use jmcmc.ParallelTempering."
        ),
        "ess": (
            f"The effective sample size (ESS) of {name(health.ess)} is about "
            f"{health.ess.value:.0f} or less, below {MIN_ESS}. {run_longer}"
        ),
        "spread_ess": (
            f"The effective sample size (ESS) for the spread of {name(health.spread_ess)} is about "
            f"{health.spread_ess.value:.0f} or less, below {MIN_SPREAD_ESS}. {run_longer}"
        ),
    }
    failed = [messages[check] for check, has_failed in _failures(health).items() if has_failed]
    return failed + list({part.message: 0 for part in health.requirements if not part.is_met})
