import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jmcmc import Estimate, NotDifferentiableError, SamplingWarning
from jmcmc.kernels.proposals import Independent
from jmcmc.variates import designs, integrate
from tests.variates.fit import FALSE_FAILURE, assert_covers

KEY = jax.random.key(0)
LOWER, UPPER = np.array([0, -1, 0.5]), np.array([1, 1, 2])
TRUTH = np.prod(special.erf(UPPER) - special.erf(LOWER)) * (np.sqrt(np.pi) / 2) ** 3
CAUCHY = Independent(jax.random.cauchy, jax.scipy.stats.cauchy.logpdf)


def bump(x):
    return jnp.exp(-jnp.sum(x**2))


def assert_nominal_coverage(estimate, truth):
    """Over 2,000 keys, 1.96 standard errors cover as often as Student's t with 31 or more."""
    batch = jax.jit(jax.vmap(estimate))(jax.random.split(KEY, 2000))
    hits = np.sum(abs(np.asarray(batch.value) - truth) < 1.96 * np.asarray(batch.stderr))
    least = stats.binom.ppf(FALSE_FAILURE, 2000, 1 - 2 * stats.t.sf(1.96, 31))
    assert least <= hits <= stats.binom.isf(FALSE_FAILURE, 2000, 0.95)
    assert np.mean(batch.ok) > 0.99
    return np.mean(batch.stderr)


def test_errors_cover_at_their_rate_and_rank_the_methods():
    def error(method):
        return assert_nominal_coverage(
            lambda key: integrate(key, bump, LOWER, UPPER, num_samples=4096, method=method), TRUTH
        )

    assert error(None) < error("stratified") < error("antithetic") < error("plain")


def test_importance_sampling_covers_at_its_rate():
    def estimate(key):
        return integrate(
            key, jnp.square, proposal=CAUCHY, logdensity=lambda x: -abs(x), num_samples=2048
        )

    assert_nominal_coverage(estimate, 2)


def test_thesis_estimator_has_the_textbook_variance(dtype):
    estimate = integrate(KEY, jnp.sin, 0, np.pi, num_samples=100_000, method="plain")
    assert isinstance(estimate, Estimate) and estimate.value.dtype == dtype
    assert_covers(estimate, 2)
    # A standard error from 1,024 replicates or more is itself uncertain by 2.2% at most.
    assert estimate.stderr == pytest.approx(np.sqrt((np.pi**2 / 2 - 4) / 100_000), rel=0.1)


def test_many_samples_reach_the_precision_of_the_dtype(dtype):
    estimate = integrate(KEY, jnp.exp, 1, 0, num_samples=4e6)
    assert_covers(estimate, 1 - np.e)
    assert estimate.stderr < {np.float32: 3e-7, np.float64: 2e-8}[dtype]


