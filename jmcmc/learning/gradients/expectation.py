"""Expectations under a target, with derivatives that are right."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import PyTree

from jmcmc.core.arrays import AnyArray, all_finite, is_traced, spoil, without_derivative
from jmcmc.core.estimate import Estimate
from jmcmc.core.guard import poison_derivative, sensitivity
from jmcmc.core.inputs import require_callable
from jmcmc.core.staging import shape_of
from jmcmc.core.status import warn
from jmcmc.core.trees import num_scalars, pooled
from jmcmc.learning.gradients.integrand import Integrand, chunk_size, stage_integrand
from jmcmc.learning.gradients.reweighting import batch_edges, reweighted_mean, standard_error
from jmcmc.learning.gradients.stein import INVALID_CONTROLS, fit_controls
from jmcmc.learning.gradients.validity import validity
from jmcmc.sampling.sample import sample

_NOT_FINITE = "The mean of f is NaN or infinite. Check that f is finite wherever the chains go."
_STDERR_REFUSAL = (
    "estimate.stderr cannot be differentiated. For the standard error of a gradient, use "
    "jmcmc.differentiate; to use it as a number, write jax.lax.stop_gradient(estimate.stderr)."
)


class Expectation(Estimate):
    """An estimate from Markov chains, whose derivatives have standard errors too."""

    errors: PyTree = None
    """Like ``value``, with a leading axis over batches of draws. The sum of their squares is the
    variance of ``value``, and that of their derivatives is the variance of its derivative."""

    __repr__ = Estimate.__repr__  # Equinox would print the fields.


def expectation(
    key: Array,
    f: Callable[[PyTree], PyTree],
    logdensity: Callable[..., Any],
    initial_position: Any,
    *,
    args: tuple[Any, ...] = (),
    support: PyTree = None,
    control_variates: bool = False,
    **sample_options: Any,
) -> Expectation:
    """The mean of ``f(position)`` under the target, with its standard error.

    ``value`` is differentiable to any order in whatever ``f``, ``logdensity``, ``args`` or
    ``support`` depend on, for any kernel and any state space. The normalising constant is not
    needed. A derivative that would be wrong raises, and under tracing is NaN: at a wall that moves
    and is not declared with ``support``, at a jump that moves, and from the second derivative on,
    at a kink that moves. ``check_gradient`` searches harder for small jumps.

    Args:
        key, logdensity, initial_position, args, support: As for ``sample``.
        f: Maps a position to a pytree of numbers or booleans.
        control_variates: Subtract Stein control variates, which can cut the variance tenfold on
            a smooth target. If they fail their checks they are left out, and ``ok`` is false.
        sample_options: Any other argument of ``sample`` but ``record`` and ``store_draws``.

    >>> def second_moment(scale):
    ...     logdensity = lambda x: -((x / scale) ** 2) / 2
    ...     return jmcmc.expectation(jax.random.key(0), jnp.square, logdensity, 0.0).value
    >>> slope = jax.grad(second_moment)(1.5)  # About 3.
    """
    require_callable("f", f, "f(position)")
    if sample_options.get("record") is not None or not sample_options.get("store_draws", True):
        raise ValueError(
            "expectation cannot take record or store_draws=False, because its derivatives need "
            "the positions. Return what you want averaged from f."
        )
    samples = sample(
        key, logdensity, initial_position, args=args, support=support, **sample_options
    )
    draws, logdensities = without_derivative(samples.guarded.contents.draws[:2])
    if logdensities.size < 2:
        raise ValueError(
            "expectation needs at least two draws in all. Raise num_draws or num_chains."
        )
    integrand = stage_integrand(f, logdensity, shape_of(draws, leading_axes=2), args, support)
    zero = validity(integrand, draws)
    estimate, checks = _estimate(
        integrand, draws, logdensities, samples.ok, zero, bool(control_variates)
    )
    if not is_traced(checks) and (failed := [text for text, ok in checks.items() if not ok]):
        warn(failed, stacklevel=2)
    stderr = poison_derivative(estimate.stderr, sensitivity(estimate.value), _STDERR_REFUSAL)
    return Expectation(estimate.value, stderr, estimate.ok, samples, estimate.errors)


@jax.jit(static_argnums=5)
def _estimate(
    integrand: Integrand,
    draws: PyTree,
    logdensities: Array,
    is_healthy: Array,
    zero: AnyArray,
    has_controls: bool,
) -> tuple[Expectation, dict[str, Array]]:
    """The estimate, and whether it passed each check, by the message for its failure."""
    edges, draws = batch_edges(*logdensities.shape), pooled(draws)
    evaluate: Any = integrand
    checks = {}
    if has_controls:
        controls = fit_controls(stop_gradient(integrand), draws, edges)
        evaluate = jax.tree_util.Partial(controls.subtract, integrand)
        checks[INVALID_CONTROLS] = controls.are_valid
    chunk = chunk_size(integrand, integrand.f.output, shape_of(draws, leading_axes=1))
    results = reweighted_mean(evaluate, draws, edges, chunk)
    results = jax.tree.map(lambda leaf: leaf * (1 + zero).astype(leaf.dtype), results)
    # A run that could not start has NaN densities, but an integer state or an indicator hides that.
    value, errors = spoil(results, ~jnp.isnan(logdensities).any())
    checks[_NOT_FINITE] = all_finite(value)
    ok = jnp.stack([is_healthy, *checks.values()]).all()
    return Expectation(value, standard_error(errors), ok, None, errors), checks


def differentiate(function: Callable[..., Expectation]) -> Callable[..., Expectation]:
    """Like ``jax.jacobian`` in the first argument, but the derivative has a standard error.

    ``function`` returns the result of ``expectation``, and so does the new function: apply this
    twice for second derivatives. Errors take about 32 reverse passes for each output, or one
    forward pass for each parameter, whichever is fewer.

    >>> def mean(shift):
    ...     logdensity = lambda x: -((x - shift) ** 2) / 2
    ...     return jmcmc.expectation(jax.random.key(0), lambda x: x, logdensity, 0.0)
    >>> slope = jmcmc.differentiate(mean)(2.0)  # slope.value ± slope.stderr
    """
    require_callable("function", function, "that returns the result of expectation")

    def derivative(parameters: PyTree, *args: Any, **kwargs: Any) -> Expectation:
        def parts(parameters: PyTree) -> tuple[Any, Expectation]:
            estimate = function(parameters, *args, **kwargs)
            if not isinstance(estimate, Expectation):
                raise TypeError(
                    "function must return the whole result of jmcmc.expectation, not its value, "
                    f"but it returned a {type(estimate).__name__}."
                )
            return (estimate.value, estimate.errors), estimate

        if not all(jnp.result_type(leaf).kind in "fV" for leaf in jax.tree.leaves(parameters)):
            raise TypeError("Derivatives are in floats, so write 1.0, not 1, for each parameter.")
        outputs, _ = eqx.filter_eval_shape(parts, parameters)
        jacobian = jax.jacfwd if num_scalars(parameters) <= num_scalars(outputs) else jax.jacrev
        (value, errors), estimate = jacobian(parts, has_aux=True)(parameters)
        stderr = poison_derivative(standard_error(errors), sensitivity(value), _STDERR_REFUSAL)
        return Expectation(value, stderr, estimate.ok & all_finite(value), estimate.samples, errors)

    return derivative
