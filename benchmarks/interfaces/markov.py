"""Finite chains. Sizes are numbers of states, and for ``estimate`` of steps."""

from functools import cache, partial

import numpy as np
from quantecon import MarkovChain, gth_solve
from quantecon.markov import estimate_mc
from scipy import linalg, sparse

from benchmarks.interfaces import by_hand
from benchmarks.interfaces.case import ALL, EAGER, KEY, NO_GRAD, RNG, Case
from benchmarks.markov import superlu
from jmcmc import markov

SIZES = (7, 300)


def uneven_chain(size):
    """A ring with shortcuts, whose weights span several orders of magnitude."""
    rng = np.random.default_rng(size)
    is_edge = (rng.random((size, size)) < 0.2) | np.roll(np.eye(size, dtype=bool), 1, 1)
    weights = (is_edge | is_edge.T) * rng.lognormal(0, 2, (size, size))
    return weights / weights.sum(1, keepdims=True)


def two_traps(size):
    return np.vstack([np.eye(2, size), uneven_chain(size)[2:]])


@cache
def banded_chain(size):
    offsets = [-3, -1, 1, 2]
    rng = np.random.default_rng(size)
    bands = [rng.lognormal(0, 0.3, size - abs(offset)) for offset in offsets]
    weights = sparse.diags_array(bands, offsets=offsets)
    return sparse.csr_array(sparse.diags_array(1 / weights.sum(1)) @ weights)


def banded_entries(size):
    P = banded_chain(size).tocoo()
    return markov.Sparse(P.row, P.col, P.data, size)


def ramp(P):
    return np.linspace(0, 1, len(P))


def quantecon(attribute):
    return "QuantEcon", lambda P: getattr(MarkovChain(P), attribute)


def of_chain(function, *extras, peer=None, modes=ALL, make=uneven_chain):
    """``extras`` follow ``P``, and may be functions of it. The peer is by default plain NumPy."""

    def call(function, P):
        return function(P, *(extra(P) if callable(extra) else extra for extra in extras))

    peer = peer or ("NumPy", partial(call, getattr(by_hand, function.__name__)))
    return Case(make, SIZES, function.__name__, partial(call, function), peer, modes)


def paths(name, num_paths, num_steps):
    def call(pair):
        return markov.simulate(*pair, np.zeros(num_paths, int), num_steps)

    def peer(pair):
        return MarkovChain(pair[1]).simulate_indices(num_steps, 0, num_paths, RNG)

    return Case(lambda n: (KEY, uneven_chain(n)), SIZES, name, call, ("QuantEcon", peer), NO_GRAD)


# fmt: off
CASES = [
    of_chain(markov.stationary, peer=("QuantEcon", gth_solve)),
    of_chain(markov.stationary_distributions, peer=quantecon("stationary_distributions"),
             modes="eager grad"),
    of_chain(markov.limiting, 3, make=two_traps),
    of_chain(markov.distribution, 0, 50),
    of_chain(markov.total_variation, 0, 50),
    of_chain(markov.mixing_time, 0.01, modes=NO_GRAD),
    of_chain(markov.spectral_gap),
    of_chain(markov.hitting_probabilities, 0, make=two_traps),
    of_chain(markov.hitting_times, 0),
    of_chain(markov.return_times),
    of_chain(markov.absorption_probabilities, make=two_traps, modes="eager grad"),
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
    Case(uneven_chain, SIZES, "metropolis", lambda P: markov.metropolis(ramp(P), P),
         ("NumPy", lambda P: by_hand.metropolis(ramp(P), P))),
    paths("simulate", 1, 100_000),
    paths("simulate_many", 1000, 100),
    Case(partial(RNG.integers, 0, 7), (300, 10**6), "estimate",
         lambda path: markov.estimate(path, 7), ("QuantEcon", estimate_mc), NO_GRAD),
    Case(lambda size: uneven_chain(size) - np.eye(size), SIZES, "Rates",
         lambda Q: markov.distribution(markov.Rates(Q), 0, 3.0),
         ("SciPy", lambda Q: linalg.expm(3 * Q)[0])),
    Case(banded_entries, (300, 30_000), "Sparse", markov.stationary,
         ("SuperLU", lambda P: superlu(banded_chain(P.num_states))), batch_sizes=(8, 2)),
]
# fmt: on
