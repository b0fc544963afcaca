"""The trajectory of NUTS, grown one leaf at a time.

Leaves are numbered as they are made, from 0 at the start. Leaves 2ᵏ to 2ᵏ⁺¹ − 1 form a *branch*,
which doubles the tree at one of its ends. Every aligned run of 2ʲ leaves is a subtree, and a branch
that holds a subtree with a U-turn is discarded: from there the same tree could not have grown.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jmcmc.core import noise
from jmcmc.core.arrays import select
from jmcmc.core.target import Scalar
from jmcmc.kernels.accept import is_nan_density
from jmcmc.kernels.base import seed_from
from jmcmc.kernels.euclidean import Point, Vector
from jmcmc.kernels.integrator import Leapfrog, Phase, has_diverged, log_ratio

Flag = Bool[Array, ""]
Count = Int[Array, ""]

MAX_ENERGY_ERROR = 1000.0
# Weights are relative to the start. Sums of capped ones fit float32, and a chain that has
# converged meets the cap with probability e⁻⁶⁰.
_MAX_LOG_WEIGHT = 60.0


class Report(NamedTuple):
    """What the leaves met while the tree was growing."""

    num_steps: Count
    total_acceptance: Scalar
    is_outside: Flag
    is_nan: Flag
    is_divergent: Flag


class Tree(NamedTuple):
    size: Count
    """The next leaf's number. It counts on after growth stops, so mapped chains can share it."""
    is_growing: Flag
    step_size: Scalar
    """Negative while ``front`` is the end that is earlier in time."""
    front: Phase
    back: Phase
    velocity_sum: Vector
    checkpoints: Float[Array, "max_depth 2 dimension"]
    """Slot j: the velocity, and the sum up to it, of the last leaf with j trailing zero bits."""
    chosen: Point
    weight: Scalar
    branch_chosen: Point
    branch_weight: Scalar
    seed: noise.Seed
    uniform: Scalar
    """For the next leaf. Drawn ahead, or XLA would copy the generator into each of its users."""
    report: Report


def plant(start: Phase, step_size: Scalar, uniforms: Float[Array, "3"], max_depth: int) -> Tree:
    """A tree of one leaf. The velocity is symmetric, so the first branch may always go forwards."""
    zero, no = jnp.zeros_like(start.point.logdensity), jnp.zeros((), bool)
    return Tree(
        size=jnp.ones((), np.int32),
        is_growing=~no,
        step_size=step_size,
        front=_as_end(start),
        back=_as_end(start),
        velocity_sum=start.velocity,
        checkpoints=jnp.zeros((max_depth, 2, start.velocity.size), start.velocity.dtype),
        chosen=start.point,
        weight=zero + 1,
        branch_chosen=start.point,
        branch_weight=zero,
        seed=seed_from(uniforms[1:]),
        uniform=uniforms[0],
        report=Report(jnp.zeros((), np.int32), zero, no, no, no),
    )


def grow(tree: Tree, leapfrog: Leapfrog, start: Point) -> Tree:
    """Add a leaf. Once the tree has stopped growing, ``chosen`` and ``report`` stay as they are."""
    # A stopped tree stands still, rather than run off to where the density may be slow to compute.
    leaf = leapfrog._replace(step_size=tree.step_size * tree.is_growing).integrate(tree.front, 1)
    is_outside = leaf.point.logdensity == -jnp.inf
    is_nan = is_nan_density(leaf.point.logdensity)
    is_divergent = has_diverged(start, leaf, MAX_ENERGY_ERROR)
    is_broken = is_outside | is_nan | is_divergent
    weight = jnp.where(is_broken, 0, jnp.exp(jnp.minimum(log_ratio(start, leaf), _MAX_LOG_WEIGHT)))
    found = Report(jnp.int32(1), jnp.minimum(weight, 1), is_outside, is_nan, is_divergent)
    report = Report(*(old + new for old, new in zip(tree.report, found, strict=True)))

    # A leaf takes over its branch in proportion to its weight. A whole branch takes over the tree
    # with probability min(1, branch weight / tree weight). At its last leaf one uniform does both.
    number = tree.size
    ends_branch = number & (number + 1) == 0
    branch_weight = tree.branch_weight + weight
    threshold = tree.uniform * jnp.maximum(branch_weight, ends_branch * tree.weight)

    velocity_sum = tree.velocity_sum + leaf.velocity
    checkpoint = jnp.stack([leaf.velocity, velocity_sum])
    checkpoints = lax.dynamic_update_index_in_dim(
        tree.checkpoints, checkpoint, _trailing_zeros(number), 0, allow_negative_indices=False
    )

    def check_subtree(depth: Count, is_discarded: Flag) -> Flag:
        slot = _trailing_zeros(number + 1 - (1 << depth))
        velocity, sum_to_it = lax.dynamic_index_in_dim(
            checkpoints, slot, keepdims=False, allow_negative_indices=False
        )
        return is_discarded | _has_turned(velocity, tree.velocity_sum - sum_to_it, leaf.velocity)

    deepest_subtree = _trailing_zeros(number + 1) - ends_branch
    is_discarded = lax.fori_loop(2, deepest_subtree + 1, check_subtree, is_broken)
    grown = tree._replace(
        size=number + 1,
        is_growing=tree.is_growing & ~is_discarded,
        front=_as_end(leaf),
        velocity_sum=velocity_sum,
        checkpoints=checkpoints,
        branch_chosen=select(threshold <= weight, leaf.point, tree.branch_chosen),
        branch_weight=branch_weight,
        uniform=noise.uniform(noise.threefry(tree.seed, number, 0), tree.uniform.dtype),
        report=select(tree.is_growing, report, tree.report),
    )
    return lax.cond(ends_branch, lambda: _graft(grown, threshold), lambda: grown)


def _graft(tree: Tree, threshold: Scalar) -> Tree:
    """Join the finished branch to the tree, and choose the end at which the next will grow."""
    front, back = tree.front, tree.back
    inner_sum = tree.velocity_sum - back.velocity - front.velocity
    has_turned = (tree.size > 2) & _has_turned(back.velocity, inner_sum, front.velocity)
    takes_over = tree.is_growing & (threshold <= tree.branch_weight)
    # The first leaf of a branch is always chosen, which frees its uniform to pick the end.
    reverses = tree.uniform <= 0.5
    return tree._replace(
        is_growing=tree.is_growing & ~has_turned & (tree.size < 2 ** len(tree.checkpoints)),
        step_size=jnp.where(reverses, -tree.step_size, tree.step_size),
        front=select(reverses, back, front),
        back=select(reverses, front, back),
        chosen=select(takes_over, tree.branch_chosen, tree.chosen),
        weight=tree.weight + tree.branch_weight,
        branch_weight=jnp.zeros_like(tree.weight),
    )


def _has_turned(first_velocity: Vector, inner_sum: Vector, last_velocity: Vector) -> Flag:
    """Whether either end moves against the sum of the velocities strictly between them.

    With the ends in the sum, a doubling can leap from under half an orbit of a Gaussian to over a
    whole one, and the turn is missed. Without them it cannot. Two leaves never count as turned.
    """
    return (jnp.sum(inner_sum * first_velocity) < 0) | (jnp.sum(inner_sum * last_velocity) < 0)


def _as_end(phase: Phase) -> Phase:
    """Only what the integrator needs in order to go on."""
    return phase._replace(point=Point(phase.point.coordinates, None, None))  # type: ignore[arg-type]


def _trailing_zeros(number: Count) -> Count:
    return lax.population_count(~number & (number - 1))
