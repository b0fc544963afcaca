"""Direct sampling and integration. Sizes are numbers of draws."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats
from scipy.stats import sampling

import jmcmc
from benchmarks.interfaces.case import ALL, KEY, NO_GRAD, RNG, Case
from benchmarks.variates import polynomial_inversion, sobol_mean
from jmcmc import proposals, variates

SIZES = (300, 300_000)
WEIGHTS = RNG.lognormal(0, 2, 50)
EXPONENTIAL = proposals.Independent(jax.random.exponential, lambda x: -x)


def draws_of(name, call, with_scipy, modes=ALL):
    """``call(key, parameter, count)``. An empty array carries the count through transformations."""
    return Case(
        lambda count: (KEY, np.float64(1.3), np.empty((count, 0))),
        SIZES,
        name,
        lambda triple: call(*triple[:2], len(triple[2])),
        ("SciPy", lambda triple: with_scipy(triple[1], len(triple[2]))),
        modes,
    )


# fmt: off
CASES = [
    draws_of("quantile",
             lambda key, t, n: variates.inverse_transform(
                 key, n, quantile=lambda u: (-jnp.log(u)) ** (1 / t)),
             lambda t, n: stats.weibull_min.ppf(RNG.random(n), t)),
    draws_of("cdf",
             lambda key, t, n: variates.inverse_transform(
                 key, n, cdf=lambda x: jax.nn.sigmoid(t * x)),
             lambda t, n: polynomial_inversion(
                 lambda x: special.expit(t * x) * special.expit(-t * x), -np.inf, n)),
    draws_of("discrete",
             lambda key, t, n: variates.discrete(key, t * WEIGHTS, n),
             lambda t, n: sampling.DiscreteAliasUrn(WEIGHTS, random_state=RNG).rvs(n), NO_GRAD),
    draws_of("mixture",
             lambda key, t, n: variates.mixture(
                 key, [0.3, 0.7], [jax.random.normal, lambda key: t * jax.random.uniform(key)], n),
             lambda t, n: stats.Mixture(
                 [stats.Normal(), stats.Uniform(a=0, b=t)], weights=[0.3, 0.7]).sample(n)),
    draws_of("rejection",
             lambda key, t, n: variates.rejection(
                 key, lambda x: -t * x**2, EXPONENTIAL, 0.25, n).draws,
             lambda t, n: sampling.RatioUniforms(
                 lambda x: np.exp(-t * x**2), umax=1, vmin=0, vmax=(np.e * t) ** -0.5).rvs(n),
             NO_GRAD),
    draws_of("integrate",
             lambda key, t, n: jmcmc.integrate(
                 key, lambda x: jnp.cos(t * x.sum()), 0, np.ones(3), num_samples=n).value,
             lambda t, n: sobol_mean(lambda x: np.cos(t * x.sum(1)), 3, n)),
    Case(RNG.standard_normal, SIZES, "ecdf", lambda x: variates.ecdf(x)(x[:100]),
         ("SciPy", lambda x: stats.ecdf(x).cdf.evaluate(x[:100])), NO_GRAD),
    Case(RNG.standard_normal, SIZES, "interval_probability",
         lambda x: variates.interval_probability(jax.scipy.stats.norm.cdf, x, x + 1),
         ("SciPy", lambda x: stats.norm.cdf(x + 1) - stats.norm.cdf(x))),
]
# fmt: on
