"""The No-U-Turn sampler (Hoffman and Gelman, 2014), with multinomial selection (Betancourt, 2017).

The recursion of the papers is flattened into ``begin``, ``extend`` and ``finish``, where ``extend``
is one leapfrog step. ``nuts_tree`` grows the trajectory.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from jmcmc.adaptation.base import Adaptation
from jmcmc.adaptation.gradient import GradientAdaptation
from jmcmc.adaptation.preconditioner import from_scale
from jmcmc.core.inputs import as_count
from jmcmc.core.noise import Noise, NoiseShape
from jmcmc.core.target import LogDensity
from jmcmc.kernels import nuts_tree
from jmcmc.kernels.base import Info, StepwiseKernel
from jmcmc.kernels.euclidean import (
    EuclideanKernel,
    EuclideanState,
    as_fraction,
    jittered,
    log_of_step_size,
)
from jmcmc.kernels.integrator import Leapfrog, newtonian_kick
from jmcmc.kernels.nuts_tree import Tree

_DEEPEST = 30


class NUTS(EuclideanKernel, StepwiseKernel):
    """Double a Hamiltonian trajectory until it turns on itself, and choose one of its points.

    Args:
        step_size, scale, jitter, target_acceptance: As for ``HMC``.
        max_depth: A trajectory takes at most 2 ** max_depth − 1 steps.

    ``Info.acceptance_probability`` is the mean over the trajectory, and ``Info.is_accepted`` says
    whether the chain moved.

    >>> kernel = NUTS(max_depth=8)
    """

    max_depth: int = eqx.field(static=True)
    jitter: float | None = eqx.field(static=True)
    target_acceptance: float = eqx.field(static=True)

    def __init__(
        self,
        step_size: Any = 0.25,
        *,
        scale: Any = None,
        max_depth: int = 10,
        jitter: float | None = None,
        target_acceptance: float = 0.9,
    ) -> None:
        self.log_step_size = log_of_step_size(step_size)
        self.preconditioner = from_scale(scale)
        self.max_depth = as_count("max_depth", max_depth)
        if self.max_depth > _DEEPEST:
            raise ValueError(
                f"max_depth must be at most {_DEEPEST}, but it is {max_depth}. "
                "It counts doublings of the trajectory, not steps."
            )
        self.jitter = None if jitter is None else as_fraction("jitter", jitter)
        self.target_acceptance = as_fraction("target_acceptance", target_acceptance, exceeds=0)

    def noise_shape(self, state: EuclideanState) -> NoiseShape:
        coordinates = state.point.coordinates
        return NoiseShape(coordinates.size, 4, coordinates.dtype)

    def begin(self, noise: Noise, logdensity: LogDensity, state: EuclideanState) -> Tree:
        """A trajectory of one point. It holds all that the transition needs from ``noise``."""
        step_size = jittered(self.step_size, self.jitter, noise.uniform[0])
        start = self._leapfrog(logdensity, state, step_size).launch(state.point, noise.normal)
        return nuts_tree.plant(start, step_size, noise.uniform[1:], self.max_depth)

    def extend(self, logdensity: LogDensity, state: EuclideanState, tree: Tree) -> Tree:
        """One leapfrog step. Once the tree has stopped growing, its result stays as it is."""
        leapfrog = self._leapfrog(logdensity, state, tree.step_size)
        return nuts_tree.grow(tree, leapfrog, state.point)

    def finish(
        self, logdensity: LogDensity, state: EuclideanState, tree: Tree
    ) -> tuple[EuclideanState, Info]:
        """The chosen point. ``state`` is the one that the tree began at."""
        report = tree.report
        info = Info(
            is_accepted=jnp.any(tree.chosen.coordinates != state.point.coordinates),
            acceptance_probability=report.total_acceptance / report.num_steps,
            is_outside=report.is_outside,
            is_nan=report.is_nan,
            is_divergent=report.is_divergent,
            num_evaluations=report.num_steps,
        )
        return self.landscape(logdensity, state.position).state(tree.chosen), info

    def adaptation(self, logdensity: LogDensity, position: PyTree) -> Adaptation:
        return GradientAdaptation(
            self.landscape(logdensity, position).chart,
            target_acceptance=self.target_acceptance,
            jitter=0.1,
            tunes_length=False,
            stops_at_walls=True,
        )

    def _leapfrog(self, logdensity: LogDensity, state: EuclideanState, step_size: Any) -> Leapfrog:
        landscape = self.landscape(logdensity, state.position)
        return Leapfrog(landscape, self.preconditioner, newtonian_kick, step_size)
