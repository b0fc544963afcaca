"""Tuning a kernel's parameters with an optax optimiser, in one compiled loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jmcmc.adaptation.preconditioner import Preconditioner
from jmcmc.core.arrays import all_finite, is_traced, to_host, without_derivative
from jmcmc.core.guard import poison_derivative, sensitivity
from jmcmc.core.inputs import as_count, as_key
from jmcmc.core.noise import seed_of
from jmcmc.core.staging import shape_of, stage
from jmcmc.core.status import warn
from jmcmc.core.target import stage_target
from jmcmc.kernels.base import Kernel, as_kernel
from jmcmc.kernels.transport_maps import CouplingFlow
from jmcmc.learning.tuning.composites import with_rungs
from jmcmc.learning.tuning.descent import Descent, Outcome
from jmcmc.learning.tuning.loss import as_objective, bind
from jmcmc.learning.tuning.objectives import Objective
from jmcmc.learning.tuning.parameters import checked_parameters
from jmcmc.sampling.engine import call
from jmcmc.sampling.starts import explain_invalid, initial_positions

_DEFAULT_NUM_CHAINS = 128
_LEAST_ACCEPTANCE = 0.01
_LEAST_STEPS_TO_JUDGE = 20
_MOST_UPHILL = 0.9
_LARGE_RISE = 5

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
    ``kernel``, so give that a matrix ``scale`` to learn a full covariance; but tempering gains a
    ladder, and a kernel for each rung. Run it as it is with ``sample(..., num_warmup=0)``. This is
    a pure function, which works under ``jit`` and ``vmap``.

    Args:
        key, logdensity, initial_position, args, support, chain_axis: As for ``sample``.
        kernel: The kernel to start from.
        optimizer: Any optax optimiser; by default ``optax.adam(0.02)``. Its updates fade to zero
            over the second half of the steps, so that the result is not noisy.
        objective: What to maximise. The default is ``jmcmc.objectives.speed_measure``.
        num_steps: Of the optimiser.
        num_chains: 128, unless the kernel needs more or ``chain_axis`` sets it.
        num_warmup: Transitions before the first step, in which the chains spread out and rough
            scales are found for the parameters that the optimiser does not freeze. With 0, only
            the optimiser changes the kernel.

    >>> kernel = jmcmc.MALA(scale=jnp.eye(3))
    >>> tuned, history = jmcmc.tune(jax.random.key(0), kernel, lambda x: -x @ x, jnp.zeros(3))
    """
    key, whole, objective = as_key(key), as_kernel(kernel), as_objective(objective)
    num_steps = as_count("num_steps", num_steps)
    num_warmup = as_count("num_warmup", num_warmup, minimum=0)
    if not (optimizer is None or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
        raise TypeError(
            "optimizer must be an optax optimiser such as optax.adam(0.02), but it is "
            f"{optimizer!r:.60}."
        )
    positions = initial_positions(
        to_host(seed_of(key)),
        initial_position,
        num_chains,
        chain_axis,
        lambda size: max(_DEFAULT_NUM_CHAINS, whole.default_num_chains(size)),
    )
    target = stage_target(logdensity, shape_of(positions, leading_axes=1), args, support)
    parameters, rest = checked_parameters(with_rungs(whole, target, positions))
    inputs = (key, parameters, target, positions)
    descent = Descent(optimizer, num_warmup, num_steps)
    if optimizer is None:
        run = bind(descent, rest, objective, *inputs)
    else:  # It is a user's code too.
        run = stage(lambda *inputs: descent(rest, objective, *inputs), *inputs)
    outcome = call(*without_derivative((run, *inputs)))
    if not is_traced(outcome):
        if not np.all(outcome.started.is_valid):
            raise ValueError(explain_invalid(to_host(outcome.started), positions, target))
        _check(to_host(outcome))
    results = (outcome.parameters, History(*outcome.history))
    parameters, history = poison_derivative(results, sensitivity(run, inputs), _REFUSAL)
    tuned = eqx.combine(parameters, rest)
    return (tuned if isinstance(kernel, Kernel) else tuned.inner), history


def _check(outcome: Outcome) -> None:
    history, tally, num_steps = History(*outcome.history), outcome.tally, len(outcome.is_moving)
    if num_steps >= _LEAST_STEPS_TO_JUDGE and (
        uphill := _names(tally.num_uphill, lambda count: count > _MOST_UPHILL * num_steps)
    ):
        raise ValueError(
            f"The optimizer raised the loss along {uphill}. End an optax.chain with "
            "optax.scale_by_learning_rate. To freeze a parameter, give it optax.set_to_zero(): "
            "optax.masked alone leaves the gradient as its update."
        )
    last = slice(-max(num_steps // 10, 1), None)
    acceptance = history.acceptance[last].mean()
    has_risen = np.median(history.loss[last]) > np.quantile(history.loss, 0.02) + _LARGE_RISE
    remedy = "Lower the learning rate, start from smaller steps, or raise num_steps."
    if not all_finite(outcome.parameters):
        problem = f"The tuned parameters are not finite. {remedy}"
    elif not acceptance >= _LEAST_ACCEPTANCE:
        problem = f"The tuned kernel accepts {acceptance:.2%} of its proposals. {remedy}"
    elif not outcome.is_moving[last].any() or (acceptance > 1 - _LEAST_ACCEPTANCE and has_risen):
        problem = (
            "The tuned kernel's steps have collapsed. Lower the learning rate, or use an optimizer "
            "that suits noisy gradients, such as optax.adam."
        )
    elif idle := _names(tally.num_sloped, lambda count: count == 0):
        problem = (
            f"The gradient was zero at every step for {idle}, so nothing was learned there. The "
            "objective must depend on each parameter, and a proposal that makes discrete choices "
            "must give its density, through jmcmc.proposals.Asymmetric."
        )
        if not history.gradient_norm.any():
            raise ValueError(problem)
    else:
        return
    warn([problem], stacklevel=3)


def _names(counts: PyTree, is_faulty: Callable[[Any], Any]) -> str:
    """Of the faulty parameters. The library's own maps have spare leaves, so they count whole."""
    parts = jax.tree.leaves_with_path(
        counts, lambda node: isinstance(node, Preconditioner | CouplingFlow)
    )
    return ", ".join(
        f"kernel{jax.tree_util.keystr(path)}"
        for path, part in parts
        if (leaves := jax.tree.leaves(part)) and all(map(is_faulty, leaves))
    )
