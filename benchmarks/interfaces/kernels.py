"""Each kernel and proposal through ``sample``, and under ``grad`` through ``expectation``.

There is no warm-up. A peer takes as many transitions, with the same settings, in one program.
"""

from functools import cache

import blackjax
import emcee
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import integrators
from blackjax.mcmc.slice import stepping_out
from blackjax.sgmcmc.gradients import grad_estimator

import jmcmc
from benchmarks.interfaces.case import KEY, NO_GRAD, RNG
from benchmarks.interfaces.targets import of_target, skewed
from benchmarks.kernels import chains, theirs
from jmcmc import proposals, support

ROWS, BATCH_SIZE = RNG.lognormal(0, 2, 50), 10
CYCLE = np.roll(np.eye(4), 1, 1) + np.roll(np.eye(4), -1, 1)
SUPPORT = {
    "real": support.real,
    "positive": support.positive,
    "interval": support.interval(-1, 2),
    "simplex": support.simplex,
    "ordered": support.ordered,
    "correlation": support.correlation_cholesky,
}


def ring(spins, theta=1.0):
    return 0.3 * jnp.sum(theta * spins * jnp.roll(spins, 1))


def ring_terms(theta):
    return lambda x: 0.3 * x * (theta * jnp.roll(x, 1) + jnp.roll(theta * x, -1))


def clock(hands, theta=1.0):
    """Whole numbers from 0 to 3, each drawn to the next."""
    is_inside = jnp.all((hands >= 0) & (hands < 4))
    return jnp.where(is_inside, -0.1 * jnp.sum(theta * (hands - jnp.roll(hands, 1)) ** 2), -jnp.inf)


def row_loglikelihood(x, row, theta=1.0):
    return -((x.sum() - row) ** 2) / 200


def noisy(key, x, theta):
    return skewed(x, theta) + jax.random.normal(key) / 2


def halves(position, theta):
    return skewed(position["x"], theta) - position["y"] ** 2 / 2


def hands(size):
    return np.arange(size) % 4


def bowl(position, theta):
    return -theta[0] * sum(jnp.sum(leaf**2) for leaf in position.values())


def in_each_support(size):
    rising = np.arange(1, size + 1) / (size * (size + 1) / 2)
    return dict.fromkeys(SUPPORT, rising) | {"correlation": np.eye(3)}


def of_kernel(
    name, kernel, peer=None, target=skewed, start=np.ones, num_draws=5000, sizes=(3, 40), **others
):
    """``kernel`` is one, or a function of the target's parameters. From a size, ``peer`` gives a
    BlackJAX algorithm or a function that runs all chains."""

    def options(theta):
        chosen = kernel if isinstance(kernel, jmcmc.Kernel) else kernel(theta)
        fixed = {"num_warmup": 0, "num_draws": num_draws, "progress": False, **others}
        return {"initial_position": start(len(theta)), "kernel": chosen, "args": (theta,), **fixed}

    def total(position):
        return sum(leaf.sum() for leaf in jax.tree.leaves(position))

    @cache
    def compiled(size):
        algorithm = peer(size)
        is_algorithm = isinstance(algorithm, blackjax.SamplingAlgorithm)
        starts = np.tile(start(size), (4, 1))
        return theirs(algorithm, starts, num_draws) if is_algorithm else algorithm

    return of_target(
        name,
        lambda key, theta: jmcmc.sample(key, target, **options(theta)).draws,
        peer and ("emcee" if peer is ensemble else "BlackJAX", lambda size: compiled(size)()),
        sizes=sizes,
        smooth=lambda key, theta: jmcmc.expectation(key, total, target, **options(theta)).value,
    )


def ensemble(size):
    def logdensity(x):
        return np.sum(3 * x - np.exp(x), 1) - np.sum(np.diff(x) ** 2, 1) / 2

    starts = RNG.normal(1, 0.5, (jmcmc.Ensemble().default_num_chains(size), size))
    options = {"moves": emcee.moves.DEMove(), "vectorize": True}
    return lambda: emcee.EnsembleSampler(*starts.shape, logdensity, **options).run_mcmc(starts, 500)


def stochastic(algorithm, step_size, num_draws=5000, **options):
    peer = algorithm(grad_estimator(skewed, row_loglikelihood, len(ROWS)), **options)

    def step(key, position):
        batch_key, key = jax.random.split(key)
        return peer.step(
            key, position, jax.random.choice(batch_key, ROWS, (BATCH_SIZE,)), step_size
        )

    return lambda size: chains(lambda x: x, step, np.ones((4, size)), num_draws)


def at_one_site(target, change):
    """BlackJAX's Metropolis, with the proposal that its users would write."""

    def propose(key, x):
        site_key, key = jax.random.split(key)
        site = jax.random.randint(site_key, (), 0, len(x))
        return x.at[site].set(change(key, x[site]))

    return lambda size: blackjax.rmh(target, propose)


def swap(key, x):
    sites = jax.random.randint(key, (2,), 0, len(x))
    return x.at[sites].set(x[sites[::-1]])


def sign(key):
    return jax.random.rademacher(key, ())


def nudge(key, x):
    return x + 0.1 * jax.random.normal(key, x.shape)


def shrink(key, x):
    return nudge(key, 0.99 * x)


def shrink_logdensity(proposed, given):
    return -50 * jnp.sum((proposed - 0.99 * given) ** 2)


