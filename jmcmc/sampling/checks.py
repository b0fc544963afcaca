"""The checks behind ``samples.ok``. They run on every call, so they neither sort nor transform."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_floating, namespace
from jmcmc.diagnostics.moments import Series, as_series, series_rhat
from jmcmc.kernels.base import infos_in
from jmcmc.kernels.requirement import Requirement, requirements_in
from jmcmc.sampling.engine import Row

MIN_ESS = 300
"""A mean is then within a fifth of a standard deviation, at 3.5 standard errors."""
MIN_SPREAD_ESS = 150
MAX_RHAT = 1.04
MAX_DIVERGENCE_RATE = 0.005
MAX_LOGDENSITY_ROUNDING = 0.125

_NUM_BATCHES = 64
_MIN_DRAWS = 4


class Worst(NamedTuple):
    """A statistic at its worst, and the index of that scalar among the flattened draws."""

    value: AnyArray
    column: AnyArray


class Health(NamedTuple):
    """The statistics that a run is judged by. They are quick, and rougher than ``summary()``."""

    rhat: Worst
    ess: Worst
    spread_ess: Worst
    """Of squared deviations."""
    resolution: Worst
    """The standard deviation, in units of the gap between neighbouring floats."""
    divergence_rate: AnyArray
    num_stuck_chains: AnyArray
    logdensity_rounding: AnyArray
    is_finite: AnyArray
    requirements: list[Requirement]
    """The kernel's own, at the last draw."""


@np.errstate(all="ignore")
def examine(draws: Row, is_position: bool) -> Health:
    """``is_position`` says that the draws are the chains' positions, not what ``record`` made."""
    xp = namespace(draws)
    num_chains, num_draws = draws.logdensity.shape
    leaves = [*jax.tree.leaves(draws.values), draws.logdensity]
    parts = zip(*map(_standardised, leaves), strict=True)
    standard, resolution, is_finite = (xp.concatenate(part) for part in parts)
    # Bounded, so that heavy tails cannot hide a disagreement or fake one.
    bounded = standard / (1 + abs(standard) * np.float32(0.25))
    squared = bounded**2
    rhat = xp.fmax(series_rhat(bounded), series_rhat(squared))
    is_stuck = (standard == standard[..., :1]).all((0, 2))
    is_divergent = xp.zeros((num_chains, num_draws), bool)
    for info in infos_in(draws.infos):
        is_divergent |= info.is_divergent.reshape(num_chains, num_draws, -1).any(2)
    return Health(
        rhat=_worst(rhat, sign=1),
        ess=_worst(_batch_means_ess(bounded), sign=-1, ignores_last=True),
        spread_ess=_worst(_batch_means_ess(squared), sign=-1, ignores_last=True),
        resolution=_worst(xp.where(is_position, resolution, np.inf), sign=-1, ignores_last=True),
        divergence_rate=is_divergent.mean(),
        num_stuck_chains=is_stuck.sum(),
        logdensity_rounding=abs(draws.logdensity).mean() * jnp.finfo(draws.logdensity.dtype).eps,
        is_finite=is_finite.all(),
        requirements=jax.tree.map(lambda is_met: is_met[:, -1].all(), requirements_in(draws.infos)),
    )


def _standardised(leaf: AnyArray) -> tuple[Series, AnyArray, AnyArray]:
    """A leaf's columns in units of their spread; their resolution; and whether they are finite."""
    xp = namespace(leaf)
    series = as_series(leaf.reshape(*leaf.shape[:2], math.prod(leaf.shape[2:])))
    first = series[:, 0, 0].astype(jnp.promote_types(series.dtype, np.float32))
    deviations = series - first[:, None, None]
    deviations = deviations - deviations.mean((1, 2), keepdims=True)
    spread = abs(deviations).mean((1, 2))
    standard = (deviations / (spread + (spread == 0))[:, None, None]).astype(np.float32)
    gap = abs(first) * (jnp.finfo(leaf.dtype).eps if is_floating(leaf) else 0)
    # Constraints can fix an entry at 0 or 1, and a small whole number may be a category.
    is_exact = (spread == 0) & (gap < 1e-4)
    return standard, xp.where(is_exact, np.inf, spread / gap), xp.isfinite(spread)


