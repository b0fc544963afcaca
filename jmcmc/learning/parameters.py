"""A kernel's tunable parameters, and the geometry in which they are updated."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation.preconditioner import Dense, LowRank, Preconditioner
from jmcmc.core.arrays import is_traced, matmul, replace, spoil, to_host
from jmcmc.kernels.barker import Barker
from jmcmc.kernels.base import Kernel
from jmcmc.kernels.euclidean import EuclideanKernel
from jmcmc.kernels.nuts import NUTS
from jmcmc.kernels.proposals import Asymmetric, Independent
from jmcmc.kernels.random_walk import RandomWalk
from jmcmc.kernels.trajectory import TrajectoryKernel

HAS_ACCEPT_STEP = RandomWalk | TrajectoryKernel | Barker | NUTS
"""In other continuous kernels nothing opposes a longer step, so their parameters are left alone."""
HAS_DENSITY = Asymmetric | Independent

_UNTIED = (
    "A proposal's draw and logdensity must hold the same parameters, or tuning would make them "
    "disagree and the chain wrong. Pass two methods of one Equinox module, as in "
    "Asymmetric(network.draw, network.logdensity)."
)


def split_parameters(kernel: Kernel) -> tuple[PyTree, PyTree]:
    """The kernel with ``None`` for all but the leaves to tune, and the rest."""

    def is_fixed(node: Any) -> bool:
        return isinstance(node, EuclideanKernel) and not isinstance(node, HAS_ACCEPT_STEP)

    is_tuned = jax.tree.map(eqx.is_inexact_array, kernel, is_leaf=is_fixed)
    parameters, rest = eqx.partition(kernel, is_tuned)
    if not jax.tree.leaves(parameters):
        raise ValueError(
            f"The kernel, a {type(kernel).__name__}, has no parameters that a gradient can tune. "
            "A proposal must hold its weights as arrays in an Equinox module, not close over "
            "them. Kernels with no accept step are tuned by the warm-up of jmcmc.sample."
        )
    return parameters, rest


def _map_nodes(function: Any, kind: Any, tree: PyTree) -> PyTree:
    def is_node(node: Any) -> bool:
        return isinstance(node, kind)

    return jax.tree.map(lambda x: function(x) if is_node(x) else x, tree, is_leaf=is_node)


def _copies(proposal: HAS_DENSITY) -> tuple[list, list]:
    return jax.tree.leaves(proposal.draw), jax.tree.leaves(proposal.logdensity)


def check_ties(parameters: PyTree) -> PyTree:
    """Raise unless each proposal's two copies of its weights agree. Under tracing, spoil them."""

    def check(proposal: HAS_DENSITY) -> HAS_DENSITY:
        first, second = to_host(_copies(proposal))
        if [leaf.shape for leaf in first] != [leaf.shape for leaf in second]:
            raise ValueError(_UNTIED)
        are_equal = np.True_
        for one, other in jax.lax.stop_gradient(list(zip(first, second, strict=True))):
            are_equal &= (one == other).all()
        if is_traced(are_equal):
            return spoil(proposal, are_equal)
        if not are_equal:
            raise ValueError(_UNTIED)
        return proposal

    return _map_nodes(check, HAS_DENSITY, parameters)


def tie(gradient: PyTree) -> PyTree:
    """Share the gradient equally between the two copies, so that they stay equal."""

    def share(proposal: HAS_DENSITY) -> HAS_DENSITY:
        means = [(one + other) / 2 for one, other in zip(*_copies(proposal), strict=True)]
        draw, logdensity = map(jax.tree.structure, (proposal.draw, proposal.logdensity))
        return replace(proposal, draw=draw.unflatten(means), logdensity=logdensity.unflatten(means))

    return _map_nodes(share, HAS_DENSITY, gradient)


def displace(parameters: PyTree, updates: PyTree) -> PyTree:
    """Add the updates, except that a matrix M becomes about M (I + Δ).

    A relative update acts in whitened coordinates, so one learning rate suits every covariance.
    """

    def move(old: Any, update: Any) -> Any:
        if not isinstance(old, Preconditioner):
            return (old + update).astype(old.dtype)
        if isinstance(old.mixing, Dense):
            return replace(old, mixing=Dense(_relative(old.mixing.matrix, update.mixing.matrix)))
        moved = jax.tree.map(move, old, update)
        if isinstance(old.mixing, LowRank):  # The directions must stay orthonormal.
            return replace(moved, mixing=replace(moved.mixing, directions=old.mixing.directions))
        return moved

    # Averaging again guards against optimisers that are random, or that mask one copy.
    return tie(
        jax.tree.map(move, parameters, updates, is_leaf=lambda x: isinstance(x, Preconditioner))
    )


def _relative(matrix: Any, update: Any) -> Any:
    identity = np.eye(len(matrix), dtype=matrix.dtype)
    # Noise in d² entries has a norm that grows like √d. Rotations would change nothing.
    weights = identity + (1 - identity) / len(matrix) ** 0.5
    change = (weights * (update + update.T) / 2).astype(matrix.dtype)
    # These terms of the exponential are positive definite, so the result stays invertible.
    return matmul(matrix, identity + change + matmul(change, change) / 2)


def shift_step_sizes(parameters: PyTree, change: Any) -> PyTree:
    def shift(kernel: Any) -> Any:
        log_step_size = kernel.log_step_size + change.astype(kernel.log_step_size.dtype)
        return replace(kernel, log_step_size=log_step_size)

    return _map_nodes(shift, HAS_ACCEPT_STEP, parameters)


def mean_log_step(kernel: EuclideanKernel, dimension: int) -> Any:
    """The log determinant of the map from noise to a small step, for each coordinate."""
    log_scale, mixing = kernel.preconditioner.log_scale, kernel.preconditioner.mixing
    total = kernel.log_step_size + (0 if log_scale is None else jnp.mean(log_scale))
    if isinstance(mixing, Dense):
        return total + jnp.linalg.slogdet(mixing.matrix)[1] / dimension
    return total if mixing is None else total + mixing.log_stretch.sum() / dimension
