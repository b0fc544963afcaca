"""The Poisson equation, and what it says about fluctuations around equilibrium."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jmcmc.core.arrays import matmul
from jmcmc.markov import checks, linear
from jmcmc.markov.chain import Chain, PerState
from jmcmc.markov.equilibrium import Equilibrium, equilibrium, settled


def poisson(P: Any, f: Any) -> Float[Array, " n"]:
    """The h with h − P h = f − π f and π h = 0: the total excess of ``f`` from each start.

    ``f`` holds one value for each state, or is a function of the state.
    """
    chain = checks.read(P, f=f)
    return settled(_poisson(chain, checks.read_function(f, chain)), chain)


def asymptotic_variance(P: Any, f: Any) -> Float[Array, ""]:
    """The limit of T times the variance of the average of ``f`` over a path of length T.

    ``f`` holds one value for each state, or is a function of the state. Dividing by the variance
    of ``f`` under π gives its integrated autocorrelation time.
    """
    chain = checks.read(P, f=f)
    return settled(_asymptotic_variance(chain, checks.read_function(f, chain)), chain)


def fundamental_matrix(P: Any) -> Float[Array, "n n"]:
    """Kemeny and Snell's Z = (I − P + 1π)⁻¹, or (1π − Q)⁻¹ for ``Rates(Q)``."""
    chain = _read_small(P, "fundamental_matrix")
    return settled(_fundamental_matrix(chain), chain)


def kemeny_constant(P: Any) -> Float[Array, ""]:
    """The expected time to hit a state drawn from π, counting 0 if it is the start: tr Z − 1."""
    chain = _read_small(P, "kemeny_constant")
    return settled(_kemeny_constant(chain), chain)


def deviation_matrix(chain: Chain, balance: Equilibrium) -> Float[Array, "n n"]:
    """Z − 1π, the group inverse of −Q."""
    return solve_poisson(chain, balance, jnp.eye(chain.num_states, dtype=chain.dtype))[1]


def solve_poisson(
    chain: Chain, balance: Equilibrium, f: Float[Array, "n *k"]
) -> tuple[Array, Array]:
    """The centred ``f`` and its h."""
    mass, solver = balance
    anchor = jnp.argmax(solver.is_stopped)
    centred = f - f[anchor]  # First, so that a likely value does not drown the rare ones.
    centred -= matmul(mass, centred)
    excess = linear.potential(chain, solver, centred.at[anchor].set(0))
    return centred, excess - matmul(mass, excess)


def _read_small(P: Any, caller: str) -> Chain:
    chain = checks.read(P)
    remedy = "For its product with one vector f, use poisson(P, f)."
    checks.require_room(caller, chain.num_states, chain.num_states, remedy)
    return chain


@jax.jit
def _poisson(chain: Chain, f: PerState) -> PerState:
    return solve_poisson(chain, equilibrium(chain), f.astype(chain.dtype))[1]


@jax.jit
def _asymptotic_variance(chain: Chain, f: PerState) -> Array:
    balance = equilibrium(chain)
    centred, excess = solve_poisson(chain, balance, f.astype(chain.dtype))
    weighted = 2 * excess if chain.is_continuous else 2 * excess - centred
    variance = (balance.mass * centred * weighted).sum()
    return variance - lax.stop_gradient(jnp.minimum(variance, 0))  # Rounding around a true 0.


@jax.jit
def _fundamental_matrix(chain: Chain) -> Array:
    balance = equilibrium(chain)
    return deviation_matrix(chain, balance) + balance.mass


@jax.jit
def _kemeny_constant(chain: Chain) -> Array:
    return jnp.trace(deviation_matrix(chain, equilibrium(chain)))
