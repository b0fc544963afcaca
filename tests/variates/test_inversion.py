import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats

from jmcmc import NotDifferentiableError
from jmcmc.variates import inverse_transform
from tests.variates.fit import assert_follows, assert_frequencies, assert_mean

pytestmark = pytest.mark.usefixtures("quick_compilation")
KEY = jax.random.key(0)
FEW, MANY = 10_000, 200_000  # Searched one by one, and read from the table.


def thesis_cdf(x):
    return jnp.where(x < 0, 0, jnp.minimum(x + 0.5, 1))


def test_exponential_from_its_quantile(dtype):
    def draw(rate):
        return inverse_transform(KEY, FEW, quantile=lambda u: -jnp.log(u) / rate)

    draws, slopes = jax.jvp(draw, (dtype(2),), (dtype(1),))
    assert draws.dtype == dtype
    assert_follows(draws, stats.expon(scale=0.5).cdf)
    assert_mean(slopes, -0.25)


def test_bernoulli_and_binomial(dtype):
    trials = inverse_transform(KEY, (FEW, 5), quantile=lambda u: u < 0.3)
    assert_frequencies(np.asarray(trials).sum(1), stats.binom.pmf(range(6), 5, 0.3))


def test_an_atom_beside_a_continuous_part(dtype):
    draws = np.asarray(inverse_transform(KEY, MANY, cdf=thesis_cdf))
    assert draws.dtype == dtype
    assert draws.min() == 0 and draws.max() <= 0.5
    assert_mean(draws == 0, 0.5)
    assert_follows(draws[draws > 0], stats.uniform(0, 0.5).cdf)


def test_whole_numbers_stay_whole():
    draws = inverse_transform(KEY, FEW, cdf=lambda x: jnp.clip(jnp.floor(x + 1) / 5, 0, 1))
    np.testing.assert_array_equal(np.unique(draws), range(5))
    assert_frequencies(draws, np.ones(5))


def test_bounds_are_closed():
    draws = inverse_transform(KEY, FEW, cdf=thesis_cdf, bounds=(0, 0.25))
    assert_mean(draws == 0, 2 / 3)


def test_one_program_serves_any_location_and_scale():
    for centre, scale in np.float32([[0, 1], [1e3, 2], [0, 1e-20], [-3e25, 1e24]])[..., None]:
        draws = inverse_transform(KEY, MANY, cdf=lambda x: norm.cdf(x, centre, scale)[0])  # noqa: B023
        assert_follows(draws, stats.norm(float(centre[0]), float(scale[0])).cdf)


@pytest.mark.parametrize(
    ("cdf", "truth"),
    [
        (lambda x: 0.5 + jnp.arctan(x) / np.pi, stats.cauchy.cdf),
        (lambda x: -jnp.expm1(-(x**1.5)), stats.weibull_min(1.5).cdf),
        (lambda x: 0.5 + x / (2 * jnp.sqrt(2 + x**2)), stats.t(2).cdf),
    ],
    ids=["heavy tails", "NaN below the support", "overflow far out"],
)
def test_formulas_as_people_write_them(cdf, truth):
    draws = inverse_transform(KEY, FEW, cdf=cdf)
    assert_follows(draws, truth)
    assert abs(draws).max() < 1e9


def test_tails_keep_their_mass_in_the_normal(dtype):
    draws = np.asarray(inverse_transform(KEY, FEW, cdf=norm.cdf, bounds=(6, np.inf)))
    assert draws.min() >= 6
    assert_mean(draws, 6.158483)
    assert_follows(draws, stats.truncnorm(6, np.inf).cdf)
    if dtype == np.float64:
        assert_mean(inverse_transform(KEY, FEW, cdf=norm.cdf, bounds=(20, None)), 20.049753)
    else:
        with pytest.raises(ValueError, match=r"logsf=.*float64"):
            inverse_transform(KEY, FEW, cdf=norm.cdf, bounds=(20, None))


def test_logs_reach_tails_that_underflow():
    assert_mean(inverse_transform(KEY, FEW, logsf=norm.logsf, bounds=(20, None)), 20.049753)
    assert_mean(inverse_transform(KEY, FEW, logcdf=norm.logcdf, bounds=(None, -20)), -20.049753)


def test_traced_bounds_with_their_derivatives():
    def cdf(x):
        return (1 + jax.lax.erf(x / np.sqrt(2))) / 2  # Cancels in both tails.

    def draw(bounds):
        return jax.jvp(
            lambda bounds: inverse_transform(KEY, 2000, cdf=cdf, bounds=bounds),
            (bounds,),
            (jnp.ones(2),),
        )

    bounds = np.float32([[-1, 2], [6, np.inf], [-np.inf, -5], [1, 1.0001], [2, 1]])
    draws, slopes = jax.device_get(jax.jit(jax.vmap(draw))(bounds))
    assert np.isnan(draws[-1]).all() and np.isnan(slopes[-1]).all()
    for row, (lower, upper) in enumerate(bounds[:3].astype(float)):
        assert_follows(draws[row], stats.truncnorm(lower, upper).cdf)
        assert_mean(slopes[row], 1 - stats.truncnorm(lower, upper).var())
    assert_mean(draws[3], 1.00005)


