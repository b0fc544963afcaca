"""Effective sample size and R-hat from means and autocovariances alone, with no sorting.

The formulas are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). All functions
give NaN for a column that is constant or not finite, and for chains too short to judge.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from jmcmc.core.arrays import AnyArray, namespace

Values = Float[AnyArray, "chains draws columns"]
Series = Float[AnyArray, "columns chains draws"]
PerColumn = Float[AnyArray, " columns"]

_MIN_DRAWS_FOR_ESS = 10
_MIN_DRAWS_FOR_RHAT = 4
_EARLY_LAGS = 48


def as_series(values: Values) -> Series:
    """Each chain's draws side by side in memory, where NumPy's sums are fast and accurate."""
    moved = values.transpose(2, 0, 1)
    return moved.ravel().reshape(moved.shape)


def standardise(series: Series) -> Series:
    """Within [−1, 1], so that squares can neither overflow nor vanish."""
    shifted, scale = _shift_and_scale(series)
    return shifted / scale


def _shift_and_scale(series: Series) -> tuple[Series, Float[AnyArray, "columns 1 1"]]:
    shifted = series.astype(jnp.promote_types(series.dtype, np.float32)) - series[:, :1, :1]
    scale = abs(shifted).max((1, 2), keepdims=True)
    return shifted, scale + (scale == 0)


def sd_and_mcse(series: Series) -> tuple[PerColumn, PerColumn]:
    shifted, scale = _shift_and_scale(series)
    standard = shifted / scale
    size = math.prod(series.shape[1:])
    sd = scale.ravel() * (standard.var((1, 2)) * size / (size - 1)) ** 0.5
    return sd, sd / series_ess(standard) ** 0.5


def without_middle(series: Series) -> Series:
    """Chains of even length, by leaving out a middle draw. Those too short to split stay whole."""
    draws = series.shape[-1]
    if draws % 2 == 0 or draws < _MIN_DRAWS_FOR_RHAT:
        return series
    halves = [series[..., : draws // 2], series[..., draws // 2 + 1 :]]
    nan_unless_finite = 0 * series[..., draws // 2, None]
    return namespace(series).concatenate(halves, -1) + nan_unless_finite


def split(series: Series) -> Series:
    """Each chain as two, if it is long enough, so that a trend shows as disagreement."""
    columns, chains, draws = series.shape
    if draws < _MIN_DRAWS_FOR_RHAT:
        return series
    return without_middle(series).reshape(columns, 2 * chains, draws // 2)


def undefined(series: Series) -> PerColumn:
    return namespace(series).full(len(series), np.nan, series.dtype)


def series_rhat(series: Series) -> PerColumn:
    if series.shape[-1] < _MIN_DRAWS_FOR_RHAT:
        return undefined(series)
    halves = split(series)
    draws = halves.shape[-1]
    means = halves.mean(-1)
    within = ((halves - means[..., None]) ** 2).mean((1, 2)) * (draws / (draws - 1))
    return ((draws - 1) / draws + means.var(-1, ddof=1) / within) ** 0.5


def series_ess(series: Series) -> PerColumn:
    _, chains, draws = series.shape
    # Autocorrelations have a bias of order 1 / draws, and the scatter of the chains' means has
    # an error of order 1 / √chains. With many short chains, the second is the smaller.
    if chains >= max(64, draws**2 / 4):
        size = chains * draws
        time = draws * series.mean(-1).var(-1, ddof=1) / series.var((1, 2), ddof=1)
    elif draws >= _MIN_DRAWS_FOR_ESS:
        size = chains * (draws - draws % 2)
        time = _integrated_time(_pooled_autocorrelation(split(series)))
    else:
        return undefined(series)
    # The floor keeps antithetic chains from claiming a negative or an unbounded size.
    return size / namespace(time).maximum(time, 1 / math.log10(size))


def autocovariance(deviations: Series) -> Float[AnyArray, "columns lags"]:
    """The mean over chains, at every lag, divided by the number of draws."""
    fft = namespace(deviations).fft
    draws = deviations.shape[-1]
    length = min(odd << math.ceil(math.log2(max(2 * draws / odd, 1))) for odd in (1, 3, 5))
    # The scaled transform is also the one that NumPy computes in the input's own precision.
    spectrum = fft.rfft(deviations, length, norm="ortho")
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    return fft.irfft(power, length)[:, :draws] * (length / draws)


def _early_autocovariance(deviations: np.ndarray) -> Float[np.ndarray, "columns lags"]:
    """The first lags of ``autocovariance``, as dot products."""
    draws = deviations.shape[-1]
    padding = np.zeros((*deviations.shape[:2], _EARLY_LAGS - 1), deviations.dtype)
    shifted = sliding_window_view(np.concatenate([deviations, padding], -1), draws, axis=-1)
    return np.vecdot(shifted, deviations[:, :, None]).mean(1) / draws


def _pooled_autocorrelation(series: Series) -> Float[AnyArray, "columns lags"]:
    """At all lags that Geyer's sum needs. Disagreement between chains counts at every lag."""
    draws = series.shape[-1]
    means = series.mean(-1, keepdims=True)
    deviations, between = series - means, means.var(1, ddof=1)

    def correlation(covariance: AnyArray) -> AnyArray:
        variance = covariance[:, :1]
        shortfall = (variance * (draws / (draws - 1)) - covariance) / (variance + between)
        return 1 - shortfall * (np.arange(covariance.shape[1]) > 0)

    # The sum usually ends early, and NumPy finds a few lags much faster than all of them.
    if isinstance(series, np.ndarray) and draws > 4 * _EARLY_LAGS:
        early = correlation(_early_autocovariance(deviations))
        if not (early[:, :-2:2] + early[:, 1:-2:2] > 0).all(1).any():
            return early
    return correlation(autocovariance(deviations))


def _integrated_time(correlation: Float[AnyArray, "columns lags"]) -> PerColumn:
    """Geyer's initial monotone sequence: sums of pairs of lags, while positive, made to fall."""
    xp = namespace(correlation)
    num_pairs = (correlation.shape[-1] - 1) // 2
    even = correlation[:, : 2 * num_pairs : 2]
    pairs = even + correlation[:, 1 : 2 * num_pairs : 2]
    is_last = np.arange(num_pairs) == num_pairs - 1
    falling = xp.minimum.accumulate(xp.maximum(pairs, 0) * ~is_last, axis=1)
    # Half a pair more averages two truncations, which steadies the sum for antithetic chains.
    is_end = np.arange(num_pairs) == (falling > 0).sum(1, keepdims=True)
    remainder = xp.where(pairs < 0, xp.maximum(even, 0), even) * is_end
    return (2 * falling + remainder).sum(1) - 1
