"""``sample`` against the best of BlackJAX, NumPyro and nutpie, on ten real posteriors.

    taskset -c 0 python -m benchmarks.posteriors path/to/posteriordb

The score is the least of bulk ESS and ESS of squared deviations, over all parameters, per second,
warm-up included. A run scores only if its means and standard deviations are right.
"""

import argparse
import statistics
import warnings
from functools import partial

import jax
import numpy as np

import jmcmc
from benchmarks import models
from benchmarks.peers import PEERS
from benchmarks.timing import print_table, print_target, timed

NUM_CHAINS, NUM_DRAWS = 4, 1000
# ChEES and BlackJAX's pooled warm-up need more chains than four.
DEFAULT_PEERS = (
    "nutpie_diag",
    "nutpie_low_rank",
    "blackjax_diag",
    "blackjax_dense",
    "blackjax_low_rank_resumed",
    "numpyro_diag",
    "numpyro_dense",
)


def run_jmcmc(posterior, seed, kernel=None):
    starts = np.random.default_rng(seed).uniform(-2, 2, (NUM_CHAINS, posterior.dim))
    key = jax.random.key(seed)
    return jmcmc.sample(
        key, posterior.logdensity, starts, kernel=kernel, chain_axis=0, progress=False
    )


def run_peer(name, posterior, seed):
    """With each library's default length of warm-up."""
    num_warmup = {"nutpie_diag": 400, "nutpie_low_rank": 800}.get(name, 1000)
    return PEERS[name](posterior.logdensity, posterior.dim, seed, NUM_CHAINS, num_warmup, NUM_DRAWS)


def constrained(posterior, draws):
    return np.asarray(jax.jit(jax.vmap(jax.vmap(posterior.constrain)))(draws))


def is_right(posterior, values):
    mean_error = abs(values.mean((0, 1)) - posterior.mean) / posterior.sd
    sd_error = abs(values.std((0, 1)) / posterior.sd - 1)
    return bool((mean_error < 0.2).all() and (sd_error < 0.2).all())


def least_ess(posterior, draws):
    values = constrained(posterior, draws)
    series = np.concatenate([values, (values - values.mean((0, 1))) ** 2], axis=-1)
    return float(jmcmc.diagnostics.ess(series).min()) if is_right(posterior, values) else 0.0


def measure(run, posterior, repeats):
    """Scores of the first call, with nothing compiled, and of the median later call."""
    jax.clear_caches()
    jax.random.key(0)
    results = [timed(run, posterior, seed) for seed in range(1 + repeats)]
    sizes = [least_ess(posterior, result.draws) for result, _ in results]
    later = [size / seconds for size, (_, seconds) in zip(sizes[1:], results[1:], strict=True)]
    return statistics.median(sizes) / results[0][1], statistics.median(later)


def compare(posterior, peers, repeats):
    ours = measure(run_jmcmc, posterior, 5)
    nuts = measure(partial(run_jmcmc, kernel=jmcmc.NUTS()), posterior, 3)
    theirs = {name: measure(partial(run_peer, name), posterior, repeats) for name in peers}
    first, repeated = (max(theirs, key=lambda name: theirs[name][call]) for call in (0, 1))
    best_first, best_repeated = theirs[first][0], theirs[repeated][1]
    return (
        posterior.name.partition("-")[0],
        f"{best_first:,.0f} ({first})",
        ours[0] / best_first,
        f"{best_repeated:,.0f} ({repeated})",
        ours[1] / best_repeated,
        nuts[1] / best_repeated,
    )


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("posteriordb", help="a clone of github.com/stan-dev/posteriordb")
    parser.add_argument("--only", nargs="+", default=[""], help="starts of posteriors' names")
    parser.add_argument("--peers", nargs="+", default=DEFAULT_PEERS, choices=PEERS)
    parser.add_argument("--repeats", type=int, default=3, help="of each peer, after its first call")
    return parser.parse_args()


def main():
    arguments = parse_arguments(__doc__)
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)
    names = [name for name in models.NAMES if name.startswith(tuple(arguments.only))]
    header = ("Posterior", "Best first call", "jmcmc", "Best repeated call", "jmcmc", "NUTS")
    rows = print_table(
        header,
        (
            compare(models.load(name, arguments.posteriordb), arguments.peers, arguments.repeats)
            for name in names
        ),
    )
    _, _, first, _, repeated, nuts = zip(*rows, strict=True)
    print_target("Repeated calls, geometric mean", statistics.geometric_mean(repeated), 6)
    print_target("Repeated calls, worst", min(repeated), 1.5)
    print_target("First call, geometric mean", statistics.geometric_mean(first), 2)
    print_target("NUTS, repeated calls, geometric mean", statistics.geometric_mean(nuts), 2)


if __name__ == "__main__":
    main()
