"""Diagnostics that depend only on the order of the draws, and so need no moments to exist."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jmcmc.core.arrays import AnyArray, namespace
from jmcmc.diagnostics.moments import PerColumn, Series, series_ess, series_rhat, without_middle

Pooled = Float[AnyArray, "columns size"]

TAIL_PROBABILITY = 0.05


def pool(series: Series) -> Pooled:
    columns, chains, draws = series.shape
    return series.reshape(columns, chains * draws)


def nan_unless_finite(values: AnyArray, ordered: Pooled) -> AnyArray:
    """Spoil the rows whose sorted draws, where NaN comes at an end, are not all finite."""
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
    ordered, unsort = (_sort_by_bits if xp is jnp else _sort_on_host)(pooled)
    rises, edge = ordered[:, 1:] != ordered[:, :-1], np.ones((columns, 1), bool)
    index = xp.arange(size, dtype=np.int32)

    def start_of_tie(rises: AnyArray) -> AnyArray:
        return xp.maximum.accumulate(xp.concatenate([edge, rises], 1) * index, axis=1)

    first, last = start_of_tie(rises), size - 1 - start_of_tie(rises[:, ::-1])[:, ::-1]
    scores = xp.take(_score_table(size, series.dtype), first + last)
    return unsort(nan_unless_finite(scores, ordered)).reshape(series.shape), quantile(ordered, 0.5)


def _sort_on_host(pooled: Pooled) -> tuple[Pooled, Callable[[Pooled], Pooled]]:
    """The sorted rows, and a function that returns values on them to the order of the draws."""
    columns, size = pooled.shape
    places = np.argsort(pooled) + size * np.arange(columns)[:, None]

    def unsort(values: Pooled) -> Pooled:
        result = np.empty(values.size, values.dtype)
        result[places] = values
        return result.reshape(values.shape)

    return pooled.ravel()[places], unsort


def _sort_by_bits(pooled: Pooled) -> tuple[Pooled, Callable[[Pooled], Pooled]]:
    """The same, with no derivative. XLA sorts integers ten times faster than floats or pairs."""
    integers = np.iinfo(f"int{8 * pooled.dtype.itemsize}")

    def flipped(bits: AnyArray) -> AnyArray:
        return jnp.where(bits < 0, bits ^ integers.max, bits)

    keys = flipped(lax.bitcast_convert_type(pooled, integers.dtype))
    ordered = lax.sort(keys, is_stable=False)
    places = jax.vmap(jnp.searchsorted)(ordered, keys)
    floats = lax.bitcast_convert_type(flipped(ordered), pooled.dtype)
    return floats, lambda values: jnp.take_along_axis(values, places, 1, mode="promise_in_bounds")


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
