"""Classes, periods and reversibility."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcmc.core.arrays import is_traced, namespace, replace, spoil
from jmcmc.markov import checks, graph
from jmcmc.markov.chain import USE_FLOAT64, Chain, DenseChain, PerState, is_scipy
from jmcmc.markov.equilibrium import class_masses


def classes(P: Any, kind: Literal["all", "closed", "transient"] = "all") -> list[np.ndarray]:
    """The communicating classes as arrays of states, in the order of their lowest states."""
    if kind not in ("all", "closed", "transient"):
        raise ValueError(f'kind must be "all", "closed" or "transient", but it is {kind!r}.')
    root, is_closed = graph.find_classes(checks.visible(checks.read(P), "classes"))
    (states,) = np.nonzero((is_closed == (kind == "closed")) | (kind == "all"))
    states = states[np.argsort(root[states], kind="stable")]
    return np.split(states, np.flatnonzero(root[states] == states))[1:]


def period(P: Any) -> int | Array:
    """The greatest common divisor of the times at which a return is possible.

    For a reducible chain it is the least common multiple over the closed classes. In continuous
    time it is 1, and for a bad traced chain 0.
    """
    chain = checks.read(P)
    periods = graph.find_cycles(chain, graph.find_classes(chain)).period
    if not is_traced(chain):
        return int(np.lcm.reduce(np.unique(periods).astype(object)))

    def absorb(multiple: Array) -> Array:
        return jnp.lcm(multiple, jnp.where(multiple % periods, periods, 1).max())

    def is_short(multiple: Array) -> Array:
        return (multiple % periods).any() & (multiple > 0)

    return jnp.maximum(jax.lax.while_loop(is_short, absorb, jnp.int32(1)), 0) * chain.is_valid


def is_irreducible(P: Any) -> bool | Array:
    """Whether every state can reach every other."""
    chain = checks.read(P)
    return _verdict((graph.find_classes(chain).root == 0).all(), chain)


def is_ergodic(P: Any) -> bool | Array:
    """Whether the chain is irreducible and aperiodic."""
    chain = checks.read(P)
    found = graph.find_classes(chain)
    is_aperiodic = graph.find_cycles(chain, found).period[0] == 1
    return _verdict((found.root == 0).all() & is_aperiodic, chain)


def is_reversible(P: Any) -> bool | Array:
    """Whether some positive weights satisfy detailed balance, up to rounding."""
    chain = checks.read(P)
    return _verdict(graph.is_balanced(graph.balance(chain)[1]), chain)


def reverse(P: Any) -> Any:
    """The chain run backwards in equilibrium, π[j] P[j, i] / π[i], in the form of ``P``."""
    chain = checks.read(P)
    found = graph.find_classes(chain)
    if not is_traced(found) and not found.is_closed.all():
        raise ValueError(
            f"P has no reverse: state {np.argmin(found.is_closed)} is transient, so it is never "
            'seen in equilibrium. Restrict P to the states of classes(P, "closed").'
        )
    backwards = _reverse(chain, class_masses(chain, found))
    if checks.has_failed(backwards.values):
        if not graph.is_balanced(graph.balance(chain)[1]):
            raise ValueError(
                f"P has stationary probabilities too small to divide by in {chain.dtype}. "
                + USE_FLOAT64 * (chain.dtype == np.float32)
            )
        backwards = replace(chain, values=jnp.asarray(chain.values))
    return like_input(backwards, P)


def like_input(chain: Chain, given: Any) -> Any:
    """``chain`` in the form in which the user gave another."""
    return chain.matrix().to_scipy() if is_scipy(given) and not is_traced(chain) else chain.public()


@jax.jit
def _reverse(chain: Chain, mass: PerState) -> Chain:
    limits = np.finfo(chain.dtype)
    backwards = chain.transposed()
    weights = backwards.weights * (backwards.at_target(mass) / backwards.at_source(mass))
    weights = spoil(weights, (mass > limits.tiny / limits.eps).all())
    if isinstance(chain, DenseChain):
        return backwards.with_diagonal(weights, chain.staying)
    # The loops that are stored already take the diagonal, so the pattern stays the same.
    loops = backwards.values - backwards.weights
    return replace(backwards, values=weights + loops)


def _verdict(answer: Any, chain: Chain) -> bool | Array:
    return (
        namespace(answer, chain).logical_and(answer, chain.is_valid)
        if is_traced(answer)
        else bool(answer)
    )
