import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc
from jmcmc import diagnostics, from_blackjax

KEY = jax.random.key(0)
START = {"rate": 1.0, "shares": np.float32([0.2, 0.3, 0.5])}
SUPPORT = {"rate": jmcmc.support.positive, "shares": jmcmc.support.simplex}


def gamma_and_dirichlet(position, shape):
    rate = position["rate"]
    return (shape - 1) * jnp.log(rate) - rate + jnp.log(position["shares"]) @ np.float32([1, 2, 4])


def assert_mean(draws, exact):
    draws = np.asarray(draws, float)
    assert np.all(abs(draws.mean((0, 1)) - exact) <= 5 * diagnostics.mcse(draws))


def test_nuts_follows_supports_and_new_data():
    kernel = from_blackjax(blackjax.nuts, step_size=0.3, inverse_mass_matrix=np.ones(3))
    samples = jmcmc.sample(
        KEY, gamma_and_dirichlet, START, kernel=kernel, support=SUPPORT, args=(3.0,)
    )
    assert_mean(samples.draws["rate"], 3)
    assert_mean(samples.draws["shares"], [0.2, 0.3, 0.5])
    assert samples.info.num_evaluations.max() > 3
    assert_mean(jmcmc.resume(gamma_and_dirichlet, samples, args=(6.0,)).draws["rate"], 6)


def test_a_kernel_with_momentum_keeps_it_inside_gibbs():
    persistent = from_blackjax(
        blackjax.ghmc, step_size=0.5, momentum_inverse_scale=np.ones(1), alpha=0.3, delta=0.15
    )
    kernel = jmcmc.Gibbs([("x", persistent), ("y", from_blackjax(blackjax.mala, step_size=0.5))])

    def logdensity(p):
        return -(p["x"] ** 2 + p["y"] ** 2 - p["x"] * p["y"]) * 2 / 3

    draws = jmcmc.sample(KEY, logdensity, {"x": 0.0, "y": 0.0}, kernel=kernel, num_draws=5000).draws
    x, y = np.asarray(draws["x"]), np.asarray(draws["y"])
    assert_mean(np.stack([x, x**2, x * y, y**2], -1), [0, 1, 0.5, 1])


def normal(x):
    return -x @ x / 2


def test_an_algorithm_is_traced_once_and_follows_new_arrays(monkeypatch):
    builds, build = [], blackjax.hmc.differentiable

    def counted(*args, **kwargs):
        builds.append(None)
        return build(*args, **kwargs)

    def run(variances):
        kernel = from_blackjax(
            blackjax.hmc, step_size=0.5, inverse_mass_matrix=variances, num_integration_steps=3
        )
        return jmcmc.sample(KEY, normal, np.zeros(2), kernel=kernel)

    monkeypatch.setattr(blackjax.hmc, "differentiable", counted)
    fine, count = run([1, 1]), len(builds)
    coarse = run(np.full(2, 2.0))
    assert len(builds) == count > 0
    assert coarse.info.acceptance_probability.mean() < fine.info.acceptance_probability.mean()


def test_data_that_a_parameter_closes_over_is_not_stale():
    scale = np.ones(2, np.float32)
    kernel = from_blackjax(
        blackjax.rmh, proposal_generator=lambda key, x: x + scale * jax.random.normal(key, (2,))
    )

    def acceptance():
        samples = jmcmc.sample(KEY, normal, np.zeros(2), kernel=kernel, num_draws=4000)
        return samples.info.acceptance_probability.mean()

    for size in (1, 2):
        scale = np.full(2, size, np.float32)
        # Exact for a random walk on a normal in two dimensions.
        assert abs(acceptance() - (1 - size / np.hypot(size, 2))) < 0.03


def test_a_checkpoint_tells_parameters_apart(tmp_path):
    def run(step_size):
        kernel = from_blackjax(blackjax.mala, step_size=step_size)
        jmcmc.sample(KEY, normal, np.zeros(2), kernel=kernel, checkpoint=tmp_path / "run.npz")

    run(0.7)
    with pytest.raises(ValueError, match=r"0\.7"):
        run(0.6)


def test_tune_leaves_its_raw_parameters_alone():
    kernel = from_blackjax(blackjax.mala, step_size=np.float32(0.5))
    with pytest.raises(ValueError, match="no parameters"):
        jmcmc.tune(KEY, kernel, normal, np.zeros(2))


@pytest.mark.parametrize(
    "kernel",
    [
        from_blackjax(blackjax.elliptical_slice, mean=jnp.zeros(2), cov=jnp.ones(2)),
        from_blackjax(blackjax.sgld),
    ],
    ids=["its own prior", "stochastic gradients"],
)
def test_algorithms_that_would_follow_another_target_are_refused(kernel):
    with pytest.raises(TypeError, match="not one Markov chain"):
        jmcmc.sample(KEY, lambda x: -x @ x, np.zeros(2), kernel=kernel)


def test_an_algorithm_with_its_own_density_is_refused():
    with pytest.raises(TypeError, match="already bound"):
        from_blackjax(blackjax.mala(jnp.sum, 0.1))
