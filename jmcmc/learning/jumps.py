"""Finding jumps in the parameters, which automatic differentiation takes for flat ground."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, PyTree

from jmcmc.core.arrays import is_floating, is_traced
from jmcmc.core.guard import NotDifferentiableError
from jmcmc.core.inputs import as_array_tree, as_key, require_callable
from jmcmc.core.staging import shape_of
from jmcmc.learning.integrand import Integrand, chunk_size, pooled, stage_integrand, take
from jmcmc.sampling.sample import sample

_NUM_BISECTIONS = 22
_REACHES = (0.003, 0.03, 0.3, 0.9)
"""How far the parameters move, as fractions of their size."""
_LEAST_JUMP = 1e-3
"""In the log density, or in standard deviations of ``f``."""

_REMEDIES = {
    "logdensity": "Smooth the step, or change variables so that it stands still.",
    "f": "Smooth the step, as with a sigmoid, or change variables so that it stands still.",
}


def check_gradient(
    key: Array,
    f: Callable[[PyTree, PyTree], PyTree],
    logdensity: Callable[..., Any],
    initial_position: Any,
    parameters: PyTree,
    *,
    args: tuple[Any, ...] = (),
    support: Any = None,
    **sample_options: Any,
) -> None:
    """Raise ``NotDifferentiableError`` if a jump makes the gradient of an expectation wrong.

    For each draw, this moves the parameters along a random line, and bisects wherever the change
    in ``f`` or ``logdensity`` differs from what their derivatives predict. Kinks vanish under
    bisection, and jumps do not. It sees jumps that some draw crosses while each parameter changes
    by up to 90%, or by 0.9 if it is zero. Call it once, outside ``jit``, when writing a model.

    Args:
        key, initial_position, args, sample_options: As for ``expectation``.
        f: ``f(position, parameters)``.
        logdensity: ``logdensity(position, parameters, *args)``.
        parameters: A pytree of floats, at which the gradient is wanted.
        support: As for ``sample``, or a function from ``parameters`` to that.

    >>> check_gradient(key, lambda x, t: x > t, lambda x, t: -(x**2) / 2, 0.0, 0.5)  # Raises.
    """
    require_callable("f", f, "f(position, parameters)")
    require_callable("logdensity", logdensity, "logdensity(position, parameters, *args)")
    parameters = as_array_tree("parameters", parameters)
    if is_traced(key, parameters) or not all(map(is_floating, jax.tree.leaves(parameters))):
        raise TypeError("parameters must be floats (1.0, not 1), outside jit, vmap and grad.")
    sample_key, line_key = jax.random.split(as_key(key))

    def support_at(parameters: PyTree) -> PyTree:
        return support(parameters) if callable(support) else support

    draws = sample(
        sample_key,
        logdensity,
        initial_position,
        args=(parameters, *args),
        support=support_at(parameters),
        **sample_options,
    ).draws
    position, draws = shape_of(draws, leading_axes=2), pooled(draws)
    flat, unravel = ravel_pytree(parameters)

    def integrand_at(flat: Array) -> Integrand:
        at = unravel(flat)
        return stage_integrand(
            lambda x: f(x, at), logdensity, position, (at, *args), support_at(at)
        )

    start = integrand_at(flat)

    def observe(flat: Array, draw: PyTree) -> Array:
        integrand = integrand_at(flat)
        logdensity, values = integrand(_carried(draw, start, integrand))
        return ravel_pytree((logdensity, values))[0]

    @jax.jit
    def jumps_of(draws: PyTree) -> Array:
        count, chunk = len(jax.tree.leaves(draws)[0]), chunk_size(start)
        first = jax.vmap(observe, (None, 0))(flat, take(draws, slice(chunk)))
        units = jnp.where(first.std(0) > 0, first.std(0), 1).at[0].set(1)

        def search(pair: tuple[Array, PyTree]) -> Array:
            index, draw = pair
            line = jax.random.uniform(jax.random.fold_in(line_key, index), flat.shape, flat.dtype)
            reach = jnp.array(_REACHES, flat.dtype)[index % len(_REACHES)]
            step = reach * (2 * line - 1) * jnp.where(flat == 0, 1, abs(flat))
            return _jump(lambda distance: observe(flat + distance * step, draw) / units, flat.dtype)

        return lax.map(search, (jnp.arange(count), draws), batch_size=chunk)

    has_jump = np.asarray(jumps_of(draws)) > _LEAST_JUMP
    for name, columns in (("logdensity", has_jump[:, :1]), ("f", has_jump[:, 1:])):
        if count := columns.any(1).sum():
            raise NotDifferentiableError(
                f"At {count} of {len(columns)} draws, {name} jumps as the parameters move, so the "
                f"gradient of the expectation would be wrong. {_REMEDIES[name]} If it is at a "
                "bound of the position, declare that with support."
            )


def _carried(draw: PyTree, start: Integrand, end: Integrand) -> PyTree:
    """The position with the same unconstrained coordinates under the moved support."""
    leaves, structure = jax.tree.flatten(draw)
    return jax.tree.unflatten(
        structure,
        [
            new.constrain(old.unconstrain(leaf)).astype(leaf.dtype) if is_floating(leaf) else leaf
            for old, new, leaf in zip(
                start.target.supports, end.target.supports, leaves, strict=True
            )
        ],
    )


def _jump(along: Callable[[Array], Array], dtype: Any) -> Float[Array, " outputs"]:
    """The size of a jump in each output on [0, 1], at the worst place that bisection finds."""

    def visit(distance: Array) -> tuple[Array, Array, Array]:
        value, slope = jax.jvp(along, (distance,), (jnp.ones_like(distance),))
        # A wall is a jump like any other. NaN is taken for parameters that have become invalid.
        return distance, jnp.maximum(value, -1e30), jnp.where(value == -np.inf, 0, slope)

    def surprise(left: tuple, right: tuple) -> Array:
        predicted = (right[0] - left[0]) * (left[2] + right[2]) / 2
        return jnp.nan_to_num(abs(right[1] - left[1] - predicted))

    def bisect(_: Array, ends: tuple) -> tuple:
        left, right = ends
        middle = visit((left[0] + right[0]) / 2)
        is_left = surprise(left, middle).max() >= surprise(middle, right).max()
        return lax.cond(is_left, lambda: (left, middle), lambda: (middle, right))

    ends = visit(jnp.zeros((), dtype)), visit(jnp.ones((), dtype))
    left, right = lax.fori_loop(0, _NUM_BISECTIONS, bisect, ends)
    # Rounding makes steps too: in the result, and in the parameters, which the slope magnifies.
    slope = jnp.maximum(abs(left[2]), abs(right[2])) / min(_REACHES)
    rounding = 64 * jnp.finfo(dtype).eps * (jnp.minimum(abs(left[1]), abs(right[1])) + slope)
    return surprise(left, right) - rounding
