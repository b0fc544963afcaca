"""Variates and integration beside JAX and SciPy, set-up included.

python -m benchmarks.variates [discrete] [inversion] [integration] [--x64]
"""

import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats as jax_stats
from scipy import special, stats
from scipy.stats import qmc, sampling

from benchmarks.timing import first_and_repeated, print_table, print_target, timed
from jmcmc import variates

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
FEW, MANY = 10**3, 10**7


def milliseconds(function, *args, **options):
    return [1e3 * seconds for seconds in first_and_repeated(function, *args, **options)]


def discrete():
    weights = RNG.exponential(size=10_000)
    shares = jax.device_put(weights / weights.sum())

    def row(count):
        def with_scipy():
            return sampling.DiscreteAliasUrn(weights, random_state=RNG).rvs(count)

        choice = jax.jit(lambda key, p: jax.random.choice(key, len(p), (count,), p=p))
        ours = milliseconds(variates.discrete, KEY, weights, count, repeats=25)
        peers = milliseconds(choice, KEY, shares, repeats=25), milliseconds(with_scipy, repeats=25)
        return count, *ours, *(peer[1] for peer in peers)

    header = ["draws", "first call, ms", "jmcmc, ms", "jax.random.choice, ms", "SciPy alias, ms"]
    few, many = print_table(header, map(row, (FEW, MANY)))
    print_target("Against jax.random.choice at 1e7", many[3] / many[2], 2)
    print_target("Against SciPy's alias sampler at 1e7", many[4] / many[2], 1)
    print_target("Against SciPy's alias sampler at 1e3", few[4] / few[2], 1)


def generic_distribution(cdf, lower):
    class Generic(stats.rv_continuous):
        def _cdf(self, x):
            return cdf(x)

    return Generic(a=lower)


def polynomial_inversion(pdf, lower, count):
    density = type("Density", (), {"pdf": staticmethod(pdf)})()
    options = {"center": 1, "domain": (lower, np.inf), "random_state": RNG}
    return sampling.NumericalInversePolynomial(density, **options).rvs(count)


def sobol_mean(f, dimension, count):
    """SciPy's points come in powers of two, so this takes the nearest."""
    return f(qmc.Sobol(dimension, rng=RNG).random_base2(round(np.log2(count)))).mean()


def inversion():
    """SciPy's polynomial inversion also needs the density, the domain and a central point."""
    cases = {
        "normal": (jax_stats.norm.cdf, special.ndtr, lambda x: math.exp(-x * x / 2), -np.inf),
        "gamma(2.5)": (
            lambda x: jax_stats.gamma.cdf(x, 2.5),
            lambda x: special.gammainc(2.5, x),
            lambda x: x**1.5 * math.exp(-x) if x < math.inf else 0.0,
            0,
        ),
    }

    def rows():
        for name, (jax_cdf, cdf, pdf, lower) in cases.items():
            generic = generic_distribution(cdf, lower)
            per_draw = timed(generic.rvs, size=FEW, random_state=RNG)[1] / FEW
            for count in (FEW, MANY):

                def ours(cdf=jax_cdf, count=count):
                    return variates.inverse_transform(KEY, count, cdf=cdf)

                polynomial = milliseconds(polynomial_inversion, pdf, lower, count)[1]
                peers = 1e3 * per_draw * count, polynomial
                yield name, count, *milliseconds(ours), *peers

    header = ["CDF", "draws", "first call, ms", "jmcmc, ms", "SciPy rvs, ms", "polynomial, ms"]
    table = print_table(header, rows())
    print("SciPy's rvs is timed at 1e3 draws, and scaled to 1e7.")
    print_target("Against SciPy's generic rvs", min(row[4] / row[3] for row in table), 10)
    ratios = [row[5] / row[3] for row in table if row[1] == MANY]
    print_target("Against its polynomial inversion at 1e7", min(ratios), 0.5)


def integration():
    """Root mean square errors over keys, and what plain Monte Carlo reaches in the same time."""
    truth = (np.sqrt(np.pi) / 2 * special.erf(1)) ** 5
    deviation = np.sqrt((np.sqrt(np.pi / 8) * special.erf(np.sqrt(2))) ** 5 - truth**2)

    def f(x):
        return jnp.exp(-jnp.sum(x**2, axis=-1))

    def in_numpy(points):
        return np.exp(-np.einsum("ij,ij->i", points, points))

    def rows():
        for count, num_keys in ((FEW, 100), (10**5, 30), (MANY, 8)):

            def ours(key, count=count):
                return variates.integrate(key, f, 0, np.ones(5), num_samples=count).value

            plain = jax.jit(lambda key, count=count: f(jax.random.uniform(key, (count, 5))).mean())
            first, eager = milliseconds(ours, KEY)
            compiled = jax.jit(ours)
            time, plain_time = (milliseconds(g, KEY, repeats=25)[1] for g in (compiled, plain))
            values = np.array([compiled(key) for key in jax.random.split(KEY, num_keys)], float)
            error = np.sqrt(np.mean((values - truth) ** 2))
            plain_error = deviation / np.sqrt(count * time / plain_time)
            memory = compiled.lower(KEY).compile().memory_analysis().temp_size_in_bytes // 1024
            peer = milliseconds(sobol_mean, in_numpy, 5, count)[1]
            yield count, first, eager, time, plain_time, peer, error, plain_error / error, memory

    header = ["samples", "first call, ms", "eager, ms", "jit, ms", "plain, ms", "SciPy Sobol, ms"]
    for row in print_table([*header, "error", "gain at equal time", "memory, KiB"], rows()):
        print_target(f"Less error than plain Monte Carlo at {row[0]:.0e}", row[-2], 10)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", "--x64" in sys.argv)
    sections = [discrete, inversion, integration]
    for section in [section for section in sections if section.__name__ in sys.argv] or sections:
        section()
        print()
