"""Tuning a kernel's parameters with an optax optimiser, in one compiled loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PyTree

from jmcmc.core.arrays import cast_like, is_traced, select, spoil, to_host
from jmcmc.core.guard import poison_derivative, sensitivity
from jmcmc.core.inputs import as_count, as_key
from jmcmc.core.noise import seed_of
from jmcmc.core.staging import shape_of, stage
from jmcmc.core.status import warn
from jmcmc.core.target import Target, stage_target
from jmcmc.kernels.base import Kernel, State, as_kernel
from jmcmc.learning.loss import (
    Objective,
    as_objective,
    assess,
    count_chains,
    run_staged,
    start_chains,
    start_densities,
)
from jmcmc.learning.parameters import check_ties, displace, rescale, split_parameters
from jmcmc.sampling.starts import initial_positions

_DEFAULT_NUM_CHAINS = 128
_DEFAULT_LEARNING_RATE = 0.02
_LEAST_ACCEPTANCE = 0.01

_REFUSAL = (
    "The result of tune cannot be differentiated. Use jmcmc.tuning_loss for the gradient in a "
    "kernel's parameters, or jax.lax.stop_gradient to treat the result as data."
)


class History(NamedTuple):
    """What happened at each step of ``tune``, and where the chains ended."""

    loss: Float[Array, " steps"]
    acceptance: Float[Array, " steps"]
    gradient_norm: Float[Array, " steps"]
    positions: PyTree
    """With a leading axis of chains: starts for ``sample`` with ``chain_axis=0``."""


def tune(
    key: Array,
    kernel: Kernel,
    logdensity: Callable[..., Any],
    initial_position: Any,
    *,
    optimizer: Any = None,
    objective: Objective | None = None,
    num_steps: int = 2000,
    num_chains: int | None = None,
    num_warmup: int = 100,
    args: tuple[Any, ...] = (),
    support: PyTree = None,
    chain_axis: int | None = None,
) -> tuple[Kernel, History]:
    """Improve a kernel's floating leaves by stochastic gradient descent.

    Each step moves every chain once, and updates the kernel. The result has the same structure as
    ``kernel``: give it a matrix ``scale`` to learn a full covariance. Run it as it is with
    ``sample(..., num_warmup=0)``. This is a pure function, which works under ``jit`` and ``vmap``.

    Args:
        key, logdensity, initial_position, args, support, chain_axis: As for ``sample``.
        kernel: The kernel to start from.
        optimizer: Any optax optimiser; by default ``optax.adam(0.02)``. Its updates fade to zero
            over the second half of the steps, so that the result is not noisy.
        objective: What to maximise. The default is ``jmcmc.objectives.speed_measure``.
        num_steps: Of the optimiser.
        num_chains: 128, unless ``chain_axis`` sets it.
        num_warmup: Transitions before the first step, in which the chains spread out and rough
            scales are found without the optimiser. With 0, only the optimiser changes the kernel.

    >>> kernel = jmcmc.MALA(scale=jnp.eye(3))
    >>> tuned, history = jmcmc.tune(jax.random.key(0), kernel, lambda x: -x @ x, jnp.zeros(3))
    """
    import optax

    key, objective = as_key(key), as_objective(objective)
    num_steps = as_count("num_steps", num_steps)
    num_warmup = as_count("num_warmup", num_warmup, minimum=0)
    if optimizer is None:
        optimizer = optax.adam(_DEFAULT_LEARNING_RATE)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an optax optimiser such as optax.adam(0.02), but it is "
            f"{optimizer!r:.60}."
        )
    parameters, rest = split_parameters(as_kernel(kernel))
    parameters = check_ties(parameters)
    positions = initial_positions(
        to_host(seed_of(key)),
        initial_position,
        num_chains,
        chain_axis,
        lambda _: _DEFAULT_NUM_CHAINS,
    )
    target = stage_target(logdensity, shape_of(positions, leading_axes=1), args, support)
    descent = _Descent(
        rest, optax.with_extra_args_support(optimizer), objective, num_warmup, num_steps
    )
    inputs = (key, parameters, target, positions)
    run = stage(descent.run, *inputs)
    parameters, history, densities = run_staged(*lax.stop_gradient((run, *inputs)))
    if not is_traced(densities, history):
        _check(to_host(densities), to_host(history))
    token = sensitivity(run, inputs)
    parameters, history = poison_derivative((parameters, history), token, _REFUSAL)
    tuned = eqx.combine(parameters, rest)
    return (tuned if isinstance(kernel, Kernel) else tuned.inner), history


class _Progress(NamedTuple):
    parameters: PyTree
    optimizer_state: PyTree
    states: State


class _Descent(NamedTuple):
    """All that stays fixed while the parameters move."""

    rest: PyTree
    optimizer: Any
    objective: Objective
    num_warmup: int
    num_steps: int

    def run(
        self, key: Array, parameters: PyTree, target: Target, positions: PyTree
    ) -> tuple[PyTree, History, Array]:
        num_chains = count_chains(positions)
        start_key, key = jax.random.split(key)
        states = start_chains(start_key, eqx.combine(parameters, self.rest), target, positions)

        def step(progress: _Progress, time: Array) -> tuple[_Progress, tuple]:
            keys = jax.random.split(jax.random.fold_in(key, time + self.num_warmup), num_chains)
            return self._step(keys, target, progress, time)

        start = _Progress(parameters, self.optimizer.init(parameters), states)
        end, rows = lax.scan(step, start, jnp.arange(-self.num_warmup, self.num_steps))
        loss, acceptance, gradient_norm = (row[self.num_warmup :] for row in rows)
        history = History(loss, acceptance, gradient_norm, end.states.position)
        densities = start_densities(target, states)
        return *spoil((end.parameters, history), jnp.isfinite(densities).all()), densities

    def _step(
        self, keys: Array, target: Target, progress: _Progress, time: Array
    ) -> tuple[_Progress, tuple]:
        parameters, optimizer_state, states = progress

        def assessed(parameters: PyTree) -> Any:
            return assess(keys, eqx.combine(parameters, self.rest), target, states, self.objective)

        def loss_at(others: PyTree) -> Array:
            return assessed(
                displace(parameters, jax.tree.map(jnp.subtract, others, parameters))
            ).loss

        loss, gradient, acceptance, advanced, info = assessed(parameters)
        zeros = jax.tree.map(jnp.zeros_like, parameters)
        (gradient,) = jax.vjp(lambda updates: displace(parameters, updates), zeros)[1](gradient)
        updates, new_state = self.optimizer.update(
            gradient, optimizer_state, parameters, value=loss, grad=gradient, value_fn=loss_at
        )
        fade = jnp.minimum(2 * (1 - time / self.num_steps), 1) ** 2
        descended = displace(parameters, updates, fade)
        searched = rescale(parameters, target, advanced.position, info, time == -1)
        parameters, optimizer_state = select(
            time < 0,
            (searched, optimizer_state),
            (descended, cast_like(new_state, optimizer_state)),
        )
        norm = jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradient)))
        return _Progress(parameters, optimizer_state, advanced), (loss, acceptance, norm)


def _check(densities: np.ndarray, history: History) -> None:
    if not np.isfinite(densities).all():
        chain = np.flatnonzero(~np.isfinite(densities))[0]
        raise ValueError(
            f"The log density is {densities[chain]} at the start of chain {chain}. Give an "
            "initial_position where it is finite, inside its support."
        )
    acceptance = history.acceptance[-max(len(history.loss) // 10, 1) :].mean()
    if not acceptance >= _LEAST_ACCEPTANCE:
        problem = (
            f"The tuned kernel accepts {acceptance:.2%} of its proposals. Lower the learning rate, "
            "start from smaller steps, or raise num_steps."
        )
        warn([problem], stacklevel=3)
    elif not history.gradient_norm.any():
        problem = (
            "The gradient was zero at every step, so nothing was learned. A proposal that makes "
            "discrete choices must give its density, through jmcmc.proposals.Asymmetric."
        )
        warn([problem], stacklevel=3)
