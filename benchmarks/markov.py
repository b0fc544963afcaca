"""Finite chains beside QuantEcon, NumPy and SciPy, in float64.

Run ``python -m benchmarks.markov [dense] [batched] [eager] [large_sparse] [memory] [simulate]``.
``memory`` needs Linux.
"""

import multiprocessing
import re
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from benchmarks import markov_chains
from benchmarks.timing import first_and_repeated, print_table, print_target
from jmcmc import markov


def seconds(function, *args, repeats=9):
    return first_and_repeated(function, *args, repeats=repeats)[1]


def random_chains(*shape):
    weights = np.random.default_rng(0).random((*shape, shape[-1]))
    return weights / weights.sum(-1, keepdims=True)


def plain_lu(P):
    size = P.shape[-1]
    return np.linalg.solve(np.swapaxes(np.eye(size) - P + 1, -1, -2), np.ones(size))


def mean_state(P):
    return markov.stationary(P) @ jnp.arange(len(P), dtype=P.dtype)


def dense():
    from quantecon import gth_solve

    def row(size):
        P = random_chains(size)
        on_device = jnp.asarray(P)
        first, value = first_and_repeated(markov.stationary, on_device, repeats=9)
        both = first_and_repeated(jax.jit(jax.value_and_grad(mean_state)), on_device, repeats=9)
        return size, value, seconds(gth_solve, P), seconds(plain_lu, P), both[1], first, both[0]

    header = ["states", "jmcmc", "QuantEcon", "LU", "with gradient", "first", "first gradient"]
    for size, value, peer, lu, both, *firsts in print_table(header, map(row, (512, 1000, 2048))):
        print_target(f"{size} states, against QuantEcon", peer / value, 5)
        print_target(f"{size} states, against LU", lu / value, 0.6)
        print_target(f"{size} states, value over value and gradient", value / both, 1 / 2.5)
        print_target(f"{size} states, 6 s over the first call", 6 / max(firsts), 1)


def batched():
    def row(shape):
        P = random_chains(*shape)
        calls = markov.stationary, jax.value_and_grad(mean_state)
        value, both = (seconds(jax.jit(jax.vmap(f)), jnp.asarray(P), repeats=30) for f in calls)
        return shape, value, seconds(plain_lu, P), both

    header = ["chains, states", "jmcmc", "NumPy", "with gradient"]
    rows = print_table(header, map(row, [(10_000, 8), (1_000, 32)]))
    print_target("10,000 chains, against NumPy", rows[0][2] / rows[0][1], 2)
    print_target("10,000 chains, value over value and gradient", rows[0][1] / rows[0][3], 1 / 2.5)


def eager():
    def row(size):
        P = jnp.asarray(random_chains(size))
        ours = seconds(markov.stationary, P, repeats=2000)
        return size, ours, seconds(jnp.linalg.solve, P, P[0], repeats=2000)

    for size, ours, peer in print_table(["states", "jmcmc", "solve"], map(row, (3, 8, 16))):
        print_target(f"{size} states, against jnp.linalg.solve", peer / ours, 0.5)


def superlu(P):
    """With the likeliest state known to be 0, no pivoting, and the best ordering."""
    matrix = (sparse.eye_array(P.shape[0], format="csr") - P)[1:, 1:].T
    factors = linalg.splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    return np.append(1.0, factors.solve(P[[0]].toarray()[0, 1:]))


def arpack(P):
    return linalg.eigs(P.T, 1, v0=np.ones(P.shape[0]), ncv=12, tol=1e-12)[1][:, 0].real


def bicgstab(P):
    start = np.full(P.shape[0], 1 / P.shape[0])
    operator = linalg.LinearOperator(P.shape, lambda x: x - x @ P + start * x.sum(), dtype=float)
    return linalg.bicgstab(operator, start, start, rtol=1e-11)[0]


def power_iteration(P):
    mass = np.full(P.shape[0], 1 / P.shape[0])
    for _ in range(1000):
        previous, mass = mass, mass @ P
        if np.abs(mass - previous).sum() < 1e-11:
            break
    return mass


SPARSE_CASES = [  # The last peer is the fastest. A target of 0 is none.
    ("birth-death", partial(markov_chains.birth_death, 10**6), [superlu], 2),
    ("batch queue", partial(markov_chains.batch_queue, 10**6), [superlu], 1),
    ("tandem queue", partial(markov_chains.tandem_queue, 316), [superlu], 1),
    (
        "random graph",
        partial(markov_chains.random_graph, 10**6),
        [arpack, power_iteration, bicgstab],
        1,
    ),
    ("Ising", partial(markov_chains.ising, 4, 2.0), [power_iteration], 0),
]


def large_sparse():
    for name, build, peers, target in SPARSE_CASES:
        P, exact = build()

        def row(solve, P=P, exact=exact):
            results = []
            time = seconds(lambda: results.append(np.asarray(solve(P))), repeats=2)
            return solve.__name__, time, np.abs(results[0] / results[0].sum() - exact).sum()

        ours, *others = print_table(
            [name, "seconds", "L1 error"], map(row, [markov.stationary, *peers])
        )
        if target:
            print_target(name, min(other[1] for other in others) / ours[1], target)


def added_peak(solve, P):
    """Megabytes by which a call raises the resident size, in a process that has done little."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    jax.config.update("jax_enable_x64", True)
    markov.stationary(markov_chains.birth_death(10)[0])
    before = status("VmRSS")
    solve(P)
    return round(status("VmHWM") - before)


def memory():
    def row(case):
        name, build, peers, _ = case
        P = build()[0]
        calls = [(solve, P) for solve in (markov.stationary, peers[-1])]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = pool.starmap(added_peak, calls, chunksize=1)
        return name, round((P.data.nbytes + P.indices.nbytes + P.indptr.nbytes) / 1e6), *peaks

    print_table(["chain", "matrix (MB)", "jmcmc (MB)", "peer (MB)"], map(row, SPARSE_CASES))


def simulate():
    from quantecon import MarkovChain

    def row(case):
        size, paths, steps = case
        P, start = random_chains(size), np.zeros(paths, int)
        ours = seconds(markov.simulate, jax.random.key(0), P, start, steps)
        rng = np.random.default_rng(0)
        peer = seconds(lambda: MarkovChain(P).simulate_indices(steps + 1, start, None, rng))
        return *case, ours, peer

    shapes = [(1, 10**6), (1, 10**7), (10**4, 1000)]
    cases = [(size, *shape) for size in (10, 100, 1000) for shape in shapes]
    for *case, ours, peer in print_table(
        ["states", "paths", "steps", "jmcmc", "QuantEcon"], map(row, cases)
    ):
        print_target(f"simulate {case}", peer / ours, 2)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parts = {
        part.__name__: part for part in (dense, batched, eager, large_sparse, memory, simulate)
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