def _batch_means_ess(series: Series) -> AnyArray:
    """Batches are a few correlation times long when the ESS is near its limit."""
    columns, num_chains, num_draws = series.shape
    num_batches = min(max(2, _NUM_BATCHES // num_chains), num_draws)
    length = num_draws // num_batches
    batches = series[..., num_draws - num_batches * length :]
    means = batches.reshape(columns, num_chains * num_batches, length).mean(2)
    return means.shape[1] * series.var((1, 2)) / means.var(1)


def _worst(values: AnyArray, sign: int, ignores_last: bool = False) -> Worst:
    """Constant columns have NaN statistics, and are passed over. The log density is last."""
    xp = namespace(values)
    is_ignored = xp.isnan(values) | (ignores_last & (np.arange(len(values)) == len(values) - 1))
    badness = xp.where(is_ignored, -np.inf, sign * values)
    return Worst(sign * badness.max(), badness.argmax())


def _failures(health: Health, num_chains: int, num_draws: int) -> dict[str, AnyArray]:
    is_too_short = np.bool_(num_draws < _MIN_DRAWS)
    # Halves of short chains differ by chance, by about their correlation time over their length.
    max_rhat = math.sqrt(MAX_RHAT**2 + 8 / num_draws)
    return {
        "too_short": is_too_short,
        "not_finite": ~health.is_finite,
        "rounding": health.logdensity_rounding > MAX_LOGDENSITY_ROUNDING,
        "resolution": health.resolution.value < 1,
        "stuck": ~is_too_short
        & (health.num_stuck_chains > num_chains * 0.7**num_draws + num_chains // 100),
        "divergent": health.divergence_rate > MAX_DIVERGENCE_RATE,
        "rhat": health.rhat.value > max_rhat,
        "ess": ~is_too_short & (health.ess.value < MIN_ESS),
        "spread_ess": (health.ess.value >= MIN_ESS) & (health.spread_ess.value < MIN_SPREAD_ESS),
    } | {requirement.message: ~requirement.is_met for requirement in health.requirements}


def is_healthy(health: Health, num_chains: int, num_draws: int) -> AnyArray:
    failures = list(_failures(health, num_chains, num_draws).values())
    return ~namespace(failures).stack(failures).any()


def problems(health: Health, values: PyTree, num_chains: int, num_draws: int) -> list[str]:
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
        "too_short": f"{num_draws} draws a chain are too few to check. Take at least {_MIN_DRAWS}.",
        "not_finite": "Some draws are NaN or infinite. Check record, and that the target is proper.",
        "rounding": (
            "The log density is so large that it is rounded by about "
            f"{health.logdensity_rounding:.2g}. Drop its constant terms, or {use_float64}."
        ),
        "resolution": (
            f"{name(health.resolution)} varies by less than the gap between floats of its size. "
            f"Centre it, or {use_float64}."
        ),
        "stuck": (
            f"{health.num_stuck_chains} of {num_chains} chains never moved. Let warm-up tune the "
            "kernel, or make its steps smaller."
        ),
        "divergent": (
            f"{health.divergence_rate:.1%} of draws had a divergence, so part of the target may be "
            "out of reach. Write hierarchical scales in non-centred form, declare bounds with "
            "support, or raise the kernel's target_acceptance."
        ),
        "rhat": (
            f"R-hat is {health.rhat.value:.3g} for {name(health.rhat)}: chains disagree, or are "
            "still drifting. Run longer; for separate modes, use jmcmc.ParallelTempering."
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
    failures = _failures(health, num_chains, num_draws)
    return [messages.get(check, check) for check, has_failed in failures.items() if has_failed]
