"""Warm-up for Metropolis on discrete spaces."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation, Schedule
from jmcmc.adaptation.step_size import acceptance_surplus
from jmcmc.core.arrays import AnyArray, replace

_TARGET_ACCEPTANCE = 0.574
_MAX_LOGIT_RATE = 4.0


class MoveAdaptation(Adaptation):
    """For moves of single sites. Windows must give every site its turns.

    A chain that is never rejected may alternate between two halves of its space, and thinning would
    then show only one. So the kernel is lazy until it meets a move that it may well reject.
    """

    num_sites: int = eqx.field(static=True)
    num_moves: int = eqx.field(static=True)
    is_sweep: bool = eqx.field(static=True)

    def schedule(self, num_chains: int) -> Schedule:
        sweep = -(-self.num_sites // self.num_moves)
        first = max(128, 16 * sweep)
        return Schedule(first, 2 * first, longest=max(2048, 8 * first), closing=0, rows=16)

    def prepare(self, kernel: Any) -> Any:
        kernel = replace(kernel, num_moves=self.num_moves, is_sweep=self.is_sweep)
        return replace(kernel, is_lazy=np.array(True))

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        may_reject = (gain > 0) & (infos.acceptance_probability < 0.9).any()
        return replace(kernel, is_lazy=kernel.is_lazy & ~may_reject)


class RateAdaptation(Adaptation):
    """For a proposal with a ``logit_rate``, which is steered by the rate of acceptance."""

    def schedule(self, num_chains: int) -> Schedule:
        return super().schedule(num_chains)._replace(closing=64)

    def nudge(self, kernel: Any, infos: PyTree, gain: AnyArray) -> Any:
        surplus = acceptance_surplus(infos.acceptance_probability.mean(), _TARGET_ACCEPTANCE)
        before = kernel.proposal.logit_rate
        after = jnp.minimum(before + gain * surplus, jnp.maximum(before, _MAX_LOGIT_RATE))
        return replace(kernel, proposal=replace(kernel.proposal, logit_rate=after))
