"""Diagnostics that depend only on the order of the draws, and so need no moments to exist."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmcmc.core.arrays import AnyArray, namespace
from jmcmc.diagnostics.moments import PerColumn, Series, series_ess, series_rhat, without_middle

Pooled = Float[AnyArray, "columns size"]

TAIL_PROBABILITY = 0.05


def pool(series: Series) -> Pooled:
    columns, chains, draws = series.shape
    return series.reshape(columns, chains * draws)


def nan_unless_finite(values: AnyArray, ordered: Pooled) -> AnyArray:
    """Spoil the rows whose sorted draws, where NaN comes last, are not all finite."""
    return values + 0 * (ordered[:, :1] - ordered[:, -1:])


def sort(series: Series) -> Pooled:
    ordered = namespace(series).sort(pool(series))
    return nan_unless_finite(ordered, ordered)


def quantile(ordered: Pooled, probability: float) -> PerColumn:
    """By linear interpolation, as NumPy's."""
    last = ordered.shape[1] - 1
    index, fraction = divmod(probability * last, 1)
    lower, upper = ordered[:, int(index)], ordered[:, min(int(index) + 1, last)]
    return lower + fraction * (upper - lower)


@functools.lru_cache(maxsize=2)
def _score_table(size: int, dtype: Any) -> np.ndarray:
    """Blom's normal scores of the ranks 1, 1.5, 2, ..., size."""
    from scipy.special import ndtri

    return ndtri((np.linspace(1, size, 2 * size - 1) - 3 / 8) / (size + 1 / 4)).astype(dtype)


def normal_scores(series: Series) -> tuple[Series, PerColumn]:
    """The normal score of each draw's rank, with ties averaged, and each column's median."""
    xp = namespace(series)
    pooled = pool(series)
    columns, size = pooled.shape
    places = xp.argsort(pooled, stable=False) + size * xp.arange(columns)[:, None]
    ordered = pooled.ravel()[places]
    rises, edge = ordered[:, 1:] != ordered[:, :-1], np.ones((columns, 1), bool)
    index = xp.arange(size, dtype=np.int32)

    def start_of_tie(rises: AnyArray) -> AnyArray:
        return xp.maximum.accumulate(xp.concatenate([edge, rises], 1) * index, axis=1)

    first, last = start_of_tie(rises), size - 1 - start_of_tie(rises[:, ::-1])[:, ::-1]
    scores = xp.take(_score_table(size, series.dtype), first + last)
    scores = _scatter(nan_unless_finite(scores, ordered), places)
    return scores.reshape(series.shape), quantile(ordered, 0.5)


def _scatter(values: Pooled, places: AnyArray) -> AnyArray:
    if namespace(values) is jnp:
        return jnp.empty(values.size, values.dtype).at[places].set(values, unique_indices=True)
    result = np.empty(values.size, values.dtype)
    result[places] = values
    return result


def bulk_and_folded_scores(series: Series) -> tuple[Series, Series]:
    """Scores of the draws, and of their distances from the median, which compare spreads."""
    scores, median = normal_scores(series)
    return scores, normal_scores(abs(series - median[:, None, None]))[0]


def bulk_ess(series: Series) -> PerColumn:
    return series_ess(normal_scores(without_middle(series))[0])


def rank_rhat(scores: Series, folded_scores: Series) -> PerColumn:
    # Two equally common values fold to a constant, which says nothing.
    return namespace(scores).fmax(series_rhat(scores), series_rhat(folded_scores))


def tail_ess(series: Series, ordered: Pooled) -> PerColumn:
    xp = namespace(series)
    bounds = xp.stack([quantile(ordered, p) for p in (TAIL_PROBABILITY, 1 - TAIL_PROBABILITY)])
    # A discrete quantile may be the largest value, which no draw exceeds.
    is_below = (series <= bounds[..., None, None]) & (series < ordered[:, -1, None, None])
    indicators = is_below.reshape(2 * len(series), *series.shape[1:]).astype(series.dtype)
    return xp.fmin(*series_ess(indicators).reshape(bounds.shape))
