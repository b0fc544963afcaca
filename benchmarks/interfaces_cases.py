"""The cases of ``benchmarks.interfaces``: a call, its input at two sizes, and a peer."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import arviz
import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from quantecon import MarkovChain, gth_solve
from quantecon.markov import estimate_mc
from scipy import linalg, sparse, special, stats
from scipy.stats import sampling

import jmcmc
from benchmarks import diagnostics as diagnostics_peers
from benchmarks import interfaces_numpy as by_hand
from benchmarks import interop, kernels, peers
from benchmarks import variates as variates_peers
from benchmarks.markov import superlu
from jmcmc import diagnostics, markov, plots, proposals, variates

KEY, RNG = jax.random.key(7), np.random.default_rng(7)
ALL, NO_GRAD, EAGER = "eager jit vmap grad", "eager jit vmap", "eager"


class Case(NamedTuple):
    make: Callable
    """From a size to the argument that is traced, mapped and differentiated."""
    sizes: tuple
    name: str
    call: Callable
    peer: tuple[str, Callable] | None = None
    modes: str = ALL


def uneven_chain(size):
    """A ring with shortcuts, whose weights span several orders of magnitude."""
    rng = np.random.default_rng(size)
    is_edge = (rng.random((size, size)) < 0.2) | np.roll(np.eye(size, dtype=bool), 1, 1)
    weights = (is_edge | is_edge.T) * rng.lognormal(0, 2, (size, size))
    return weights / weights.sum(1, keepdims=True)


def two_traps(size):
    return np.vstack([np.eye(2, size), uneven_chain(size)[2:]])


def banded_chain(size):
    offsets = [-3, -1, 1, 2]
    rng = np.random.default_rng(size)
    bands = [rng.lognormal(0, 0.3, size - abs(offset)) for offset in offsets]
    weights = sparse.diags_array(bands, offsets=offsets)
    return sparse.csr_array(sparse.diags_array(1 / weights.sum(1)) @ weights)


def ramp(P):
    return np.linspace(0, 1, len(P))


def quantecon(attribute):
    return "QuantEcon", lambda P: getattr(MarkovChain(P), attribute)


def of_chain(function, *extras, peer=None, modes=ALL, make=uneven_chain):
    """``extras`` follow ``P``, and may be functions of it. The peer is by default plain NumPy."""

    def call(function, P):
        return function(P, *(extra(P) if callable(extra) else extra for extra in extras))

    peer = peer or ("NumPy", partial(call, getattr(by_hand, function.__name__)))
    return Case(make, (7, 300), function.__name__, partial(call, function), peer, modes)


chain = partial(Case, uneven_chain, (7, 300))
# fmt: off
MARKOV = [
    of_chain(markov.stationary, peer=("QuantEcon", gth_solve)),
    of_chain(markov.stationary_distributions, peer=quantecon("stationary_distributions"),
             modes=EAGER),
    of_chain(markov.limiting, 3, make=two_traps),
    of_chain(markov.distribution, 0, 50),
    of_chain(markov.total_variation, 0, 50),
    of_chain(markov.mixing_time, 0.01, modes=NO_GRAD),
    of_chain(markov.spectral_gap),
    of_chain(markov.hitting_probabilities, 0, make=two_traps),
    of_chain(markov.hitting_times, 0),
    of_chain(markov.return_times),
    of_chain(markov.absorption_probabilities, make=two_traps, modes=EAGER),
    of_chain(markov.poisson, ramp),
    of_chain(markov.asymptotic_variance, ramp),
    of_chain(markov.fundamental_matrix),
    of_chain(markov.kemeny_constant),
    of_chain(markov.classes, peer=quantecon("communication_classes_indices"), modes=EAGER),
    of_chain(markov.period, peer=quantecon("period"), modes=NO_GRAD),
    of_chain(markov.is_irreducible, peer=quantecon("is_irreducible"), modes=NO_GRAD),
    of_chain(markov.is_ergodic, peer=quantecon("is_aperiodic"), modes=NO_GRAD),
    of_chain(markov.is_reversible, modes=NO_GRAD),
    of_chain(markov.reverse),
    chain("metropolis", lambda P: markov.metropolis(ramp(P), P),
          ("NumPy", lambda P: by_hand.metropolis(ramp(P), P))),
    chain("simulate", lambda P: markov.simulate(KEY, P, 0, 10**5),
          ("QuantEcon", lambda P: MarkovChain(P).simulate_indices(10**5, 0, None, RNG)), NO_GRAD),
    Case(partial(RNG.integers, 0, 7), (300, 10**6), "estimate",
         lambda path: markov.estimate(path, 7), ("QuantEcon", estimate_mc), NO_GRAD),
    Case(lambda size: uneven_chain(size) - np.eye(size), (7, 300), "Rates",
         lambda Q: markov.distribution(markov.Rates(Q), 0, 3.0),
         ("SciPy", lambda Q: linalg.expm(3 * Q)[0])),
    Case(banded_chain, (300, 30_000), "Sparse", markov.stationary, ("SuperLU", superlu), EAGER),
]


def draws_of(name, call, peer=None, modes=ALL):
    """The argument is a parameter for ``call(parameter, count)``, beside an empty array whose
    shape carries the count through the transformations."""

    def unpacked(function):
        return lambda pair: function(pair[0], len(pair[1]))

    return Case(lambda count: (np.float64(1.3), np.empty((count, 0))), (300, 300_000), name,
                unpacked(call), peer and (peer[0], unpacked(peer[1])), modes)


WEIGHTS = RNG.lognormal(0, 2, 50)
EXPONENTIAL = proposals.Independent(jax.random.exponential, lambda x: -x)
VARIATES = [
    draws_of("quantile", lambda t, n: variates.inverse_transform(
                 KEY, n, quantile=lambda u: (-jnp.log(u)) ** (1 / t)),
             ("SciPy", lambda t, n: stats.weibull_min.ppf(RNG.random(n), t))),
    draws_of("cdf", lambda t, n: variates.inverse_transform(
                 KEY, n, cdf=lambda x: jax.nn.sigmoid(t * x)),
             ("SciPy", lambda t, n: variates_peers.polynomial_inversion(
                 lambda x: special.expit(t * x) * special.expit(-t * x), -np.inf, n))),
    draws_of("discrete", lambda t, n: variates.discrete(KEY, t * WEIGHTS, n),
             ("SciPy", lambda t, n: sampling.DiscreteAliasUrn(WEIGHTS, random_state=RNG).rvs(n)),
             NO_GRAD),
    draws_of("mixture", lambda t, n: variates.mixture(
                 KEY, [0.3, 0.7], [jax.random.normal, lambda key: t * jax.random.uniform(key)], n),
             ("SciPy", lambda t, n: stats.Mixture(
                 [stats.Normal(), stats.Uniform(a=0, b=t)], weights=[0.3, 0.7]).sample(n))),
    draws_of("rejection", lambda t, n: variates.rejection(
                 KEY, lambda x: -t * x**2, EXPONENTIAL, 0.25, n).draws,
             ("SciPy", lambda t, n: sampling.RatioUniforms(
                 lambda x: np.exp(-t * x**2), umax=1, vmin=0, vmax=(np.e * t) ** -0.5).rvs(n)),
             NO_GRAD),
    draws_of("integrate", lambda t, n: jmcmc.integrate(
                 KEY, lambda x: jnp.cos(t * x.sum()), 0, np.ones(3), num_samples=n).value,
             ("SciPy", lambda t, n: variates_peers.sobol_mean(
                 lambda x: np.cos(t * x.sum(1)), 3, n))),
    Case(RNG.standard_normal, (300, 300_000), "ecdf", lambda x: variates.ecdf(x)(x[:100]),
         ("SciPy", lambda x: stats.ecdf(x).cdf.evaluate(x[:100])), NO_GRAD),
    Case(RNG.standard_normal, (300, 300_000), "interval_probability",
         lambda x: variates.interval_probability(jax.scipy.stats.norm.cdf, x, x + 1),
         ("SciPy", lambda x: stats.norm.cdf(x + 1) - stats.norm.cdf(x))),
]


def of_draws(function, *extras, peer=None):
    def with_arviz(draws):
        return diagnostics_peers.ARVIZ[function.__name__](arviz.convert_to_dataset(draws))

    return Case(lambda size: RNG.standard_t(5, (4, 500, size)), (2, 100), function.__name__,
                lambda draws: function(draws, *extras), peer or ("ArviZ", with_arviz), NO_GRAD)


DIAGNOSTICS = [
    *map(of_draws, (diagnostics.ess, diagnostics.rhat, diagnostics.mcse, diagnostics.summary)),
    of_draws(diagnostics.autocorrelation, peer=("NumPy", by_hand.autocorrelation)),
    of_draws(diagnostics.nested_rhat, 2)._replace(peer=None),
]


def skewed(x, shape=3.0):
    """Log-gamma coordinates, each tied to the next."""
    return jnp.sum(shape * x - jnp.exp(x)) - jnp.sum(jnp.diff(x) ** 2) / 2


def ring(spins):
    return 0.3 * jnp.sum(spins * jnp.roll(spins, 1))


def run(start, logdensity=skewed, **options):
    return jmcmc.sample(KEY, logdensity, start, progress=False, **options)


@cache
def finished(size):
    return run(np.ones(size))


def mean(x):
    return jmcmc.expectation(KEY, jnp.sum, skewed, np.ones(len(x)), args=(3 * x,), progress=False)


def normal_prior(size):
    return proposals.Independent(lambda key: jax.random.normal(key, (size,)), lambda x: -x @ x / 2)


@cache
def blackjax_smc(size):
    return kernels.blackjax_smc(skewed, normal_prior(size), step_size=0.5)


point = partial(Case, np.ones, (3, 40))
SAMPLING = [
    point("sample", lambda x: run(x).draws,
          ("BlackJAX NUTS", lambda x: peers.blackjax_diag(skewed, len(x), 0, 4, 1000, 1000)),
          NO_GRAD),
    Case(finished, (3, 40), "resume", lambda samples: jmcmc.resume(skewed, samples).draws, None,
         NO_GRAD),
    point("sample_until", lambda x: jmcmc.sample_until(
        KEY, skewed, x, min_ess=5000, progress=False).draws, None, EAGER),
    Case(np.ones, (3, 12), "smc", lambda x: jmcmc.smc(
             KEY, skewed, normal_prior(len(x)), args=(3 * x,)).log_evidence,
         ("BlackJAX", lambda x: blackjax_smc(len(x))(KEY)), "eager jit"),
]


def of_kernel(name, kernel, algorithm=None, logdensity=skewed):
    """Four chains of 5,000 transitions with no warm-up. The peer has the same settings."""

    @cache
    def peer(size):
        return kernels.theirs(algorithm(size), np.ones((4, size)))

    def call(x):
        return run(x, logdensity, kernel=kernel(len(x)), num_warmup=0, num_draws=5000).draws

    return point(name, call, algorithm and ("BlackJAX", lambda x: peer(len(x))()), EAGER)


BATCHES = jmcmc.Minibatch(skewed, lambda x, row: -((x.sum() - row) ** 2) / 200, WEIGHTS, 10)


KERNELS = [
    of_kernel("RandomWalk", lambda n: jmcmc.RandomWalk(0.1),
              lambda n: blackjax.normal_random_walk(skewed, np.full(n, 0.1))),
    of_kernel("MALA", lambda n: jmcmc.MALA(0.2), lambda n: blackjax.mala(skewed, 0.02)),
    of_kernel("HMC", lambda n: jmcmc.HMC(0.2, 5),
              lambda n: blackjax.hmc(skewed, 0.2, np.ones(n), 5)),
    of_kernel("NUTS", lambda n: jmcmc.NUTS(0.2), lambda n: blackjax.nuts(skewed, 0.2, np.ones(n))),
    of_kernel("Barker", lambda n: jmcmc.Barker(0.2), lambda n: blackjax.barker(skewed, 0.2)),
    of_kernel("MAMS", lambda n: jmcmc.MAMS(0.2, 5)),
    of_kernel("Slice", lambda n: jmcmc.Slice()),
    of_kernel("EllipticalSlice", lambda n: jmcmc.EllipticalSlice(1.0, 1.0)),
    of_kernel("Ensemble", lambda n: jmcmc.Ensemble()),
    of_kernel("SGLD", lambda n: jmcmc.SGLD(0.01), None, BATCHES),
    of_kernel("SGHMC", lambda n: jmcmc.SGHMC(0.01), None, BATCHES),
    of_kernel("PseudoMarginal", lambda n: jmcmc.PseudoMarginal(jmcmc.RandomWalk(0.1)), None,
              jmcmc.NoisyDensity(lambda key, x: skewed(x) + jax.random.normal(key) / 2)),
    of_kernel("Metropolis", lambda n: jmcmc.Metropolis(proposals.Flip((-1, 1))), None, ring),
    of_kernel("RandomScan", lambda n: jmcmc.RandomScan([jmcmc.MALA(0.2), jmcmc.RandomWalk(0.1)])),
    of_kernel("ParallelTempering", lambda n: jmcmc.ParallelTempering(jmcmc.RandomWalk(0.1), 4)),
    of_kernel("Transport", lambda n: jmcmc.Transport(jmcmc.MALA(0.2), jmcmc.CouplingFlow(KEY, n))),
    of_kernel("from_blackjax", lambda n: jmcmc.from_blackjax(blackjax.mala, step_size=0.02),
              lambda n: blackjax.mala(skewed, 0.02)),
    of_kernel("Sitewise", lambda n: jmcmc.Sitewise(
        proposals.Flip((-1, 1)), lambda x: 0.3 * x * (jnp.roll(x, 1) + jnp.roll(x, -1)),
        np.arange(n) % 2), None, ring)._replace(sizes=(4, 40)),
    point("Gibbs", lambda x: run(
        {"x": x, "y": 0.0}, lambda p: skewed(p["x"]) - p["y"] ** 2 / 2, kernel=jmcmc.Gibbs([
            ("x", jmcmc.MALA(0.2)), ("y", jmcmc.Conditional(lambda key, p: jax.random.normal(key))),
        ]), num_warmup=0, num_draws=5000).draws, None, EAGER),
]

LEARNING = [
    point("expectation", lambda x: mean(x).value),
    point("differentiate", lambda x: jmcmc.differentiate(mean)(x).stderr, None, EAGER),
    point("check_gradient", lambda x: jmcmc.check_gradient(
        KEY, lambda y, shape: y.sum(), skewed, x, 3 * x, progress=False), None, EAGER),
    point("tune", lambda x: jmcmc.tune(KEY, jmcmc.MALA(), skewed, x, num_steps=500)[0], None,
          NO_GRAD),
    point("tuning_loss", lambda x: jmcmc.tuning_loss(
        KEY, jmcmc.MALA(0.2 * x[0]), skewed, np.ones((16, len(x))))[0]),
]


def drawn(plot, argument):
    from matplotlib.figure import Figure

    plot(argument, figure=Figure(layout="constrained")).draw_without_rendering()


MODEL, DATA = next(iter(interop.DATA.items()))
INTEROP = [
    Case(lambda _: DATA, (MODEL.__name__,), "from_numpyro",
         lambda data: jmcmc.from_numpyro(MODEL, *data), None, EAGER),
    Case(finished, (3, 40), "to_arviz", jmcmc.to_arviz, None, EAGER),
    *(Case(finished, (3,), f"plots.{plot.__name__}", partial(drawn, plot), None, EAGER)
      for plot in (plots.trace, plots.rank, plots.pairs, plots.autocorrelation)),
    *(Case(uneven_chain, (7,), f"plots.{plot.__name__}", partial(drawn, plot), None, EAGER)
      for plot in (plots.chain_graph, plots.convergence)),
    Case(lambda n: jmcmc.tune(KEY, jmcmc.MALA(), skewed, np.ones(n), num_steps=500)[1], (3,),
         "plots.tuning", partial(drawn, plots.tuning), None, EAGER),
]
# fmt: on

GROUPS = {
    "markov": MARKOV,
    "variates": VARIATES,
    "diagnostics": DIAGNOSTICS,
    "sampling": SAMPLING,
    "kernels": KERNELS,
    "learning": LEARNING,
    "interop": INTEROP,
}
