"""The loop of ``tune``: a search for rough scales, and then the optimiser's steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, PyTree

from jmcmc.core.arrays import cast_like, replace, select, spoil
from jmcmc.core.target import Scalar, Target
from jmcmc.core.trees import map_nodes
from jmcmc.kernels.base import State
from jmcmc.kernels.euclidean import EuclideanKernel
from jmcmc.kernels.trajectory import TrajectoryKernel
from jmcmc.learning.tuning.assessment import Assessment
from jmcmc.learning.tuning.batch import Batch, frozen
from jmcmc.learning.tuning.composites import assess
from jmcmc.learning.tuning.loss import count_chains, start_chains, with_gradient
from jmcmc.learning.tuning.moves import has_moved
from jmcmc.learning.tuning.objectives import Objective
from jmcmc.learning.tuning.parameters import displace
from jmcmc.sampling.engine import Started

_DEFAULT_LEARNING_RATE = 0.02
_HEADROOM = 10
_NUM_PROBES = 64
_MAX_UPDATE = 0.5

_HOW_IT_IS_CALLED = (
    "tune gives the optimizer the kernel with None for all but its parameters, and the keywords "
    "value, grad and value_fn. Write masks and labels as functions of that tree. For an optimizer "
    "that needs more, write your own loop around jmcmc.tuning_loss."
)


class Tally(NamedTuple):
    """Counts of the optimiser's steps, for each leaf of the parameters."""

    num_sloped: PyTree
    num_uphill: PyTree


class Outcome(NamedTuple):
    parameters: PyTree
    history: tuple
    """The fields of a ``History``."""
    tally: Tally
    is_moving: Bool[Array, " steps"]
    """Whether any chain moved."""
    started: Started


class _Progress(NamedTuple):
    parameters: PyTree
    shown: PyTree
    """What the optimiser takes the parameters for: its own updates, simply added up."""
    optimizer_state: PyTree
    states: State
    tally: Tally
    floor: Scalar
    """Far below the first loss. Some optimisers take zero for the least, so they count from it."""


@dataclasses.dataclass(frozen=True)
class Descent:
    optimizer: Any
    """``None`` for the default."""
    num_warmup: int
    num_steps: int

    def __call__(
        self,
        rest: PyTree,
        objective: Objective,
        key: Array,
        parameters: PyTree,
        target: Target,
        positions: PyTree,
    ) -> Outcome:
        start_key, key = jax.random.split(key)
        started = start_chains(start_key, eqx.combine(parameters, rest), target, positions)
        optimizer = _Optimizer.of(self.optimizer)
        is_free = optimizer.moves(parameters) if self.optimizer else None

        def starting_at(parameters: PyTree) -> _Progress:
            zeros = jax.tree.map(lambda _: np.int32(0), parameters)
            state, tally = optimizer.init(parameters), Tally(zeros, zeros)
            return _Progress(parameters, parameters, state, None, tally, jnp.float32(0))

        def step(progress: _Progress, time: Array) -> tuple[_Progress, tuple]:
            keys = jax.random.split(
                jax.random.fold_in(key, time + self.num_warmup), count_chains(positions)
            )
            batch = Batch(keys, progress.states, lambda _: target)

            def assessed(parameters: PyTree) -> Assessment:
                return assess(eqx.combine(parameters, rest), batch, objective)

            result = assessed(progress.parameters)
            descended, norm = self._descend(optimizer, assessed, result, progress, time)
            rough = select(time == -1, _within_one_swing(result.rough), result.rough)
            if is_free is not None:
                rough = jax.tree.map(jnp.where, is_free, rough, progress.parameters)
            searched = starting_at(cast_like(rough, parameters))
            progress = select(time < 0, searched, descended)._replace(states=result.states)
            is_moving = has_moved(batch.states.position, result.states.position).any()
            return progress, (result.loss, result.acceptance, norm, is_moving)

        start = starting_at(parameters)._replace(states=started.states)
        end, rows = lax.scan(step, start, jnp.arange(-self.num_warmup, self.num_steps))
        *kept, is_moving = (row[self.num_warmup :] for row in rows)
        results = spoil((end.parameters, (*kept, end.states.position)), started.is_valid.all())
        return Outcome(*results, end.tally, is_moving, started._replace(states=None))

    def _descend(
        self,
        optimizer: "_Optimizer",
        assessed: Callable[[PyTree], Assessment],
        result: Assessment,
        progress: _Progress,
        time: Array,
    ) -> tuple[_Progress, Scalar]:
        """All progress but the states, and the norm of the gradient."""
        parameters, shown, tally = progress.parameters, progress.shown, progress.tally
        floor = result.loss - _HEADROOM * (1 + abs(result.loss))
        floor = jnp.where(time == 0, floor.astype(np.float32), progress.floor)

        def value_at(others: PyTree) -> Scalar:
            moved = displace(parameters, _bounded(jax.tree.map(jnp.subtract, others, shown)))
            there = assessed(frozen(moved))
            return with_gradient(there.loss - floor, there.gradient, moved)

        zeros = jax.tree.map(jnp.zeros_like, parameters)
        (gradient,) = jax.vjp(lambda by: displace(parameters, by), zeros)[1](result.gradient)
        updates, optimizer_state = optimizer.update(
            gradient, progress.optimizer_state, shown, result.loss - floor, value_at
        )
        updates, fade = _bounded(updates), jnp.minimum(2 * (1 - time / self.num_steps), 1) ** 2
        tally = Tally(
            jax.tree.map(lambda count, slope: count + slope.any(), tally.num_sloped, gradient),
            jax.tree.map(
                lambda count, slope, update: count + (jnp.sum(slope * update) > 0),
                tally.num_uphill,
                gradient,
                updates,
            ),
        )
        norm = jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradient)))
        moved = displace(parameters, updates, fade)
        shown = cast_like(jax.tree.map(lambda old, by: old + fade * by, shown, updates), shown)
        return _Progress(moved, shown, optimizer_state, None, tally, floor), norm


