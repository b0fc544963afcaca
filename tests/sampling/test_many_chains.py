import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc.sampling import runner
from tests.sampling.targets import KEY, MEAN, START, assert_mean, normal


def test_many_short_chains_pass_after_a_shorter_warm_up():
    samples = jmcmc.sample(KEY, normal, START, num_chains=2048, num_draws=1)
    assert samples.ok
    assert_mean(samples.draws, MEAN)
    assert_mean((samples.draws - MEAN) ** 2, 1)
    few = jmcmc.sample(KEY, normal, START)
    assert samples.warmup.num_transitions < few.warmup.num_transitions


def test_many_short_chains_in_separate_modes_are_flagged():
    def logdensity(x):
        return jnp.logaddexp(normal(x, -15), normal(x, 15) + 1)

    starts = np.random.default_rng(0).choice([-15.0, 15.0], 256)
    with pytest.warns(jmcmc.SamplingWarning, match="Nested R-hat"):
        jmcmc.sample(KEY, logdensity, starts, chain_axis=0, num_draws=8)


@pytest.mark.parametrize("kernel", [jmcmc.NUTS(0.3), jmcmc.Slice()], ids=["NUTS", "Slice"])
def test_chains_that_do_not_wait_draw_what_waiting_chains_draw(kernel, monkeypatch, x64):
    def run():
        options = {"num_chains": 32, "num_warmup": 0, "num_draws": 30, "thin": 3}
        return jmcmc.sample(KEY, normal, np.float64(MEAN), kernel=kernel, **options)

    staggered = run()
    monkeypatch.setattr(runner, "_MIN_STAGGERED_CHAINS", 33)
    in_step = run()
    np.testing.assert_allclose(staggered.draws, in_step.draws, atol=1e-8)
    np.testing.assert_array_equal(staggered.info.num_evaluations, in_step.info.num_evaluations)


@pytest.mark.parametrize(
    ("kernel", "num_chains"), [(jmcmc.MAMS(), 4), (jmcmc.NUTS(), 16)], ids=["MAMS", "NUTS"]
)
def test_streamed_moments_are_those_of_the_draws(kernel, num_chains):
    def run(**options):
        return jmcmc.sample(
            KEY,
            normal,
            START,
            kernel=kernel,
            num_chains=num_chains,
            num_draws=5001,
            record=lambda x: {"far": x + 1000, "is_high": x[0] > 1},
            **options,
        )

    stored, streamed = run(), run(store_draws=False)
    assert streamed.ok
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(streamed)) < 100_000
    assert_mean(stored.draws["far"], MEAN + 1000)
    for name, draws in stored.draws.items():
        draws = np.asarray(draws, float)
        np.testing.assert_allclose(streamed.mean[name], draws.mean((0, 1)), atol=2e-4)
        np.testing.assert_allclose(streamed.variance[name], draws.var((0, 1)), rtol=1e-4)
    with pytest.raises(ValueError, match=r"samples\.mean"):
        streamed.summary()
    assert "moments only, ok" in repr(streamed)
