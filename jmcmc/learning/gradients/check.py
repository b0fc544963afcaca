"""A thorough test, before training, that the gradient of an expectation is valid."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, is_floating, is_traced
from jmcmc.core.inputs import as_array_tree, require_callable
from jmcmc.core.staging import shape_of
from jmcmc.learning.gradients.integrand import stage_integrand
from jmcmc.learning.gradients.validity import validity
from jmcmc.sampling.sample import sample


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

    ``expectation`` makes a quick search at each derivative, which leaves small jumps for rounding
    errors. This one follows about a thousand lines between draws, sees steps of a thousandth, and
    trusts no custom derivative rule. Call it once, outside ``jit``, when writing a model.
    Coarse rounding, as in half precision, can count as a jump.

    Args:
        key, initial_position, args, sample_options: As for ``expectation``.
        f: ``f(position, parameters)``.
        logdensity: ``logdensity(position, parameters, *args)``.
        parameters: A pytree of floats, at which the gradient is wanted.
        support: As for ``sample``, or a function from ``parameters`` to that.

    >>> f, logdensity = lambda x, shift: x, lambda x, shift: -abs(x - shift)
    >>> jmcmc.check_gradient(jax.random.key(0), f, logdensity, 0.0, 0.5)  # A kink is no jump.
    """
    require_callable("f", f, "f(position, parameters)")
    require_callable("logdensity", logdensity, "logdensity(position, parameters, *args)")
    parameters = as_array_tree("parameters", parameters)
    if is_traced(key, parameters) or not all(map(is_floating, jax.tree.leaves(parameters))):
        raise TypeError("parameters must be floats (1.0, not 1), outside jit, vmap and grad.")

    def model(at: PyTree) -> dict[str, Any]:
        return {"args": (at, *args), "support": support(at) if callable(support) else support}

    draws = sample(key, logdensity, initial_position, **model(parameters), **sample_options).draws
    position = shape_of(draws, leading_axes=2)

    def checked(at: PyTree) -> AnyArray:
        integrand = stage_integrand(lambda x: f(x, at), logdensity, position, **model(at))
        return validity(integrand, draws, is_thorough=True)

    jax.jvp(checked, (parameters,), (parameters,))
