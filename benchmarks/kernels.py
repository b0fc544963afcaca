"""Kernels beside emcee and BlackJAX: ``python -m benchmarks.kernels [NAME ...]``.

Ours run through an eager ``sample``, and pay for their warm-up and checks. Peers start in
equilibrium, are handed the target's covariance and their best step size, and pay for neither.
Times are those of a repeated call.
"""

import math
import sys
import warnings
from functools import partial

import blackjax
import emcee
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import slice as blackjax_slice
from blackjax.sgmcmc.gradients import grad_estimator

import jmcmc
from benchmarks.timing import first_and_repeated, print_table, print_target, timed

NUM_CHAINS = 4


def gaussian(xp, dimension=20):
    covariance = 0.9 ** abs(np.subtract.outer(*2 * [np.arange(dimension)]))
    precision = xp.asarray(np.linalg.inv(covariance))
    return lambda x: -xp.sum((x @ precision) * x, -1) / 2, dimension


def signed_features(num_rows, dimension):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(num_rows, dimension)) + rng.normal(size=(num_rows, 1))
    logits = features @ rng.normal(size=dimension) / dimension**0.5
    return features * np.sign(logits + rng.logistic(size=num_rows))[:, None]


def logistic(xp, dimension=8):
    features = xp.asarray(signed_features(100, dimension).T)

    def logdensity(x):
        return -xp.sum(xp.log(1 + xp.exp(-x @ features)), -1) - xp.sum(x**2, -1) / 2

    return logdensity, dimension


MODELS = {"Gaussian, d = 20": gaussian, "logistic, 100 rows, d = 8": logistic}


