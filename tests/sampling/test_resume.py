import jax
import numpy as np
import pytest

import jmcmc
from tests.sampling.targets import KEY, MEAN, START, assert_mean, assert_same, normal


@pytest.mark.parametrize(
    "options",
    [{}, {"kernel": jmcmc.RandomWalk(1.7), "num_warmup": 0, "thin": 5, "record": lambda x: x[0]}],
    ids=["tuned", "as given"],
)
def test_resuming_equals_the_unbroken_run(options):
    whole = jmcmc.sample(KEY, normal, START, num_draws=2000, **options)
    first = jmcmc.sample(KEY, normal, START, **options)
    second = jmcmc.resume(normal, first)
    joined = jax.tree.map(
        lambda *parts: np.concatenate(parts, 1),
        (first.draws, first.info),
        (second.draws, second.info),
    )
    assert_same(joined, (whole.draws, whole.info))


def test_resuming_follows_new_data():
    first = jmcmc.sample(KEY, normal, START, args=(MEAN,))
    assert_mean(jmcmc.resume(normal, first, args=(MEAN + 3,)).draws[:, 20:], MEAN + 3)


def test_resume_names_swapped_arguments():
    with pytest.raises(TypeError, match="result of sample"):
        jmcmc.resume(jmcmc.sample(KEY, normal, START), normal)


@pytest.mark.parametrize("goal", [{"min_ess": 15_000}, {"max_mcse": 0.008}])
def test_sample_until_reaches_its_goal_and_goes_little_further(goal):
    samples = jmcmc.sample_until(KEY, normal, START, args=(MEAN,), **goal)
    assert samples.ok
    ess, mcse = jmcmc.diagnostics.ess(samples.draws), jmcmc.diagnostics.mcse(samples.draws)
    if "min_ess" in goal:
        assert 15_000 <= ess.min() < 30_000
    else:
        assert 0.005 < mcse.max() <= 0.008
    assert_same(samples.draws[:, :1000], jmcmc.sample(KEY, normal, START, args=(MEAN,)).draws)
    assert_same(samples.state.position, samples.draws[:, -1])


def test_sample_until_stops_at_its_bound():
    with pytest.warns(jmcmc.SamplingWarning, match="max_draws"):
        samples = jmcmc.sample_until(KEY, normal, START, min_ess=1e6, max_draws=3000)
    assert samples.draws.shape == (4, 3000, 2)
    assert not samples.ok


@pytest.mark.parametrize("goal", [{}, {"min_ess": -1}, {"max_mcse": float("nan")}])
def test_sample_until_needs_a_goal(goal):
    with pytest.raises(ValueError, match="min_ess, max_mcse or both"):
        jmcmc.sample_until(KEY, normal, START, **goal)
