"""Pseudo-marginal Metropolis-Hastings (Beaumont, 2003; Andrieu and Roberts, 2009)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.pseudo_marginal import NoisyWalkAdaptation
from jmcmc.core import noise
from jmcmc.core.arrays import replace, select
from jmcmc.core.target import LogDensity, Scalar
from jmcmc.kernels.base import Info, Kernel, State
from jmcmc.kernels.estimates import estimate_of
from jmcmc.kernels.metropolis import Metropolis
from jmcmc.kernels.proposals import Asymmetric, Independent, Symmetric
from jmcmc.kernels.random_walk import RandomWalk

_REDRAW_PROBABILITY = 0.125


class PseudoMarginalState(NamedTuple):
    inner: State
    seed: noise.Seed
    """Of the estimate that was accepted. Keeping it is what makes the chain exact."""

    @property
    def position(self) -> PyTree:
        return self.inner.position

    @property
    def logdensity(self) -> Scalar:
        return self.inner.logdensity


class PseudoMarginalInfo(NamedTuple):
    transition: Info
    is_redraw: Bool[Array, ""]
    """Only a new estimate was proposed. How often those are accepted measures the noise."""


class PseudoMarginal(Kernel):
    """Metropolis on a ``NoisyDensity``. The draws are exact, however noisy the estimate.

    Chains stick when the log estimate's standard deviation is much above 1.5.

    Args:
        kernel: A ``RandomWalk``, which is the default and tunes itself, or a ``Metropolis``.

    >>> kernel = PseudoMarginal(jmcmc.RandomWalk(scale=0.5))
    """

    kernel: RandomWalk | Metropolis

    def __init__(self, kernel: Any = None) -> None:
        self.kernel = RandomWalk() if kernel is None else kernel
        proposal = self.kernel.proposal if isinstance(self.kernel, Metropolis) else None
        if not (self._is_walk or isinstance(proposal, Symmetric | Asymmetric | Independent)):
            raise TypeError(
                "kernel must be a RandomWalk, or a Metropolis with a Symmetric, Asymmetric or "
                f"Independent proposal, but it is {kernel!r:.60}. Others read the density in ways "
                "that noise would bias."
            )
        if isinstance(self.kernel, Metropolis) and self.kernel.num_moves not in (None, 1):
            raise ValueError(
                "Each move needs its own estimate, so num_moves must be 1. Pass thin to sample."
            )

    @property
    def _is_walk(self) -> bool:
        return isinstance(self.kernel, RandomWalk)

    def init(self, key: Array, logdensity: LogDensity, position: PyTree) -> PseudoMarginalState:
        seed = noise.seed_of(key)
        estimate = estimate_of(logdensity, seed, is_of_logarithm=False)
        return PseudoMarginalState(self.kernel.init(key, estimate, position), seed)

    def refresh(
        self, logdensity: LogDensity, state: PseudoMarginalState, position: PyTree
    ) -> PseudoMarginalState:
        estimate = estimate_of(logdensity, state.seed, is_of_logarithm=False)
        return state._replace(inner=self.kernel.refresh(estimate, state.inner, position))

    def step(
        self, key: Array, logdensity: LogDensity, state: PseudoMarginalState
    ) -> tuple[PseudoMarginalState, PseudoMarginalInfo]:
        move_key, estimate_key, redraw_key = noise.keys(noise.seed_of(key), 0, np.arange(3))
        seed, kernel, is_redraw = noise.seed_of(estimate_key), self.kernel, jnp.zeros((), bool)
        if isinstance(kernel, RandomWalk):
            is_redraw = noise.seed_of(redraw_key)[0] < np.uint32(_REDRAW_PROBABILITY * 2**32)
            log_step_size = jnp.where(is_redraw, -jnp.inf, kernel.log_step_size)
            kernel = replace(kernel, log_step_size=log_step_size)
        estimate = estimate_of(logdensity, seed, is_of_logarithm=False)
        inner, info = kernel.step(move_key, estimate, state.inner)
        state = PseudoMarginalState(inner, select(info.is_accepted, seed, state.seed))
        return state, PseudoMarginalInfo(info, is_redraw)

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        if not isinstance(self.kernel, RandomWalk):
            return Adaptation()
        chart = self.kernel.landscape(logdensity, position).chart
        return NoisyWalkAdaptation(chart, _REDRAW_PROBABILITY)
