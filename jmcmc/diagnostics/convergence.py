"""Effective sample size, R-hat, Monte Carlo error and autocorrelation of pytrees of draws."""

from typing import Literal

from jaxtyping import Float, PyTree

from jmcmc.core.arrays import AnyArray, namespace
from jmcmc.core.inputs import as_count
from jmcmc.diagnostics import moments, ranks
from jmcmc.diagnostics.moments import PerColumn, Series
from jmcmc.diagnostics.scalars import map_scalars


def ess(draws: PyTree, method: Literal["bulk", "tail", "mean"] = "bulk") -> PyTree:
    """How many independent draws each scalar's draws are worth. Aim for 400 or more.

    Args:
        draws: A pytree whose leaves have shape (chains, draws, ...).
        method: "bulk" judges the centre of the distribution by ranks, "tail" the worse of the 5%
            and 95% quantiles, and "mean" the plain mean.

    Returns:
        A pytree like one draw. It is NaN for a scalar that is constant or not finite, and for
        fewer than ten draws a chain, unless there are at least 64 chains.
    """
    if method not in _ESS_METHODS:
        raise ValueError(f"method must be one of {list(_ESS_METHODS)}, but it is {method!r}.")
    return map_scalars(_ESS_METHODS[method], draws)


def rhat(draws: PyTree) -> PyTree:
    """How far the halves of the chains disagree in location or spread. Aim for under 1.01.

    This is the rank-normalised, folded, split R-hat of Vehtari, Gelman, Simpson, Carpenter and
    Bürkner (2021). It is NaN for a scalar that is constant or not finite, and for fewer than four
    draws a chain. For many short chains, which raise it even when converged, use ``nested_rhat``.
    """
    return map_scalars(_rhat, draws)


def nested_rhat(draws: PyTree, num_superchains: int) -> PyTree:
    """R-hat for many short chains, down to one draw each (Margossian et al., 2024).

    The chains form ``num_superchains`` equal groups of consecutive chains. Start all chains of a
    group at one point, and the groups far apart: otherwise the groups agree whether or not the
    chains have converged. Converged groups of m chains give at most about √(1 + 1 / m).
    Like ``rhat``, this is rank-normalised, folded and, from four draws on, split.
    """
    return map_scalars(_nested_rhat, draws, as_count("num_superchains", num_superchains, 2))


def mcse(draws: PyTree) -> PyTree:
    """The Monte Carlo standard error of each scalar's mean. NaN where ``ess`` is."""
    return map_scalars(_mcse, draws)


def autocorrelation(draws: PyTree, max_lag: int | None = None) -> PyTree:
    """Each scalar's correlation with itself at lags 0 to ``max_lag``, on a new last axis.

    Autocovariances are taken about each chain's own mean, and averaged over chains. The default
    is every lag.
    """
    max_lag = None if max_lag is None else as_count("max_lag", max_lag, 0)
    return map_scalars(_autocorrelation, draws, max_lag)


def _tail_ess(series: Series) -> PerColumn:
    return ranks.tail_ess(series, ranks.sort(series))


def _mean_ess(series: Series) -> PerColumn:
    return moments.series_ess(moments.standardise(series))


_ESS_METHODS = {"bulk": ranks.bulk_ess, "tail": _tail_ess, "mean": _mean_ess}


def _rhat(series: Series) -> PerColumn:
    return ranks.rank_rhat(*ranks.bulk_and_folded_scores(moments.without_middle(series)))


def _mcse(series: Series) -> PerColumn:
    return moments.sd_and_mcse(series)[1]


def _nested_rhat(series: Series, num_superchains: int) -> PerColumn:
    if series.shape[1] % num_superchains:
        raise ValueError(
            f"num_superchains must divide the number of chains, {series.shape[1]}, "
            f"but it is {num_superchains}."
        )
    series = moments.split(series)
    columns, chains, draws = series.shape
    members = chains // num_superchains
    if members == draws == 1:
        return moments.undefined(series)

    def ratio(scores: Series) -> PerColumn:
        grouped = scores.reshape(columns, num_superchains, members, draws)
        means = grouped.mean(-1)
        within_chains = grouped.var(-1, ddof=int(draws > 1)).mean((1, 2))
        between_chains = means.var(-1, ddof=int(members > 1)).mean(1)
        return means.mean(-1).var(-1, ddof=1) / (within_chains + between_chains)

    return (1 + namespace(series).fmax(*map(ratio, ranks.bulk_and_folded_scores(series)))) ** 0.5


def _autocorrelation(series: Series, max_lag: int | None) -> Float[AnyArray, "columns lags"]:
    draws = series.shape[-1]
    if max_lag is not None and max_lag >= draws:
        raise ValueError(f"max_lag must be below the number of draws, {draws}, not {max_lag}.")
    # Measuring from each chain's first draw leaves a frozen chain exactly zero.
    series = moments.standardise(series - series[..., :1])
    covariance = moments.autocovariance(series - series.mean(-1, keepdims=True))
    return covariance[:, : None if max_lag is None else max_lag + 1] / covariance[:, :1]
