import tracemalloc
from functools import partial

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jmcmc.diagnostics import autocorrelation, ess, mcse, nested_rhat, rhat, scalars, summary
from tests.diagnostics.autoregression import autoregression

STATISTICS = {
    "bulk": (ess, arviz.ess),
    "tail": (partial(ess, method="tail"), partial(arviz.ess, method="tail", prob=(0.05, 0.95))),
    "mean": (partial(ess, method="mean"), partial(arviz.ess, method="mean")),
    "rhat": (rhat, arviz.rhat),
    "mcse": (mcse, arviz.mcse),
}
OURS = [ours for ours, _ in STATISTICS.values()]
CHAINS = autoregression((4, 600), 0.7)
OFFSETS = np.arange(4.0)[:, None]
DRAWS = {
    "correlated": CHAINS,
    "antithetic": autoregression((4, 600), -0.7),
    "odd length": CHAINS[:, :77],
    "heavy tails": CHAINS / CHAINS[::-1],
    "apart": CHAINS + OFFSETS,
    "unequal spreads": CHAINS * (1 + OFFSETS),
    "trend": CHAINS + np.linspace(0, 2, 600),
    "integers": np.round(2 * CHAINS).astype(np.int64),
    "rejections": np.repeat(CHAINS[:, :200], 3, axis=1),
}


@pytest.mark.parametrize("case", DRAWS)
def test_matches_arviz(case):
    for name, (ours, theirs) in STATISTICS.items():
        # Rounding decides which of the two central draws is nearer to the median.
        tolerance = 1e-3 if name == "rhat" else 1e-6
        expected = theirs(DRAWS[case].astype(float))
        np.testing.assert_allclose(ours(DRAWS[case]), expected, rtol=tolerance, err_msg=name)


def test_distance_from_zero_changes_nothing():
    for statistic in OURS:
        np.testing.assert_allclose(statistic(1e9 + CHAINS), statistic(CHAINS), rtol=1e-4)


def test_one_chain():
    for name in ("bulk", "tail", "mean", "mcse"):
        ours, theirs = STATISTICS[name]
        np.testing.assert_allclose(ours(CHAINS[:1]), theirs(CHAINS[:1]), rtol=1e-6)
    assert rhat(CHAINS[:1]) < 1.05 < 1.2 < rhat(CHAINS[:1] + np.linspace(0, 6, 600))


@pytest.mark.parametrize("threshold", [-2, 0, 2])
def test_booleans_have_one_ess(threshold):
    events = threshold < CHAINS
    for method in ("bulk", "tail"):
        np.testing.assert_allclose(ess(events, method), arviz.ess(1.0 * events, method="mean"))


def with_entry(value, draw):
    draws = CHAINS[:, :101].copy()
    draws[2, draw] = value
    return draws


UNDEFINED = {
    "constant": np.full((4, 101), 0.1),
    "all NaN": np.full((4, 101), np.nan),
    "one NaN": with_entry(np.nan, 7),
    "NaN in the middle": with_entry(np.nan, 50),
    "one infinity": with_entry(np.inf, 7),
    "first is minus infinity": with_entry(-np.inf, 0)[2:].repeat(2, 0),
}


@pytest.mark.parametrize("draws", [*UNDEFINED.values(), CHAINS[:, :3], CHAINS[:1, :1]])
def test_no_confident_number_for_constant_short_or_nan_draws(draws):
    assert np.isnan([statistic(draws) for statistic in OURS]).all()


def test_alternating_draws_have_a_finite_positive_ess():
    draws = np.tile([1.0, -1.0], (4, 500))
    for method in ("bulk", "tail", "mean"):
        assert 0 < ess(draws, method) <= 4000 * np.log10(4000) * (1 + 1e-9)
    assert rhat(draws) < 1.01


def test_frozen_chains_are_worth_one_draw_each():
    draws = np.repeat(OFFSETS, 1000, axis=1)
    assert ess(draws) < 4.1
    assert rhat(draws) > 100


def test_jit_and_vmap_agree_with_eager_calls():
    cases = [*(draws[:, :101] for draws in DRAWS.values() if draws.shape[1] > 100)]
    draws = np.stack([*cases, *UNDEFINED.values()], -1).astype(np.float32)
    tree = {"real": draws, "count": DRAWS["integers"][:, :101], "flag": CHAINS[:, :101] > 0}

    def everything(tree):
        return summary(tree), nested_rhat(tree, 2), autocorrelation(tree["real"][..., :3], 5)

    members = [tree, jax.tree.map(lambda leaf: leaf[:, ::-1], tree)]
    batched = jax.jit(jax.vmap(everything))(jax.tree.map(lambda *both: np.stack(both), *members))
    eager = jax.tree.map(lambda *both: np.stack(both), *map(everything, members))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-3, atol=1e-5), batched, eager)