def test_scrambled_points_are_a_net():
    design = designs.Design("sobol", 2, 4, 64)

    @jax.jit
    def points(seed):
        prepared = design.prepare(seed, 2)
        return jax.vmap(lambda block: design.points(prepared, block, 2, np.float32))(np.arange(4))

    x, y = np.asarray(points(np.uint32([1, 2])))[..., 0].transpose(1, 0, 2)
    for columns in 2 ** np.arange(9):
        cells = np.floor(x * columns) * 256 + np.floor(y * (256 // columns))
        assert len(np.unique(cells)) == 256


@pytest.mark.usefixtures("quick_compilation")
def test_pytrees_indicators_and_tiny_values():
    def f(x):
        return {"disc": x @ x < 1, "tiny": 1e-30 * x, "wave": jnp.exp(1j * x[0])}

    estimate = integrate(KEY, f, 0, [1, 1])
    for name, truth in {"disc": np.pi / 4, "tiny": 5e-31, "wave": (np.exp(1j) - 1) / 1j}.items():
        assert_covers(Estimate(estimate.value[name], estimate.stderr[name], estimate.ok), truth)


@pytest.mark.usefixtures("quick_compilation")
def test_derivatives_in_parameters_and_limits():
    def value(rate, upper):
        return integrate(KEY, lambda x: jnp.exp(-rate * abs(x)), -1, upper).value  # Has a kink.

    by_rate = (3 * np.exp(-2) - 1) / 4 + (2 * np.exp(-1) - 1) / 4
    np.testing.assert_allclose(jax.grad(value, (0, 1))(2.0, 0.5), [by_rate, np.exp(-1)], atol=1e-3)


@pytest.mark.parametrize(
    "estimate",
    [
        lambda t: integrate(KEY, lambda x: x**2 + (x < t), 0, 1),
        lambda t: integrate(KEY, lambda x: x < 0.1, 0, t),
        lambda t: integrate(KEY, jnp.sin, sampler=lambda key: 1.0 * jax.random.bernoulli(key, t)),
    ],
    ids=["parameter", "limit", "sampler"],
)
@pytest.mark.usefixtures("quick_compilation")
def test_derivatives_across_jumps_are_refused(estimate):
    with pytest.raises(NotDifferentiableError, match="jumps"):
        jax.grad(lambda t: estimate(t).value)(0.3)


@pytest.mark.usefixtures("quick_compilation")
def test_importance_sampling_and_its_diagnostics():
    def estimate(rate):
        def logdensity(x):
            return jnp.where(x > 0, -rate * x - 500, -np.inf)

        result = integrate(KEY, jnp.sqrt, proposal=CAUCHY, logdensity=logdensity)
        return result.value, result

    slope, result = jax.grad(estimate, has_aux=True)(1.0)
    assert_covers(result, np.sqrt(np.pi) / 2)
    assert slope == pytest.approx(-np.sqrt(np.pi) / 4, rel=0.05)
    assert result.log_mean_weight == pytest.approx(-500, abs=0.02)
    assert result.ess / 2**16 == pytest.approx(4 / (3 * np.pi), rel=0.03)
    assert_covers(integrate(KEY, bump, proposal=CAUCHY), np.sqrt(np.pi))


@pytest.mark.usefixtures("quick_compilation")
def test_untrustworthy_estimates_warn():
    narrow = Independent(jax.random.exponential, lambda x: -x)
    with pytest.warns(SamplingWarning, match="tail index"):
        assert not integrate(KEY, jnp.sin, proposal=narrow, logdensity=lambda x: -x / 10).ok
    for lower, upper, message in [(0, 1, "diverge"), (1e30, 2e30, "zero"), (-1, 1, "not finite")]:
        with pytest.warns(SamplingWarning, match=message):
            assert not integrate(KEY, lambda x: x**-2.5, lower, upper).ok
    assert integrate(KEY, lambda x: x**-2.5, 1, 1).ok


def test_memory_does_not_grow_with_the_samples():
    def value(upper):
        return integrate(KEY, bump, np.zeros(5), upper, num_samples=2**28).value

    program = jax.jit(jax.value_and_grad(value)).lower(1.0).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**21


@pytest.mark.usefixtures("quick_compilation")
def test_changed_data_is_used():
    heights = np.ones(2, np.float32)
    for height in (1, 3):
        heights[:] = height
        assert_covers(integrate(KEY, lambda x: x * heights, 0, 1), height / 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "exactly one"),
        ({"lower": 0}, TypeError, "both"),
        ({"lower": 0, "upper": np.inf}, ValueError, "proposal="),
        ({"lower": [0, 0], "upper": [1, 1, 1]}, ValueError, "shapes"),
        ({"lower": 0, "upper": 1, "method": "halton"}, ValueError, "sobol"),
        ({"lower": 0, "upper": np.ones(30_000)}, ValueError, "21,201"),
        ({"lower": 0, "upper": 1, "num_samples": 1}, ValueError, "at least 2"),
    ],
)
@pytest.mark.usefixtures("quick_compilation")
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        integrate(KEY, bump, **arguments)


def test_a_moving_kink_has_a_first_derivative_but_no_second(quick_compilation):
    def payoff(strike, power=1):
        return integrate(KEY, lambda x: jnp.maximum(x - strike, 0) ** power, 0, 1).value

    np.testing.assert_allclose(jax.grad(payoff)(0.3), -0.7, atol=1e-3)
    np.testing.assert_allclose(jax.hessian(payoff)(0.3, 2), 1.4, atol=1e-3)
    with pytest.raises(NotDifferentiableError, match="kink"):
        jax.grad(jax.grad(payoff))(0.3)
    assert np.isnan(jax.jit(jax.hessian(payoff))(0.3))


def test_an_integrand_of_zero_keeps_its_derivative(quick_compilation):
    normal = Independent(jax.random.normal, jax.scipy.stats.norm.logpdf)

    def total(height):
        return integrate(KEY, lambda x: height * jax.scipy.stats.norm.pdf(x), proposal=normal).value

    np.testing.assert_allclose(jax.jit(jax.grad(total))(0.0), 1, rtol=1e-4)


def test_a_box_that_rounding_would_flatten_is_refused():
    with pytest.raises(ValueError, match="too narrow for float32"):
        integrate(KEY, jnp.cos, 1e8, 1e8 + 1)
