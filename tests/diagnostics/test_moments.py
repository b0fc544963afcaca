import arviz
import jax
import numpy as np
import pytest

from jmcmc.diagnostics import ess, moments
from jmcmc.diagnostics.scalars import map_scalars
from tests.diagnostics.autoregression import autoregression, exact_ess


def basic_ess(values):
    return ess(values, "mean")


def basic_rhat(values):
    return map_scalars(lambda series: moments.series_rhat(moments.standardise(series)), values)


@pytest.mark.parametrize("draws", [10, 11, 13, 100, 1001])
@pytest.mark.parametrize("correlation", [-0.9, 0.0, 0.5, 0.9, 0.999])
def test_matches_arviz(draws, correlation):
    values = autoregression((3, draws, 8), correlation)
    columns = np.moveaxis(values, -1, 0)
    expected = [arviz.ess(column, method="mean") for column in columns]
    np.testing.assert_allclose(basic_ess(values), expected, rtol=1e-9)
    expected = [arviz.rhat(column, method="split") for column in columns]
    np.testing.assert_allclose(basic_rhat(values), expected, rtol=1e-9)


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.5, 0.99])
@pytest.mark.parametrize("draws", [1, 10])
def test_many_short_chains_have_the_exact_ess(draws, correlation):
    chains = 16_384
    values = autoregression((chains, draws, 3), correlation).astype(np.float32)
    standard_error = np.sqrt(2 / chains)
    expected = exact_ess(chains, draws, correlation)
    np.testing.assert_allclose(basic_ess(values), expected, rtol=5 * standard_error)


def test_one_long_chain_has_the_exact_ess():
    draws, lags_summed = 400_000, 100
    values = autoregression((1, draws, 2), 0.9).astype(np.float32)
    standard_error = np.sqrt(4 * lags_summed / draws)
    np.testing.assert_allclose(basic_ess(values), exact_ess(1, draws, 0.9), rtol=5 * standard_error)
    assert (basic_rhat(values) < 1.001).all()


@pytest.mark.parametrize("statistic", [basic_ess, basic_rhat])
def test_float32_at_any_scale_and_a_constant_column(statistic):
    column = autoregression((4, 500), 0.5)
    columns = [column, 1e-30 * column, 1e30 * column, 1e3 + column, 0.1 + 0 * column]
    values = np.stack(columns, -1).astype(np.float32)
    expected = [*[statistic(column[..., None])[0]] * 4, np.nan]
    for result in (statistic(values), jax.jit(statistic)(values)):
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, expected, rtol=1e-3)
