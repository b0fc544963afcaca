"""Finite Markov chains, solved exactly.

``P`` is row-stochastic: an array, nested lists, a SciPy sparse matrix or a ``Sparse``; or it is
``Rates(Q)`` for continuous time. Whatever has a fixed shape works under ``jit`` and ``vmap``, and
is differentiable where it is smooth. Raising ``P[i, j]`` takes its mass from ``P[i, i]``.
"""

from jmcmc.markov.chain import Rates, Sparse
from jmcmc.markov.deviation import asymptotic_variance, fundamental_matrix, kemeny_constant, poisson
from jmcmc.markov.equilibrium import stationary, stationary_distributions
from jmcmc.markov.estimation import estimate
from jmcmc.markov.evolution import distribution
from jmcmc.markov.hastings import metropolis
from jmcmc.markov.hitting import (
    absorption_probabilities,
    hitting_probabilities,
    hitting_times,
    return_times,
)
from jmcmc.markov.limits import limiting
from jmcmc.markov.mixing import mixing_time, total_variation
from jmcmc.markov.paths import JumpPath, simulate
from jmcmc.markov.spectrum import spectral_gap
from jmcmc.markov.structure import (
    classes,
    is_ergodic,
    is_irreducible,
    is_reversible,
    period,
    reverse,
)

__all__ = [
    "JumpPath",
    "Rates",
    "Sparse",
    "absorption_probabilities",
    "asymptotic_variance",
    "classes",
    "distribution",
    "estimate",
    "fundamental_matrix",
    "hitting_probabilities",
    "hitting_times",
    "is_ergodic",
    "is_irreducible",
    "is_reversible",
    "kemeny_constant",
    "limiting",
    "metropolis",
    "mixing_time",
    "period",
    "poisson",
    "return_times",
    "reverse",
    "simulate",
    "spectral_gap",
    "stationary",
    "stationary_distributions",
    "total_variation",
]
