"""Targets that break naive warm-up, with known answers. Each is built from a seed."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special


class Case(NamedTuple):
    """``mean`` and ``sd`` are those of ``measure(draws)``."""

    logdensity: Callable
    dim: int
    mean: np.ndarray
    sd: np.ndarray
    args: tuple = ()
    measure: Callable = lambda draws: draws
    start: Callable = lambda uniform: uniform
    """Maps starts that are uniform in (−2, 2) into the target."""

    def starts(self, seed, num_chains=4):
        return self.start(np.random.default_rng(seed).uniform(-2, 2, (num_chains, self.dim)))

    def is_right(self, draws):
        values = self.measure(np.asarray(draws, float))
        mean_error = abs(values.mean((0, 1)) - self.mean) / self.sd
        sd_error = abs(values.std((0, 1)) / self.sd - 1)
        return bool((mean_error < 0.2).all() and (sd_error < 0.2).all())


def _regression_logdensity(x, design, response):
    residuals = (response - design @ x[:-1]) * jnp.exp(-x[-1])
    return -residuals @ residuals / 2 - len(response) * x[-1]


def _regression(design, response):
    """With flat priors, the coefficients are Student's t and the variance is inverse gamma."""
    count, size = design.shape
    inverse = np.linalg.pinv(design / abs(design).max(0)) / abs(design).max(0)[:, None]
    squares, freedom = np.sum((response - design @ (inverse @ response)) ** 2), count - size
    mean = np.append(inverse @ response, (np.log(squares / 2) - special.digamma(freedom / 2)) / 2)
    variance = squares / (freedom - 2) * (inverse**2).sum(1)
    sd = np.sqrt(np.append(variance, special.polygamma(1, freedom / 2) / 4))
    return Case(_regression_logdensity, size + 1, mean, sd, (design, response))


def house_prices(rng):
    year, area = rng.integers(1950, 2021, 400), rng.normal(1800, 500, 400)
    price = 1e5 + 900 * (year - 1985) + 120 * area + rng.normal(0, 2e4, 400)
    return _regression(np.column_stack([np.ones(400), year, area]), price)


def mixed_units(rng):
    units = np.array([1e-4, 1e-2, 1, 1e3, 1e6])
    predictors = (3 + rng.normal(size=(300, 5))) * units
    response = 1e3 * (predictors @ (rng.normal(size=5) / units) + rng.normal(size=300))
    return _regression(np.column_stack([np.ones(300), predictors]), response)


def tiny_response(rng):
    dose = rng.uniform(100, 5000, 200)
    response = 2e-4 + 1e-7 * dose + rng.normal(0, 2e-5, 200)
    return _regression(np.column_stack([np.ones(200), dose]), response)


def _laplace(logdensity, truth, args):
    """The normal approximation near the truth, good to a few percent of an sd with much data."""
    with jax.enable_x64():
        gradient, hessian = (jax.jit(order(logdensity)) for order in (jax.grad, jax.hessian))
        mode = optimize.root(gradient, truth, args, jac=hessian).x
        sd = np.sqrt(np.diag(np.linalg.inv(-np.asarray(hessian(mode, *args)))))
    return Case(logdensity, len(truth), mode, sd, args)


def _logistic_logdensity(x, design, outcome):
    logits = design @ x
    return jnp.sum(outcome * logits - jnp.logaddexp(0, logits))


def raw_logistic(rng):
    design = np.column_stack([np.ones(2000), rng.uniform(20, 80, 2000), rng.gamma(4, 1e4, 2000)])
    truth = np.array([-2, 0.06, -3e-5])
    outcome = rng.random(2000) < special.expit(design @ truth)
    return _laplace(_logistic_logdensity, truth, (design, outcome.astype(float)))


def _poisson_logdensity(x, design, counts):
    return jnp.sum(counts * (design @ x) - jnp.exp(design @ x))


