"""A kernel's tunable parameters, and the geometry in which they are updated."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation.preconditioner import Dense, LowRank, Preconditioner
from jmcmc.core.arrays import cast_like, is_traced, matmul, replace, spoil, to_host
from jmcmc.core.chart import Chart
from jmcmc.core.target import LogDensity
from jmcmc.kernels.barker import Barker
from jmcmc.kernels.base import Kernel, infos_in
from jmcmc.kernels.conditional import Conditional
from jmcmc.kernels.euclidean import EuclideanKernel
from jmcmc.kernels.gibbs import Gibbs, RandomScan
from jmcmc.kernels.nuts import NUTS
from jmcmc.kernels.proposals import Asymmetric, Independent
from jmcmc.kernels.proposals.binary import InformedFlip
from jmcmc.kernels.proposals.local import LocalProposal
from jmcmc.kernels.pseudo_marginal import PseudoMarginal
from jmcmc.kernels.random_walk import RandomWalk
from jmcmc.kernels.sitewise import Sitewise
from jmcmc.kernels.tempering import ParallelTempering
from jmcmc.kernels.trajectory import TrajectoryKernel
from jmcmc.kernels.transport import Transport
from jmcmc.kernels.transport_maps import CouplingFlow

HAS_ACCEPT_STEP = RandomWalk | TrajectoryKernel | Barker | NUTS
"""In other continuous kernels nothing opposes a longer step, so their parameters are left alone."""
HAS_DENSITY = Asymmetric | Independent
COMPOSITE = Gibbs | RandomScan

_HOLDS_DATA = Conditional | Sitewise | LocalProposal
"""Their arrays describe the target, so that changing them would make the chain wrong."""
_LEFT_TO_WARMUP = InformedFlip | ParallelTempering | EuclideanKernel
_FIRST_ACCEPTANCE = 0.5
_MAX_RELATIVE_CHANGE = 0.03

_UNTIED = (
    "A proposal's draw and logdensity must hold the same parameters, or tuning would make them "
    "disagree and the chain wrong. Pass two methods of one Equinox module, as in "
    "Asymmetric(network.draw, network.logdensity)."
)


def split_parameters(kernel: Kernel) -> tuple[PyTree, PyTree]:
    """The kernel with ``None`` for all but the leaves to tune, and the rest."""
    parameters, rest = eqx.partition(kernel, _is_tuned(kernel))
    if not jax.tree.leaves(parameters):
        raise ValueError(
            f"The kernel, a {type(kernel).__name__}, has no parameters that a gradient can tune. "
            "A proposal must hold its weights as arrays in an Equinox module, not close over "
            "them. Other kernels are tuned by the warm-up of jmcmc.sample."
        )
    return parameters, rest


def _is_tuned(node: Any, is_block: bool = False) -> PyTree:
    """A prefix of ``node``, with booleans for leaves."""
    if isinstance(node, HAS_ACCEPT_STEP):
        # A composite is judged by its jumps, which for NUTS are as long at any step size.
        return not (is_block and isinstance(node, NUTS))
    if isinstance(node, _HOLDS_DATA | _LEFT_TO_WARMUP):
        return False
    if jax.tree_util.all_leaves([node]):
        return eqx.is_inexact_array(node)
    is_block |= isinstance(node, COMPOSITE)
    children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    return jax.tree.unflatten(
        structure, [None if child is None else _is_tuned(child, is_block) for child in children]
    )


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
        draw, logdensity = (
            jax.tree.unflatten(jax.tree.structure(copy), means)
            for copy in (proposal.draw, proposal.logdensity)
        )
        return replace(proposal, draw=draw, logdensity=logdensity)

    return _map_nodes(share, HAS_DENSITY, gradient)


def displace(parameters: PyTree, updates: PyTree, gain: Any = 1) -> PyTree:
    """Add ``gain`` × the updates. Those of a matrix or a flow's mean are in whitened coordinates.

    One learning rate then suits every target, whatever its scales and correlations.
    """

    def add(old: Any, update: Any) -> Any:
        return old + gain * update

    def move(old: Any, update: Any) -> Any:
        moved = jax.tree.map(add, old, update)
        if isinstance(old, CouplingFlow):
            return replace(moved, shift=add(old.shift, jnp.exp(old.log_scale) * update.shift))
        if isinstance(old, Preconditioner) and isinstance(old.mixing, Dense):
            matrix = _relative(old.mixing.matrix, update.mixing.matrix, gain)
            return replace(old, mixing=Dense(matrix))
        if isinstance(old, Preconditioner) and isinstance(old.mixing, LowRank):
            # The directions must stay orthonormal.
            return replace(moved, mixing=replace(moved.mixing, directions=old.mixing.directions))
        return moved

    def is_special(node: Any) -> bool:
        return isinstance(node, Preconditioner | CouplingFlow)

    # Averaging again guards against optimisers that are random, or that mask one copy.
    return tie(cast_like(jax.tree.map(move, parameters, updates, is_leaf=is_special), parameters))


def _relative(matrix: Any, update: Any, gain: Any) -> Any:
    """M exp(Δ), for a symmetric Δ: rotating the noise would change nothing."""
    change = update + update.T
    # Noise in d² entries adds up, so the typical eigenvalue is capped.
    change *= gain / jnp.sqrt(1 + (change**2).sum() / (len(matrix) * _MAX_RELATIVE_CHANGE**2))
    # These terms of the exponential are positive definite, so the result stays invertible.
    return matrix + matmul(matrix, change + matmul(change, change) / 2)


def rescale(
    parameters: PyTree, target: LogDensity, positions: PyTree, info: PyTree, is_last: Any
) -> PyTree:
    """Find rough scales, without gradients: where nothing is accepted, those say nothing."""
    if isinstance(parameters, Transport) and isinstance(parameters.map, CouplingFlow):
        chart = Chart.of(target, jax.tree.map(lambda leaf: leaf[0], positions))
        flow = parameters.map.standardised(chart.coordinates(positions))
        parameters = replace(parameters, map=flow)
    return _nudge_step_sizes(is_last, parameters, info)


def _nudge_step_sizes(is_last: Any, kernel: Any, info: PyTree) -> Any:
    nudge = partial(_nudge_step_sizes, is_last)
    if isinstance(kernel, COMPOSITE):
        return replace(kernel, kernels=tuple(map(nudge, kernel.kernels, info.blocks)))
    if isinstance(kernel, Transport | PseudoMarginal):
        return replace(kernel, kernel=nudge(kernel.kernel, info))
    if not isinstance(kernel, HAS_ACCEPT_STEP) or kernel.log_step_size is None:
        return kernel
    change = infos_in(info)[0].acceptance_probability.mean() - _FIRST_ACCEPTANCE
    if isinstance(kernel, TrajectoryKernel):
        # Each further swing of a trajectory is a local optimum, so start within the first.
        change -= is_last * jnp.log(kernel.num_steps)
    old = kernel.log_step_size
    return replace(kernel, log_step_size=old + change.astype(old.dtype))


def mean_log_step(kernel: EuclideanKernel, dimension: int) -> Any:
    """The log determinant of the map from noise to a small step, for each coordinate."""
    log_scale, mixing = kernel.preconditioner.log_scale, kernel.preconditioner.mixing
    total = kernel.log_step_size + (0 if log_scale is None else jnp.mean(log_scale))
    if isinstance(mixing, Dense):
        return total + jnp.linalg.slogdet(mixing.matrix)[1] / dimension
    return total if mixing is None else total + mixing.log_stretch.sum() / dimension