def near_one(size):
    return lambda key: 1 + jax.random.normal(key, (size,)) / 2


def near_one_logdensity(x):
    return -2 * jnp.sum((x - 1) ** 2)


@cache
def transport(size):
    with jax.ensure_compile_time_eval():
        return jmcmc.Transport(jmcmc.MALA(0.2), jmcmc.CouplingFlow(KEY, size))


def of_proposal(proposal, *arguments):
    return of_kernel(type(proposal).__name__, jmcmc.Metropolis(proposal), *arguments)


BATCHES = jmcmc.Minibatch(skewed, row_loglikelihood, ROWS, BATCH_SIZE)
# fmt: off
CASES = [
    of_kernel("RandomWalk", jmcmc.RandomWalk(0.1),
              lambda n: blackjax.normal_random_walk(skewed, np.full(n, 0.1))),
    of_kernel("MALA", jmcmc.MALA(0.2), lambda n: blackjax.mala(skewed, 0.02)),
    of_kernel("HMC", jmcmc.HMC(0.2, 5), lambda n: blackjax.hmc(skewed, 0.2, np.ones(n), 5)),
    of_kernel("NUTS", jmcmc.NUTS(0.2), lambda n: blackjax.nuts(skewed, 0.2, np.ones(n)),
              num_draws=1000),
    of_kernel("Barker", jmcmc.Barker(0.2), lambda n: blackjax.barker(skewed, 0.2)),
    of_kernel("MAMS", jmcmc.MAMS(0.2, 5), lambda n: blackjax.adjusted_mclmc(
        skewed, 0.2 * n**0.5, num_integration_steps=5,
        integrator=integrators.isokinetic_velocity_verlet)),
    of_kernel("Slice", jmcmc.Slice(), lambda n: blackjax.coordinate_slice(
        skewed, initial_widths=4.0, interval=stepping_out), num_draws=500),
    of_kernel("EllipticalSlice", jmcmc.EllipticalSlice(1.0, 1.0),
              lambda n: blackjax.elliptical_slice(
                  lambda x: skewed(x) + jnp.sum((x - 1) ** 2) / 2,
                  mean=np.ones(n), cov=np.ones(n))),
    of_kernel("Ensemble", jmcmc.Ensemble(), ensemble, num_draws=500),
    of_kernel("SGLD", jmcmc.SGLD(0.01), stochastic(blackjax.sgld, 0.01), BATCHES),
    # With one step in a trajectory, BlackJAX would never use its gradient.
    of_kernel("SGHMC", jmcmc.SGHMC(0.01),
              stochastic(blackjax.sghmc, 0.01, 500, num_integration_steps=10), BATCHES),
    of_kernel("PseudoMarginal", jmcmc.PseudoMarginal(jmcmc.RandomWalk(0.1)), None,
              jmcmc.NoisyDensity(noisy))._replace(modes=NO_GRAD),
    of_kernel("from_blackjax", jmcmc.from_blackjax(blackjax.mala, step_size=0.02),
              lambda n: blackjax.mala(skewed, 0.02)),
    of_proposal(proposals.Symmetric(nudge), lambda n: blackjax.rmh(skewed, nudge)),
    of_proposal(proposals.Asymmetric(shrink, shrink_logdensity), lambda n: blackjax.rmh(
        skewed, shrink, lambda new, old: shrink_logdensity(old.position, new.position))),
    of_kernel("Independent", lambda theta: jmcmc.Metropolis(
                  proposals.Independent(near_one(len(theta)), near_one_logdensity)),
              lambda n: blackjax.irmh(
                  skewed, near_one(n), lambda new, old: near_one_logdensity(old.position))),
    of_proposal(proposals.Flip((-1, 1)), at_one_site(ring, lambda key, spin: -spin), ring),
    of_proposal(proposals.InformedFlip((-1, 1)), None, ring),
    of_proposal(proposals.Resample(4), at_one_site(
        clock, lambda key, hand: (hand + jax.random.randint(key, (), 1, 4)) % 4), clock, hands),
    of_proposal(proposals.Step(), at_one_site(
        clock, lambda key, hand: hand + sign(key)), clock, hands),
    of_proposal(proposals.Neighbour(CYCLE), at_one_site(
        clock, lambda key, hand: (hand + sign(key)) % 4), clock, hands),
    of_proposal(proposals.Swap(), lambda n: blackjax.rmh(clock, swap), clock, hands),
    of_kernel("Sitewise", lambda theta: jmcmc.Sitewise(
        proposals.Flip((-1, 1)), ring_terms(theta), np.arange(len(theta)) % 2), None, ring,
        sizes=(4, 40)),
    of_kernel("Gibbs", jmcmc.Gibbs([
        ("x", jmcmc.MALA(0.2)), ("y", jmcmc.Conditional(lambda key, _: jax.random.normal(key))),
    ]), None, halves, lambda n: {"x": np.ones(n), "y": 0.0}),
    of_kernel("RandomScan", jmcmc.RandomScan([jmcmc.MALA(0.2), jmcmc.RandomWalk(0.1)])),
    of_kernel("ParallelTempering", jmcmc.ParallelTempering(jmcmc.RandomWalk(0.1), 4)),
    of_kernel("Transport", lambda theta: transport(len(theta)), num_draws=1000),
    of_kernel("support", jmcmc.MALA(0.05), None, bowl, in_each_support, 1000, support=SUPPORT),
]
# fmt: on