def score(run):
    """The least ESS, of the draws and their squared deviations, per second."""
    draws = np.asarray(run())
    seconds = [timed(run)[1]]
    while len(seconds) < 5 and sum(seconds) < 0.7:
        seconds.append(timed(run)[1])
    both = np.concatenate([draws, (draws - draws.mean((0, 1))) ** 2], -1)
    ess = jmcmc.diagnostics.ess(both[..., :: 1 + both.shape[-1] // 64])
    return float(np.min(ess) / np.median(seconds))


def ours(logdensity, dimension, kernel, **options):
    options = {"num_draws": 5000, "progress": False, "kernel": kernel, **options}
    return lambda: jmcmc.sample(jax.random.key(0), logdensity, np.zeros(dimension), **options).draws


def chains(init, step, starts, num_draws, thin=1):
    """A peer's chains as one compiled program. ``step(key, state)`` returns the next state."""

    def draw(state, keys):
        state = jax.lax.scan(lambda old, key: (step(key, old), None), state, keys)[0]
        return state, getattr(state, "position", state)

    def chain(key, start):
        return jax.lax.scan(draw, init(start), jax.random.split(key, (num_draws, thin)))[1]

    return partial(
        jax.jit(jax.vmap(chain)), jax.random.split(jax.random.key(0), len(starts)), starts
    )


def theirs(algorithm, starts, num_draws=5000, thin=1):
    return chains(algorithm.init, lambda *x: algorithm.step(*x)[0], starts, num_draws, thin)


def equilibrium(logdensity, dimension):
    """Draws, and their covariance."""
    draws = np.asarray(ours(logdensity, dimension, None)()).reshape(-1, dimension)
    return draws[::50], np.cov(draws.T)


def ensemble():
    for name, model in MODELS.items():
        logdensity, dimension = model(jnp)
        starts = equilibrium(logdensity, dimension)[0][: 4 * dimension]
        on_device = jax.jit(logdensity)
        peer_density = min(
            (model(np)[0], lambda x, f=on_device: np.asarray(f(x))),
            key=lambda f: first_and_repeated(f, starts[::2], repeats=50)[1],
        )
        for label, kernel, move in [
            ("Ensemble, stretch", jmcmc.Ensemble(stretch_probability=1), emcee.moves.StretchMove()),
            ("Ensemble", jmcmc.Ensemble(), emcee.moves.DEMove()),
        ]:

            def peer(move=move, starts=starts, density=peer_density):
                sampler = emcee.EnsembleSampler(*starts.shape, density, moves=move, vectorize=True)
                sampler.random_state = np.random.RandomState(0).get_state()
                sampler.run_mcmc(starts, 4000)
                return sampler.get_chain().swapaxes(0, 1)

            run = ours(logdensity, dimension, kernel, num_draws=2000)
            yield label, name, score(run), f"emcee {type(move).__name__}", score(peer), 10


def whitened(logdensity, dimension):
    """The target in coordinates of unit covariance, and a start for each chain."""
    starts, covariance = equilibrium(logdensity, dimension)
    factor = np.linalg.cholesky(covariance)
    return lambda w: logdensity(factor @ w), np.linalg.solve(factor, starts[:NUM_CHAINS].T).T


def barker():
    for name, model in MODELS.items():
        logdensity, dimension = model(jnp)
        target, starts = whitened(logdensity, dimension)
        peers = (blackjax.barker(target, factor * dimension ** (-1 / 6)) for factor in (1.4, 1.7))
        best = max(score(theirs(peer, starts, 10_000, thin=2)) for peer in peers)
        run = ours(logdensity, dimension, jmcmc.Barker())
        yield "Barker", name, score(run), "BlackJAX", best, 1


def slice_sampling():
    for name, model in MODELS.items():
        logdensity, dimension = model(jnp)
        target, starts = whitened(logdensity, dimension)
        peer = blackjax.coordinate_slice(
            target, initial_widths=3.5, interval=blackjax_slice.stepping_out
        )
        run = ours(logdensity, dimension, jmcmc.Slice())
        yield "Slice", name, score(run), "BlackJAX", score(theirs(peer, starts, 1000)), 1


def elliptical():
    for size, num_draws in ((20, 5000), (200, 2000)):
        inputs = np.linspace(0, 3, size)
        covariance = np.exp(-abs(np.subtract.outer(inputs, inputs)))
        factor, precision = np.linalg.cholesky(covariance), np.linalg.inv(covariance)
        labels = np.sign(np.sin(3 * inputs) + np.random.default_rng(0).logistic(size=size))

        def loglikelihood(f, labels=labels):
            return -jnp.sum(jnp.log(1 + jnp.exp(-labels * f)))

        def logdensity(f, loglikelihood=loglikelihood, precision=precision):
            return loglikelihood(f) - f @ precision @ f / 2

        kernel = jmcmc.EllipticalSlice(scale=factor, loglikelihood=loglikelihood)
        run = ours(logdensity, size, kernel, num_draws=num_draws)
        peer = blackjax.elliptical_slice(loglikelihood, mean=np.zeros(size), cov=covariance)
        starts = run()[:, -1]
        peer_score = score(theirs(peer, starts, num_draws=num_draws, thin=8))
        yield "EllipticalSlice", f"GP classifier, d = {size}", score(run), "BlackJAX", peer_score, 1


def langevin():
    """At equal step sizes and friction, and so with equal heating."""
    rows, batch_size, dimension = jnp.asarray(signed_features(20_000, 20)), 128, 20
    model = (lambda x: -x @ x / 2, lambda x, row: -jnp.log(1 + jnp.exp(-row @ x)))
    target, gradient = jmcmc.Minibatch(*model, rows, batch_size), grad_estimator(*model, len(rows))
    mode = jmcmc.sample(jax.random.key(0), target, np.zeros(dimension), num_draws=4).draws[:, -1]
    sghmc = blackjax.sghmc(gradient, num_integration_steps=10, alpha=0.1 / 2e-4)
    for kernel, peer, step_size, thin in [
        (jmcmc.SGLD(1e-6), blackjax.sgld(gradient), 1e-6, 50),
        (jmcmc.SGHMC(2e-4), sghmc, 2e-4, 5),
    ]:

        def step(key, position, peer=peer, step_size=step_size):
            batch_key, key = jax.random.split(key)
            batch = rows[jax.random.randint(batch_key, (batch_size,), 0, len(rows))]
            return peer.step(key, position, batch, step_size)

        def run(kernel=kernel):
            options = {"chain_axis": 0, "num_warmup": 0, "thin": 50, "progress": False}
            return jmcmc.sample(jax.random.key(0), target, mode, kernel=kernel, **options).draws

        peer_score = score(chains(lambda x: x, step, mode, 1000, thin))
        name = "logistic, 20,000 rows, d = 20"
        yield type(kernel).__name__, name, score(run), "BlackJAX", peer_score, 1


def blackjax_smc(loglikelihood, prior, step_size, num_particles=4000):
    """The log evidence as a function of a key. HMC is scaled by the particles' variances."""

    def algorithm(particles):
        hmc = {"step_size": step_size, "num_integration_steps": 3}
        return blackjax.adaptive_tempered_smc(
            prior.logdensity,
            loglikelihood,
            blackjax.hmc.build_kernel(),
            blackjax.hmc.init,
            blackjax.smc.extend_params({**hmc, "inverse_mass_matrix": particles.var(0)}),
            blackjax.smc.resampling.systematic,
            target_ess=0.7,
            num_mcmc_steps=2,
        )

    def stage(carry):
        key, state, log_evidence = carry
        key, stage_key = jax.random.split(key)
        state, info = algorithm(state.particles).step(stage_key, state)
        return key, state, log_evidence + info.log_likelihood_increment

    @jax.jit
    def run(key):
        key, prior_key = jax.random.split(key)
        particles = jax.vmap(prior.draw)(jax.random.split(prior_key, num_particles))
        start = (key, algorithm(particles).init(particles), 0.0)
        return jax.lax.while_loop(lambda c: c[1].tempering_param < 1, stage, start)[2]

    return run


def smc(dimension=10, num_runs=60):
    """The score is one over the seconds times the mean squared error of the log evidence."""
    exact = -dimension / 2 * (math.log(101) + 1 / 101)
    prior = jmcmc.proposals.Independent(
        lambda key: 10 * jax.random.normal(key, (dimension,)), lambda x: -x @ x / 200
    )

    def loglikelihood(x):
        return -jnp.sum((x - 1) ** 2) / 2

    def efficiency(run):
        runs = np.array([timed(run, jax.random.key(seed)) for seed in range(num_runs)], float)
        return 1 / (np.mean((runs[:, 0] - exact) ** 2) * np.median(runs[:, 1]))

    score = efficiency(lambda key: jmcmc.smc(key, loglikelihood, prior).log_evidence)
    peer_score = efficiency(blackjax_smc(loglikelihood, prior, step_size=0.5))
    yield "smc", f"Gaussian, d = {dimension}", score, "BlackJAX", peer_score, 1


BENCHMARKS = {f.__name__: f for f in (ensemble, barker, slice_sampling, elliptical, langevin, smc)}


def main(names):
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)
    versions = (f"{module.__name__} {module.__version__}" for module in (jax, blackjax, emcee))
    print(*versions, "float64", sep=", ")
    results = (row for name in names or BENCHMARKS for row in BENCHMARKS[name]())
    rows = print_table(
        ["kernel", "model", "ESS/s", "peer", "peer's ESS/s", "ratio", "target"],
        ([*row[:5], row[2] / row[4], row[5]] for row in results),
    )
    for kernel, model, *_, ratio, target in rows:
        print_target(f"{kernel} on {model}", ratio, at_least=target)


if __name__ == "__main__":
    main(sys.argv[1:])
