"""Refusing the derivatives of an expectation that reweighting would get wrong."""

import dataclasses

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_floating, is_traced
from jmcmc.core.vetting import Mask, vetted_zero
from jmcmc.learning.gradients.integrand import Integrand
from jmcmc.learning.gradients.jumps import moving_jumps
from jmcmc.learning.gradients.walls import has_moving_wall

_WALL = (
    "The log density drops to -inf or NaN at a wall that moves with what is being differentiated, "
    "so the gradient would miss the mass that crosses it. Declare the bound with support, as in "
    "support=jmcmc.support.interval(0, theta), or change variables so that the wall stands still."
)
_JUMP = (
    "{name} jumps at a place that moves with what is being differentiated, so the gradient would "
    "miss the mass that crosses it. Smooth the step, as with a sigmoid, or change variables so "
    "that it stands still. A bound in support that moves carries every step along with it."
)
_KINK = (
    "{name} has a kink at a place that moves with what is being differentiated, so a derivative "
    "of order {order} would miss the mass that crosses it. Lower orders are right. Smooth the "
    "kink, as with softplus for relu, or take finite differences of the order below."
)


def validity(integrand: Integrand, draws: PyTree, is_thorough: bool = False) -> AnyArray:
    """Zero. Where a derivative would be wrong, this one's raises, or under tracing is NaN."""
    is_continuous = any(is_floating(leaf) and leaf.size for leaf in jax.tree.leaves(draws))
    if is_continuous and is_traced(integrand):
        return vetted_zero(_Search(is_thorough), (integrand, draws))
    return np.zeros((), np.float32)


@dataclasses.dataclass(frozen=True)
class _Search:
    is_thorough: bool

    def __call__(self, both: tuple[Integrand, PyTree], masks: tuple[Mask, ...]) -> dict[str, Array]:
        (integrand, draws), order, faults = both, len(masks), {}
        masks = tuple(mask[: len(jax.tree.leaves(integrand))] for mask in masks)
        of_target = masks[-1][: len(jax.tree.leaves(integrand.target))]
        if order == 1 and any(of_target) and integrand.target.is_exact:
            faults[_WALL] = has_moving_wall(integrand.target, draws, of_target)
        for name, is_found in moving_jumps(integrand, draws, masks, self.is_thorough).items():
            faults[(_JUMP if order == 1 else _KINK).format(name=name, order=order)] = is_found
        return faults
