"""Values and derivatives against known answers, within four of their own standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jmcmc
from jmcmc import differentiate, expectation

KEY = jax.random.key(0)
MANY = {"num_chains": 64, "num_draws": 1000}
FIXED = {"kernel": jmcmc.RandomWalk(2.0), "num_warmup": 0}


def identity(x):
    return x


def log_gamma(x, theta):
    return jnp.sum(theta * x - jnp.exp(x))


def assert_close(estimate, truth, precision):
    """``precision`` bounds the standard error, so that a wide one cannot pass anything."""
    assert np.all(estimate.ok)
    assert np.all(abs(estimate.value - truth) < 4 * estimate.stderr + 1e-5), estimate.value
    assert np.all(estimate.stderr < precision)


def log_gamma_mean(theta, key=KEY, **options):
    options = {**FIXED, "thin": 8, **MANY, **options}
    return expectation(key, identity, log_gamma, 0.5, args=(theta,), **options)


def test_higher_derivatives():
    third = differentiate(differentiate(differentiate(log_gamma_mean)))
    assert_close(jax.jit(third)(2.0), special.polygamma(3, 2), 0.1)


def test_reverse_mode_agrees_with_forward_mode_under_scan():
    """A reverse pass through a scan discards custom rules, which a second one would need."""

    def value(upper):
        def step(total, key):
            options = {**FIXED, "num_draws": 1100, "support": jmcmc.support.interval(0, upper)}
            return total + expectation(
                key, identity, lambda x: upper * x, 0.5, **options
            ).value, None

        return jax.lax.scan(step, 0.0, jax.random.split(KEY, 2))[0] / 2

    forward, reverse = (jax.jit(mode(mode(value)))(2.0) for mode in (jax.jacfwd, jax.grad))
    np.testing.assert_allclose(reverse, forward, rtol=1e-3)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_python_number_can_be_a_bound_in_an_eager_derivative(derivative):
    def mean(upper):
        support = jmcmc.support.interval(0, upper)
        return expectation(KEY, identity, lambda x: 0.0, 0.5, support=support).value

    # Each draw scales with the bound, so this holds to rounding.
    np.testing.assert_allclose(derivative(mean)(2.0), mean(2.0) / 2, rtol=1e-4)


def test_value_is_the_plain_mean_of_any_pytree(dtype):
    def f(x):
        return {"is_high": x > 1, "powers": jnp.stack([x, x**2]), "one": 1}

    options = {**FIXED, "num_chains": 3, "num_draws": 3001}
    estimate = expectation(KEY, f, log_gamma, dtype(0.5), args=(2.0,), **options)
    draws = np.float64(estimate.samples.draws)
    assert estimate.ok and estimate.value["powers"].dtype == dtype
    np.testing.assert_allclose(estimate.value["is_high"], (draws > 1).mean(), rtol=1e-5)
    np.testing.assert_allclose(estimate.value["powers"][1], (draws**2).mean(), rtol=1e-5)
    assert (estimate.value["one"], estimate.stderr["one"]) == (1, 0)


def test_closed_over_parameters_under_scan_and_vmap():
    def value(parameters):
        def logdensity(x):
            return log_gamma(x, parameters["shape"])

        options = {**FIXED, "thin": 8, **MANY}
        return expectation(
            KEY, lambda x: parameters["weight"] * x, logdensity, 0.5, **options
        ).value

    def scanned(parameters):
        return (
            jax.lax.scan(lambda total, _: (total + value(parameters), None), 0.0, length=2)[0] / 2
        )

    shapes = np.float32([2, 5])
    slopes = jax.jit(jax.vmap(jax.grad(scanned)))({"shape": shapes, "weight": np.float32([3, 3])})
    # At 64,000 nearly independent draws, both have standard errors under 1%.
    np.testing.assert_allclose(slopes["shape"], 3 * special.polygamma(1, shapes), rtol=0.04)
    np.testing.assert_allclose(slopes["weight"], special.digamma(shapes), rtol=0.04)


@pytest.mark.parametrize(("num_chains", "num_draws"), [(16, 20), (4, 1000)])
def test_bias_and_coverage_over_many_keys(num_chains, num_draws):
    num_keys = 2_000_000 // (num_chains * num_draws)

    def run(key, starts):
        options = {**FIXED, "chain_axis": 0, "num_draws": num_draws}

        def mean(theta):
            return expectation(key, identity, log_gamma, starts, args=(theta,), **options)

        return [(result.value, result.stderr) for result in (mean(2.0), differentiate(mean)(2.0))]

    starts = np.log(np.random.default_rng(0).gamma(2, size=(num_keys, num_chains)))
    results = jax.jit(jax.vmap(run))(jax.random.split(KEY, num_keys), np.float32(starts))
    for order, (values, stderrs) in enumerate(jax.device_get(results)):
        errors = values - special.polygamma(order, 2)
        assert abs(errors.mean()) < 4 * errors.std() / num_keys**0.5 < 0.02 * values.mean() + 0.005
        # Skew and few batches cost short runs some coverage: docs/gradients.md gives the figures.
        least = 0.92 if num_draws > 20 or order == 0 else 0.85
        coverage = np.mean(abs(errors) < 2 * stderrs)
        assert least - 0.9 / num_keys**0.5 < coverage < 0.95 + 0.9 / num_keys**0.5


def test_memory_does_not_grow_with_draws_times_data():
    def value(scale, features):
        def logdensity(x):
            return -jnp.sum(jax.nn.softplus(scale * features @ x)) - x @ x

        options = {**FIXED, "num_draws": 25_000}
        return expectation(KEY, jnp.sum, logdensity, np.zeros(5), **options).value

    features = jax.ShapeDtypeStruct((10_000, 5), np.float32)
    compiled = jax.jit(jax.grad(value)).lower(1.0, features).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100e6


def test_a_bad_start_spoils_only_its_own_gradient():
    def chance(theta, start):
        return expectation(KEY, lambda x: x > 0, log_gamma, start, args=(theta,), **FIXED).value

    values, slopes = jax.vmap(jax.value_and_grad(chance), (None, 0))(2.0, np.float32([0, np.nan]))
    assert np.isfinite([values[0], slopes[0]]).all() and np.isnan([values[1], slopes[1]]).all()


def test_stderr_cannot_be_differentiated():
    with pytest.raises(jmcmc.NotDifferentiableError, match=r"jmcmc\.differentiate"):
        jax.eval_shape(jax.grad(lambda theta: log_gamma_mean(theta).stderr), 2.0)


def test_a_mean_that_is_not_finite_is_flagged():
    with pytest.warns(jmcmc.SamplingWarning, match="mean of f"):
        estimate = expectation(KEY, jnp.log, log_gamma, 0.5, args=(2.0,), thin=8, **FIXED)
    assert not estimate.ok


def test_a_noisy_density_gives_values_but_no_gradient():
    def mean(shift):
        target = jmcmc.NoisyDensity(
            lambda key, x: -((x - shift) ** 2) / 2 + jnp.log(2 * jax.random.uniform(key))
        )
        return expectation(KEY, identity, target, 0.0, kernel=jmcmc.PseudoMarginal(), **MANY)

    assert_close(mean(1.0), 1, 0.03)
    with pytest.raises(jmcmc.NotDifferentiableError, match="exact log density"):
        jax.eval_shape(differentiate(mean), 1.0)


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")
@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (0.0, {}, "f must be a function"),
        (lambda x: "x", {}, "real numbers"),
        (lambda x: None, {}, "real numbers"),
        (identity, {"record": identity}, "record"),
        (identity, {"store_draws": False}, "store_draws"),
        (log_gamma, {}, "without args"),
        (identity, {"num_chains": 1, "num_draws": 1}, "two draws"),
        (identity, {"num_draws": 5, "control_variates": True}, "needs 40 draws"),
    ],
)
def test_bad_input(f, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: expectation(KEY, f, log_gamma, 0.5, args=(2.0,), **FIXED, **options))


def test_differentiate_needs_the_whole_estimate():
    with pytest.raises(TypeError, match="whole result"):
        differentiate(lambda theta: theta)(2.0)


def test_differentiate_needs_floats():
    with pytest.raises(TypeError, match=r"write 1\.0"):
        differentiate(log_gamma_mean)(2)
