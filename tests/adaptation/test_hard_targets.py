"""Default runs in float32, from uniform starts. ``benchmarks.robustness`` repeats them widely."""

import warnings

import jax
import numpy as np
import pytest

import jmcmc
from benchmarks import hard_targets

# The library promises 95% of right runs, and at that rate three of five fail once in 900 times.
NUM_RUNS, LEAST_RIGHT = 5, 3
SLOW = (hard_targets.ill_conditioned, hard_targets.long_correlation)


def verdicts(case, num_runs=NUM_RUNS, num_chains=4, may_warn=False, **options):
    for seed in range(num_runs):
        with warnings.catch_warnings(action="ignore", category=jmcmc.SamplingWarning):
            samples = jmcmc.sample(
                jax.random.key(seed),
                case.logdensity,
                case.starts(seed, num_chains),
                args=case.args,
                chain_axis=0,
                num_draws=4000 // num_chains,
                **options,
            )
        is_right = case.is_right(samples.draws)
        assert is_right or not samples.ok, "A wrong run passed its checks."
        yield is_right and (may_warn or bool(samples.ok))


@pytest.mark.parametrize("build", [one for one in hard_targets.MUST_BE_RIGHT if one not in SLOW])
def test_hard_targets_come_out_right(build):
    may_warn = build is hard_targets.cauchy  # It has no spread that a check could vouch for.
    assert sum(verdicts(build(np.random.default_rng(0)), may_warn=may_warn)) >= LEAST_RIGHT


@pytest.mark.parametrize("build", SLOW)
def test_large_targets_come_out_right(build):
    assert all(verdicts(build(np.random.default_rng(0)), num_runs=1))


@pytest.mark.parametrize("build", hard_targets.RIGHT_OR_FLAGGED)
@pytest.mark.parametrize("kernel", [jmcmc.MAMS(), jmcmc.NUTS()], ids=["MAMS", "NUTS"])
def test_funnels_and_separate_modes_are_right_or_flagged(build, kernel):
    assert len(list(verdicts(build(np.random.default_rng(0)), 3, kernel=kernel))) == 3


@pytest.mark.parametrize("kernel", [jmcmc.MAMS, jmcmc.HMC, jmcmc.NUTS, jmcmc.MALA])
def test_one_chain_tunes_itself_in_raw_units(kernel):
    case = hard_targets.house_prices(np.random.default_rng(0))
    assert sum(verdicts(case, num_chains=1, kernel=kernel())) >= LEAST_RIGHT


def test_nuts_spaces_its_draws_between_walls():
    case = hard_targets.box(np.random.default_rng(0))
    assert sum(verdicts(case, kernel=jmcmc.NUTS())) >= LEAST_RIGHT


def test_a_random_walk_learns_scales_and_correlations():
    case = hard_targets.far_and_wide(np.random.default_rng(0))
    case = case._replace(start=lambda uniform: case.mean + uniform * case.sd)
    assert sum(verdicts(case, kernel=jmcmc.RandomWalk(), thin=10)) >= LEAST_RIGHT


def test_warm_up_keeps_a_wide_mode_and_leaves_an_empty_one():
    case = hard_targets.narrow_and_wide(np.random.default_rng(0))
    with pytest.warns(jmcmc.SamplingWarning, match="R-hat"):
        samples = jmcmc.sample(jax.random.key(0), case.logdensity, case.starts(0), chain_axis=0)
    np.testing.assert_array_equal(samples.state.position[:, 0] > 0, [False, True, False, True])

    case = hard_targets.decoy_mode(np.random.default_rng(0))
    samples = jmcmc.sample(jax.random.key(0), case.logdensity, case.starts(0), chain_axis=0)
    assert case.is_right(samples.draws)
    assert f"moved {samples.warmup.num_restarts} chains" in repr(samples)


@pytest.mark.parametrize(("dimension", "most_gradients"), [(5, 4), (200, 15)])
def test_a_normal_target_takes_few_gradients(dimension, most_gradients):
    samples = jmcmc.sample(jax.random.key(0), lambda x: -x @ x / 2, np.ones(dimension))
    assert samples.info.num_evaluations.mean() <= most_gradients
