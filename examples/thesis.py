"""Markov chains and the Metropolis algorithm in three chapters, each value beside the exact one.

The outline and the examples of chapter 1 follow Nguyễn Thị Thanh Hà, "Xích Markov và thuật toán
Metropolis", Hanoi Pedagogical University 2, 2017. Chapters 2 and 3 use textbook examples.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc
from jmcmc import markov, proposals, variates

NUM_DRAWS = 10_000


class Row(NamedTuple):
    name: str
    computed: float
    exact: float
    stderr: float = 0.0
    """The Monte Carlo error, or zero for a value that is solved for."""


def mean_of(name, draws, exact):
    draws = np.asarray(draws, float)
    return Row(name, draws.mean(), exact, draws.std(ddof=1) / math.sqrt(draws.size))


def random_variates(key):
    """1. Random variates and Monte Carlo integration"""
    keys = iter(jax.random.split(key, 6))

    def cdf(x):  # An atom at 0, and a uniform part up to 1/2.
        return jnp.where(x < 0, 0, jnp.minimum(x + 0.5, 1))

    yield Row("1.1.1 P(X = 0)", variates.interval_probability(cdf, 0, 0, closed="both"), 1 / 2)
    below, between = variates.interval_probability(cdf, [-np.inf, 0], 1 / 4)
    yield Row("1.1.1 P(X <= 1/4)", below, 3 / 4)
    yield Row("1.1.1 P(0 < X <= 1/4)", between, 1 / 4)
    draws = variates.inverse_transform(next(keys), NUM_DRAWS, cdf=cdf)
    yield mean_of("1.1.1 Share of draws at 0", draws == 0, 1 / 2)

    ways = [math.comb(4, white) * math.comb(6, 3 - white) for white in range(4)]
    shares = variates.ecdf(variates.discrete(next(keys), ways, NUM_DRAWS))([0, 1, 2])
    for white, exact in enumerate([5 / 30, 20 / 30, 29 / 30]):
        stderr = math.sqrt(exact * (1 - exact) / NUM_DRAWS)
        yield Row(f"1.1.2 P(at most {white} of 3 balls are white)", shares[white], exact, stderr)

    def exponential(rate):
        return variates.inverse_transform(
            next(keys), NUM_DRAWS, quantile=lambda u: -jnp.log(u) / rate
        )

    draws, slopes = jax.jvp(exponential, (2.0,), (1.0,))
    yield mean_of("1.2.1 Mean of an exponential of rate 2", draws, 1 / 2)
    yield mean_of("1.2.1 Its derivative in the rate", slopes, -1 / 4)

    trials = variates.inverse_transform(next(keys), (NUM_DRAWS, 10), quantile=lambda u: u < 0.3)
    successes = np.asarray(trials).sum(axis=1)
    yield mean_of("1.2.2 Mean of a binomial(10, 0.3)", successes, 3)
    yield mean_of("1.2.2 Its variance", (successes - successes.mean()) ** 2, 2.1)

    def half_normal(x):
        return math.log(2 / math.pi) / 2 - x**2 / 2

    bound = math.sqrt(2 * math.e / math.pi)
    proposal = proposals.Independent(jax.random.exponential, lambda x: -x)
    result = variates.rejection(next(keys), half_normal, proposal, math.log(bound), NUM_DRAWS)
    yield mean_of("1.2.3 Mean of a half-normal", result.draws, math.sqrt(2 / math.pi))
    stderr = math.sqrt((1 - 1 / bound) / NUM_DRAWS) / bound
    yield Row("1.2.3 Its acceptance rate", result.acceptance_rate, 1 / bound, stderr)

    integral = variates.integrate(next(keys), jnp.sin, 0, math.pi, method="plain")
    yield Row("1.2.4 Integral of sin from 0 to pi", integral.value, 2, integral.stderr)


def markov_chains(_):
    """2. Markov chains: a walk on three states that stays put half the time"""
    P = [[0.5, 0.5, 0], [0.25, 0.5, 0.25], [0, 0.5, 0.5]]
    yield Row("P(from state 0 to 2 in two steps)", markov.distribution(P, [1.0, 0, 0], 2)[2], 1 / 8)
    yield Row("Stationary probability of state 1", markov.stationary(P)[1], 1 / 2)
    yield Row("Limiting probability of state 2", markov.limiting(P, [1.0, 0, 0])[2], 1 / 4)
    yield Row("Mean time from state 0 to 2", markov.hitting_times(P, [2])[0], 8)
    yield Row("Is ergodic", markov.is_ergodic(P), True)
    yield Row("Is reversible", markov.is_reversible(P), True)


def metropolis(key):
    """3. The Metropolis algorithm"""
    # Binary strings of length 4 with no adjacent ones, explored by flipping one bit.
    strings = np.arange(16)
    flips = (np.bitwise_count(strings[:, None] ^ strings) == 1) / 4
    P = markov.metropolis(np.where(strings & (strings >> 1), -np.inf, 0), flips)
    shares = np.asarray(markov.limiting(P, (strings == 0) * 1.0))
    yield Row("Mean number of ones, none adjacent", shares @ np.bitwise_count(strings), 5 / 4)

    step = proposals.Symmetric(lambda key, x: x + jax.random.uniform(key, minval=-1, maxval=1))
    samples = jmcmc.sample(
        key, lambda x: -(x**2) / 2, 0.0, kernel=jmcmc.Metropolis(step), num_draws=NUM_DRAWS
    )
    draws = np.asarray(samples.draws)
    for name, series, exact in [
        ("Mean of N(0, 1), by U(-1, 1) steps", draws, 0),
        ("Its second moment", draws**2, 1),
        ("Its acceptance rate", 1.0 * (np.diff(draws) != 0), 0.804583),
    ]:
        yield Row(name, series.mean(), exact, jmcmc.diagnostics.mcse(series))


def main(seed=0):
    """Print the three chapters, and return their rows."""
    rows = []
    chapters = [random_variates, markov_chains, metropolis]
    for chapter, key in zip(chapters, jax.random.split(jax.random.key(seed), 3), strict=True):
        print(f"\n{chapter.__doc__}\n{'':46}{'computed':>10}{'exact':>10}{'stderr':>10}")
        for name, *numbers in chapter(key):
            row = Row(name, *map(float, numbers))
            stderr = f"{row.stderr:10.4f}" if row.stderr else ""
            print(f"  {name:44}{row.computed:10.4f}{row.exact:10.4f}{stderr}")
            rows.append(row)
    return rows


if __name__ == "__main__":
    main()
