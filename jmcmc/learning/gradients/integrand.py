"""A function and a target, evaluated at draws that stay put while their parameters move."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import PyTree

from jmcmc.core.arrays import is_floating
from jmcmc.core.chart import Chart
from jmcmc.core.guard import refuse_derivative, sensitivity
from jmcmc.core.staging import Staged, stage
from jmcmc.core.support import Support
from jmcmc.core.target import Scalar, Target, stage_target
from jmcmc.core.trees import leading_size, num_scalars, take

_NUMBERS_IN_A_CHUNK = 2**20
_NO_EXACT_DENSITY = (
    "The gradient of an expectation needs the exact log density, which a NoisyDensity lacks. "
    "Make the estimate's random numbers part of the position instead."
)


class Integrand(NamedTuple):
    """All that an expectation depends on. Its floating leaves are the parameters."""

    target: Target
    f: Staged

    def __call__(self, draw: PyTree) -> tuple[Scalar, PyTree]:
        """The log density and ``f`` at a draw, which follows any bound that moves."""
        leaves, structure = jax.tree.flatten(draw)
        leaves, log_jacobians = zip(*map(_follow, self.target.supports, leaves), strict=True)
        position = jax.tree.unflatten(structure, leaves)
        return self.logdensity(position) + sum(log_jacobians), self.f(position)

    def logdensity(self, position: PyTree) -> Scalar:
        if self.target.is_exact:
            return self.target.logdensity(position)
        return refuse_derivative(jnp.zeros(()), sensitivity(self.target), _NO_EXACT_DENSITY)


def _follow(support: Support, leaf: Array) -> tuple[Array, Any]:
    """The same value, with the derivative that keeps its unconstrained coordinates fixed."""
    if not (jax.tree.leaves(support) and is_floating(leaf)):
        return leaf, 0
    free = stop_gradient(support).unconstrain(leaf)
    moved = support.constrain(free).astype(leaf.dtype)
    return leaf + (moved - stop_gradient(moved)), jnp.sum(support.log_jacobian(free))


def stage_integrand(
    f: Callable[..., Any],
    logdensity: Callable[..., Any],
    position: PyTree,
    args: Any,
    support: PyTree,
) -> Integrand:
    """Trace and check both functions. Only the position's shapes are read."""

    def as_float(leaf: Any) -> Array:
        if not eqx.is_array_like(leaf) or np.iscomplexobj(leaf):
            raise TypeError(f"f must return real numbers, but it returned {leaf!r:.80}.")
        return jnp.asarray(leaf, jnp.promote_types(jnp.result_type(leaf, float), np.float32))

    def checked(position: PyTree) -> PyTree:
        try:
            values = f(position)
        except TypeError as error:
            error.add_note("jmcmc calls f(position), without args. Close over anything else.")
            raise
        return jax.tree.map(as_float, values)

    staged = stage(checked, position, differentiable=True)
    if not jax.tree.leaves(staged.output):
        raise TypeError(f"f must return real numbers, but it returned {staged.output!r}.")
    return Integrand(stage_target(logdensity, position, args, support), staged)


def chunk_size(*trees: PyTree) -> int:
    """How many draws to evaluate at once, so that memory does not grow with draws × data."""
    return int(np.clip(_NUMBERS_IN_A_CHUNK // max(num_scalars(trees), 1), 32, 4096))


def at_most(count: int, draws: PyTree) -> PyTree:
    """Evenly spaced among pooled draws."""
    return take(draws, slice(None, None, -(-leading_size(draws) // count)))


class Continuous(NamedTuple):
    """The target near a draw, as a function of the coordinates of its floating leaves."""

    target: Target
    draw: PyTree

    def coordinates(self) -> Array:
        return stop_gradient(self._chart.coordinates(self._floats))

    def position(self, coordinates: Array) -> PyTree:
        return self._with(self._chart.position(coordinates))

    def logdensity(self, coordinates: Array) -> Scalar:
        return self._chart.logdensity(self._conditional, coordinates)

    @property
    def _floats(self) -> list[Array]:
        return list(filter(is_floating, jax.tree.leaves(self.draw)))

    @property
    def _conditional(self) -> Target:
        pairs = zip(self.target.supports, jax.tree.leaves(self.draw), strict=True)
        supports = [support for support, leaf in pairs if is_floating(leaf)]
        return Target(lambda floats: self.target.logdensity(self._with(floats)), supports)

    @property
    def _chart(self) -> Chart:
        return Chart.of(self._conditional, self._floats)

    def _with(self, floats: list[Array]) -> PyTree:
        new = iter(floats)
        return jax.tree.map(lambda leaf: next(new) if is_floating(leaf) else leaf, self.draw)


def coordinates_of(target: Target, draws: PyTree) -> Array:
    """Of the floating leaves of pooled draws."""
    return jax.vmap(lambda draw: Continuous(target, draw).coordinates())(draws)
