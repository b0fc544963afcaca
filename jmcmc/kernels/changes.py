"""Metropolis moves whose cost does not grow with the position, from a proposal's ``change``."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, PyTree

from jmcmc.core import noise
from jmcmc.core.support import Interval, Positive, Real
from jmcmc.core.target import LogDensity, Scalar, as_target
from jmcmc.kernels.accept import accept_or_reject
from jmcmc.kernels.base import Info
from jmcmc.kernels.proposals.base import MetropolisState
from jmcmc.kernels.proposals.local import Edit, LocalProposal, read
from jmcmc.kernels.requirement import Requirement
from jmcmc.kernels.views import lens_of

ELEMENTWISE_SUPPORTS = (Real, Positive, Interval)

_MAX_TRIALS = 128


def move_in_place(
    proposal: LocalProposal,
    key: Array,
    uniform: Scalar,
    logdensity: LogDensity,
    state: MetropolisState,
) -> tuple[MetropolisState, Info]:
    """Accept or reject an edit, touching only its sites."""
    leaf, structure = only_leaf(state.position, "A proposal with change")
    edit, change = _propose(proposal, noise.seed_of(key), logdensity, state)
    values, info = accept_or_reject(
        uniform,
        tuple(read(leaf, site) for site in edit.sites),
        edit.values,
        log_ratio=change + edit.log_correction,
        logdensity=change,
        num_evaluations=0,
    )
    sites = jnp.stack(edit.sites)
    flat = leaf.ravel().at[sites].set(jnp.stack(values), mode="promise_in_bounds")
    return state._replace(position=structure.unflatten([flat.reshape(leaf.shape)])), info


def check_change(
    proposal: LocalProposal, key: Array, logdensity: LogDensity, state: MetropolisState
) -> Requirement:
    """Compare ``change`` with the density along a random walk from the start."""
    leaf, structure = only_leaf(state.position, "A proposal with change")

    def trial(carry: tuple[Array, Scalar], number: Array) -> tuple[tuple[Array, Scalar], Array]:
        leaf, before = carry
        words = jnp.stack(noise.threefry(noise.seed_of(key), 0, number))
        here = state._replace(position=structure.unflatten([leaf]))
        edit, change = _propose(proposal, words, logdensity, here)
        moved = edit.applied_to(leaf)
        after = jnp.asarray(logdensity(structure.unflatten([moved])), before.dtype)
        carry = (
            jnp.where(jnp.isfinite(after), moved, leaf),
            jnp.where(jnp.isfinite(after), after, before),
        )
        return carry, is_change(change, before, after)

    start = jnp.asarray(logdensity(state.position))
    numbers = jnp.arange(min(_MAX_TRIALS, 16 * leaf.size), dtype=np.uint32)
    _, agreements = jax.lax.scan(
        trial, (leaf, start.astype(jnp.result_type(start, float))), numbers
    )
    return Requirement(
        agreements.all() | ~jnp.isfinite(start),
        f"{proposal.change_signature} disagrees with logdensity. It must return the log density "
        "after the move minus that before it, and -inf for a move that is forbidden.",
    )


def is_change(change: Scalar, before: Scalar, after: Scalar) -> Bool[Array, ""]:
    """Whether it is ``after − before`` up to rounding, or is rejected just as that would be."""
    rounding = 64 * np.finfo(np.float32).eps * (abs(before) + abs(after))
    is_close = abs(after - before - change) <= 1e-3 * (1 + abs(change)) + rounding
    return jnp.where(jnp.isfinite(after), is_close, ~jnp.isfinite(change))


def only_leaf(position: PyTree, user: str) -> tuple[Array, jax.tree_util.PyTreeDef]:
    leaves, structure = jax.tree.flatten(position)
    if len(leaves) != 1:
        raise ValueError(
            f"{user} moves one array, but the position has {len(leaves)}. Give each array its own "
            "block in jmcmc.Gibbs."
        )
    return leaves[0], structure


def _propose(
    proposal: LocalProposal, words: noise.Seed, logdensity: LogDensity, state: MetropolisState
) -> tuple[Edit, Scalar]:
    """An edit, and its change in the kernel's target."""
    assert proposal.change is not None
    (leaf,), lens = jax.tree.leaves(state.position), lens_of(logdensity)
    edit = proposal.edit(words, leaf, *(state.notes or [None]))
    arguments = proposal.change_arguments(edit, leaf.shape)
    change = jnp.asarray(proposal.change(lens.whole(state.position), *arguments))
    if change.shape:
        raise ValueError(
            f"{proposal.change_signature} must return a scalar, but it returned shape "
            f"{change.shape}. Sum its terms."
        )
    change = jnp.where(edit.values[0] == read(leaf, edit.sites[0]), 0.0, lens.scale * change)
    (support,) = as_target(logdensity, state.position).supports
    if not isinstance(support, ELEMENTWISE_SUPPORTS):
        return edit, jnp.where(support.contains(edit.applied_to(leaf)).all(), change, -jnp.inf)
    for site, value in zip(edit.sites, edit.values, strict=True):
        bounds = jax.tree.map(
            lambda bound, site=site: read(jnp.broadcast_to(bound, leaf.shape), site), support
        )
        change = jnp.where(bounds.contains(value), change, -jnp.inf)
    return edit, change