def test_a_quantile_function_can_be_truncated():
    def draw(lower):
        return inverse_transform(KEY, FEW, quantile=lambda u: -jnp.log1p(-u), bounds=(lower, None))

    draws, slopes = jax.jvp(draw, (2.0,), (1.0,))
    assert_follows(draws, stats.expon(2).cdf)
    np.testing.assert_allclose(slopes, 1, rtol=0.01)
    with pytest.raises(ValueError, match="too little"):
        draw(15.0)
    with pytest.raises(ValueError, match="must rise"):
        inverse_transform(KEY, FEW, quantile=lambda u: -jnp.log(u), bounds=(1, 2))


def test_implicit_derivatives_of_any_order(x64):
    def by_search(power):
        return inverse_transform(KEY, 50, cdf=lambda x: -jnp.expm1(-(x**power)), bounds=(0, None))

    def first(power):
        draws, slopes = jax.jvp(by_search, (power,), (1.0,))
        return slopes.sum(), draws

    (slope, draws), curvature = jax.device_get(
        jax.jit(jax.value_and_grad(first, has_aux=True))(1.5)
    )
    logs = np.log(draws)  # Each draw is e ** (1 / power) for a fixed exponential e.
    exact = [-np.sum(draws * logs) / 1.5, np.sum(draws * logs * (logs + 2)) / 1.5**2]
    np.testing.assert_allclose([slope, curvature], exact, rtol=1e-9)


@pytest.mark.parametrize(
    "given",
    [
        lambda p: {"quantile": lambda u: u + (u < p / 3000)},
        lambda p: {"cdf": lambda x: p * (x >= 0) + (1 - p) * jnp.clip(x, 0, 1)},
        lambda p: {"cdf": lambda x: p * jnp.clip(x, 0, 1) + (1 - p) * jnp.clip(x - 2, 0, 1)},
    ],
    ids=["rare jump", "atom", "gap"],
)
def test_derivatives_across_jumps_are_refused(given):
    def mean(p):
        return inverse_transform(KEY, 10, **given(p)).mean()

    with pytest.raises(NotDifferentiableError, match="miss a term"):
        jax.grad(mean)(0.3)


def test_a_refused_derivative_is_nan_under_jit():
    def mean(p):
        return inverse_transform(KEY, 10, quantile=lambda u: jnp.where(u < p, 1.0, 0.0)).mean()

    value, slope = jax.jit(jax.value_and_grad(mean))(0.3)
    assert np.isfinite(value) and np.isnan(slope)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "exactly one"),
        ({"cdf": lambda x: jnp.exp(-(x**2))}, ValueError, "not monotone"),
        ({"cdf": lambda x: 1 - jnp.exp(-(x**2))}, ValueError, "bounds="),
        ({"cdf": lambda x: jnp.clip(x, 0, 0.5)}, ValueError, "from 0 to 0.5"),
        ({"cdf": lambda x: x * np.nan}, ValueError, "NaN"),
        ({"cdf": lambda x: x, "bounds": (0, 2)}, ValueError, "at the bound 2"),
        ({"cdf": norm.cdf, "bounds": (2, 1)}, ValueError, "lower <= upper"),
        ({"cdf": norm.cdf, "bounds": 2}, TypeError, "pair"),
        ({"cdf": lambda x: x * np.ones(2)}, ValueError, "vmap"),
        ({"quantile": lambda u: jnp.log(-u)}, ValueError, "NaN"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        inverse_transform(KEY, 10, **arguments)


def test_a_bound_keeps_its_atom_where_a_step_rounds_early(quick_compilation):
    def cdf(x):
        return jax.scipy.stats.poisson.cdf(x, 2.0)

    draws = inverse_transform(KEY, 4000, cdf=cdf, bounds=(1, None))
    assert_mean(draws, 2 / (1 - np.exp(-2)))


def test_a_moving_jump_in_the_density_has_no_second_derivative(quick_compilation):
    def mean(share):
        def cdf(x):
            return share * jnp.clip(x, 0, 1) + (1 - share) * jnp.clip(x - 1, 0, 1)

        return inverse_transform(KEY, 100, cdf=cdf).mean()

    with pytest.raises(NotDifferentiableError, match="second derivative"):
        jax.hessian(mean)(0.3)