def test_blocks_do_not_change_results(monkeypatch):
    monkeypatch.setattr(scalars, "_TRACED_BLOCK_SIZE", 1000)
    draws = autoregression((4, 100, 7, 13), 0.5).astype(np.float32)
    expected = [[mcse(draws[..., row, column]) for column in range(13)] for row in range(7)]
    np.testing.assert_allclose(mcse(draws), expected, rtol=1e-4)
    np.testing.assert_allclose(jax.jit(mcse)(draws), expected, rtol=1e-4)


def test_memory_does_not_grow_with_the_number_of_scalars():
    draws = np.random.default_rng(0).random((4, 250, 2000))
    summary(draws[..., 0])
    tracemalloc.start()
    summary(draws)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < draws.nbytes / 2


def test_eager_calls_compile_nothing_and_return_the_kind_of_their_input(caplog):
    draws = {"host": CHAINS, "device": jax.device_put(CHAINS.astype(np.float32))}
    with jax.log_compiles():
        results = [statistic(draws) for statistic in (*OURS, autocorrelation)]
        repr(summary(draws))
    assert not caplog.records
    for result in results:
        assert isinstance(result["device"], jax.Array) and result["device"].dtype == np.float32
        assert not isinstance(result["host"], jax.Array) and result["host"].dtype == np.float64


def test_input_as_users_have_it():
    for draws in (CHAINS.tolist(), np.asfortranarray(CHAINS)):
        assert ess(draws) == ess(CHAINS)
    with pytest.raises(TypeError, match="rows would be taken for chains"):
        ess(pd.DataFrame(CHAINS))
    for narrow in (CHAINS.astype(np.float16), CHAINS.astype(jnp.bfloat16)):
        assert ess(narrow) == ess(narrow.astype(np.float32))
    assert ess(np.zeros((4, 100, 0, 2))).shape == (0, 2)


def test_autocorrelation_follows_its_definition():
    deviations = CHAINS - CHAINS.mean(1, keepdims=True)
    products = [np.sum(deviations[:, lag:] * deviations[:, : 600 - lag]) for lag in range(600)]
    expected = np.array(products) / products[0]
    np.testing.assert_allclose(autocorrelation(CHAINS), expected, atol=1e-12)
    assert autocorrelation(np.stack([CHAINS] * 3, -1), max_lag=4).shape == (3, 5)
    assert np.isnan(autocorrelation(np.repeat(0.1 * OFFSETS, 50, axis=1))).all()


@pytest.mark.skipif(not hasattr(arviz, "rhat_nested"), reason="It came with ArviZ 1.0.")
@pytest.mark.parametrize("shape", [(32, 4), (32, 11), (4, 100)])
def test_nested_rhat_matches_arviz(shape):
    groups = np.repeat(np.arange(4), shape[0] // 4)
    draws = autoregression(shape, 0.5) + 0.3 * groups[:, None]
    expected = arviz.rhat_nested(draws, superchain_ids=groups)
    np.testing.assert_allclose(nested_rhat(draws, 4), expected, rtol=1e-3)


@pytest.mark.parametrize("num_draws", [1, 10])
def test_nested_rhat_sees_whether_short_chains_have_forgotten_their_starts(num_draws):
    draws = autoregression((16 * 256, num_draws), 0.9)
    starts = np.repeat(np.linspace(-2, 2, 16), 256)[:, None]
    assert nested_rhat(draws, 16) < 1.01 < nested_rhat(draws + 0.3 * starts, 16)
    assert nested_rhat(draws * np.exp(0.3 * starts), 16) > 1.01


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ess({"mu": CHAINS[0]}), ValueError, r"draws\['mu'\].*chain\[None\]"),
        (lambda: ess(CHAINS[:, :0]), ValueError, r"shape \(4, 0\)"),
        (lambda: ess({"a": CHAINS, "b": CHAINS.T}), ValueError, r"'b'\] has \(600, 4\)"),
        (lambda: ess({}), ValueError, "empty"),
        (lambda: ess(1j * CHAINS), TypeError, "real numbers"),
        (lambda: ess("draws"), TypeError, "real numbers"),
        (lambda: ess(CHAINS, "median"), ValueError, "method must be one of"),
        (lambda: nested_rhat(CHAINS, 3), ValueError, "divide the number of chains, 4"),
        (lambda: nested_rhat(CHAINS, 1), ValueError, "num_superchains must be at least 2"),
        (lambda: autocorrelation(CHAINS, 600), ValueError, "max_lag"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
