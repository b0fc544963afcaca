import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jmcmc
from examples import quickstart
from jmcmc import proposals
from tests.sampling.targets import KEY, MEAN, START, assert_mean, assert_same, normal


def test_the_default_call_gives_checked_draws():
    samples = jmcmc.sample(KEY, normal, START)
    assert samples.ok
    assert samples.draws.shape == (4, 1000, 2)
    assert samples.info.is_accepted.shape == samples.logdensity.shape == (4, 1000)
    assert isinstance(samples.kernel, jmcmc.MAMS)
    assert_mean(samples.draws, MEAN)
    assert_mean((samples.draws - MEAN) ** 2, 1)
    np.testing.assert_allclose(samples.mean, np.mean(samples.draws, (0, 1)), rtol=1e-5)
    np.testing.assert_allclose(samples.variance, np.var(samples.draws, (0, 1)), rtol=1e-5)
    assert_same(samples.state.position, samples.draws[:, -1])


def test_one_key_gives_one_result_whatever_its_style():
    draws = jmcmc.sample(KEY, normal, START).draws
    assert_same(jmcmc.sample(jax.random.PRNGKey(0), normal, START).draws, draws)
    assert not np.array_equal(jmcmc.sample(jax.random.key(1), normal, START).draws, draws)


@pytest.mark.parametrize("convert", [list, pd.Series, np.float64, jnp.asarray])
def test_starts_and_data_may_be_lists_or_tables(convert):
    clean = jmcmc.sample(KEY, normal, START, args=(MEAN,))
    given = jmcmc.sample(KEY, normal, convert([0.0, 0.0]), args=(convert([1.0, -2.0]),))
    assert_same(given.draws, clean.draws)


def test_starts_may_be_drawn_or_given_for_each_chain():
    options = {"kernel": jmcmc.RandomWalk(1e-3), "num_warmup": 0, "num_draws": 1}
    starts = np.arange(8, dtype=np.float32).reshape(2, 4)
    with pytest.warns(jmcmc.SamplingWarning, match="too short"):
        given = jmcmc.sample(KEY, normal, starts, chain_axis=1, **options)
        drawn = jmcmc.sample(KEY, normal, lambda key: 9 * jax.random.normal(key, (2,)), **options)
    np.testing.assert_allclose(given.draws[:, 0], starts.T, atol=0.01)
    assert np.ptp(drawn.draws, axis=0).min() > 0.1


def test_thinning_keeps_every_nth_draw_of_the_same_chain():
    options = {"kernel": jmcmc.MALA(1.2), "num_warmup": 0}
    every = jmcmc.sample(KEY, normal, MEAN, num_draws=3000, **options)
    thinned = jmcmc.sample(KEY, normal, MEAN, thin=3, **options)
    np.testing.assert_allclose(thinned.draws[:, :20], every.draws[:, 2:60:3], atol=1e-4)
    assert np.all(thinned.info.num_evaluations == 3)
    assert thinned.kernel.step_size == pytest.approx(1.2)


@pytest.mark.parametrize("num_warmup", [40, 333])
def test_warm_up_takes_the_length_that_is_asked(num_warmup):
    samples = jmcmc.sample(KEY, normal, START, num_warmup=num_warmup)
    assert samples.warmup.num_transitions == num_warmup
    assert_mean(samples.draws, MEAN)


def test_supports_and_record_stay_in_the_constrained_space():
    def logdensity(position):
        linkage, rate = position["linkage"], position["rate"]
        counts = 125 * jnp.log(2 + linkage) + 38 * jnp.log1p(-linkage) + 34 * jnp.log(linkage)
        return counts + 2 * jnp.log(rate) - rate + jnp.log(position["shares"]) @ jnp.arange(3.0)

    start = {"linkage": 0.5, "rate": 1.0, "shares": np.full(3, 1 / 3)}
    support = {
        "linkage": jmcmc.support.interval(0, 1),
        "rate": jmcmc.support.positive,
        "shares": jmcmc.support.simplex,
    }
    samples = jmcmc.sample(
        KEY, logdensity, start, support=support, record=lambda at: at | {"high": at["rate"] > 3}
    )
    assert_mean(samples.draws["linkage"], 0.622806)
    assert_mean((samples.draws["linkage"] - 0.622806) ** 2, 0.050940**2)
    assert_mean(samples.draws["shares"], np.arange(1, 4) / 6)
    assert_mean(samples.draws["high"], 8.5 * np.exp(-3))


def test_nan_proposals_are_rejected_and_counted():
    samples = jmcmc.sample(
        KEY, lambda x: jnp.log(x) - x, 1.0, kernel=jmcmc.RandomWalk(), num_draws=4000
    )
    assert samples.info.is_nan.any()
    assert_mean(samples.draws, 2)
    assert_mean((samples.draws - 2) ** 2, 2)


def test_each_leaf_keeps_its_dtype(x64):
    start = (np.float32(0), np.float64(0))
    samples = jmcmc.sample(KEY, lambda pair: -(pair[0] ** 2 + pair[1] ** 2) / 2, start)
    assert [leaf.dtype for leaf in samples.draws] == [np.float32, np.float64]


def test_a_network_with_an_activation_can_be_the_position():
    network = eqx.nn.MLP(1, 1, 2, 1, activation=jnp.tanh, key=KEY)

    def logdensity(network):
        prior = sum(normal(leaf, 0) for leaf in jax.tree.leaves(eqx.filter(network, eqx.is_array)))
        return prior + normal(network(jnp.ones(1)), 0)

    samples = jmcmc.sample(KEY, logdensity, network)
    assert_mean(jax.vmap(jax.vmap(lambda draw: draw(jnp.ones(1))))(samples.draws), 0)


def test_changed_data_is_used_and_compiles_nothing(caplog):
    data = {"mean": MEAN}

    def logdensity(x):
        return normal(x, data["mean"])

    jmcmc.sample(KEY, logdensity, START)
    data["mean"] = MEAN + 5
    with jax.log_compiles():
        samples = jmcmc.sample(KEY, logdensity, START)
    assert_mean(samples.draws, MEAN + 5)
    assert "Compiling" not in caplog.text


def test_data_that_a_proposal_closes_over_is_never_stale():
    scales = [np.float32(1e-3)]
    kernel = jmcmc.Metropolis(
        proposals.Symmetric(lambda key, x: x + scales[0] * jax.random.normal(key, x.shape))
    )
    with pytest.warns(jmcmc.SamplingWarning):
        jmcmc.sample(KEY, normal, START, kernel=kernel, num_draws=2000)
    scales[0] = np.float32(1.7)
    assert_mean(jmcmc.sample(KEY, normal, START, kernel=kernel, num_draws=2000).draws, MEAN)


def test_the_quick_start_shrinks_rates_towards_each_other(capsys):
    samples = quickstart.main()
    assert "rate[7]" in capsys.readouterr().out
    raw = np.divide(quickstart.FAILURES, quickstart.HOURS)
    assert raw.min() < samples.mean["rate"].min() < samples.mean["rate"].max() < raw.max()


def test_names_stay_text_in_html():
    html = jmcmc.sample(KEY, lambda at: normal(at["<b>"]), {"<b>": START})._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html
