"""The statistics that a run is judged by. Every call computes them, so they are quick and rough."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, PyTree

from jmcmc.core.arrays import AnyArray, cond, is_floating, is_traced, namespace, to_host
from jmcmc.diagnostics.moments import PerColumn, Series, as_series, series_rhat
from jmcmc.kernels.base import Info, infos_in
from jmcmc.kernels.requirement import Requirement, requirements_in
from jmcmc.sampling.engine import Row

MANY_CHAINS = 64
"""From here on, chains are compared with each other, and may be short."""

_LONG_CHAIN = 500
_NUM_BATCHES = 64
_PEAK_SHARE = 0.03
# More draws than this would change no verdict, so longer runs are thinned.
_ENOUGH_DRAWS = 2**13
_ENOUGH_DRAWS_PER_CHAIN = 16
_HOST_BLOCK_SIZE = 2**16


class Worst(NamedTuple):
    """A statistic at its worst, and the index of that scalar among the flattened draws."""

    value: AnyArray
    column: AnyArray


class Health(NamedTuple):
    is_too_short: AnyArray
    rhat: Worst
    """Split R-hat, less what short chains have by chance. Many short chains do without."""
    nested_rhat: Worst
    """Likewise. Only for many chains."""
    ess: Worst
    spread_ess: Worst
    """Of squared deviations, counted in draws from a normal distribution."""
    resolution: Worst
    """The standard deviation, in units of the gap between neighbouring floats."""
    divergence_rate: AnyArray
    """Of transitions."""
    peak_acceptance: AnyArray
    """Of a kernel that diverged: its acceptance where the density is highest, over the usual."""
    num_stuck_chains: AnyArray
    """Zero if so many could have stood still by chance."""
    logdensity_rounding: AnyArray
    is_finite: AnyArray
    requirements: list[Requirement]
    """The kernel's own, at the last draw, and any that the run adds."""

    def requiring(self, *more: Requirement) -> "Health":
        return self._replace(requirements=[*self.requirements, *more])


class _Columns(NamedTuple):
    rhat: PerColumn
    nested_rhat: PerColumn
    ess: PerColumn
    spread_ess: PerColumn
    resolution: PerColumn
    is_finite: Bool[AnyArray, " columns"]
    is_still: Bool[AnyArray, "columns chains"]


