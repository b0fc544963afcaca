"""Many chains, many posteriors and several devices on a CPU.

    taskset -c 0 python -m benchmarks.scale chains path/to/posteriordb
    taskset -c 0 python -m benchmarks.scale posteriors
    taskset -c 0 python -m benchmarks.scale staggering
    taskset -c 0 python -m benchmarks.scale curves
    taskset -c 0,1 python -m benchmarks.scale devices

Scores are as in ``benchmarks.posteriors``: ESS per second of a repeated call, warm-up included,
and zero for a run that is wrong.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc
from benchmarks import models
from benchmarks.timing import first_and_repeated, print_table, print_target, timed
from examples import many_posteriors
from jmcmc.sampling import runner

jax.config.update("jax_enable_x64", True)

KEY = jax.random.key(0)
BATCH_PEERS = ("chees", "nuts", "nuts_dense")
# Short warm-ups favour the peers, as long as they are right.
PEER_WARMUP = 200
DRAWS_BY_CHAINS = {64: 1000, 1024: 100}


def vectorised(chain):
    def sampler(logdensity, key, starts, num_warmup, num_draws):
        one = partial(chain, logdensity, warmup=num_warmup, draws=num_draws)
        return jax.vmap(one)(jax.random.split(key, len(starts)), starts)

    return sampler


def batch_peer(name):
    """Imported late, so that the processes that measure memory and devices do without them."""
    import blackjax

    from benchmarks import peers

    return {
        "chees": peers.blackjax_chees_chains,
        "nuts": vectorised(partial(peers.numpyro_chain, dense=False)),
        "nuts_dense": vectorised(partial(peers.numpyro_chain, dense=True)),
        "blackjax": vectorised(
            partial(peers.blackjax_nuts_chain, adapt=blackjax.window_adaptation)
        ),
    }[name]


def timed_once_compiled(function, *arguments):
    """Peers are too slow to run twice, so they are compiled ahead of time."""
    return timed(jax.jit(function).lower(*arguments).compile(), *arguments)


def chain_scores(logdensity, starts, num_draws, ess_of, peer_names):
    """Ours, then each peer's."""

    def ours():
        options = {"chain_axis": 0, "num_draws": num_draws, "progress": False}
        return jmcmc.sample(KEY, logdensity, starts, **options).draws

    def theirs(sampler, key, starts):
        return sampler(logdensity, key, starts, PEER_WARMUP, num_draws)[0]

    scores = [ess_of(ours()) / first_and_repeated(ours, repeats=3)[1]]
    for name in peer_names:
        draws, seconds = timed_once_compiled(partial(theirs, batch_peer(name)), KEY, starts)
        scores.append(ess_of(draws) / seconds)
    return scores


def chains(arguments):
    from benchmarks.posteriors import least_ess

    def row(name, num_chains):
        posterior = models.load(name, arguments.posteriordb)
        starts = np.random.default_rng(0).uniform(-2, 2, (num_chains, posterior.dim))
        ess_of, num_draws = partial(least_ess, posterior), DRAWS_BY_CHAINS[num_chains]
        scores = chain_scores(posterior.logdensity, starts, num_draws, ess_of, arguments.peers)
        ratio = scores[0] / max(scores[1:]) if any(scores[1:]) else "no peer is right"
        return name.partition("-")[0], *(f"{score:,.0f}" for score in scores), ratio

    names = [name for name in models.NAMES if name.startswith(tuple(arguments.only))]
    for num_chains in arguments.chains:
        header = (f"{num_chains} chains", "jmcmc", *arguments.peers, "Ratio")
        rows = print_table(header, (row(name, num_chains) for name in names))
        if ratios := [row[-1] for row in rows if isinstance(row[-1], float)]:
            print_target("Geometric mean", statistics.geometric_mean(ratios), 3)
            print_target("Worst", min(ratios), 1)


def posterior_scores(num_data_sets, num_draws=250):
    """Of four chains for each logistic regression: the median posterior's, times their number.

    A sampler is right if its 90% intervals cover the simulated truth as often as they should.
    """
    truth, *data = many_posteriors.simulate(num_data_sets)
    keys, start = jax.random.split(KEY, num_data_sets), jnp.zeros(many_posteriors.NUM_COEFFICIENTS)
    sampler = batch_peer("blackjax")

    def ours(key, *data):
        logdensity = many_posteriors.logdensity
        return jmcmc.sample(key, logdensity, start, args=data, num_draws=num_draws).draws

    def theirs(key, *data):
        starts = jnp.stack([start] * 4)
        logdensity = lambda x: many_posteriors.logdensity(x, *data)  # noqa: E731
        return sampler(logdensity, key, starts, PEER_WARMUP, num_draws)[0]

    def score(fit):
        draws, seconds = timed_once_compiled(jax.vmap(fit), keys, *data)
        ranks = (np.asarray(draws) < truth[:, None, None]).mean((1, 2))
        if abs((abs(ranks - 0.5) < 0.45).mean() - 0.9) > 5 * np.sqrt(0.09 / num_data_sets):
            return 0.0
        draws = np.moveaxis(np.asarray(draws[:100]), 0, 2)
        series = np.concatenate([draws, (draws - draws.mean((0, 1))) ** 2], axis=-1)
        return num_data_sets * float(np.median(jmcmc.diagnostics.ess(series).min(-1))) / seconds

    return score(ours), score(theirs)


