"""The checks see made-up draws here, so that each can be shown alone to pass and to fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import jmcmc
from jmcmc.sampling import checks, health
from jmcmc.sampling.engine import Row
from tests.sampling.targets import KEY, START, normal


def autoregression(rng, chains, draws, correlation=0.0, columns=3):
    noise = rng.normal(size=(chains, draws, columns))
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=1).astype(np.float32)


def problems(values, landmark=None):
    row = Row({"x": values}, -(values**2).sum(2) / 2, None)
    findings = health.examine(row, {"x": landmark}, is_position=True)
    found = checks.problems(findings, row.values)
    assert checks.is_healthy(findings) == (not found)
    return " ".join(found)


@pytest.mark.parametrize(
    ("chains", "draws", "correlation"),
    [
        (1, 2000, 0.2),
        (4, 1000, 0.5),
        (4, 50_000, 0.99),
        (64, 20, 0.2),
        (1024, 1, 0),
        (1024, 30, 0.99),
    ],
)
def test_healthy_runs_pass(chains, draws, correlation):
    for rng in np.random.default_rng(0).spawn(10):
        values = autoregression(rng, chains, draws, correlation)
        assert problems(values, rng.normal(size=(chains, 3))) == ""


@pytest.mark.parametrize(("chains", "draws"), [(4, 1000), (64, 1000), (1024, 10)])
@pytest.mark.parametrize("fault", ["mode", "spread", "drift"])
def test_chains_that_disagree_or_drift_fail(chains, draws, fault):
    rng = np.random.default_rng(0)
    values = autoregression(rng, chains, draws + 1)
    if fault == "drift":
        values[..., 1] += np.linspace(0, 2, draws + 1)
    else:
        odd = values[: chains // 4, :, 1]
        odd[:] = odd + 3 if fault == "mode" else 5 * odd
    found = problems(values[:, 1:], values[:, 0])
    assert "R-hat" in found
    assert "draws['x'][1]" in found or "the log density" in found


@pytest.mark.parametrize("is_one_start", [False, True])
def test_many_chains_must_forget_where_they_were(is_one_start):
    values = autoregression(np.random.default_rng(0), 1024, 6, correlation=0.99)
    assert "Nested R-hat" in problems(values[:, 1:], values[:, 0] * (not is_one_start))


def test_few_effective_draws_fail():
    assert "ESS" in problems(autoregression(np.random.default_rng(0), 4, 1000, 0.95))


def test_a_frozen_chain_fails():
    values = autoregression(np.random.default_rng(0), 16, 1000)
    values[3] = 0.1
    assert "1 chains never moved" in problems(values)


def test_wide_draws_are_judged_alike_in_blocks_and_compiled():
    values = autoregression(np.random.default_rng(0), 4, 1000, columns=200)
    values[0, :, 150] += 3
    row = Row((values[..., :3], values[..., 3:]), values[..., 0], None)
    eager = health.examine(row, None, True)
    compiled = jax.jit(health.examine, static_argnums=2)(row, None, True)
    assert eager.rhat.column == compiled.rhat.column == 150
    assert eager.ess.value == pytest.approx(float(compiled.ess.value), rel=1e-3)


def test_a_density_too_large_for_float32_is_flagged_once():
    with pytest.warns(jmcmc.SamplingWarning, match="float64") as caught:
        samples = jmcmc.sample(KEY, lambda x: -(x**2) / 2 - 1e8, 0.0)
    assert not samples.ok
    assert len(caught) == 1
    assert caught[0].filename == __file__


def test_an_improper_target_is_flagged():
    with pytest.warns(jmcmc.SamplingWarning):
        assert not jmcmc.sample(KEY, lambda x: normal(x[0], 0) + 0 * x[1], START).ok


def test_nan_from_record_is_flagged():
    with pytest.warns(jmcmc.SamplingWarning, match="NaN"):
        jmcmc.sample(KEY, normal, START, record=jnp.log)


@pytest.mark.parametrize("record", [None, jnp.sum])
def test_a_density_riddled_with_nan_is_flagged(record):
    def riddled(x):
        is_hole = jax.lax.bitcast_convert_type(x[0], np.int32) % 3 == 0
        return jnp.where(is_hole, np.nan, -x @ x / 2)

    options = {"kernel": jmcmc.RandomWalk(), "thin": 16, "record": record}
    with pytest.warns(jmcmc.SamplingWarning, match="within rounding error"):
        jmcmc.sample(jax.random.key(0), riddled, np.float32([0.5 + 2**-24, 0]), **options)
