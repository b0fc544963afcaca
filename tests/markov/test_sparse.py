import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, sparse

from benchmarks import markov_chains
from jmcmc import markov
from jmcmc.markov.sparse import banded, methods, topology
from tests.markov.chains import SIZE, Exact, as_sparse, assert_close, awkward

pytestmark = pytest.mark.usefixtures("x64")


def two_graphs(size, coupling):
    """Two random graphs, with one edge each way that makes the second twice as heavy."""
    P, mass = markov_chains.random_graph(size)
    weights = sparse.block_diag([P - sparse.diags_array(P.diagonal())] * 2, "lil") / 2
    weights[0, size], weights[size, 0] = 2 * coupling, coupling
    return markov_chains.complete(weights.tocsr()), np.concatenate([mass, 2 * mass]) / 3


@pytest.mark.parametrize(
    "build",
    [
        lambda: markov_chains.birth_death(100_000),
        lambda: markov_chains.tandem_queue(70),
        lambda: markov_chains.random_graph(20_000),
        lambda: markov_chains.ising(4, 2.0),
        lambda: two_graphs(10_000, 0.1),
        lambda: two_graphs(400, 1e-18),
    ],
    ids=["birth-death", "tandem", "random", "metastable", "bottleneck", "stiff"],
)
def test_large_chains(build):
    P, exact = build()
    assert np.abs(np.asarray(markov.stationary(P)) - exact).sum() < 1e-10


def test_a_solve_that_cannot_be_verified_is_an_error(monkeypatch):
    monkeypatch.setattr(methods, "_MAX_ENTRIES", 10**5)
    P, _ = two_graphs(10_000, 1e-15)
    with pytest.raises(ValueError, match="did not converge"):
        markov.stationary(P)


def test_gradients_match_exact_arithmetic():
    f = np.cos(np.arange(SIZE))
    gradient = jax.jit(jax.grad(lambda P: markov.stationary(as_sparse(P)) @ f))
    for name, P in awkward().items():
        assert_close(gradient(P), Exact(P).stationary_gradient(f), 1e-10, 1e-60, name)


@pytest.mark.parametrize(
    "chain", [markov_chains.tandem_queue(40), markov_chains.random_graph(8_000)]
)
def test_derivatives_of_large_chains_under_vmap(chain):
    """Speeding up the even states by e^t divides their weights by as much."""
    P, mass = chain
    entries, is_even = (P - sparse.eye_array(len(mass))).tocoo(), np.arange(len(mass)) % 2 == 0

    def share(t):
        scaled = entries.data * jnp.exp(t * is_even[entries.row])
        rates = markov.Rates(markov.Sparse(entries.row, entries.col, scaled, len(mass)))
        return markov.stationary(rates) @ is_even

    def exact(t):
        return 1 / (1 + jnp.exp(t) * mass[~is_even].sum() / mass[is_even].sum())

    def derivatives(function):
        return jax.jit(jax.vmap(jax.value_and_grad(jax.grad(function))))(np.array([0.0, 0.5]))

    assert_close(derivatives(share), derivatives(exact), 0, 1e-10)


def test_mean_time_to_cross_a_long_path():
    size = 50_000
    P = markov_chains.complete(sparse.diags_array([0.5, 0.5], offsets=[1, -1], shape=(size, size)))
    states = np.arange(size, dtype=float)
    assert_close(
        markov.hitting_times(P, size - 1), size * (size - 1) - states * (states + 1), 1e-12
    )


def test_a_bad_traced_chain_gives_nan():
    solve = jax.jit(lambda cols: markov.stationary(markov.Sparse([0, 1], cols, [1.0, 1.0], 2)))
    assert_close(solve(np.array([1, 0])), [0.5, 0.5], 0)
    assert np.isnan(solve(np.array([1, 7]))).all() and np.isnan(solve(np.array([0, 1]))).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_long_queue_with_a_weak_drift_and_shallow_traps(seed):
    """Beyond 400 states there is no mass to speak of, so the dense head is the answer."""
    size, head, offsets, rng = 20_000, 400, [-3, -1, 1, 2], np.random.default_rng(seed)
    bands = [rng.lognormal(0, 0.3, size - abs(offset)) for offset in offsets]
    rates = sparse.diags_array(bands, offsets=offsets, format="csr")
    mass = markov.stationary(markov.Rates(rates - sparse.diags_array(rates.sum(1))))
    dense = rates[:head, :head].toarray()
    exact = linalg.null_space((dense - np.diag(dense.sum(1))).T)[:, 0]
    np.testing.assert_allclose(mass[:head], exact / exact.sum(), atol=1e-11)


@pytest.mark.parametrize(("chance", "depth"), [(1e-15, 1), (0.1, 20), (0.01, 30)])
@pytest.mark.parametrize("door", range(4))
def test_iterative_methods_find_a_trap_that_is_rarely_entered(chance, depth, door, monkeypatch):
    """A corridor leads from a random graph to one state that holds most of the mass."""
    monkeypatch.setattr(topology, "NARROW", 20)
    size = 300
    P, mass = markov_chains.random_graph(size)
    rates = sparse.block_diag([P, sparse.csr_array((31, 31))], "lil")
    way = np.append(door, size + np.arange(depth + 1))
    rates[way[:-1], way[1:]], rates[size:, door] = chance, 1 - chance
    rates[way[-1], door] = chance ** (depth + 1) / size
    Q = markov.Rates(sparse.csr_array(rates - sparse.diags_array(rates.sum(1))))
    on_way = mass[door] * np.append(chance ** np.arange(1, depth + 1), size)
    exact = np.concatenate([mass, on_way, np.zeros(30 - depth)])
    assert np.abs(markov.stationary(Q) - exact / exact.sum()).sum() < 1e-10
    if door == 0:
        dense = markov.Rates(Q.Q.to_scipy().toarray())
        assert_close(markov.hitting_times(Q, 50), markov.hitting_times(dense, 50), 1e-10)


@pytest.mark.parametrize("width", [1, 2, 3, 8])
def test_banded_elimination_keeps_relative_accuracy(width):
    rng = np.random.default_rng(width)
    for size in range(width + 1, 20):
        offsets = sorted({-width, -1, 1, width})
        bands = [rng.lognormal(0, 8, size - abs(offset)) for offset in offsets]
        rates = sparse.diags_array(bands, offsets=offsets, format="csr")
        mass = banded.stationary(rates)
        inflow, outflow = mass @ rates, mass * rates.sum(1)
        assert mass.min() > 0
        assert_close(inflow, outflow, 1e-13)


@pytest.mark.parametrize("centres", [[0], [9_000], [30_000], [3_000, 20_000]])
def test_banded_elimination_follows_one_deep_well_and_declines_two(centres):
    states = np.arange(30_000)
    nearest = np.array(centres)[np.abs(states[:, None] - centres).argmin(1)]
    up = np.where(states < nearest, 1, 0.1)[:-2]
    rates = sparse.diags_array([up, np.full(len(states) - 1, 0.6)], offsets=[2, -1], format="csr")
    with np.errstate(all="ignore"):
        mass = banded.stationary(rates)
    assert (mass is None) == (len(centres) > 1)
    if mass is not None:
        assert_close(mass @ rates, mass * rates.sum(1), 1e-13, 1e-280)


@pytest.mark.skipif(sys.platform != "linux", reason="Pins a process to one core.")
def test_a_compiled_solve_does_not_hang_on_one_core():
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from benchmarks.markov_chains import random_graph
from jmcmc import markov
assert markov.hitting_times(random_graph(20_000)[0], 0)[1] > 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