class _Optimizer(NamedTuple):
    """An optax optimiser, with all the extra arguments that it may ask for."""

    inner: Any

    @classmethod
    def of(cls, optimizer: Any) -> "_Optimizer":
        import optax

        return cls(optax.with_extra_args_support(optimizer or optax.adam(_DEFAULT_LEARNING_RATE)))

    def init(self, parameters: PyTree) -> PyTree:
        try:
            return self.inner.init(parameters)
        except (TypeError, ValueError) as error:
            error.add_note(_HOW_IT_IS_CALLED)
            raise

    def update(
        self, gradient: PyTree, state: PyTree, parameters: PyTree, value: Scalar, value_fn: Any
    ) -> tuple[PyTree, PyTree]:
        try:
            updates, new_state = self.inner.update(
                gradient, state, parameters, value=value, grad=gradient, value_fn=value_fn
            )
        except (TypeError, ValueError, AttributeError) as error:
            error.add_note(_HOW_IT_IS_CALLED)
            raise
        return updates, cast_like(new_state, state)

    def moves(self, parameters: PyTree) -> PyTree:
        """Whether it changes each entry, on a quadratic. A mask shows in no other way."""

        def bowl(others: PyTree) -> Scalar:
            pairs = zip(*map(jax.tree.leaves, (others, parameters)), strict=True)
            return jnp.stack([jnp.sum((other - leaf + 1) ** 2) for other, leaf in pairs]).sum() / 2

        def probe(state: PyTree, _: None) -> tuple[PyTree, PyTree]:
            value, gradient = jax.value_and_grad(bowl)(parameters)
            updates, state = self.update(gradient, state, parameters, value, bowl)
            return state, jax.tree.map(lambda update: update != 0, updates)

        _, changes = lax.scan(probe, self.init(parameters), length=_NUM_PROBES)
        return jax.tree.map(lambda leaf: leaf.any(0), changes)


def _bounded(updates: PyTree) -> PyTree:
    """Far out, nothing is accepted and the loss is flat, which would lure a line search on."""

    def clip(kernel: EuclideanKernel) -> EuclideanKernel:
        return jax.tree.map(lambda leaf: jnp.clip(leaf, -_MAX_UPDATE, _MAX_UPDATE), kernel)

    return map_nodes(clip, updates, EuclideanKernel)


def _within_one_swing(parameters: PyTree) -> PyTree:
    """Each further swing of a trajectory is a local optimum, so descent starts within the first."""

    def shorten(kernel: TrajectoryKernel) -> TrajectoryKernel:
        return replace(kernel, log_step_size=kernel.log_step_size - jnp.log(kernel.num_steps))

    return map_nodes(shorten, parameters, TrajectoryKernel)