def posteriors(arguments):
    ours, theirs = posterior_scores(1000)
    print(f"1,000 posteriors: jmcmc {ours:,.0f}, BlackJAX {theirs:,.0f}")
    print_target("Ratio", ours / theirs, 5)


def seconds_to_sample(logdensity, start, repeats=3, **options):
    run = partial(jmcmc.sample, KEY, logdensity, start, progress=False, **options)
    return first_and_repeated(run, repeats=repeats)[1]


def normal(x):
    return -jnp.sum(x**2) / 2


def regression(num_rows, dimension=8):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(num_rows, dimension)), rng.integers(2, size=num_rows).astype(float)
    return lambda x: many_posteriors.logdensity(x, *data), np.zeros(dimension)


def curved_regression(num_rows):
    """The data fix only x[1] − x[0]², so that trajectories differ much in length."""
    logdensity, _ = regression(num_rows, dimension=1)
    return lambda x: logdensity(x[1:] - x[:1] ** 2) + normal(x[0]), np.zeros(2)


def staggering(arguments):
    def gain(kernel, target, num_chains):
        options = {"num_draws": 200, "progress": False}
        tuned = jmcmc.sample(KEY, *target, kernel=kernel, num_chains=num_chains, **options)
        draw, seconds = partial(jmcmc.resume, target[0], tuned, **options), []
        for threshold in (np.inf, 0):
            with mock.patch.object(runner, "_MIN_STAGGERED_CHAINS", threshold):
                seconds.append(first_and_repeated(draw, repeats=3, budget=0.3)[1])
        return seconds[0] / seconds[1]

    def row(name, kernel):
        gains = (gain(getattr(jmcmc, kernel)(), targets[name], count) for count in arguments.chains)
        return f"{name}, {kernel}", *gains

    targets = {"Regression": regression(100), "Curved": curved_regression(100)}
    print_table(
        ("Gain from not waiting", *(f"{count} chains" for count in arguments.chains)),
        (row(name, kernel) for name in targets for kernel in arguments.kernels),
    )


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds_on_devices(num_rows):
    target = regression(num_rows)
    options = {"devices": jax.devices()} if jax.device_count() > 1 else {}
    return seconds_to_sample(*target, num_chains=256, num_draws=200, **options)


def devices(arguments):
    cores = sorted(os.sched_getaffinity(0))

    def seconds(num_devices, num_cores, num_rows):
        os.sched_setaffinity(0, cores[:num_cores])
        os.environ["JAX_NUM_CPU_DEVICES"] = str(num_devices)
        return in_new_process(seconds_on_devices, num_rows)

    header = ("Rows", "1 device, 1 core (s)", "1 device, 2 cores (s)", "2 devices, 2 cores (s)")
    rows = print_table(
        header,
        (
            (num_rows, *(seconds(*layout, num_rows) for layout in ((1, 1), (1, 2), (2, 2))))
            for num_rows in arguments.rows
        ),
    )
    for num_rows, one, _, two in rows:
        print_target(f"Two devices, {num_rows} rows", one / two, 1.6)


def cost(num_chains, num_draws, dimension, store_draws):
    options = {"num_chains": num_chains, "num_draws": num_draws, "store_draws": store_draws}
    seconds = seconds_to_sample(normal, np.zeros(dimension), repeats=1, **options)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000


def curves(arguments):
    sizes = [(160, 100, 10, True)]
    sizes += [(count, 100, 10, True) for count in (1600, 16_000)]
    sizes += [(160, count, 10, True) for count in (1000, 10_000)] + [(160, 10_000, 10, False)]
    sizes += [(160, 100, count, True) for count in (100, 1000)]
    print_table(
        ("Chains", "Draws", "Dimension", "Stored", "Seconds", "Peak memory (MB)"),
        ((*size, *in_new_process(cost, *size)) for size in sizes),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    commands = {}
    for part in (chains, posteriors, staggering, devices, curves):
        commands[part] = parts.add_parser(part.__name__)
        commands[part].set_defaults(run=part)
    commands[chains].add_argument("posteriordb", help="a clone of github.com/stan-dev/posteriordb")
    commands[chains].add_argument("--only", nargs="+", default=[""], help="starts of names")
    commands[chains].add_argument("--peers", nargs="+", default=BATCH_PEERS, choices=BATCH_PEERS)
    commands[chains].add_argument(
        "--chains", nargs="+", type=int, default=[64, 1024], choices=DRAWS_BY_CHAINS
    )
    commands[staggering].add_argument("--chains", nargs="+", type=int, default=[16, 64])
    commands[staggering].add_argument("--kernels", nargs="+", default=["NUTS", "Slice"])
    commands[devices].add_argument("--rows", nargs="+", type=int, default=[30, 500])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)
    arguments.run(arguments)


if __name__ == "__main__":
    main()
