"""What must be continuous for a derivative of an expectation to be right.

A derivative of order k is wrong if that of order k − 1, of the log density or of ``f``, jumps at a
place that moves with the parameters.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.vetting import Mask
from jmcmc.learning.gradients.integrand import Continuous, Integrand
from jmcmc.learning.gradients.nudges import shifted
from jmcmc.learning.gradients.switches import Depends, dependencies, primitives_in


class Watch(NamedTuple):
    """Those lower derivatives, as functions of a draw with new coordinates."""

    masks: tuple[Mask, ...]
    """The parameters of each derivative, the first one first."""
    is_watched: Bool[np.ndarray, " scalars"]
    """Of the log density, and then of each scalar of ``f``."""
    jacobian: Callable[..., Any]
    units: Float[Any, " watched"] = np.float32(1)

    @classmethod
    def of(
        cls, integrand: Integrand, place: tuple, masks: tuple[Mask, ...], is_thorough: bool
    ) -> "Watch":
        """Only what has a switch in the parameters of every derivative needs watching."""
        traced = jax.make_jaxpr(_observe)(integrand, *place)

        def have_switch(mask: Mask) -> list[bool]:
            inputs = [Depends.PARAMETERS if is_moved else Depends.NOTHING for is_moved in mask]
            inputs += [Depends.NOTHING] * len(jax.tree.leaves(place[0])) + [Depends.POSITION]
            outputs = dependencies(traced.jaxpr, inputs, with_kinks=is_thorough or len(masks) > 1)
            return [Depends.SWITCH in output for output in outputs]

        sizes = [output.size for output in traced.out_avals]
        is_watched = np.repeat(np.all([*map(have_switch, masks)], 0), sizes)
        is_reverse_only = "custom_vjp_call" in primitives_in(traced.jaxpr)
        return cls(masks, is_watched, jax.jacrev if is_reverse_only else jax.jacfwd)

    @property
    def is_density(self) -> Bool[np.ndarray, " watched"]:
        return np.flatnonzero(self.is_watched) == 0

    def values(self, integrand: Integrand, draw: PyTree, coordinates: Array) -> Array:
        observe = _observe
        for mask in self.masks[:-1]:
            observe = partial(self._derivative, observe, mask)
        leaves = observe(integrand, draw, coordinates)
        return jnp.concatenate([leaf.ravel() for leaf in leaves])[self.is_watched] / self.units

    def logdensity(self, integrand: Integrand, draw: PyTree, coordinates: Array) -> Array:
        return _observe(integrand, draw, coordinates)[0]

    def scaled_to(self, values: Float[Array, "draws watched"]) -> "Watch":
        """In units of the spread of ``values``. A log density has units of its own."""
        spread, has_units = values.std(0), self.is_density & (len(self.masks) == 1)
        return self._replace(units=jnp.where((spread > 0) & ~has_units, spread, 1))

    def _derivative(self, observe: Callable, mask: Mask, integrand: Integrand, *place: Any) -> Any:
        along = self.jacobian(lambda shift: observe(shifted(integrand, mask, shift), *place))
        return along(np.float32(0))


def _observe(integrand: Integrand, draw: PyTree, coordinates: Array) -> list[Array]:
    position = Continuous(integrand.target, draw).position(coordinates)
    return [integrand.logdensity(position), *jax.tree.leaves(integrand.f(position))]