def raw_poisson(rng):
    design = np.column_stack([np.ones(500), rng.uniform(0, 30, 500), rng.normal(size=500)])
    truth = np.array([1.5, 0.05, 0.3])
    return _laplace(_poisson_logdensity, truth, (design, rng.poisson(np.exp(design @ truth)) * 1.0))


def _arma_logdensity(x, series):
    level, persistence, echo, log_sd = x

    def step(error, pair):
        error = pair[1] - level - persistence * pair[0] - echo * error
        return error, error

    _, errors = jax.lax.scan(step, jnp.zeros_like(level), (series[:-1], series[1:]))
    return -errors @ errors * jnp.exp(-2 * log_sd) / 2 - len(errors) * log_sd - x @ x / 50


def arma(rng):
    """Beyond |echo| = 1 the errors explode, except along thin ridges with poor local modes."""
    shocks, series = rng.normal(0, 0.2, 300), np.zeros(300)
    for time in range(1, 300):
        series[time] = 0.1 + 0.6 * series[time - 1] + shocks[time] + 0.3 * shocks[time - 1]
    case = _laplace(_arma_logdensity, np.array([0.1, 0.6, 0.3, np.log(0.2)]), (series,))
    return case._replace(start=lambda uniform: uniform * [1, 1, 0.55, 1])


def _decoy_logdensity(x):
    return jnp.logaddexp(-jnp.sum((x - 1.5) ** 2) / 0.02, -jnp.sum((x + 1.5) ** 2) / 0.02 - 60)


def decoy_mode(rng):
    """Three chains of four start by a mode that holds a share of 1e-26."""
    sides = np.array([[1], [-1], [-1], [-1]])
    start = lambda uniform: abs(uniform) * np.resize(sides, (len(uniform), 1))  # noqa: E731
    return Case(_decoy_logdensity, 3, np.full(3, 1.5), np.full(3, 0.1), start=start)


def _scaled_logdensity(x, mean, sd):
    return -jnp.sum(((x - mean) / sd) ** 2) / 2


def far_and_wide(rng):
    sd = 10.0 ** np.arange(-4, 7, 2)
    return Case(_scaled_logdensity, 6, 30 * sd, sd, (30 * sd, sd))


def one_dimension(rng):
    mean, sd = rng.normal(0, 100, 1), np.array([0.02])
    return Case(_scaled_logdensity, 1, mean, sd, (mean, sd))


def _spiked_logdensity(x, scale, directions, stretch):
    white = x / scale
    white += directions @ ((1 / stretch - 1) * (white @ directions))
    return -white @ white / 2


def ill_conditioned(rng):
    """A thousand scales over four decades, and six directions that are far wider or narrower."""
    scale, stretch = 10 ** rng.uniform(-2, 2, 1000), np.array([30, 20, 10, 0.1, 0.05, 0.03])
    directions = np.linalg.qr(rng.normal(size=(1000, 6)))[0]
    sd = scale * np.sqrt(1 + directions**2 @ (stretch**2 - 1))
    return Case(_spiked_logdensity, 1000, np.zeros(1000), sd, (scale, directions, stretch))


def _autoregressive_logdensity(x):
    return -(x[0] ** 2 + jnp.sum((x[1:] - 0.95 * x[:-1]) ** 2) / (1 - 0.95**2)) / 2


def long_correlation(rng):
    return Case(_autoregressive_logdensity, 300, np.zeros(300), np.ones(300))


def _student_logdensity(x, freedom):
    return -(freedom + 1) / 2 * jnp.sum(jnp.log1p(x**2 / freedom))


def _student(dim, freedom):
    """Compared through the distribution function, since moments may not exist."""
    measure = lambda draws: special.stdtr(freedom, draws)  # noqa: E731
    return Case(_student_logdensity, dim, 0.5, 12**-0.5, (freedom,), measure)


def student(rng):
    return _student(10, 3.0)


def cauchy(rng):
    return _student(2, 1.0)


