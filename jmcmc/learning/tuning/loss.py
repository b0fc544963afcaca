"""The loss that ``tune`` descends, which can also sit in a user's own training step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.tree_util import Partial
from jaxtyping import PyTree

from jmcmc.core.arrays import spoil, without_derivative
from jmcmc.core.code import Code, Function, is_library_code, split_code
from jmcmc.core.inputs import as_array_tree, as_key, require_callable
from jmcmc.core.staging import shape_of, stage
from jmcmc.core.target import Scalar, Target, stage_target
from jmcmc.core.trees import nodes_in
from jmcmc.kernels.base import Kernel, as_kernel
from jmcmc.kernels.requirement import all_met, requirements_in
from jmcmc.kernels.tempering import ParallelTempering
from jmcmc.learning.tuning.batch import Batch
from jmcmc.learning.tuning.composites import assess
from jmcmc.learning.tuning.objectives import Objective, jump_distance, speed_measure
from jmcmc.learning.tuning.parameters import checked_parameters
from jmcmc.sampling.engine import Started, call


def as_objective(objective: Objective | None) -> Objective:
    if objective is None:
        return speed_measure
    require_callable("objective", objective, "objective(moves), as in jmcmc.objectives")
    return objective


def bind(
    function: Callable[..., Any], rest: PyTree, objective: Objective, *examples: PyTree
) -> Callable[..., Any]:
    """``function(rest, objective, *inputs)`` as a callable pytree, to be compiled by ``call``."""
    arrays, code = split_code(rest)
    bound = Partial(_call_joined, Function(function), code, arrays, Function(objective))
    if is_library_code(rest) and objective in (speed_measure, jump_distance):
        return bound
    # A user's code may read data that has changed since the last call, so it is traced again.
    return stage(bound, *examples)


def _call_joined(
    function: Function, code: Code, arrays: PyTree, objective: Function, *inputs: PyTree
) -> Any:
    return function(code.join(arrays), objective.function, *inputs)


def start_chains(key: Array, kernel: Kernel, target: Target, positions: PyTree) -> Started:
    def start(key: Array, target: Target, position: PyTree) -> Started:
        state = kernel.init(key, target, position)
        density = target(position) if target.is_exact else state.logdensity
        requirements = requirements_in(state)
        return Started(state, density, jnp.isfinite(density) & all_met(requirements), requirements)

    return Batch(jax.random.split(key, count_chains(positions)), positions, lambda _: target).map(
        start
    )


def count_chains(positions: PyTree) -> int:
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(positions)}
    if len(lengths) != 1 or min(lengths) < (2,):
        raise ValueError(
            "Tuning needs at least two chains, along the first axis of every leaf of the "
            f"positions, but those have lengths {sorted(lengths)}. About 100 is a good number."
        )
    return lengths.pop()[0]


@jax.jit
def with_gradient(loss: Scalar, gradient: PyTree, parameters: PyTree) -> Scalar:
    """``loss``, whose derivative in ``parameters`` is ``gradient``."""
    for slope, leaf in zip(*map(jax.tree.leaves, (gradient, parameters)), strict=True):
        loss += jnp.sum(slope * (leaf - stop_gradient(leaf)))
    return loss


def tuning_loss(
    key: Array,
    kernel: Kernel,
    logdensity: Callable[..., Any],
    positions: PyTree,
    *,
    args: tuple[Any, ...] = (),
    support: PyTree = None,
    objective: Objective | None = None,
) -> tuple[Scalar, PyTree]:
    """Minus the objective of one transition of all chains, and their positions after it.

    The loss can be differentiated once, in the kernel's parameters. The target and the positions
    count as data. It is NaN if a chain cannot start at its position. With a kernel or an objective
    of your own, each eager call traces it again, so put it under ``jit``.

    Args:
        key, kernel, logdensity, args, support, objective: As for ``tune``.
        positions: With a leading axis of chains. Pass the returned ones to the next step.

    >>> def loss(kernel, positions):
    ...     return jmcmc.tuning_loss(key, kernel, lambda x: -x @ x, positions)
    >>> gradient, positions = eqx.filter_grad(loss, has_aux=True)(jmcmc.MALA(), jnp.ones((99, 3)))
    """
    key, kernel, objective = as_key(key), as_kernel(kernel), as_objective(objective)
    if nodes_in(kernel, ParallelTempering):
        raise TypeError(
            "ParallelTempering is judged by its replicas, which positions alone do not carry from "
            "step to step. Use jmcmc.tune."
        )
    positions = as_array_tree("positions", positions)
    count_chains(positions)
    target = stage_target(logdensity, shape_of(positions, leading_axes=1), args, support)
    parameters, rest = checked_parameters(kernel)
    inputs = (key, parameters, target, positions)
    evaluate = bind(_evaluate, rest, objective, *inputs)
    (loss, gradient), positions = call(*without_derivative((evaluate, *inputs)))
    return with_gradient(loss, gradient, parameters), positions


def _evaluate(
    rest: PyTree,
    objective: Objective,
    key: Array,
    parameters: PyTree,
    target: Target,
    positions: PyTree,
) -> tuple[tuple[Scalar, PyTree], PyTree]:
    kernel, keys = eqx.combine(parameters, rest), jax.random.split(key, count_chains(positions) + 1)
    started = start_chains(keys[0], kernel, target, positions)
    result = assess(kernel, Batch(keys[1:], started.states, lambda _: target), objective)
    return spoil((result.loss, result.gradient), started.is_valid.all()), result.states.position
