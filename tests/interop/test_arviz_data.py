import arviz
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

from jmcmc import to_arviz


def test_arviz_summarises_and_plots_a_run(funnel):
    data = to_arviz(
        funnel,
        coords={"side": ["left", "right"]},
        dims={"group.x": "side"},
        log_likelihood=lambda draw: -jnp.abs(jnp.tanh(draw["group"]["x"])),
    )
    table, ours = arviz.summary(data, round_to="none"), funnel.summary()
    assert list(table.index) == ["group.x[left]", "group.x[right]", "log_scale"]
    np.testing.assert_allclose(table["ess_bulk"], ours.ess_bulk, rtol=0.01)
    statistics = data["sample_stats"]
    np.testing.assert_array_equal(statistics["diverging"], funnel.info.is_divergent)
    np.testing.assert_array_equal(statistics["n_steps"], funnel.info.num_evaluations)
    np.testing.assert_array_equal(statistics["acceptance_rate"], funnel.info.acceptance_probability)
    np.testing.assert_array_equal(statistics["lp"], funnel.logdensity)
    np.testing.assert_allclose(statistics["step_size"], 0.4, rtol=1e-6)
    assert arviz.loo(data, pointwise=True).pareto_k.shape == (2,)
    arviz.plot_trace(data, var_names="log_scale")
    assert plt.get_fignums()
    plt.close("all")


def test_names_that_xarray_would_misread_are_kept_apart():
    values = np.arange(8.0).reshape(2, 4)
    posterior = to_arviz({"net/bias": values, "draw": -values, "flag": values > 2})["posterior"]
    assert set(posterior.data_vars) == {"net.bias", "draw_", "flag"}
    np.testing.assert_array_equal(posterior["draw_"], -values)
    for clashing in ({"a/b": values, "a.b": values}, {"a": {"b": values}, "a.b": values}):
        with pytest.raises(ValueError, match="Rename"):
            to_arviz(clashing)


def test_arviz_summarises_booleans():
    flags = np.random.default_rng(0).random((2, 50)) < 0.3
    mean = arviz.summary(to_arviz(flags), round_to="none")["mean"]
    np.testing.assert_allclose(mean, flags.mean())


def test_bad_input(funnel):
    with pytest.raises(ValueError, match="after the variable 'log_scale'"):
        to_arviz(funnel, dims={"group.x": ["log_scale"]})
    with pytest.raises(ValueError, match=r"a draw has shape \(\)"):
        to_arviz(funnel, dims={"log_scale": ["side"]})
    with pytest.raises(ValueError, match=r"dims names \['x'\]"):
        to_arviz(funnel, dims={"x": ["side"]})
    with pytest.raises(ValueError, match="batch of runs"):
        to_arviz(jax.tree.map(lambda leaf: np.asarray(leaf)[None], funnel))
    with pytest.raises(TypeError, match="traced"):
        jax.eval_shape(to_arviz, funnel)
