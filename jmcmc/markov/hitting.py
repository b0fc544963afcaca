"""Whether, where and when a chain first reaches a set of states."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jmcmc.core.arrays import replace, spoil
from jmcmc.markov import checks, graph, linear
from jmcmc.markov.chain import Chain, DenseChain, Mask, PerState
from jmcmc.markov.equilibrium import class_masses, closed_members


def hitting_probabilities(P: Any, target: Any) -> Float[Array, " n"]:
    """From each state, the probability of ever being in ``target``: indices or a boolean mask."""
    chain = checks.read(P, target=target)
    return checks.solved(_hitting_probabilities(chain, *checks.read_target(target, chain)), chain)


def hitting_times(P: Any, target: Any) -> Float[Array, " n"]:
    """From each state, the expected time until ``target``: indices or a boolean mask.

    It is 0 within the target, and infinite wherever the target may never be reached.
    """
    chain = checks.read(P, target=target)
    return checks.solved(_hitting_times(chain, *checks.read_target(target, chain)), chain)


def return_times(P: Any) -> Float[Array, " n"]:
    """From each state, the expected time until it is next entered. Infinite if it is transient."""
    chain = checks.read(P)
    return _return_times(chain, class_masses(chain, graph.find_classes(chain)))


def absorption_probabilities(P: Any) -> Float[Array, "n closed"]:
    """From each state, the probability of ending in each class of ``classes(P, "closed")``.

    The shape depends on the values of ``P``, so this works under ``grad`` but not under ``jit``.
    """
    chain = checks.read(P)
    _, is_member = closed_members(chain, "absorption_probabilities")
    return checks.solved(_absorption_probabilities(chain, is_member), chain)


@jax.jit
def _hitting_probabilities(chain: Chain, target: Mask, is_valid: Array) -> PerState:
    is_lost = ~graph.reaches(chain, target, target)
    is_certain = ~is_lost.any()  # Then no barrier matters, however high.
    return spoil(_chances(chain, target | is_lost | is_certain, target | is_certain), is_valid)


@jax.jit
def _hitting_times(chain: Chain, target: Mask, is_valid: Array) -> PerState:
    may_miss = graph.reaches(chain, ~graph.reaches(chain, target, target), target)
    is_stopped = target | may_miss
    solver = linear.solver_of(chain, is_stopped)
    times = linear.potential(chain, solver, (~is_stopped).astype(chain.dtype))
    return spoil(jnp.where(may_miss, jnp.inf, times), chain.is_valid & is_valid)


@jax.jit
def _return_times(chain: Chain, mass: PerState) -> PerState:
    frequency = mass * chain.sum_out(chain.weights) if chain.is_continuous else mass
    return jnp.where(frequency == 0, jnp.inf, 1 / jnp.where(frequency == 0, 1, frequency))


@jax.jit
def _absorption_probabilities(chain: Chain, is_member: Array) -> Array:
    is_certain = len(is_member) == 1
    return _chances(chain, is_member.any(0) | is_certain, is_member.T | is_certain)


def _chances(chain: Chain, is_stopped: Mask, is_goal: Array) -> Array:
    """The probability of stopping at a goal. ``is_goal`` may hold several masks as columns."""
    order = chain.states
    if isinstance(chain, DenseChain):
        # With stopped states last, derivatives keep their digits where a chance is nearly 1.
        order = jnp.argsort(is_stopped)
        chain = replace(chain, values=chain.values[order][:, order])
    solver = linear.solver_of(chain, is_stopped[order])
    chances = linear.potential(chain, solver, is_goal[order].astype(chain.dtype))
    chances -= jax.lax.stop_gradient(jnp.maximum(chances - 1, 0))
    return spoil(jnp.zeros_like(chances).at[order].set(chances), chain.is_valid)
