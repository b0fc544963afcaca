"""NumPyro's constraints as supports."""

from typing import Any

import jax
import numpy as np

from jmcmc.core import support
from jmcmc.core.arrays import AnyArray
from jmcmc.core.support import Shape, Support


def elementary(constraint: Any) -> Any:
    """The constraint without the wrappers that only group its axes."""
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def as_support(constraint: Any, is_moving: Any) -> Support:
    """A fixed set that holds the constraint's, wherever the other latent sites may be.

    ``is_moving`` is the constraint with a flag in place of each parameter, which says whether it
    depends on those sites.
    """
    from numpyro.distributions import constraints

    named = {
        type(constraints.real): support.real,
        type(constraints.positive): support.positive,
        type(constraints.nonnegative): support.positive,
        type(constraints.simplex): support.simplex,
        type(constraints.ordered_vector): support.ordered,
        type(constraints.corr_cholesky): support.correlation_cholesky,
        type(constraints.boolean): support.interval(0, 1),
    }
    if type(constraint) in named:
        return named[type(constraint)]

    def bound(name: str, widest: float) -> Any:
        is_fixed = hasattr(constraint, name) and getattr(is_moving, name) is not True
        return getattr(constraint, name) if is_fixed else widest

    if isinstance(constraint, constraints.multinomial):
        return support.real
    if hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound"):
        return support.interval(bound("lower_bound", -np.inf), bound("upper_bound", np.inf))
    return support.real if any(jax.tree.leaves(is_moving)) else Bijected(constraint)


class Bijected(Support):
    """A set that jmcmc has no name for, with NumPyro's bijection onto it."""

    constraint: Any

    @property
    def _bijection(self) -> Any:
        from numpyro.distributions import biject_to

        return biject_to(self.constraint)

    def free_shape(self, shape: Shape) -> Shape:
        return self._bijection.inverse_shape(shape)

    def constrain(self, free: AnyArray) -> AnyArray:
        return self._bijection(free)

    def unconstrain(self, value: AnyArray) -> AnyArray:
        return self._bijection.inv(value)

    def log_jacobian(self, free: AnyArray) -> AnyArray:
        return self._bijection.log_abs_det_jacobian(free, self.constrain(free))

    def contains(self, value: AnyArray) -> AnyArray:
        return self.constraint(value)
