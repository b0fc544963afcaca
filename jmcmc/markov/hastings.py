"""The exact transition matrix of the Metropolis-Hastings algorithm."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcmc.core.arrays import any_in_batch, is_traced, replace, spoil, to_host
from jmcmc.markov import checks, graph
from jmcmc.markov.chain import USE_FLOAT64, Chain, PerEdge, PerState, SparseChain
from jmcmc.markov.sparse.bridge import on_host
from jmcmc.markov.structure import like_input


def metropolis(log_weights: Any, proposal: Any) -> Any:
    """The chain that proposes by ``proposal`` and accepts so as to target ``exp(log_weights)``.

    The weights need not be normalised, and −inf excludes a state. The result has the form of
    ``proposal``, dense, sparse or ``Rates``, and is differentiable in both arguments.
    """
    chain = checks.read(proposal, "proposal", log_weights=log_weights)
    log_weights = checks.read_differences("log_weights", log_weights, chain, np.max)
    if not is_traced(log_weights) and not np.isfinite(largest := to_host(log_weights).max()):
        raise ValueError(
            f"log_weights must be finite or -inf, and not all -inf, but the largest is {largest}."
        )
    result = _metropolis(log_weights, chain)
    if checks.has_failed(result.values):
        raise ValueError(
            f"log_weights has a barrier so steep that the chance of climbing it is 0 in "
            f"{result.dtype}, which would cut off states that matter. "
            + (USE_FLOAT64 if result.dtype == np.float32 else "Temper the weights.")
        )
    return like_input(result, proposal)


@jax.jit
def _metropolis(log_weights: PerState, proposal: Chain) -> Chain:
    dtype = jnp.result_type(log_weights, proposal.values)
    proposal = replace(proposal, values=proposal.values.astype(dtype))
    log_weights, offered = log_weights.astype(dtype), proposal.weights
    forth, back = _both_ways(proposal, offered)
    is_excluded = log_weights == -np.inf
    rise = proposal.differences(jnp.where(is_excluded, 0, log_weights))

    is_higher, is_tied = _compare(*lax.stop_gradient((forth, back, rise)))
    is_barred = proposal.at_target(is_excluded) | ((forth == 0) & (back == 0))
    is_free = (is_higher & ~is_barred) | proposal.at_source(is_excluded)
    half = _root_of_exp(jnp.where(is_free | is_barred, 0, rise))
    limited = back * half * half
    limited = jnp.where(is_tied, (forth + limited) / 2, limited)  # Both slopes of a kink.
    accepted = jnp.where(is_free, forth, jnp.where(is_barred, 0, limited))
    if isinstance(proposal, SparseChain):  # Repeated entries share their edge's total.
        accepted *= jnp.where(forth > 0, offered / jnp.where(forth > 0, forth, 1), 1)
    accepted = jnp.where(proposal.is_loop, 0, accepted)

    rejected = proposal.sum_out(offered - accepted)
    staying = proposal.staying + rejected
    if proposal.is_continuous:
        staying = -proposal.sum_out(accepted)
    else:
        staying -= lax.stop_gradient(jnp.minimum(staying, 0))
    is_wanted = (forth > 0) & (back > 0) & ~proposal.at_target(is_excluded)
    is_valid = proposal.is_valid & jnp.isfinite(log_weights.max())
    is_valid &= ~_cuts_off(*lax.stop_gradient((proposal, log_weights, is_wanted, accepted)))
    return proposal.with_diagonal(*spoil((accepted, staying), is_valid))


def _root_of_exp(power: PerEdge) -> PerEdge:
    """Applied twice, since the exponential alone may overflow where a product with it does not."""
    return jnp.exp(jnp.minimum(power / 2, 0.99 * np.log(np.finfo(power.dtype).max)))


def _compare(forth: PerEdge, back: PerEdge, rise: PerEdge) -> tuple[Array, Array]:
    """Whether the Hastings ratio is above 1, or 1. Both directions of an edge round alike."""
    half = _root_of_exp(abs(rise))
    there = jnp.where(rise > 0, back * half * half, back)
    here = jnp.where(rise < 0, forth * half * half, forth)
    return there > here, there == here


def _both_ways(chain: Chain, weights: PerEdge) -> tuple[PerEdge, PerEdge]:
    """For each entry, the total weight of its edge and of the opposite one."""
    if not isinstance(chain, SparseChain):
        return weights, weights.T
    from jmcmc.markov.sparse import topology

    edge, opposite = on_host(topology.number_edges, (chain.rows, chain.rows), chain)
    totals = jax.ops.segment_sum(weights, edge, len(weights) + 1)
    return totals[edge], totals[opposite]


def _cuts_off(chain: Chain, log_weights: PerState, is_wanted: Array, accepted: PerEdge) -> Array:
    """Whether underflow parts the heaviest state from another whose weight can be represented."""
    is_top = chain.states == log_weights.argmax()
    matters = log_weights - log_weights.max() > np.log(np.finfo(chain.dtype).tiny) / 2

    def reached(is_edge: Array) -> Array:
        backwards = replace(chain, values=is_edge.astype(chain.dtype)).transposed()
        return graph.reaches(backwards, is_top, is_top)

    def check() -> Array:
        return (matters & reached(is_wanted) & ~reached(accepted > 0)).any()

    has_underflow = (is_wanted & (accepted == 0)).any()
    return lax.cond(any_in_batch(has_underflow), check, lambda: jnp.bool(False))
