"""The loss that ``tune`` descends, which can also sit in a user's own training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import PyTree

from jmcmc.core.arrays import cast_like, replace, select, spoil
from jmcmc.core.inputs import as_array_tree, as_key, require_callable
from jmcmc.core.staging import shape_of, stage
from jmcmc.core.target import LogDensity, Scalar, Target, stage_target
from jmcmc.kernels.base import Kernel, State, as_kernel, infos_in
from jmcmc.kernels.euclidean import EuclideanState
from jmcmc.kernels.transport import Transport
from jmcmc.kernels.transport_maps import InvertibleMap
from jmcmc.learning.integrand import has_exact_density
from jmcmc.learning.moves import for_each_chain, make_moves
from jmcmc.learning.objectives import Moves, flattened, speed_measure
from jmcmc.learning.parameters import check_ties, split_parameters, tie

Objective = Callable[[Moves], Scalar]


class Assessment(NamedTuple):
    """What one transition of all chains says of a kernel."""

    loss: Scalar
    gradient: PyTree
    """Like the kernel's parameters."""
    acceptance: Scalar
    states: State
    """After the transition."""
    info: PyTree


def assess(
    keys: Array, kernel: Kernel, target: LogDensity, states: State, objective: Objective
) -> Assessment:
    if isinstance(kernel, Transport):
        return _assess_transport(keys, kernel, target, states, objective)
    parameters, rest = split_parameters(kernel)

    def loss(parameters: PyTree) -> tuple[Scalar, tuple]:
        moves, *outcome = make_moves(keys, eqx.combine(parameters, rest), target, states)
        value = objective(moves)
        if jnp.shape(value) != ():
            raise ValueError(
                f"objective must return a scalar, but it returned shape {jnp.shape(value)}. "
                "Average over moves with moves.mean."
            )
        return -value, (-value, moves.acceptance, *outcome)

    try:
        gradient, (value, *others) = jax.grad(loss, has_aux=True)(parameters)
    except ValueError:  # A trajectory whose length varies can be differentiated only forwards.
        gradient, (value, *others) = jax.jacfwd(loss, has_aux=True)(parameters)
    return Assessment(value, tie(_finite(cast_like(gradient, parameters))), *others)


def _assess_transport(
    keys: Array, kernel: Transport, target: LogDensity, states: State, objective: Objective
) -> Assessment:
    """The objective judges the inner kernel, and the map is fitted by maximum likelihood."""
    refresh = for_each_chain(lambda state: kernel.refresh(target, state, state.position))
    latents = refresh(states).latent
    latent_target = kernel.latent_target(target, shape_of(states.position, leading_axes=1))
    inner = assess(keys, kernel.kernel, latent_target, latents, objective)
    coordinates = latent_target.chart.coordinates(states.position)
    scores, trust = _scores(latents, inner.info)

    def cross_entropy(map: InvertibleMap) -> tuple[Scalar, Scalar]:
        points, log_dets = jax.vmap(map.inverse_and_log_det)(coordinates)
        value = jnp.mean((points**2).sum(1) / 2 - log_dets)
        # By Stein's identity this has a mean gradient of zero. It cancels all the noise in the
        # gradient of a perfect fit, which can therefore be reached.
        control = jnp.mean((scores * points).sum(1) + log_dets)
        return value + trust * control, value

    gradient, value = eqx.filter_grad(cross_entropy, has_aux=True)(kernel.map)
    gradient = replace(kernel, kernel=inner.gradient, map=_finite(gradient))
    advanced = jax.vmap(latent_target.state)(inner.states)
    # A poor map may overflow at a chain's position, which must not be lost for that.
    is_kept = jnp.isfinite(flattened(advanced.position)).all(1)
    advanced = select(is_kept, advanced, states)
    return Assessment(inner.loss + value, gradient, inner.acceptance, advanced, inner.info)


def _scores(latents: State, info: PyTree) -> tuple[Any, Any]:
    """The latent target's gradients, and a weight for them: 1 if it is a standard normal."""
    if not isinstance(latents, EuclideanState) or latents.point.gradient is None:
        return 0, 0
    scores, (info,) = latents.point.gradient, infos_in(info)
    has_wall = (info.is_outside | info.is_nan).any()
    return scores, ~has_wall / (1 + jnp.mean((scores + latents.position) ** 2))


def _finite(gradient: PyTree) -> PyTree:
    """One overflow would otherwise stay in an optimiser's averages for good."""
    return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf**2), leaf, 0), gradient)


def as_objective(objective: Objective | None) -> Objective:
    if objective is None:
        return speed_measure
    require_callable("objective", objective, "objective(moves), as in jmcmc.objectives")
    return objective


@jax.jit
def run_staged(function: Callable[..., Any], *arguments: PyTree) -> Any:
    return function(*arguments)


def start_chains(key: Array, kernel: Kernel, target: LogDensity, positions: PyTree) -> State:
    keys = jax.random.split(key, len(jax.tree.leaves(positions)[0]))
    return for_each_chain(lambda key, x: kernel.init(key, target, x))(keys, positions)


def start_densities(target: Target, states: State) -> Array:
    return jax.vmap(target)(states.position) if has_exact_density(target) else states.logdensity


def count_chains(positions: PyTree) -> int:
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(positions)}
    if len(lengths) != 1 or min(lengths) < (2,):
        raise ValueError(
            "Tuning needs at least two chains, along the first axis of every leaf of the "
            f"positions, but those have lengths {sorted(lengths)}. About 100 is a good number."
        )
    return lengths.pop()[0]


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
    count as data. It is NaN if the log density is not finite at some position.

    Args:
        key, kernel, logdensity, args, support, objective: As for ``tune``.
        positions: With a leading axis of chains. Pass the returned ones to the next step.

    >>> step = eqx.filter_value_and_grad(
    ...     lambda kernel: jmcmc.tuning_loss(key, kernel, logdensity, positions), has_aux=True
    ... )
    """
    key, objective = as_key(key), as_objective(objective)
    positions = as_array_tree("positions", positions)
    num_chains = count_chains(positions)
    target = stage_target(logdensity, shape_of(positions, leading_axes=1), args, support)
    parameters, rest = split_parameters(as_kernel(kernel))
    parameters = check_ties(parameters)

    def evaluate(key: Array, parameters: PyTree, target: Target, positions: PyTree) -> tuple:
        kernel, keys = eqx.combine(parameters, rest), jax.random.split(key, num_chains + 1)
        states = start_chains(keys[0], kernel, target, positions)
        is_valid = jnp.isfinite(start_densities(target, states)).all()
        loss, gradient, _, states, _ = assess(keys[1:], kernel, target, states, objective)
        return spoil((loss, gradient), is_valid), states.position

    inputs = (key, parameters, target, positions)
    (loss, gradient), positions = run_staged(*stop_gradient((stage(evaluate, *inputs), *inputs)))
    for slope, leaf in zip(*map(jax.tree.leaves, (gradient, parameters)), strict=True):
        loss += jnp.sum(slope * (leaf - stop_gradient(leaf)))
    return loss, positions
