"""A log density together with the support of its position."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from jmcmc.core.estimated import Estimated
from jmcmc.core.inputs import as_array, is_number_list, require_callable
from jmcmc.core.staging import Staged, stage
from jmcmc.core.support import Real, Support, is_support, match

Scalar = Float[Array, ""]
LogDensity = Callable[[PyTree], Scalar]

_HOW_IT_IS_CALLED = (
    "jmcmc calls logdensity(position, *args), with the whole position as one argument and data "
    "from args=(...). A DataFrame arrives as a plain array; to keep its columns, pass dict(table)."
)


class Target(eqx.Module):
    """What kernels receive as ``logdensity``: callable on a position, and −inf off its support.

    Kernels accept a plain function too, which has no constraints.
    """

    logdensity: LogDensity
    support: PyTree[Support]
    """One ``Support`` for each leaf of the position."""

    def __call__(self, position: PyTree) -> Scalar:
        value = self.logdensity(position)
        return jnp.where(self.contains(position), value, -jnp.inf) if self.is_constrained else value

    @property
    def supports(self) -> list[Support]:
        return jax.tree.leaves(self.support, is_leaf=is_support)

    @property
    def is_constrained(self) -> bool:
        return not all(isinstance(support, Real) for support in self.supports)

    @property
    def is_exact(self) -> bool:
        """False if the density can only be estimated."""
        return not (isinstance(self.logdensity, Estimated) and self.logdensity.exact is None)

    def contains(self, position: PyTree) -> Bool[Array, ""]:
        pairs = zip(self.supports, jax.tree.leaves(position), strict=True)
        return jnp.stack([jnp.all(support.contains(leaf)) for support, leaf in pairs]).all()


def as_target(logdensity: LogDensity, position: PyTree) -> Target:
    if isinstance(logdensity, Target):
        return logdensity
    return Target(logdensity, match(None, position))


def as_args(args: Any) -> tuple[Any, ...]:
    """Extra arguments, with lists of numbers and pandas objects as arrays."""
    if not isinstance(args, tuple | list) or is_number_list(args):
        raise TypeError(
            "args must be a tuple of the log density's extra arguments, but it is of type "
            f"{type(args).__name__}. Write args=(data,) for a single one."
        )

    def convert(leaf: Any) -> Any:
        is_table = hasattr(leaf, "__array__") and not eqx.is_array(leaf)
        is_wide = type(leaf) is np.ndarray and leaf.dtype.kind in "iu"
        return as_array("args", leaf) if is_table or is_wide or is_number_list(leaf) else leaf

    return jax.tree.map(convert, tuple(args), is_leaf=is_number_list)


def stage_target(
    logdensity: Callable[..., Any], position: PyTree, args: Any = (), support: PyTree = None
) -> Target:
    """Trace and check ``logdensity(position, *args)``. Only the position's shapes are read."""
    require_callable("logdensity", logdensity, "logdensity(position, *args)")
    support = match(support, position)
    supports = jax.tree.leaves(support, is_leaf=is_support)
    for (path, leaf), part in zip(jax.tree.leaves_with_path(position), supports, strict=True):
        try:
            part.free_shape(leaf.shape)
        except ValueError as error:
            name = jax.tree_util.keystr(path)
            raise ValueError(
                f"support{name} does not fit a leaf of shape {leaf.shape}: {error}."
            ) from None

    def checked(function: Callable[..., Any], *arguments: Any) -> Scalar:
        try:
            value = function(*arguments)
        except (TypeError, AttributeError) as error:
            error.add_note(_HOW_IT_IS_CALLED)
            raise
        if not eqx.is_array_like(value) or np.iscomplexobj(value):
            raise TypeError(f"logdensity must return a real number, but it returned {value!r:.80}.")
        if jnp.shape(value) != ():
            raise ValueError(
                f"logdensity must return a scalar, but it returned shape {jnp.shape(value)}. "
                "Sum its terms, or pass chain_axis=0 if initial_position holds several chains."
            )
        if jnp.result_type(value) == np.bool_:
            raise TypeError(
                "logdensity returned a boolean. Write jnp.where(condition, 0.0, -jnp.inf)."
            )
        return jnp.asarray(value, jnp.promote_types(jnp.result_type(value, float), np.float32))

    def staged(function: Callable[..., Any], *keys: Array) -> Staged:
        return stage(
            partial(checked, function), *keys, position, args=as_args(args), differentiable=True
        )

    if isinstance(logdensity, Estimated):
        return Target(logdensity.staged(staged), support)
    return Target(staged(logdensity), support)
