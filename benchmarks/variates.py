"""Variates and integration beside JAX and SciPy, set-up included.

python -m benchmarks.variates [discrete] [inversion] [integration] [transformations] [--x64]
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
from jmcmc.kernels.proposals import Independent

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
            density = type("Density", (), {"pdf": staticmethod(pdf)})()
            for count in (FEW, MANY):

                def ours(cdf=jax_cdf, count=count):
                    return variates.inverse_transform(KEY, count, cdf=cdf)

                def polynomial(density=density, lower=lower, count=count):
                    return sampling.NumericalInversePolynomial(
                        density, center=1, domain=(lower, np.inf), random_state=RNG
                    ).rvs(count)

                peers = 1e3 * per_draw * count, milliseconds(polynomial)[1]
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

    def rows():
        for count, num_keys in ((FEW, 100), (10**5, 30), (MANY, 8)):

            def ours(key, count=count):
                return variates.integrate(key, f, 0, np.ones(5), num_samples=count).value

            def with_scipy(count=count):
                points = qmc.Sobol(5, rng=RNG).random_base2(round(np.log2(count)))
                return np.exp(-np.einsum("ij,ij->i", points, points)).mean()

            plain = jax.jit(lambda key, count=count: f(jax.random.uniform(key, (count, 5))).mean())
            first, eager = milliseconds(ours, KEY)
            compiled = jax.jit(ours)
            time, plain_time = (milliseconds(g, KEY, repeats=25)[1] for g in (compiled, plain))
            values = np.array([compiled(key) for key in jax.random.split(KEY, num_keys)], float)
            error = np.sqrt(np.mean((values - truth) ** 2))
            plain_error = deviation / np.sqrt(count * time / plain_time)
            memory = compiled.lower(KEY).compile().memory_analysis().temp_size_in_bytes // 1024
            peer = milliseconds(with_scipy)[1]
            yield count, first, eager, time, plain_time, peer, error, plain_error / error, memory

    header = ["samples", "first call, ms", "eager, ms", "jit, ms", "plain, ms", "SciPy Sobol, ms"]
    for row in print_table([*header, "error", "gain at equal time", "memory, KiB"], rows()):
        print_target(f"Less error than plain Monte Carlo at {row[0]:.0e}", row[-2], 10)


def transformations():
    """Each function on 1e5 draws; under vmap, on 100 parameters with 1e3 draws each and one key."""
    exponential = Independent(jax.random.exponential, lambda x: -x)
    cases = {
        "quantile": lambda t, n: variates.inverse_transform(
            KEY, n, quantile=lambda u: -jnp.log(u) / t
        ),
        "cdf": lambda t, n: variates.inverse_transform(KEY, n, cdf=lambda x: jax.nn.sigmoid(t * x)),
        "mixture": lambda t, n: variates.mixture(
            KEY, [1, 2], [jax.random.normal, lambda key: t * jax.random.exponential(key)], n
        ),
        "integrate": lambda t, n: (
            variates.integrate(KEY, lambda x: jnp.cos(t * x.sum()), 0, [1, 2], num_samples=n).value
        ),
        "rejection": lambda t, n: (
            variates.rejection(KEY, lambda x: -t * x**2, exponential, 0.25, n).draws
        ),
    }

    def row(name):
        def mean(t, count=10**5):
            return cases[name](t, count).mean()

        one, hundred = jnp.ones(()), jnp.linspace(1, 2, 100)
        runs = [
            (mean, one),
            (jax.jit(mean), one),
            (jax.jit(jax.vmap(lambda t: mean(t, FEW))), hundred),
        ]
        if name != "rejection":
            runs.append((jax.jit(jax.grad(mean)), one))
        cells = ["{1:.3g} ({0:.0f})".format(*milliseconds(*run)) for run in runs]
        return name, *cells, *["refused"] * (4 - len(cells))

    print_table(["ms (first call)", "eager", "jit", "vmap", "grad"], map(row, cases))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", "--x64" in sys.argv)
    sections = [discrete, inversion, integration, transformations]
    for section in [section for section in sections if section.__name__ in sys.argv] or sections:
        section()
        print()
