"""A kernel's tunable parameters, and the geometry in which they are updated."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation.preconditioner import Dense, LowRank, Preconditioner
from jmcmc.core.arrays import cast_like, is_traced, matmul, replace, spoil, to_host
from jmcmc.core.trees import map_nodes
from jmcmc.kernels.barker import Barker
from jmcmc.kernels.base import Kernel
from jmcmc.kernels.elliptical import EllipticalSlice
from jmcmc.kernels.euclidean import EuclideanKernel
from jmcmc.kernels.langevin import LangevinKernel
from jmcmc.kernels.nuts import NUTS
from jmcmc.kernels.proposals import Asymmetric, Independent
from jmcmc.kernels.proposals.local import LocalProposal
from jmcmc.kernels.random_walk import RandomWalk
from jmcmc.kernels.tempering import ParallelTempering
from jmcmc.kernels.trajectory import TrajectoryKernel
from jmcmc.kernels.transport_maps import CouplingFlow

HAS_ACCEPT_STEP = RandomWalk | TrajectoryKernel | Barker | NUTS
HAS_DENSITY = Asymmetric | Independent

_MAX_RELATIVE_CHANGE = 0.03

_UNTIED = (
    "A proposal's draw and logdensity must hold the same parameters, or tuning would make them "
    "disagree and the chain wrong. Pass two methods of one Equinox module, as in "
    "Asymmetric(network.draw, network.logdensity)."
)


def split_parameters(kernel: Kernel) -> tuple[PyTree, PyTree]:
    """The kernel with ``None`` for all but the leaves to tune, and the rest."""
    return eqx.partition(kernel, _is_tuned(kernel))


def checked_parameters(kernel: Kernel) -> tuple[PyTree, PyTree]:
    """``split_parameters``, for a kernel that a user has asked to tune."""
    parameters, rest = split_parameters(kernel)
    if not jax.tree.leaves(parameters):
        reason = _reason_to_fix(getattr(kernel, "proposal", kernel)) or (
            "A kernel or proposal must hold its parameters as floating arrays in an Equinox "
            "module, not as Python numbers or in a closure."
        )
        raise ValueError(f"The kernel has no parameters to tune. {reason}")
    return _check_ties(parameters), rest


def _reason_to_fix(node: Any) -> str | None:
    """Why its arrays are not parameters."""
    if isinstance(node, LocalProposal) or (isinstance(node, Kernel) and not node.is_tunable):
        return f"Any arrays in a {type(node).__name__} are data or fixed settings."
    if isinstance(node, EllipticalSlice) and node.loglikelihood is not None:
        return "With a loglikelihood, the mean and the scale are those of the prior."
    if isinstance(node, LangevinKernel) and node.schedule is not None:
        return "A schedule sets its step size. Give a number instead."
    return None


def _is_tuned(node: Any) -> PyTree:
    """A prefix of ``node``, with booleans for leaves."""
    if _reason_to_fix(node):
        return False
    if jax.tree_util.all_leaves([node]):
        return eqx.is_inexact_array(node)
    mask = jax.tree.map(_is_tuned, node, is_leaf=lambda child: child is not node)
    if isinstance(node, LowRank):  # They must stay orthonormal.
        return replace(mask, directions=False)
    if isinstance(node, ParallelTempering):
        has_free_rung = not node.keeps_ends or len(node.first_gaps(None)) > 1
        return replace(mask, log_gaps=has_free_rung, reference=False, modes=False)
    return mask


def _copies(proposal: HAS_DENSITY) -> tuple[list, list]:
    return jax.tree.leaves(proposal.draw), jax.tree.leaves(proposal.logdensity)


def _check_ties(parameters: PyTree) -> PyTree:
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

    return map_nodes(check, parameters, HAS_DENSITY)


def tie(gradient: PyTree) -> PyTree:
    """Share the gradient equally between the two copies, so that they stay equal."""

    def share(proposal: HAS_DENSITY) -> HAS_DENSITY:
        means = [(one + other) / 2 for one, other in zip(*_copies(proposal), strict=True)]
        draw, logdensity = (
            jax.tree.unflatten(jax.tree.structure(copy), means)
            for copy in (proposal.draw, proposal.logdensity)
        )
        return replace(proposal, draw=draw, logdensity=logdensity)

    return map_nodes(share, gradient, HAS_DENSITY)


def displace(parameters: PyTree, updates: PyTree, gain: Any = 1) -> PyTree:
    """Add ``gain`` × the updates. Those of a matrix or a mean are in whitened coordinates.

    One learning rate then suits every target, whatever its scales and correlations.
    """

    def add(old: Any, update: Any) -> Any:
        return old + gain * update

    def move(old: Any, update: Any) -> Any:
        moved = jax.tree.map(add, old, update)
        if isinstance(old, CouplingFlow):
            return replace(moved, shift=add(old.shift, jnp.exp(old.log_scale) * update.shift))
        if isinstance(old, Preconditioner) and isinstance(old.mixing, Dense):
            # Rotating the noise would change nothing.
            return _sheared(old, update.mixing.matrix + update.mixing.matrix.T, gain)
        if isinstance(old, EllipticalSlice) and old.mean is not None:
            return _move_ellipses(old, update, gain)
        if isinstance(old, ParallelTempering):
            if jax.tree.leaves(old.kernel):
                rungs = jax.vmap(displace, (0, 0, None))(old.kernel, update.kernel, gain)
                moved = replace(moved, kernel=rungs)
            return within_ends(moved, old)
        return moved

    def is_special(node: Any) -> bool:
        return isinstance(node, Preconditioner | CouplingFlow | EllipticalSlice | ParallelTempering)

    # Averaging again guards against optimisers that are random, or that mask one copy.
    return tie(cast_like(jax.tree.map(move, parameters, updates, is_leaf=is_special), parameters))


def _sheared(old: Preconditioner, change: Any, gain: Any) -> Preconditioner:
    """With M exp(change) for its matrix M."""
    assert isinstance(old.mixing, Dense)
    matrix = old.mixing.matrix
    # Noise in d² entries adds up, so the typical eigenvalue is capped.
    change *= gain / jnp.sqrt(1 + (change**2).sum() / (len(matrix) * _MAX_RELATIVE_CHANGE**2))
    # These terms of the exponential have no real root, so the result stays invertible.
    return replace(old, mixing=Dense(matrix + matmul(matrix, change + matmul(change, change) / 2)))


def _move_ellipses(old: EllipticalSlice, update: EllipticalSlice, gain: Any) -> EllipticalSlice:
    moved, before = jax.tree.map(lambda leaf, by: leaf + gain * by, old, update), old.preconditioner
    if isinstance(change := update.preconditioner.mixing, Dense):  # It must stay triangular.
        moved = replace(moved, preconditioner=_sheared(before, jnp.tril(change.matrix), gain))
    if old.mean.shape:
        shift = before.push(update.mean)
    else:
        shift = jnp.mean(replace(before, mixing=None).push(update.mean))
    return replace(moved, mean=old.mean + gain * old.step_size * shift)


def within_ends(moved: ParallelTempering, old: ParallelTempering) -> ParallelTempering:
    """With the hottest temperature of ``old``, if the user chose that."""
    if not old.keeps_ends or old.log_gaps is None or moved.log_gaps is None:
        return moved
    growth = jax.nn.logsumexp(moved.log_gaps) - jax.nn.logsumexp(old.log_gaps)
    return replace(moved, log_gaps=moved.log_gaps - growth)


def mean_log_step(kernel: EuclideanKernel, dimension: int) -> Any:
    """The log determinant of the map from noise to a small step, for each coordinate."""
    log_scale, mixing = kernel.preconditioner.log_scale, kernel.preconditioner.mixing
    total = kernel.log_step_size + (0 if log_scale is None else jnp.mean(log_scale))
    if isinstance(mixing, Dense):
        return total + jnp.linalg.slogdet(mixing.matrix)[1] / dimension
    return total if mixing is None else total + mixing.log_stretch.sum() / dimension
