"""The stationary distribution of a sparse chain, by the cheapest method that proves itself."""

import numpy as np

from jmcmc.markov.chain import Chain, Mask, SparseChain
from jmcmc.markov.sparse import banded, methods, power, reversible, topology
from jmcmc.markov.sparse.bridge import Unsolved
from jmcmc.markov.sparse.system import System, remember
from jmcmc.markov.sparse.topology import Matrix

_LEAST_ANCHOR_SHARE = 1e-2
_LONG_RUN = 1e10
"""In jumps."""


def solve(chain: Chain, keep_factors: bool) -> tuple[np.ndarray, int]:
    """The distribution and a likely state, where the remembered factors stop if there are any."""
    rates = topology.adjacency(chain)
    mass, system = _solve(rates, np.finfo(chain.dtype).eps, chain)
    if keep_factors and system is not None and system.chain is chain:
        anchor = int(system.is_stopped.argmax())
        if mass[anchor] >= _LEAST_ANCHOR_SHARE * mass.max():
            remember(system)
            return mass, anchor
    return mass, int(mass.argmax())


def solve_classes(chain: Chain, root: np.ndarray, is_closed: Mask) -> np.ndarray:
    """Each closed class's own distribution, side by side."""
    (members,) = np.nonzero(is_closed)
    members = members[np.argsort(root[members], kind="stable")]
    rates = topology.adjacency(chain)[members][:, members]
    bounds = np.append(np.flatnonzero(root[members] == members), len(members))
    mass = is_closed.astype(np.float64)
    for index in np.flatnonzero(np.diff(bounds) > 1):
        block = slice(*bounds[index : index + 2])
        mass[members[block]] = _solve(rates[block, block], np.finfo(chain.dtype).eps)[0]
    return mass


def _solve(
    rates: Matrix, rounding: float, chain: Chain | None = None
) -> tuple[np.ndarray, System | None]:
    size = rates.shape[0]
    rates.sort_indices()
    balance = reversible.balance(rates, np.zeros(1, np.int32))
    guess = None if balance is None else _normalised(balance.relative())
    # A misfit of a few roundings is no more than storing the entries has already done.
    if balance is not None and guess is not None and balance.misfit <= 64 * rounding:
        return guess, None
    if (mass := banded.stationary(rates)) is not None:
        return _normalised(mass), None
    # A small chain is factorised, which gets even its least probabilities right.
    iterated, has_converged = power.iterate(rates)
    if has_converged and size > topology.NARROW:
        return iterated, None
    root, is_closed = topology.classes_of(rates)
    if np.ptp(root[is_closed]) > 0:
        raise Unsolved
    if not is_closed.all():
        mass = np.zeros(size)
        mass[is_closed] = _solve(rates[is_closed][:, is_closed], rounding)[0]
        return mass, None
    if not isinstance(chain, SparseChain):
        chain = SparseChain(rates.data, True, size, True, topology.rows_of(rates), rates.indices)
    is_nearly_balanced = balance is not None and balance.misfit <= min(1e-4, 5e4 * rounding)
    if not is_nearly_balanced or guess is None:
        return _between_visits(_stopped_at_a_likely_state(chain, rates, iterated), rates)
    if topology.width(rates) > topology.NARROW:
        return guess, None
    return _between_visits(System(chain, chain.states == guess.argmax(), rates), rates)


def _stopped_at_a_likely_state(chain: SparseChain, rates: Matrix, guess: np.ndarray) -> System:
    """A few iterations can favour a shallow trap far up a slope, where the chain never returns."""
    system = System(chain, chain.states == guess.argmax(), rates)
    system.try_next_method()
    if system.inverse is not None or system.method is not methods.superlu:
        return system
    # The time in each state over a long but finite run, which no anchor can make ill-conditioned.
    occupation = methods.superlu(rates, topology.exit_rates(rates) / _LONG_RUN)
    is_likeliest = chain.states == occupation(np.ones(len(guess)), True).argmax()
    return system if system.is_stopped[is_likeliest] else System(chain, is_likeliest, rates)


def _between_visits(system: System, rates: Matrix) -> tuple[np.ndarray, System]:
    """The time spent in each state between two visits to the one where ``system`` stops."""
    anchor = int(system.is_stopped.argmax())
    departures = rates[[anchor]].toarray()[0]
    mass = system.occupation(departures, np.zeros(len(system.chain.values)))
    mass[anchor] = 1
    return _normalised(mass), system


def _normalised(mass: np.ndarray) -> np.ndarray:
    mass /= mass.sum()
    return mass