def _box_logdensity(x):
    return jnp.where(jnp.all((x > 0) & (x < 10.0 ** np.arange(-2, 3))), 0.0, -jnp.inf)


def box(rng):
    widths = 10.0 ** np.arange(-2, 3)
    start = lambda uniform: (uniform + 2) / 4 * widths  # noqa: E731
    return Case(_box_logdensity, 5, widths / 2, widths * 12**-0.5, start=start)


def _orthant_logdensity(x):
    return jnp.where(jnp.all(x > 0), -x[0] - x[1] / 50 - x[2] ** 2 / 2, -jnp.inf)


def orthant(rng):
    mean, sd = [1, 50, np.sqrt(2 / np.pi)], [1, 50, np.sqrt(1 - 2 / np.pi)]
    return Case(_orthant_logdensity, 3, np.array(mean), np.array(sd), start=abs)


def _banana_logdensity(x):
    return -(x[0] ** 2 + (x[1] - x[0] ** 2 / 2) ** 2 * 4) / 2


def banana(rng):
    return Case(_banana_logdensity, 2, np.array([0, 0.5]), np.array([1, 0.75**0.5]))


def _funnel_logdensity(x):
    return -(x[0] ** 2) / 18 - x[1:] @ x[1:] * jnp.exp(-x[0]) / 2 - 4.5 * x[0]


def funnel(rng):
    return Case(_funnel_logdensity, 10, 0, 3, measure=lambda draws: draws[..., :1])


def _hierarchy_logdensity(x, effects, errors):
    deviations = (x[2:] - x[1]) * jnp.exp(-x[0])
    prior = x[0] - jnp.exp(2 * x[0]) / 50 - x[1] ** 2 / 50 - len(effects) * x[0]
    return prior - deviations @ deviations / 2 - jnp.sum(((effects - x[2:]) / errors) ** 2) / 2


def centred_hierarchy(rng):
    """Eight groups with weak data. The log of their spread is known by quadrature."""
    errors = rng.uniform(9, 18, 8)
    effects = rng.normal(5, errors)
    grid = np.linspace(-15, 5, 1000)
    covariances = 25 + np.eye(8) * (np.exp(2 * grid)[:, None, None] + errors**2)
    misfit = np.linalg.slogdet(covariances)[1] + np.linalg.inv(covariances) @ effects @ effects
    weights = special.softmax(grid - np.exp(2 * grid) / 50 - misfit / 2)
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    first = lambda draws: draws[..., :1]  # noqa: E731
    return Case(_hierarchy_logdensity, 10, mean, sd, (effects, errors), first)


def _two_modes_logdensity(x):
    narrow = -jnp.sum((x + 3) ** 2) / 2e-4 - x.size * np.log(0.01)
    return jnp.logaddexp(narrow, -jnp.sum((x - 6) ** 2) / 2)


def narrow_and_wide(rng):
    """Modes of equal mass, with chains started in both."""

    def start(uniform):
        in_narrow = np.arange(len(uniform))[:, None] % 2 == 0
        return np.where(in_narrow, -3 + uniform / 100, 6 + uniform)

    return Case(_two_modes_logdensity, 10, 1.5, np.sqrt(4.5**2 + 0.5), start=start)


def _steps_logdensity(x):
    return -x @ x / 2 + (x > 0).sum() / 2


def steps(rng):
    """The density jumps where any coordinate changes sign, which no step size can smooth."""
    mean = np.tanh(0.25) * np.sqrt(2 / np.pi)
    return Case(_steps_logdensity, 10, mean, np.sqrt(1 - mean**2))


MUST_BE_RIGHT = (
    house_prices,
    mixed_units,
    tiny_response,
    raw_logistic,
    raw_poisson,
    arma,
    decoy_mode,
    far_and_wide,
    one_dimension,
    ill_conditioned,
    long_correlation,
    student,
    cauchy,
    box,
    orthant,
    banana,
    steps,
)
RIGHT_OR_FLAGGED = (funnel, centred_hierarchy, narrow_and_wide)