@np.errstate(all="ignore")
def examine(draws: Row, landmark: PyTree, is_position: bool, spacing: AnyArray = 1) -> Health:
    """Judge a run's draws.

    Args:
        landmark: For many chains, what each would have stored some time before its first draw.
        is_position: Whether the draws are the chains' positions, not what ``record`` made.
        spacing: The transitions in a draw.
    """
    num_chains, num_draws = draws.logdensity.shape
    enough = max(_ENOUGH_DRAWS // num_chains, _ENOUGH_DRAWS_PER_CHAIN)
    stride = (num_draws // enough) | 1  # Odd, lest a chain that alternates seem to stand still.
    leaves = [*jax.tree.leaves(draws.values), draws.logdensity]
    whole = [jnp.isfinite(leaf).all() for leaf in leaves if stride > 1 and not is_position]
    leaves = to_host([_thinned(leaf, stride) for leaf in leaves])
    logdensity, xp = leaves[-1], namespace(leaves)
    landmarks: list[AnyArray] = [None] * len(leaves)
    if num_chains >= MANY_CHAINS:
        # The log density has no landmark, and is grouped by the chains' numbers.
        landmarks = [*jax.tree.leaves(to_host(landmark)), np.arange(num_chains)]

    has_halves = num_chains < MANY_CHAINS or num_draws >= _LONG_CHAIN
    blocks = [_statistics(block, has_halves) for block in _blocks(leaves, landmarks)]
    columns = _Columns(*map(xp.concatenate, zip(*blocks, strict=True)))
    num_still = columns.is_still.all(0).sum()
    still_by_chance = num_chains * 0.7 ** (logdensity.shape[1] - 1) + num_chains // 100
    infos = to_host(infos_in(draws.infos))
    divergences = [info.is_divergent.reshape(num_chains, num_draws, -1).any(2) for info in infos]
    divergent = xp.stack(divergences).any(0).mean() if infos else np.float32(0)
    peaks = [_peak_acceptance(info, logdensity, stride) for info in infos]
    requirements = to_host(requirements_in(draws.infos))
    return Health(
        is_too_short=np.bool_(has_halves and num_draws < 4),
        rhat=_worst(columns.rhat, sign=1),
        nested_rhat=_worst(columns.nested_rhat, sign=1),
        ess=_worst(columns.ess, sign=-1, ignores_last=True),
        spread_ess=_worst(columns.spread_ess, sign=-1, ignores_last=True),
        resolution=_worst(
            xp.where(is_position, columns.resolution, np.inf), sign=-1, ignores_last=True
        ),
        divergence_rate=(1 - (1 - divergent) ** (1 / spacing)).astype(np.float32),
        peak_acceptance=xp.stack([np.float32(1), *peaks]).min(),
        num_stuck_chains=num_still * (num_still > still_by_chance),
        logdensity_rounding=abs(logdensity).mean() * jnp.finfo(logdensity.dtype).eps,
        is_finite=xp.stack([columns.is_finite.all(), *to_host(whole)]).all(),
        requirements=jax.tree.map(lambda is_met: is_met[:, -1].all(), requirements),
    )


def _thinned(leaf: AnyArray, stride: int) -> AnyArray:
    """Long runs are thinned on their device, from which all draws would be slow to fetch."""
    if stride == 1 or isinstance(leaf, np.ndarray):
        return leaf[:, ::stride] if stride > 1 else leaf
    return jax.lax.slice_in_dim(leaf, 0, leaf.shape[1], stride, axis=1)


def _peak_acceptance(info: Info, logdensity: AnyArray, stride: int) -> AnyArray:
    """Narrow parts of a target are dense. If steps fail there, narrower ones are out of reach."""
    xp = namespace(logdensity)

    def ratio() -> AnyArray:
        acceptance = info.acceptance_probability[:, ::stride].reshape(logdensity.size, -1).mean(1)
        is_peak = logdensity.ravel() >= xp.quantile(logdensity, 1 - _PEAK_SHARE)
        # Kernels that reject often, such as MALA, do so most at a healthy peak too.
        usual = acceptance.mean() * xp.minimum(acceptance.mean() / 0.8, 1)
        return ((acceptance * is_peak).sum() / is_peak.sum() / usual).astype(np.float32)

    return cond(info.is_divergent.any(), ratio, lambda: np.float32(1))


def _blocks(leaves: list[AnyArray], landmarks: list[AnyArray]) -> Iterator[list[tuple]]:
    """Lists of (draws, landmarks), with flat columns. NumPy's temporaries should stay small."""
    num_chains, num_draws = leaves[0].shape[:2]
    most = math.inf if is_traced(leaves) else max(_HOST_BLOCK_SIZE // (num_chains * num_draws), 1)
    block: list[tuple] = []
    for leaf, landmark in zip(leaves, landmarks, strict=True):
        size = math.prod(leaf.shape[2:])
        for start in range(0, size, width := int(min(most, max(size, 1)))):
            part = leaf.reshape(num_chains, num_draws, size)[..., start : start + width]
            if sum(draws.shape[2] for draws, _ in block) + part.shape[2] > most:
                yield block
                block = []
            if landmark is None:
                block.append((part, None))
            else:
                block.append((part, landmark.reshape(num_chains, size)[:, start : start + width].T))
    yield block


def _statistics(block: list[tuple], has_halves: bool) -> _Columns:
    xp = namespace(block)
    parts = zip(*(_standardised(draws) for draws, _ in block), strict=True)
    standard, resolution, is_finite = map(xp.concatenate, parts)
    # Bounded, so that heavy tails cannot hide a disagreement or fake one.
    bounded = standard / (1 + abs(standard) * np.float32(0.25))
    both = xp.stack([bounded, bounded**2]).reshape(-1, *bounded.shape[1:])
    rhat = nested_rhat = xp.ones(len(both), np.float32)
    if has_halves:
        # Halves of short chains differ by chance, by their correlation time over their length.
        rhat = xp.sqrt(xp.maximum(series_rhat(both) ** 2 - 8 / both.shape[2], 1))
    if block[0][1] is not None:
        landmarks = xp.concatenate([landmarks for _, landmarks in block])
        # Chains that were all in one place can only be told apart by their first draws.
        is_tied = (landmarks == landmarks[:, :1]).all(1, keepdims=True)
        order = xp.argsort(xp.where(is_tied, bounded[..., 0], landmarks), axis=1)
        nested_rhat = _nested_rhat(both, xp.concatenate([order, order]))
    ess, spread_ess = _batch_means_ess(both).reshape(2, -1)
    # A long tail makes the spread harder to know. The cap spares targets that have no variance.
    squares = standard**2
    kurtosis = (squares**2).mean((1, 2)) / squares.mean((1, 2)) ** 2
    spread_ess /= xp.clip((kurtosis - 1) / 2, 1, 3)
    return _Columns(
        xp.fmax(*rhat.reshape(2, -1)),
        xp.fmax(*nested_rhat.reshape(2, -1)),
        ess,
        spread_ess,
        resolution,
        is_finite,
        (standard == standard[..., :1]).all(2),
    )


def _standardised(draws: AnyArray) -> tuple[Series, AnyArray, AnyArray]:
    """Columns in units of their spread; their resolution; and whether they are finite."""
    xp, series = namespace(draws), as_series(draws)
    first = series[:, 0, 0].astype(jnp.promote_types(series.dtype, np.float32))
    deviations = series - first[:, None, None]
    deviations = deviations - deviations.mean((1, 2), keepdims=True)
    spread = abs(deviations).mean((1, 2))
    standard = (deviations / (spread + (spread == 0))[:, None, None]).astype(np.float32)
    gap = abs(first) * (jnp.finfo(draws.dtype).eps if is_floating(draws) else 0)
    # Constraints can fix an entry at 0 or 1, and a small whole number may be a category.
    is_exact = (spread == 0) & (gap < 1e-4)
    return standard, xp.where(is_exact, np.inf, spread / gap), xp.isfinite(spread)


def _nested_rhat(series: Series, order: AnyArray) -> PerColumn:
    """Superchains are neighbours in ``order``. They agree once they have forgotten their past.

    All chains may also drift together, so their mean at each time is tested in the same way.
    """
    xp, num_chains = namespace(series), series.shape[1]
    num_groups = math.isqrt(num_chains)
    edges = np.arange(num_groups + 1) * num_chains // num_groups
    means = xp.take_along_axis(series.mean(2), order, axis=1)
    totals = xp.cumsum(means - means.mean(1, keepdims=True), 1)[:, edges[1:] - 1]
    group_means = xp.diff(totals, axis=1, prepend=0 * totals[:, :1]) / np.diff(edges)
    variance = series.var((1, 2))
    # Chance gives chi-squared variables, and these margins leave them about 1e-5 each.
    chance = means.var(1) * (num_groups / num_chains) * (1 + 8 * math.sqrt(2 / num_groups))
    memory = (group_means**2).mean(1) - chance
    drift = series.mean(1).var(1) - variance * (10 / num_chains)
    return xp.sqrt(1 + xp.maximum(xp.maximum(memory, drift), 0) / variance).astype(np.float32)


def _batch_means_ess(series: Series) -> AnyArray:
    """Batches are a few correlation times long when the ESS is near its limit."""
    columns, num_chains, num_draws = series.shape
    num_batches = min(math.ceil(_NUM_BATCHES / num_chains), num_draws)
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
