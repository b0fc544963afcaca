"""Correctness checks and timings on whatever accelerator JAX finds, in float32.

    python -m benchmarks.accelerator [--small]

It needs no data files. A result that is wrong scores zero, and a wrong one of jmcmc's sets the exit
status. ``--small`` shrinks every case so that a CPU can check the script.
"""

import argparse
import importlib.util
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc
from benchmarks import ising, scale
from benchmarks.markov import random_chains
from benchmarks.timing import first_and_repeated, print_table

DIMENSION = 20
TARGET_RATIO = 2
# Onsager's energy per site at ising.BETA, for an infinite lattice.
ISING_ENERGY = -1.3004


def many_chains(num_chains, num_draws):
    """A skewed target with unequal scales: each x[i] / scale[i] is the log of a Gamma(4)."""
    scales = np.geomspace(0.3, 3, DIMENSION, dtype=np.float32)
    mean, sd = 1.256118 * scales, 0.532750 * scales

    def logdensity(x):
        return jnp.sum(4 * x / scales - jnp.exp(x / scales))

    def ess_of(draws):
        deviations = (np.asarray(draws[:1024], float) - mean) / sd
        errors = deviations.mean((0, 1)), deviations.std((0, 1)) - 1
        ess = float(jmcmc.diagnostics.ess(np.concatenate([deviations, deviations**2], -1)).min())
        return ess * len(draws) / len(deviations) if np.max(np.abs(errors)) < 0.1 else 0.0

    starts = np.random.default_rng(0).uniform(-1, 1, (num_chains, DIMENSION)).astype(np.float32)
    ours, *theirs = scale.chain_scores(logdensity, starts, num_draws, ess_of, ("chees", "nuts"))
    return f"{num_chains:,} chains, ESS/s", ours, dict(zip(("ChEES", "NUTS"), theirs, strict=True))


def many_posteriors(count):
    ours, theirs = scale.posterior_scores(count)
    return f"{count:,} posteriors, ESS/s", ours, {"BlackJAX": theirs}


def lattice(num_draws):
    """Sweeps per second. Only THRML, if it is installed, updates half of the sites at once too."""
    ordered = np.ones((ising.NUM_CHAINS, ising.SIDE, ising.SIDE), np.int8)
    run = ising.with_jmcmc(ising.CHECKERBOARD, num_draws, ising.SWEEPS_PER_DRAW)
    num_sweeps = num_draws * ising.SWEEPS_PER_DRAW
    draws, speed = ising.sweeps_per_second(run, ordered, num_sweeps)
    is_right = abs(np.mean(draws[:, num_draws // 2 :, 0]) - ISING_ENERGY) < 0.05
    peers = {"BlackJAX": ising.sweeps_per_second(ising.with_blackjax(4), ordered, 4)[1]}
    if importlib.util.find_spec("thrml"):
        peer = ising.with_thrml(num_draws)
        peers["THRML"] = ising.sweeps_per_second(peer, ordered, num_sweeps)[1]
    return "Ising, sweeps/s", speed * is_right, peers


def by_lu(P):
    return jnp.linalg.solve((jnp.eye(len(P)) - P + 1).T, jnp.ones(len(P)))


def stationary(count, num_states):
    P = random_chains(count, num_states)
    exact = np.linalg.solve((np.eye(num_states) - P[0] + 1).T, np.ones(num_states))

    def solves_per_second(solve):
        run = jax.jit(jax.vmap(solve) if count > 1 else solve)
        matrices = jnp.asarray(P if count > 1 else P[0])
        error = abs(np.reshape(run(matrices), (count, -1))[0] / exact - 1).max()
        # Ten bits, as in a GPU's default products, would give 1e-3.
        return count / first_and_repeated(run, matrices)[1] if error < 2e-4 else 0.0

    ours, theirs = map(solves_per_second, (jmcmc.markov.stationary, by_lu))
    return f"{count:,} × {num_states:,} states, solves/s", ours, {"LU": theirs}


def cases(is_small):
    for size in [(64, 200)] if is_small else [(1024, 200), (16_384, 50)]:
        yield many_chains(*size)
    yield many_posteriors(10 if is_small else 1000)
    yield lattice(500 if is_small else 2000)
    for size in [(1, 256), (1000, 8)] if is_small else [(1, 4096), (100_000, 8), (1000, 64)]:
        yield stationary(*size)


def row(name, ours, peers):
    best = max(peers, key=peers.get)
    ratio = float(ours / peers[best]) if peers[best] else np.inf
    verdict = "WRONG" if not ours else "met" if ratio >= TARGET_RATIO else "MISSED"
    return name, float(ours), f"{peers[best]:.3g} ({best})", ratio, verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    is_small = parser.parse_args().small
    warnings.simplefilter("ignore", jmcmc.SamplingWarning)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    header = ("Case", "jmcmc", "Best peer", "Ratio", f"Target of {TARGET_RATIO}")
    with jax.enable_x64(False):  # The CPU's benchmarks turn it on when they are imported.
        rows = print_table(header, (row(*case) for case in cases(is_small)))
    sys.exit(any(row[-1] == "WRONG" for row in rows))


if __name__ == "__main__":
    main()
