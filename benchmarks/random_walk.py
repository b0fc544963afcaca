"""``RandomWalk`` against BlackJAX's, with the same step on a 10-dimensional normal.

    taskset -c 0 python -m benchmarks.random_walk

Both store every draw. jmcmc's time is that of the public call, checks included.
"""

import statistics
import warnings
from functools import partial

import blackjax
import jax
import jax.numpy as jnp

import jmcmc
from benchmarks.timing import first_and_repeated, print_table, print_target

DIMENSION = 10
SCALE = 2.38 / DIMENSION**0.5


def logdensity(x):
    return -x @ x / 2


@partial(jax.jit, static_argnums=2)
def run_blackjax(key, starts, num_draws):
    kernel = blackjax.normal_random_walk(logdensity, jnp.full(DIMENSION, SCALE))

    def step(state, key):
        state, info = kernel.step(key, state)
        return state, (state.position, info.is_accepted)

    def chain(key, start):
        return jax.lax.scan(step, kernel.init(start), jax.random.split(key, num_draws))[1]

    if len(starts) == 1:
        return chain(key, starts[0])
    return jax.vmap(chain)(jax.random.split(key, len(starts)), starts)


def run_jmcmc(key, starts, num_draws):
    kernel = jmcmc.RandomWalk(SCALE)
    return jmcmc.sample(
        key, logdensity, starts, kernel=kernel, chain_axis=0, num_warmup=0, num_draws=num_draws
    )


def compare(num_chains, num_draws):
    key = jax.random.key(0)
    inputs = (key, jax.random.normal(key, (num_chains, DIMENSION)), num_draws)
    theirs, ours = (first_and_repeated(run, *inputs) for run in (run_blackjax, run_jmcmc))
    first, repeated = (their / our for their, our in zip(theirs, ours, strict=True))
    return f"{num_chains:,} × {num_draws:,}", 1e3 * theirs[1], 1e3 * ours[1], repeated, first


def main():
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)
    header = ("Chains × draws", "BlackJAX, ms", "jmcmc, ms", "Repeated call", "First call")
    sizes = ((1, 100_000), (16, 10_000), (1024, 1000))
    ratios = [row[3] for row in print_table(header, (compare(*size) for size in sizes))]
    print_target("Worst", min(ratios), 1)
    print_target("Geometric mean", statistics.geometric_mean(ratios), 2)


if __name__ == "__main__":
    main()
